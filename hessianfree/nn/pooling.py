"""Pooling, which sums up each window of each channel."""

from typing import Any

from hessianfree.backend import Backend
from hessianfree.backend.images import Stencil, pooling_window
from hessianfree.nn.layer import Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape, shown, slid
from hessianfree.nn.state import State
from hessianfree.nn.weightless import LinearMap, Weightless


class _Pool(Weightless):
    keeps_units = True
    _arguments = "size", "stride", "padding"

    def __init__(self, size: Any, stride: Any = None, padding: Any = 0) -> None:
        super().__init__()
        self.size, self.stride, self.padding = pooling_window(size, stride, padding)

    def shape_from(self, source: Shape) -> Shape:
        return Shape(source.width, slid(self._stencil(source), source))

    def jacobian(self, scratch: Scratch, wiring: Wiring, state: State) -> LinearMap:
        backend, stencil = scratch.backend, self._stencil(wiring.links[0].shape)
        return LinearMap(
            lambda v, out: backend.pool(stencil, v, state.work, out),
            lambda u, out, increment: backend.unpool(stencil, u, state.work, out, increment),
        )

    def _stencil(self, source: Shape) -> Stencil:
        return Stencil(source.image, self.size, self.stride, self.padding)

    def __repr__(self) -> str:
        options = shown(stride=(self.stride, self.size), padding=(self.padding, 0))
        return f"{type(self).__name__}({shown(self.size)}{options})"


class MaxPool(_Pool):
    """The largest value in each window. The first cell wins a tie, and padding never wins.

    Parameters
    ----------
    size : int or (int, int)
        Of a window: one number, or a pair (down, across).
    stride : int or (int, int), optional
        By default, `size`.
    padding : int or (int, int)
    """

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        if state.differentiate:
            state.work = scratch.backend.matrix(*state.output.shape)

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        (link,) = wiring.links
        backend.max_pool(self._stencil(link.shape), link.source, state.work, state.logits)


class AvgPool(_Pool):
    """The mean of each window, in which padding counts as zeros.

    Parameters
    ----------
    size : int or (int, int)
        Of a window: one number, or a pair (down, across).
    stride : int or (int, int), optional
        By default, `size`.
    padding : int or (int, int)
    """

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> None:
        (link,) = wiring.links
        backend.pool(self._stencil(link.shape), link.source, None, state.logits)
