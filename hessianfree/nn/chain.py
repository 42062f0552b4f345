"""Plain dense layers in a row, whose derivatives a backend may pass through as one.

Upward, each layer's tangent is ``derivative * (source @ V + b + tangent below @ W)``. Downward, its
cotangent times `derivative` goes on through ``W.T``, and ``source.T`` times it is its gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hessianfree.backend import Array, ChainLink
from hessianfree.nn.activation import jacobian_of
from hessianfree.nn.dense import Dense
from hessianfree.nn.layer import Layer, Link, Signals, Wiring
from hessianfree.nn.layer_io import Feed, LayerIO
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


class Member(NamedTuple):
    """A layer that can be in a chain."""

    link: Link
    derivative: Array | None
    signal: Array


def is_plain_dense(layer: Layer, sources: Sequence[int]) -> bool:
    """Whether a layer is one matrix, one bias, and a nonlinearity without a state."""
    return type(layer) is Dense and len(sources) == 1 and not layer.remembers


def as_member(scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> Member | None:
    """A plain dense layer as a member of a chain; None if it should have passes of its own."""
    (link,) = wiring.links
    if not scratch.backend.can_chain(link.source.shape, link.block.cols, scratch.precision):
        return None
    if signals.logits:
        return None if signals.output else Member(link, None, signals.logits.array)
    assert signals.output
    diagonals = jacobian_of(state).diagonals()
    return diagonals and Member(link, diagonals.into, signals.output.array)


class ChainPasses:
    """The passes of layers that each feed only the next, and whose weights follow one another."""

    def __init__(self, scratch: Scratch, weights: Array, members: Sequence[Member]) -> None:
        self._members = members
        self._below = below = members[0].link.signal
        links = [ChainLink(link.block.start, link.source, *rest) for link, *rest in members]
        self.chain = scratch.backend.chain(links, weights, below and below.array, scratch)

    def jvp(self, v: Array) -> None:
        self.chain.jvp()

    def vjp(self, out: Array | None) -> None:
        self.chain.vjp(out, increment=bool(self._below and self._below.claim()))

    def layer_ios(self) -> list[LayerIO]:
        return [
            LayerIO([Feed(link.block, link.source)], signal) for link, _, signal in self._members
        ]
