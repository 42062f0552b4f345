"""The convolutional layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.convolution import Convolution
from hessianfree.backend.images import Stencil, sliding
from hessianfree.nn.activation import fused_formula
from hessianfree.nn.affine import AffinePasses, affine
from hessianfree.nn.jacobians import Diagonal
from hessianfree.nn.layer import Fit, Link, Wiring
from hessianfree.nn.layer_io import Feed, LayerIO, sampling_step
from hessianfree.nn.parameters import Block, Form
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape, shown, slid
from hessianfree.nn.staged import DrivePasses, Staged
from hessianfree.nn.state import State
from hessianfree.nonlinearities import Nonlinearity
from hessianfree.support import validation


class Conv(Staged):
    """A convolution. As in PyTorch, it correlates: the filters are not flipped.

    A side becomes ``(side + 2 * padding - span) // stride + 1``, where `span` is that of the
    dilated filter. Several sources are added up.

    Parameters
    ----------
    channels : int
        The number of filters.
    size : int or (int, int)
        Of a filter. Like the last three, it is one number or a pair (down, across).
    activation : str or Nonlinearity
        It acts on the channels of each pixel.
    stride : int or (int, int)
    padding : int or (int, int)
        The zeros on each side.
    dilation : int or (int, int)
        The distance between a filter's cells.
    """

    takes_images = True
    _arguments = "channels", "size", "activation", "stride", "padding", "dilation"

    def __init__(
        self,
        channels: int,
        size: Any,
        activation: Nonlinearity | str = "linear",
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
    ) -> None:
        self.channels = validation.whole_number("channels", channels, 1)
        super().__init__(self.channels, activation)
        self.size, self.stride, self.padding, self.dilation = sliding(
            size, stride, padding, dilation
        )

    def fit(self, sources: Sequence[Shape]) -> Fit:
        images = {slid(self._stencil(source), source) for source in sources}
        if len(images) != 1:
            given = " and ".join(map(str, sources)) or "no source"
            raise ValueError(f"must make images of one size of its sources, and has {given}")
        cells = self.size[0] * self.size[1]
        links = [[Form(cells * source.width, self.channels)] for source in sources]
        return Fit(Shape(self.channels, images.pop()), links)

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return np.arange(block.rows) % source.width

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        if not self._is_dense:
            state.work = [
                _convolution(scratch, self._stencil(link.shape), link, link.source)
                for link in wiring.links
            ]

    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        f = fused_formula(self.activation, state)
        if f is None or self._is_dense or len(wiring.links) > 1:
            super().forward(backend, wiring, state, steps)
            return
        (source,), block, weights = state.work, wiring.links[0].block, wiring.weights
        derivative = state.jacobian.entries if isinstance(state.jacobian, Diagonal) else None
        source.refresh()
        backend.convolve_and_activate(
            source, block.matrix(weights), f, block.bias(weights), state.output, derivative
        )

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
        if self._is_dense:
            return affine(backend, wiring, state, rows)
        for source in state.work:
            source.refresh()
        return _add_up(backend, wiring.links, state.work, wiring.weights, state.logits)

    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        if self._is_dense:
            return AffinePasses(scratch, wiring, state)
        stencils = [self._stencil(link.shape) for link in wiring.links]
        return _ConvPasses(scratch, wiring, state, stencils)

    @property
    def _is_dense(self) -> bool:
        """Whether an image is its own patches."""
        return self.size == self.stride == (1, 1) and self.padding == (0, 0)

    def _stencil(self, source: Shape) -> Stencil:
        return Stencil(source.image, self.size, self.stride, self.padding, self.dilation)

    def __repr__(self) -> str:
        options = shown(
            stride=(self.stride, 1), padding=(self.padding, 0), dilation=(self.dilation, 1)
        )
        return f"Conv({self.channels}, {shown(self.size)}, {self.activation!r}{options})"


def _convolution(scratch: Scratch, stencil: Stencil, link: Link, image: Array) -> Convolution:
    return scratch.backend.convolution(stencil, image, link.block.cols, scratch.precision)


def _add_up(
    backend: Backend,
    links: Sequence[Link],
    sources: Sequence[Convolution],
    vector: Array,
    out: Array,
) -> Array:
    """Write the sum for filters laid out like W, and return the bias that has yet to be added."""
    for index, (link, source) in enumerate(zip(links, sources, strict=True)):
        source.apply(link.block.matrix(vector), out, increment=index > 0)
        if index:
            backend.iadd(out, link.block.bias(vector))
    return links[0].block.bias(vector)


class _ConvPasses:
    def __init__(
        self, scratch: Scratch, wiring: Wiring, state: State, stencils: Sequence[Stencil]
    ) -> None:
        self._backend, self._links, self._stencils = scratch.backend, wiring.links, stencils
        pairs = list(zip(wiring.links, stencils, strict=True))
        self._sources = [
            _convolution(scratch, stencil, link, link.source) for link, stencil in pairs
        ]
        for source in self._sources:
            scratch.keep_current(source.refresh)
        self._varying = [
            (
                link.signal,
                _convolution(scratch, stencil, link, link.signal.array),
                link.block.matrix(wiring.weights),
            )
            for link, stencil in pairs
            if link.signal is not None
        ]
        self._step = sampling_step(state.output.shape[0], state.count)
        sampled = len(range(0, state.output.shape[0], self._step))
        self._feeds = [
            Feed(link.block, scratch.matrix(sampled, link.block.rows)) for link in wiring.links
        ]

    def jvp(self, v: Array, out: Array) -> Array:
        bias = _add_up(self._backend, self._links, self._sources, v, out)
        for _, tangent, filters in self._varying:
            tangent.refresh()
            tangent.apply(filters, out, increment=True)
        return bias

    def vjp(self, cotangent: Array, out: Array | None) -> None:
        backend = self._backend
        for index, link in enumerate(self._links):
            with backend.branch():
                if out is None:
                    sample = self._feeds[index].source
                    backend.sample_patches(self._stencils[index], link.source, self._step, sample)
                else:
                    self._sources[index].gradient(cotangent, link.block.whole(out))
        for signal, tangent, filters in self._varying:
            tangent.transpose(cotangent, filters, signal.claim())

    def layer_ios(self, cotangent: Array) -> list[LayerIO]:
        return [LayerIO(self._feeds, cotangent[:: self._step], self._step)]
