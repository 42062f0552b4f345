"""The three passes of a mixed-scale dense layer.

They work on planes (``backend/mixed_scale.py``): ones, for the biases; the input's channels; and
the new channels, which are taken in groups. One matrix product mixes all that is known before a
group for all of its members, and so reads it once. A small kernel per member adds what the group's
earlier members send, and does the shifts.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.backend.mixed_scale import CELLS, Footprint
from hessianfree.nn.layer_io import Feed, LayerIO, NestedLayerIO, sampling_step
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch, Signal

# Larger groups read the known planes less often, but leave more to the small kernels.
_GROUP = 8
# Preconditioners see about so many patches of a batch. Each is nine times as wide as the image.
_SAMPLED_PATCHES = 2**13


class Member(NamedTuple):
    """A new channel."""

    block: Block
    footprint: Footprint
    plane: slice
    #: The planes of the group's earlier members.
    near: slice
    #: Its rows of the group's mixes, which are its columns of the group's filters.
    cells: slice


class Group(NamedTuple):
    """New channels that follow one another."""

    members: list[Member]
    #: The planes before the group's own.
    known: int
    #: Its first row in the table of filters, which has one for each plane that it reads.
    top: int

    @property
    def reach(self) -> int:
        """The number of planes that it reads."""
        return self.known + len(self.members) - 1

    @property
    def cells(self) -> slice:
        """Those of all its members."""
        return slice(CELLS * len(self.members))

    def filters(self, table: Array) -> Array:
        """Its part of a table."""
        return table[self.top : self.top + self.reach, self.cells]


class StackPlan:
    """The groups, and a table that says where in ``W`` each of their filters' cells is."""

    def __init__(self, blocks: Sequence[Block], footprints: Sequence[Footprint]) -> None:
        self.first_new = 1 + blocks[0].rows // CELLS
        self.groups: list[Group] = []
        # A short group suits tensor cores badly, so it comes first, where there is least to read.
        edges = sorted({0, *range(len(blocks), 0, -_GROUP)})
        top = 0
        for start, stop in pairwise(edges):
            known = self.first_new + start
            members = [
                Member(
                    blocks[start + i],
                    footprints[start + i],
                    plane=slice(known + i, known + i + 1),
                    near=slice(known, known + i),
                    cells=slice(CELLS * i, CELLS * (i + 1)),
                )
                for i in range(stop - start)
            ]
            self.groups.append(Group(members, known, top))
            top += self.groups[-1].reach

        self.places = np.full((top, CELLS * min(_GROUP, len(blocks))), -1, np.int64)
        for group in self.groups:
            for member in group.members:
                block, places = member.block, group.filters(self.places)[:, member.cells]
                places[0, CELLS // 2] = block.bias_start
                places[1 : member.plane.start].flat = np.arange(block.start, block.bias_start)


class Stack:
    """The planes of a batch, and the forward pass that fills them."""

    def __init__(self, scratch: Scratch, plan: StackPlan, weights: Array, source: Array) -> None:
        backend, pixels = scratch.backend, source.shape[0]
        self.plan, self._scratch, self._source = plan, scratch, source
        self.planes = backend.matrix(plan.groups[-1].reach + 1, pixels)
        backend.fill(self.planes[:1], 1)
        self.places = backend.to_device(plan.places)
        self.table = backend.matrix(*plan.places.shape)
        scratch.keep_current(partial(backend.gather, weights, self.places, self.table))
        self._mixes = backend.matrix(plan.places.shape[1], pixels)

    def forward(self, out: Array) -> None:
        """Fill the planes, and write them to `out` as an image."""
        backend, planes = self._scratch.backend, self.planes
        backend.copy(self._source.T, planes[1 : self.plan.first_new])
        for group in self.plan.groups:
            filters, mixes = group.filters(self.table), self._mixes[group.cells]
            self._scratch.matmul(filters[: group.known].T, planes[: group.known], mixes)
            for _, footprint, plane, near, cells in group.members:
                operands = mixes[cells], filters[near, cells], planes[near]
                backend.collect(footprint, *operands, planes[plane], rectify=True)
        backend.copy(planes[1:].T, out)


class StackPasses:
    """The derivatives of `Stack.forward`. `source` is None if the weights cannot change it."""

    def __init__(self, scratch: Scratch, stack: Stack, source: Signal | None, count: int) -> None:
        backend, plan = scratch.backend, stack.plan
        self._scratch, self._source = scratch, source
        self._groups, self._places = plan.groups, stack.places
        self._inputs = slice(1, plan.first_new)
        self._first_varying = 1 if source else plan.first_new
        self._planes, self._table = scratch.fixed(stack.planes), scratch.fixed(stack.table)
        pixels = stack.planes.shape[1]
        self._signals = scratch.matrix(*stack.planes.shape)
        self._mixes = scratch.matrix(plan.places.shape[1], pixels)
        self._table_tangent = scratch.matrix(*plan.places.shape)
        self._table_cotangent = scratch.matrix(*plan.places.shape, Precision.FULL)
        self._addend = source and scratch.matrix(*source.array.shape)
        self._nests = _nests(scratch, plan, self._planes, count)
        # Products add to the padding, where an overflow would stay for good.
        scratch.keep_current(partial(backend.fill, self._signals, 0))

    def jvp(self, v: Array, out: Array) -> Array | None:
        backend, matmul = self._scratch.backend, self._scratch.matmul
        planes, tangents = self._planes, self._signals
        backend.gather(v, self._places, self._table_tangent)
        if self._source:
            backend.copy(self._source.array.T, tangents[self._inputs])
        else:
            backend.fill(tangents[self._inputs], 0)
        for group in self._groups:
            filters, mixes = group.filters(self._table), self._mixes[group.cells]
            matmul(group.filters(self._table_tangent).T, planes[: group.reach], mixes)
            if varying := self._varying_before(group):
                matmul(filters[varying].T, tangents[varying], mixes, increment=True)
            for _, footprint, plane, near, cells in group.members:
                operands = mixes[cells], filters[near, cells], tangents[near]
                backend.collect(footprint, *operands, tangents[plane], gate=planes[plane])
        backend.copy(tangents[1:].T, out)
        return None

    def vjp(self, cotangent: Array, out: Array | None) -> None:
        backend, matmul = self._scratch.backend, self._scratch.matmul
        planes, cotangents = self._planes, self._signals
        backend.copy(cotangent.T, cotangents[1:])
        for group in reversed(self._groups):
            filters, mixes = group.filters(self._table), self._mixes[group.cells]
            for _, footprint, plane, near, cells in reversed(group.members):
                operands = mixes[cells], filters[near, cells], cotangents[near]
                backend.spread(footprint, cotangents[plane], *operands, gate=planes[plane])
            if out is not None:
                with backend.branch():
                    matmul(planes[: group.reach], mixes.T, group.filters(self._table_cotangent))
            if varying := self._varying_before(group):
                matmul(filters[varying], mixes, cotangents[varying], increment=True)
            backend.join()  # the next group overwrites the mixes
        if out is None:
            for nest in self._nests:
                nest.sample(cotangents)
        else:
            backend.scatter(self._table_cotangent, self._places, out)
        if self._source:
            self._pass_on(cotangents[self._inputs].T, self._source)

    def layer_ios(self, cotangent: Array) -> list[LayerIO]:
        return [nest.io for nest in self._nests]

    def _varying_before(self, group: Group) -> slice | None:
        first = self._first_varying
        return slice(first, group.known) if group.known > first else None

    def _pass_on(self, cotangent: Array, source: Signal) -> None:
        backend = self._scratch.backend
        if source.claim():
            backend.copy(cotangent, self._addend)
            backend.combine(1, source.array, 1, self._addend, source.array)
        else:
            backend.copy(cotangent, source.array)


class _Nest:
    """The members that have one dilation, and so read the same patches: the later, the more.

    `members` starts with the last.
    """

    def __init__(self, scratch: Scratch, members: list[Member], planes: Array, step: int) -> None:
        self._backend = backend = scratch.backend
        self._planes, self._step = planes, step
        self._chosen = backend.to_device(np.array([m.plane.start for m in members], np.int64))
        last = members[0]
        write = partial(
            backend.sample_footprints, last.footprint, planes[1 : last.plane.start], step
        )
        cotangent = scratch.matrix(len(range(0, planes.shape[1], step)), len(members))
        self.io = NestedLayerIO([Feed(member.block, write) for member in members], cotangent, step)

    def sample(self, cotangents: Array) -> None:
        self._backend.sample_gated(
            cotangents, self._planes, self._chosen, self._step, self.io.cotangent
        )


def _nests(scratch: Scratch, plan: StackPlan, planes: Array, count: int) -> list[_Nest]:
    alike: dict[Footprint, list[Member]] = {}
    for group in plan.groups:
        for member in group.members:
            alike.setdefault(member.footprint, []).insert(0, member)
    step = sampling_step(planes.shape[1], count, _SAMPLED_PATCHES)
    return [_Nest(scratch, members, planes, step) for members in alike.values()]
