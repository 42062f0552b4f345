"""Moving values between windows and the pixels under them, a cell at a time, in bands of lines.

Images here have the axes (line, pixel, example, channel). Padding is never stored: a cell leaves
out the windows that have it there.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from hessianfree.backend import cpu_threads
from hessianfree.backend.cpu_blocks import blocks
from hessianfree.backend.cpu_ufuncs import PATIENCE, Threaded
from hessianfree.backend.images import Stencil

Region: TypeAlias = tuple[slice, ...]


class Cell(NamedTuple):
    """A cell's number, some windows, and the pixels that they have in that cell."""

    number: int
    windows: Region
    pixels: Region


def by_pixel(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """A view of a matrix that holds an image. If it is large, its ufuncs use the threads."""
    view = image.reshape(*size, -1, image.shape[1])
    return view.view(Threaded) if PATIENCE.threads_for(image.size) > 1 else view


def bands(stencil: Stencil, pooled: np.ndarray) -> Iterator[tuple[slice, list[Cell]]]:
    """Each band of lines of an image with a pixel for each window, and its cells."""
    for lines in _bands(pooled):
        yield lines, _cells(stencil, range(len(pooled))[lines], range(stencil.image[0]))


def scatter(
    stencil: Stencil,
    values: Callable[[int, Region], np.ndarray],
    image: np.ndarray,
    increment: bool,
    windows: range | None = None,
) -> None:
    """Sum in each pixel the ``values(cell, windows)`` of all lines of windows, or of some."""
    for lines in _bands(image, math.prod(stencil.stride)):
        if not increment:
            image[lines] = 0
        for cell in _cells(stencil, windows or range(stencil.result[0]), range(len(image))[lines]):
            pixels = image[cell.pixels]
            pixels += values(cell.number, cell.windows).reshape(pixels.shape)


def _bands(image: np.ndarray, scale: int = 1) -> list[slice]:
    return blocks(image, scale * (cpu_threads.thread_count() if isinstance(image, Threaded) else 1))


@lru_cache(1024)
def _cells(stencil: Stencil, windows: range, lines: range) -> list[Cell]:
    """Those that some lines of windows have on some lines of the image."""
    down = _reach(stencil, 0, windows, lines)
    across = _reach(stencil, 1, range(stencil.result[1]), range(stencil.image[1]))
    return [
        Cell(y * stencil.size[1] + x, (from_y, from_x), (to_y, to_x))
        for (y, from_y, to_y), (x, from_x, to_x) in product(down, across)
    ]


def _reach(
    stencil: Stencil, axis: int, windows: range, pixels: range
) -> Iterator[tuple[int, slice, slice]]:
    """The same along one axis."""
    step = stencil.stride[axis]
    for cell in range(stencil.size[axis]):
        shift = cell * stencil.dilation[axis] - stencil.padding[axis]
        first = max(windows.start, math.ceil((pixels.start - shift) / step))
        stop = min(windows.stop, math.ceil((pixels.stop - shift) / step))
        if first < stop:
            yield cell, slice(first, stop), slice(first * step + shift, stop * step + shift, step)
