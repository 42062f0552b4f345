"""Convolution, as matrix products with an image's patches, a tile of them at a time."""

from collections.abc import Iterator
from typing import Protocol

from hessianfree.backend.contract import Array, Backend, Precision
from hessianfree.backend.images import Stencil

#: A tile holds at most this many values, or else one line of windows.
TILE_VALUES = 2**26


class Convolution(Protocol):
    """The three products of one image's convolution, with the memory that they work in.

    Filters are a contiguous matrix, with a row for each cell and channel of the image.
    """

    def refresh(self) -> None:
        """Take in the image's values, for `apply` and `gradient`."""

    def apply(self, filters: Array, out: Array, increment: bool = False) -> None:
        """``out = patches @ filters``, or ``+=``."""

    def gradient(self, cotangent: Array, out: Array) -> None:
        """``out = patches.T @ cotangent``, and in one more row the gradient of a bias."""

    def transpose(self, cotangent: Array, filters: Array, increment: bool = False) -> None:
        """Pull `cotangent` back through `apply`, and write it to the image, or add it."""


class TiledConvolution:
    """A `Convolution` in plain primitives, and the oracle of any other."""

    def __init__(
        self, backend: Backend, stencil: Stencil, image: Array, channels: int, precision: Precision
    ) -> None:
        self._backend, self._stencil, self._image = backend, stencil, image
        self._precision = precision
        (lines, across), width = stencil.result, stencil.cells * image.shape[1]
        self._line_rows = across * stencil.count_in(image)
        most = max(1, TILE_VALUES // (self._line_rows * width))
        self._bands = [range(top, min(top + most, lines)) for top in range(0, lines, most)]
        self._room = backend.matrix(len(self._bands[0]) * self._line_rows, width, precision)
        # Tensor cores want operands with padding, and the summed axis along the rows.
        self._filters = backend.matrix(width, channels, precision)
        self._filters_t = backend.matrix(channels, width, precision)
        self._gradient = backend.matrix(width, channels)

    def refresh(self) -> None:
        if self._precision is not Precision.FULL:  # `transpose` may have overflowed
            self._backend.clear_padding(self._room)
        if len(self._bands) == 1:
            self._backend.unfold(self._stencil, self._image, self._bands[0], self._room)

    def apply(self, filters: Array, out: Array, increment: bool = False) -> None:
        self._backend.copy(filters.T, self._filters_t)
        for rows, tile in self._patches():
            self._backend.matmul(tile, self._filters_t.T, out[rows], increment, self._precision)

    def gradient(self, cotangent: Array, out: Array) -> None:
        for rows, tile in self._patches():
            self._backend.matmul(
                tile.T, cotangent[rows], self._gradient, rows.start > 0, self._precision
            )
        self._backend.copy(self._gradient, out[:-1])
        self._backend.sum_cols(cotangent, out[-1:].reshape(out.shape[1]))

    def transpose(self, cotangent: Array, filters: Array, increment: bool = False) -> None:
        self._backend.copy(filters, self._filters)
        for lines, rows, tile in self._tiles():
            self._backend.matmul(cotangent[rows], self._filters.T, tile, False, self._precision)
            self._backend.fold(self._stencil, tile, lines, self._image, increment or rows.start > 0)

    def _tiles(self) -> Iterator[tuple[range, slice, Array]]:
        for lines in self._bands:
            rows = slice(lines.start * self._line_rows, lines.stop * self._line_rows)
            yield lines, rows, self._room[: rows.stop - rows.start]

    def _patches(self) -> Iterator[tuple[slice, Array]]:
        for lines, rows, tile in self._tiles():
            if len(self._bands) > 1:
                self._backend.unfold(self._stencil, self._image, lines, tile)
            yield rows, tile
