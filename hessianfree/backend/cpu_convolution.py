"""Convolution on the CPU."""

import math

import numpy as np

from hessianfree.backend import cpu_tuning
from hessianfree.backend.contract import Array, Backend
from hessianfree.backend.cpu_patches import Patches
from hessianfree.backend.cpu_windows import Region, by_pixel, scatter
from hessianfree.backend.images import Stencil


class CpuConvolution:
    """A `Convolution`, whose oracle is `TiledConvolution`."""

    def __init__(self, backend: Backend, stencil: Stencil, image: Array, channels: int) -> None:
        self._backend, self._stencil, self._image = backend, stencil, image
        count = stencil.count_in(image)
        self._patches = Patches(backend, stencil, count, image.shape[1], may_keep=True)
        gathered = math.prod(stencil.image) * channels
        self._waste = gathered / (math.prod(stencil.result) * image.shape[1])
        mirrored = self._waste <= cpu_tuning.CONVOLUTION.threaded_waste and _mirrored(stencil)
        self._of_cotangent = Patches(backend, mirrored, count, channels) if mirrored else None

    def refresh(self) -> None:
        self._patches.take_in(self._image)

    def apply(self, filters: Array, out: Array, increment: bool = False) -> None:
        self._patches.multiply(filters, out, increment)

    def gradient(self, cotangent: Array, out: Array) -> None:
        self._patches.gradient(cotangent, out[:-1])
        self._backend.sum_cols(cotangent, out[-1])

    def transpose(self, cotangent: Array, filters: Array, increment: bool = False) -> None:
        stencil, image, patches = self._stencil, self._image, self._of_cotangent
        cells = filters.reshape(stencil.cells, image.shape[1], -1).swapaxes(1, 2)

        def values(cell: int, windows: Region) -> np.ndarray:
            lines = cotangent.reshape(*stencil.result, -1, cotangent.shape[1])[windows]
            return lines.reshape(len(lines), -1, cotangent.shape[1]) @ cells[cell]

        if patches and (self._waste <= cpu_tuning.CONVOLUTION.waste or patches.uses_threads()):
            patches.take_in(cotangent)
            patches.multiply(cells[::-1].reshape(-1, image.shape[1]), image, increment)
        else:
            scatter(stencil, values, by_pixel(image, stencil.image), increment)


def _mirrored(stencil: Stencil) -> Stencil | None:
    """The stencil whose convolution, with flipped filters, is the transpose; if there is one."""
    down, across = (stencil.span[axis] - 1 - stencil.padding[axis] for axis in range(2))
    if stencil.stride != (1, 1) or min(down, across) < 0:
        return None
    return stencil._replace(image=stencil.result, padding=(down, across))
