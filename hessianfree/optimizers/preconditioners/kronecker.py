"""A Kronecker product for each layer (Martens and Grosse 2015).

A layer's block of G is a sum over rows of ``a aᵀ ⊗ d dᵀ``, where a is the row's sources and d a
cotangent drawn from the loss's curvature. It is approximated by ``A ⊗ S / trace(S)``, where
``A = Σ |d|² a aᵀ`` and ``S = Σ d dᵀ``. Weighting A so keeps the trace, and leaves out the rows
that no loss reaches: padding, and steps without targets.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.taps import Tap, nested_parts, places
from hessianfree.objective import Objective
from hessianfree.objective.root import CurvatureRoot
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.optimizers.preconditioners.untapped import Untapped
from hessianfree.support.cache import RecentlyUsed

#: A wider factor keeps only blocks along its diagonal, so that memory is linear in the width.
LARGEST_SIDE = 1280
# A sample's weight in the averages halves with each so many later rows, within bounds per sample.
# Inverses that serve several updates are worth a steadier estimate.
_HALF_LIFE, _STEADY_HALF_LIFE = 2000, 4000
_LEAST_DECAY, _MOST_DECAY = 0.2, 0.95
# A factor's damping is at least this share of its mean diagonal: the estimate is no better.
_LEAST_SHIFT = 1e-3
# Rounding moves each entry of a factor by up to this many roundings of its diagonal.
_MARGIN_ROUNDINGS = 64
# The curvature changes fastest at the start, so the period grows by one with each so many updates.
_RAMP = 8


class Kronecker(Preconditioner):
    """Running averages of the factors, and their damped inverses."""

    def __init__(self, backend: Backend, size: int) -> None:
        super().__init__(backend, size)
        self._layers: dict[tuple[Block, ...], _Layer] = {}
        self._precision = Precision.FULL
        self._samplers: RecentlyUsed[Callable[[], None]] = RecentlyUsed(2)
        self._numbers = backend.vector(3, np.float64)
        self._weight = 0.0  # of all the samples in the averages
        self._updates = 0  # since the averages began
        self._age = 0  # of the inverses, in updates
        self._is_inverting = False
        self._untapped: Untapped | None = None
        self._others: Array = None  # scales those
        self._invert: Callable[[], None]
        self._publish: Callable[[], None]

    def fit(self, point: Point, shift: float) -> None:
        if not self._weight or (point.period == 1 and point.is_typical):
            self._finish_inverting()
            self._sample(point)
            self._start_inverting(point, shift)
            self._finish_inverting()
        self._precision = Precision.FULL if point.precision is Precision.FULL else Precision.TF32

    def dry_run(self, objective: Objective, precision: Precision, residuals: int) -> object:
        super().dry_run(objective, precision, residuals)
        samplers, self._samplers = self._samplers, RecentlyUsed(2)
        return samplers

    def look_ahead(self, point: Point, shift: float, succeeded: bool) -> None:
        self._updates += 1
        self._age += 1
        if point.period == 1:
            return
        self._finish_inverting()
        due = self._age >= min(point.period, 1 + self._updates // _RAMP) or not succeeded
        is_scarce = point.objective.count * point.worth * point.period <= _STEADY_HALF_LIFE / 2
        if due or is_scarce:
            self._sample(point)
        if due:
            self._start_inverting(point, shift)
            if not succeeded or self._updates < _RAMP:
                self._finish_inverting()

    def apply(self, residual: Array, out: Array) -> None:
        backend = self.backend
        if self._others is not None:
            backend.multiply(residual, self._others, out)
        for layer in self._layers.values():
            with backend.branch():
                layer.apply(residual, out, self._precision)
        backend.join()

    def recording_key(self) -> Hashable:
        return self._invert, self._precision

    def state_dict(self) -> dict[str, Any]:
        if not self._layers:
            return {}
        if self._is_inverting:
            self.backend.await_background()
        nested = [i for i, layer in enumerate(self._layers.values()) if isinstance(layer, _Nest)]
        return {
            "blocks": [[list(block) for block in blocks] for blocks in self._layers],
            "counts": [self._weight, self._updates, self._age, self._is_inverting],
            "arrays": [self.backend.download(array) for array in self._lasting_arrays()],
        } | ({"nested": nested} if nested else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            layout = [tuple(Block(*b) for b in blocks) for blocks in state["blocks"]]
            self._allocate(layout, state.get("nested", []))
            self._weight, self._updates, self._age, self._is_inverting = state["counts"]
            for values, array in zip(state["arrays"], self._lasting_arrays(), strict=True):
                self.backend.upload(values, array)

    def _lasting_arrays(self) -> list[Array]:
        factors = [factor for layer in self._layers.values() for factor in layer.factors]
        arrays = [array for factor in factors for array in (factor.sum, factor.root)]
        arrays += [factor.next_root for factor in factors if self._is_inverting]
        return arrays if self._others is None else [*arrays, self._others]

    def _sample(self, point: Point) -> None:
        objective = point.objective
        for index, piece in enumerate(objective.pieces()):
            root = piece.root(point.precision)
            layout = [tap.blocks for tap in root.taps]
            if layout != list(self._layers) or not self._layers:
                nested = [i for i, tap in enumerate(root.taps) if tap.is_nested]
                self._allocate(layout, nested)
            if index == 0:
                half_life = _HALF_LIFE if point.period == 1 else _STEADY_HALF_LIFE
                rows = objective.count * root.steps * point.worth
                decay = min(max(0.5 ** (rows / half_life), _LEAST_DECAY), _MOST_DECAY)
            # Of all the processes' pieces, the first alone carries the earlier samples.
            kept = 1.0 if index else 0.0 if any(piece.place) else decay
            if objective.is_split:  # so that one sampler serves all the pieces that share a root
                _fade(self._layers, kept)
                kept = 1.0
            root.draw(point.number, *piece.place)
            self._samplers.get((root, kept), partial(self._new_sampler, root, kept))()
        for layer in self._layers.values():
            for factor in layer.factors:
                objective.all_reduce(factor.sum)
        self._weight = decay * self._weight + 1

    def _new_sampler(self, root: CurvatureRoot, kept: float) -> Callable[[], None]:
        scratch = Scratch(self.backend, root.precision)
        return self.backend.record(partial(_sample, root, self._layers, kept, scratch))

    def _allocate(self, layout: list[tuple[Block, ...]], nested: list[int]) -> None:
        backend = self.backend
        self._layers = {
            blocks: (_Nest if index in nested else _Layer)(backend, blocks)
            for index, blocks in enumerate(layout)
        }
        tapped, self._untapped, self._others = [*chain(*layout)], None, None
        if sum(block.stop - block.start for block in tapped) < self.size:
            self._untapped = Untapped(backend, self.size, tapped)
            self._others = backend.vector(self.size)
        layers = list(self._layers.values())
        self._invert = backend.record_in_background(
            partial(_invert, backend, layers, self._numbers)
        )
        self._publish = backend.record(partial(_publish, layers))
        self._samplers = RecentlyUsed(2)
        self._weight = 0.0

    def _start_inverting(self, point: Point, shift: float) -> None:
        shift += point.ridge.typical if point.ridge else 0
        self.backend.upload(np.array([self._weight, shift, _LEAST_SHIFT]), self._numbers)
        if self._untapped is not None:
            self.backend.fill(self._others, 1 / (shift + self._untapped.curvature(point)))
        self._invert()
        self._is_inverting, self._age = True, 0

    def _finish_inverting(self) -> None:
        if self._is_inverting:
            self.backend.await_background()
            self._publish()
            self._is_inverting = False


class _Factor:
    """A covariance, as a stack of diagonal blocks, and X with XᵀX its damped inverse."""

    def __init__(self, backend: Backend, size: int) -> None:
        side = math.ceil(size / math.ceil(size / LARGEST_SIDE))
        self.backend = backend
        self.spans = [slice(start, min(start + side, size)) for start in range(0, size, side)]
        self.sum, self.damped, self.next_root, self.root = (
            backend.matrix(size, side) for _ in range(4)
        )

    def squares(self, stack: Array) -> list[tuple[slice, Array]]:
        return [(span, stack[span, : span.stop - span.start]) for span in self.spans]

    def add(self, rows: Array, precision: Precision) -> None:
        for span, square in self.squares(self.sum):
            self.backend.matmul(rows[:, span].T, rows[:, span], square, True, precision)

    def invert(self, numbers: Array) -> None:
        backend = self.backend
        margin = _MARGIN_ROUNDINGS * float(np.finfo(backend.dtype).eps)
        backend.damp(self.sum, numbers, margin, self.damped)
        pairs = zip(self.squares(self.damped), self.squares(self.next_root), strict=True)
        for (_, damped), (_, root) in pairs:
            backend.inverse_root(damped, root)


class _Layer:
    """The two factors of one tap."""

    def __init__(self, backend: Backend, blocks: tuple[Block, ...]) -> None:
        self.backend = backend
        self._places = places(blocks)
        shape = self._shape(blocks)
        self.factors = self.sources, self.cotangents = [_Factor(backend, side) for side in shape]
        self.numbers = backend.vector(4, np.float64)
        self._matrix, self._spare = backend.matrix(*shape), backend.matrix(*shape)

    def _shape(self, blocks: tuple[Block, ...]) -> tuple[int, int]:
        return sum(block.height for block in blocks), blocks[0].cols

    def add(self, tap: Tap, sources: Array, precision: Precision) -> None:
        tap.write_sources(self.backend, sources)
        self.backend.weigh_rows(sources, tap.cotangent)
        if tap.stands_for > 1:  # the other factor's scale cancels
            self.backend.combine(math.sqrt(tap.stands_for), sources, 0, sources, sources)
        self.sources.add(sources, precision)
        self.cotangents.add(tap.cotangent, precision)

    def apply(self, residual: Array, out: Array, precision: Precision) -> None:
        """``A⁻¹ residual S⁻¹``, through the roots: rounded, their product is still positive."""
        backend, matrix, spare = self.backend, self._matrix, self._spare
        for block, span in self._places:
            backend.copy(block.whole(residual), matrix[span])
        for span, root in self.sources.squares(self.sources.root):
            backend.matmul(root, matrix[span], spare[span], False, precision)
            backend.matmul(root.T, spare[span], matrix[span], False, precision)
        for span, root in self.cotangents.squares(self.cotangents.root):
            backend.matmul(matrix[:, span], root.T, spare[:, span], False, precision)
            backend.matmul(spare[:, span], root, matrix[:, span], False, precision)
        for block, span in self._places:
            backend.copy(matrix[span], block.whole(out))


class _Nest(_Layer):
    """The factors of a `NestedTap`, whose weights fill a staircase in the corner of the matrix.

    The roots are triangular, so what they make of the staircase depends on nothing outside it. Cut
    off there, they are exactly the roots for the weights that exist.
    """

    def __init__(self, backend: Backend, blocks: tuple[Block, ...]) -> None:
        super().__init__(backend, blocks)
        where = np.full(self._matrix.shape, -1, np.int64)
        for block, sources, units in nested_parts(blocks):
            where[sources, units] = np.arange(block.start, block.stop)[:, None]
        self._where = backend.to_device(where)
        self._exists = backend.to_device((where >= 0).astype(backend.dtype))

    def _shape(self, blocks: tuple[Block, ...]) -> tuple[int, int]:
        return blocks[0].height, len(blocks)

    def apply(self, residual: Array, out: Array, precision: Precision) -> None:
        backend, matrix, spare = self.backend, self._matrix, self._spare

        def multiply(transposed: bool) -> None:
            for span, root in self.sources.squares(self.sources.root):
                left = root.T if transposed else root
                backend.matmul(left, matrix[span], spare[span], False, precision)
            for span, root in self.cotangents.squares(self.cotangents.root):
                right = root if transposed else root.T
                backend.matmul(spare[:, span], right, matrix[:, span], False, precision)

        backend.gather(residual, self._where, matrix)
        multiply(transposed=False)
        backend.multiply(matrix, self._exists, matrix)
        multiply(transposed=True)
        backend.scatter(matrix, self._where, out)


def _sample(
    root: CurvatureRoot, layers: dict[tuple[Block, ...], _Layer], decay: float, scratch: Scratch
) -> None:
    backend = root.backend

    def add(taps: list[Tap]) -> None:
        scratch.rewind()
        # Allocated here, because memory is cleared on the lane that allocates it.
        buffers = [scratch.matrix(*tap.sources_shape) for tap in taps]
        for tap, sources in zip(taps, buffers, strict=True):
            with backend.branch():
                layers[tap.blocks].add(tap, sources, root.precision)
        backend.join()

    _fade(layers, decay)
    root.sweep_sample(add)


def _fade(layers: dict[tuple[Block, ...], _Layer], decay: float) -> None:
    if decay != 1:
        for layer in layers.values():
            for factor in layer.factors:
                layer.backend.combine(decay, factor.sum, 0, factor.sum, factor.sum)


def _invert(backend: Backend, layers: list[_Layer], numbers: Array) -> None:
    for layer in layers:
        backend.balance(layer.sources.sum, layer.cotangents.sum, numbers, layer.numbers)
    jobs = [
        (factor, layer.numbers[2 * index : 2 * index + 2])
        for layer in layers
        for index, factor in enumerate(layer.factors)
    ]
    for factor, shifts in sorted(jobs, key=lambda job: -job[0].sum.shape[0]):
        with backend.branch():
            factor.invert(shifts)
    backend.join()


def _publish(layers: list[_Layer]) -> None:
    for layer in layers:
        for factor in layer.factors:
            layer.backend.copy(factor.next_root, factor.root)
