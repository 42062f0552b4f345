"""Products with an image's patches, which are gathered a tile at a time and used in the cache."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from hessianfree.backend import cpu_threads, cpu_tuning
from hessianfree.backend.compiled import compiled, helper, on_threads
from hessianfree.backend.contract import Array, Backend
from hessianfree.backend.cpu_windows import by_pixel
from hessianfree.backend.images import Stencil

# What the threads do with a tile.
_WRITE, _ADD, _SUM = range(3)


class Patches:
    """Those of one image, which it copies with its padding.

    A tile is some windows that follow one another. Seen from the row of the padded image where it
    starts, its corner, every tile finds its cells in the same places.
    """

    def __init__(
        self, backend: Backend, stencil: Stencil, count: int, channels: int, may_keep: bool = False
    ) -> None:
        self._backend, self._stencil = backend, stencil
        self._padded = backend.matrix(math.prod(stencil.padded) * count, channels)
        self._grid, self._width = (*stencil.result, count), stencil.cells * channels
        rows, tuned = math.prod(self._grid), cpu_tuning.CONVOLUTION
        self._is_large = rows * self._width >= tuned.least_threaded
        values = tuned.tile if self._is_large else tuned.shared_tile
        self._box = _box(self._grid, max(tuned.least_rows, values // self._width))
        keeps = may_keep and self._width <= tuned.narrow and rows * self._width <= tuned.most_kept
        self._kept, self._is_kept = backend.matrix(rows if keeps else 0, self._width), False

    def take_in(self, image: Array) -> None:
        (top, left), (height, width) = self._stencil.padding, self._stencil.image
        inside = by_pixel(self._padded, self._stencil.padded)[top:, left:][:height, :width]
        inside[...] = image.reshape(inside.shape)
        self._is_kept = False

    def multiply(self, filters: Array, out: Array, increment: bool) -> None:
        """``out = patches @ filters``, or ``+=``."""
        if self.uses_threads() and out.flags.c_contiguous:
            self._on_threads(_ADD if increment else _WRITE, filters, out)
            return
        for rows, patches in self._each_tile():
            self._backend.matmul(patches, filters, out[rows], increment)

    def gradient(self, cotangent: Array, out: Array) -> None:
        """``out = patches.T @ cotangent``."""
        if self.uses_threads():
            out[...] = self._on_threads(_SUM, out, np.ascontiguousarray(cotangent)).sum(axis=0)
            return
        for rows, patches in self._each_tile():
            self._backend.matmul(patches.T, cotangent[rows], out, rows.start > 0)

    def uses_threads(self) -> bool:
        """Whether its products now share the tiles among the threads."""
        return self._is_large and cpu_threads.can_multiply()

    def _each_tile(self) -> Iterator[tuple[slice, np.ndarray]]:
        room = np.empty((len(self._places), self._width), self._padded.dtype)
        for start, stop, corner in self._tiles.tolist():
            patches = self._kept[start:stop] if len(self._kept) else room[: stop - start]
            if not self._is_kept:  # `take` beats a copy of a view; unless it clips, it buffers
                pixels = patches.reshape(stop - start, self._stencil.cells, -1)
                self._padded[corner:].take(self._places[: stop - start], 0, pixels, mode="clip")
            yield slice(start, stop), patches
        self._is_kept = len(self._kept) > 0

    def _on_threads(self, task: int, filters: Array, signal: Array) -> np.ndarray:
        """Do a task with every tile, and return each thread's sum."""
        start, threads = cpu_threads.pool()
        threads, height = min(threads, len(self._tiles)), len(self._places)
        rooms = np.empty((threads, height, self._width), signal.dtype)
        spares = np.empty((threads, max(height, self._width), signal.shape[1]), signal.dtype)
        sums = np.zeros((threads, self._width * (task == _SUM), signal.shape[1]), signal.dtype)
        image = self._padded, self._places, self._tiles, self._kept, self._is_kept
        operands = np.array(filters, signal.dtype, order="C"), signal
        with cpu_threads.multiplying():
            _products((start, threads), (task, image, operands, (rooms, spares, sums)))
        self._is_kept = len(self._kept) > 0
        return sums

    @cached_property
    def _tiles(self) -> np.ndarray:
        """For each tile: its first window, the next tile's, and its corner."""
        firsts = product(*map(range, (0, 0, 0), self._grid, self._box))
        lines, pixels, examples = np.transpose(list(firsts))
        starts: Array = np.ravel_multi_index((lines, pixels, examples), self._grid)
        stops, (down, across) = [*starts[1:], math.prod(self._grid)], self._stencil.stride
        return np.column_stack([starts, stops, self._row(lines * down, pixels * across) + examples])

    @cached_property
    def _places(self) -> np.ndarray:
        """For each window of the first tile, the rows of its cells."""
        (down, across), (apart_y, apart_x) = self._stencil.stride, self._stencil.dilation
        line, pixel, example, y, x = np.indices((*self._box, *self._stencil.size), sparse=True)
        rows = self._row(line * down + y * apart_y, pixel * across + x * apart_x) + example
        return rows.reshape(-1, self._stencil.cells)

    def _row(self, line: np.ndarray, pixel: np.ndarray) -> np.ndarray:
        return (line * self._stencil.padded[1] + pixel) * self._grid[2]


def _box(grid: tuple[int, ...], most: int) -> list[int]:
    """The sides of an even share of a grid: at most so many entries, which follow one another."""
    sides: list[int] = []
    for side in reversed(grid):
        sides.insert(0, math.ceil(side / math.ceil(side / max(most, 1))))
        most //= side
    return sides


@compiled
def _products(pool: tuple[int, int], arguments: Any) -> None:
    on_threads(pool, _products_part, arguments)


@helper
def _products_part(
    part: int, parts: int, task: int, image: Any, operands: Any, memory: Any
) -> None:
    padded, places, tiles, kept, is_kept = image
    (filters, signal), (rooms, spares, sums) = operands, memory
    for index in range(len(tiles) * part // parts, len(tiles) * (part + 1) // parts):
        start, stop, corner = tiles[index, 0], tiles[index, 1], tiles[index, 2]
        patches = kept[start:stop] if len(kept) else rooms[part, : stop - start]
        if not is_kept:
            _gather(padded[corner:], places[: stop - start], patches)
        if task == _WRITE:
            np.dot(patches, filters, signal[start:stop])
        elif task == _ADD:
            _add(np.dot(patches, filters, spares[part, : stop - start]), signal[start:stop])
        else:
            _add(np.dot(patches.T, signal[start:stop], spares[part, : len(filters)]), sums[part])


@helper
def _gather(padded: Array, places: Array, out: Array) -> None:
    source, rows, flat = padded.reshape(-1), places.reshape(-1), out.reshape(-1)
    channels = np.uintp(padded.shape[1])  # unsigned, so that no index is checked for its sign
    for index in range(np.uintp(len(rows))):
        first = np.uintp(rows[index]) * channels
        for channel in range(channels):
            flat[index * channels + channel] = source[first + channel]


@helper
def _add(matrix: Array, total: Array) -> None:
    source, flat = matrix.reshape(-1), total.reshape(-1)
    for index in range(len(flat)):
        flat[index] += source[index]
