"""The NumPy forms of the primitives for images. ``cuda_src/image_*.cu`` are their twins."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hessianfree.backend.contract import Array, Backend, Precision
from hessianfree.backend.convolution import Convolution
from hessianfree.backend.cpu_blocks import by_rows
from hessianfree.backend.cpu_convolution import CpuConvolution
from hessianfree.backend.cpu_windows import Region, bands, by_pixel, scatter
from hessianfree.backend.images import Response, Stencil


class NumpyImages(Backend):
    """The reference for the GPU's kernels."""

    def convolution(
        self, stencil: Stencil, image: Array, channels: int, precision: Precision
    ) -> Convolution:
        return CpuConvolution(self, stencil, image, channels)

    def flatten(self, image: Array, out: Array) -> None:
        planes = image.reshape(-1, len(out), image.shape[1]).transpose(1, 2, 0)
        _store(planes, out.reshape(planes.shape), False)

    def unflatten(self, flat: Array, out: Array, increment: bool = False) -> None:
        planes = out.reshape(-1, len(flat), out.shape[1]).transpose(1, 2, 0)
        _store(flat.reshape(planes.shape), planes, increment)

    def take_images(self, flat: Array, indices: Array, out: Array) -> None:
        self.unflatten(flat[indices], out)

    def unfold(self, stencil: Stencil, x: Array, lines: range, out: Array) -> None:
        patches = _patches(stencil, x)[lines.start : lines.stop]
        out.reshape(patches.shape)[...] = patches

    def sample_patches(self, stencil: Stencil, x: Array, step: int, out: Array) -> None:
        patches = _patches(stencil, x)
        chosen = np.unravel_index(step * np.arange(len(out)), patches.shape[:3])
        out[...] = patches[chosen].reshape(out.shape)

    def fold(
        self, stencil: Stencil, patches: Array, lines: range, out: Array, increment: bool
    ) -> None:
        by_cell = patches.reshape(len(lines), stencil.result[1], -1, stencil.cells, out.shape[1])

        def values(cell: int, windows: Region) -> np.ndarray:
            down, across = windows
            return by_cell[down.start - lines.start : down.stop - lines.start, across, :, cell]

        scatter(stencil, values, by_pixel(out, stencil.image), increment, lines)

    def max_pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        image, pooled = by_pixel(x, stencil.image), by_pixel(out, stencil.result)
        chosen = None if choices is None else by_pixel(choices, stencil.result)
        for lines, cells in bands(stencil, pooled):
            pooled[lines] = -np.inf
            for _, windows, pixels in cells:
                np.maximum(pooled[windows], image[pixels], out=pooled[windows])
            if chosen is not None:
                for cell, windows, pixels in reversed(cells):  # the first of equals wins
                    winners = chosen[windows]
                    winners += (cell - winners) * (image[pixels] == pooled[windows])

    def pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        image, pooled = by_pixel(x, stencil.image), by_pixel(out, stencil.result)
        share = _shares(stencil, choices)
        for lines, cells in bands(stencil, pooled):
            pooled[lines] = 0
            for cell, windows, pixels in cells:
                total = pooled[windows]
                total += image[pixels] * share(cell, windows)

    def unpool(
        self, stencil: Stencil, x: Array, choices: Array, out: Array, increment: bool
    ) -> None:
        pooled, share = by_pixel(x, stencil.result), _shares(stencil, choices)

        def values(cell: int, windows: Region) -> np.ndarray:
            return pooled[windows] * share(cell, windows)

        scatter(stencil, values, by_pixel(out, stencil.image), increment)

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


@by_rows
def _store(result: np.ndarray, out: np.ndarray, increment: bool) -> None:
    out[...] = out + result if increment else result


def _patches(stencil: Stencil, image: np.ndarray) -> np.ndarray:
    """A view by line, window, example, cell down, cell across, and channel."""
    edges = [(edge, edge) for edge in (*stencil.padding, 0, 0)]
    padded = np.pad(by_pixel(image, stencil.image), edges)
    windows = np.lib.stride_tricks.sliding_window_view(padded, stencil.span, axis=(0, 1))
    (down, across), (apart_y, apart_x) = stencil.stride, stencil.dilation
    return np.moveaxis(windows[::down, ::across, ..., ::apart_y, ::apart_x], 3, -1)


def _shares(stencil: Stencil, choices: Array) -> Callable[[int, Region], Any]:
    """A function for a cell's factor in the pooled values of some windows."""
    if choices is None:
        return lambda cell, windows: 1 / stencil.cells
    chosen = by_pixel(choices, stencil.result)
    return lambda cell, windows: chosen[windows] == cell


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
