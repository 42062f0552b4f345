"""The NumPy forms of the primitives for images. ``cuda_src/image_*.cu`` are their twins."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hessianfree.backend.contract import Array, Backend, Precision
from hessianfree.backend.convolution import Convolution, TiledConvolution
from hessianfree.backend.images import Response, Stencil


class NumpyImages(Backend):
    """The reference for the GPU's kernels."""

    def convolution(
        self, stencil: Stencil, image: Array, channels: int, precision: Precision
    ) -> Convolution:
        return _CellwiseConvolution(self, stencil, image, channels, precision)

    def flatten(self, image: Array, out: Array) -> None:
        count, channels = len(out), image.shape[1]
        out[...] = image.reshape(-1, count, channels).transpose(1, 2, 0).reshape(out.shape)

    def unflatten(self, flat: Array, out: Array, increment: bool = False) -> None:
        image = flat.reshape(len(flat), out.shape[1], -1).transpose(2, 0, 1).reshape(out.shape)
        _store(image, out, increment)

    def take_images(self, flat: Array, indices: Array, out: Array) -> None:
        self.unflatten(flat[indices], out)

    def unfold(self, stencil: Stencil, x: Array, lines: range, out: Array) -> None:
        patches = _patches(stencil, x, lines)
        out.reshape(patches.shape)[...] = patches

    def sample_patches(self, stencil: Stencil, x: Array, step: int, out: Array) -> None:
        patches = _patches(stencil, x, range(stencil.result[0]))
        chosen = np.unravel_index(step * np.arange(len(out)), patches.shape[:3])
        out[...] = patches[chosen].reshape(out.shape)

    def fold(
        self, stencil: Stencil, patches: Array, lines: range, out: Array, increment: bool
    ) -> None:
        by_cell = patches.reshape(-1, stencil.cells, out.shape[1]).swapaxes(0, 1)
        _scatter(stencil, by_cell, lines, out, increment)

    def fold_product(
        self,
        stencil: Stencil,
        cotangent: Array,
        filters: Array,
        lines: range,
        room: Array,
        out: Array,
        increment: bool,
    ) -> None:
        """`fold` of ``cotangent @ filters.T``, a cell at a time. `room` is as large as that."""
        product = room.reshape(stencil.cells, len(room), -1)[0]
        cells = filters.reshape(stencil.cells, out.shape[1], -1)
        by_cell = (np.matmul(cotangent, cell.T, out=product) for cell in cells)
        _scatter(stencil, by_cell, lines, out, increment)

    def max_pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        cells = _cells_of(stencil, x, -np.inf)
        out[...] = functools.reduce(np.maximum, cells).reshape(out.shape)
        if choices is not None:
            for index, cell in reversed(list(enumerate(cells))):
                np.putmask(choices, cell == out.reshape(cell.shape), index)

    def pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        out.fill(0)
        for cell, share in zip(_cells_of(stencil, x), _shares(stencil, choices), strict=True):
            out += cell.reshape(out.shape) * share

    def unpool(
        self, stencil: Stencil, x: Array, choices: Array, out: Array, increment: bool
    ) -> None:
        by_cell = (x * share for share in _shares(stencil, choices))
        _scatter(stencil, by_cell, range(stencil.result[0]), out, increment)

    def normalize(
        self, response: Response, x: Array, derivatives: Sequence[Array] | None, out: Array
    ) -> None:
        weight = response.alpha / response.n
        bases = response.k + weight * _band_sums(x * x, response.band)
        gains = bases**-response.beta
        np.multiply(x, gains, out=out)
        if derivatives is not None:
            derivatives[0][...] = gains
            derivatives[1][...] = -2 * response.beta * weight * out / bases

    def band_product(
        self,
        band: tuple[int, ...],
        diagonal: Array,
        left: Array,
        right: Array,
        v: Array,
        out: Array,
        increment: bool = False,
    ) -> None:
        _store(diagonal * v + left * _band_sums(right * v, band), out, increment)

    def dropout_mask(self, p: float, key: int, draw: Array, indices: Array, out: Array) -> None:
        of_example = _mixed(_mixed(np.uint64(key), draw), indices)
        places = np.arange(out.size // len(indices)).reshape(-1, 1, out.shape[1])
        survives = _mixed(of_example[:, None], places) >> 32 >= int(p * 2**32)
        out[...] = survives.reshape(out.shape) / (1 - p)


class _CellwiseConvolution(TiledConvolution):
    """With few channels, folding whole patches would take longer than all the products."""

    _backend: NumpyImages

    def transpose(self, cotangent: Array, filters: Array, increment: bool = False) -> None:
        for lines, rows, tile in self._tiles():
            adds = increment or rows.start > 0
            self._backend.fold_product(
                self._stencil, cotangent[rows], filters, lines, tile, self._image, adds
            )


def _store(result: np.ndarray, out: np.ndarray, increment: bool) -> None:
    out[...] = out + result if increment else result


def _under(stencil: Stencil, image: np.ndarray, lines: range) -> tuple[np.ndarray, list[Any]]:
    """A view of the pixels that some lines of windows reach over, and the padding on each axis."""
    under = stencil.lines_under(lines)
    real = stencil.without_padding(under)
    above = min(max(real.start - under.start, 0), len(under))
    edges = [(above, len(under) - len(real) - above), (stencil.padding[1],) * 2, (0, 0), (0, 0)]
    return image.reshape(*stencil.image, -1, image.shape[1])[real.start : real.stop], edges


def _padded(stencil: Stencil, image: np.ndarray, lines: range, value: float = 0) -> np.ndarray:
    part, edges = _under(stencil, image, lines)
    return np.pad(part, edges, constant_values=value) if np.any(edges) else part


def _patches(stencil: Stencil, image: np.ndarray, lines: range) -> np.ndarray:
    """A view by line, window, example, cell down, cell across, and channel."""
    padded = _padded(stencil, image, lines)
    windows = np.lib.stride_tricks.sliding_window_view(padded, stencil.span, axis=(0, 1))
    (down, across), (apart_y, apart_x) = stencil.stride, stencil.dilation
    return np.moveaxis(windows[::down, ::across, ..., ::apart_y, ::apart_x], 3, -1)


def _cells(stencil: Stencil, padded: np.ndarray, lines: int) -> list[np.ndarray]:
    """For each cell, a view of what all the windows have there."""
    (down, across), (apart_y, apart_x) = stencil.stride, stencil.dilation
    return [
        padded[y * apart_y :: down, x * apart_x :: across][:lines, : stencil.result[1]]
        for y, x in np.ndindex(stencil.size)
    ]


def _cells_of(stencil: Stencil, image: np.ndarray, padding: float = 0) -> list[np.ndarray]:
    lines = stencil.result[0]
    return _cells(stencil, _padded(stencil, image, range(lines), padding), lines)


def _scatter(
    stencil: Stencil, by_cell: Iterable[np.ndarray], lines: range, out: np.ndarray, increment: bool
) -> None:
    """Add the windows' values for each cell to the pixels under them."""
    if not increment:
        out.fill(0)
    (part, edges), padded = _under(stencil, out, lines), _padded(stencil, out, lines)
    for cell, values in zip(_cells(stencil, padded, len(lines)), by_cell, strict=True):
        cell += values.reshape(cell.shape)
    if np.any(edges):
        part[...] = padded[edges[0][0] :, edges[1][0] :][: len(part), : part.shape[1]]


def _shares(stencil: Stencil, choices: np.ndarray | None) -> Iterator[np.ndarray | float]:
    """For each cell, its factor in a pooled value."""
    return (1 / stencil.cells if choices is None else choices == i for i in range(stencil.cells))


def _band_sums(x: np.ndarray, band: tuple[int, ...]) -> np.ndarray:
    size = x.shape[1]
    return (
        x @ (np.tri(size, k=band[1], dtype=x.dtype) - np.tri(size, k=-band[0] - 1, dtype=x.dtype)).T
    )


def _mixed(key: Array, numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, of a key and the next number."""
    bits = key + (numbers.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
