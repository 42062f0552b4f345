"""A layer's sum over its connections, as a linear map of a vector laid out like W: two ways."""

from collections.abc import Sequence
from functools import partial

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer_io import Feed, places
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.state import ALL


class DirectProducts:
    """One connection at a time."""

    def __init__(self, backend: Backend, feeds: Sequence[Feed]) -> None:
        self._backend = backend
        self._feeds = feeds

    def multiply(self, vector: Array, out: Array) -> Array | None:
        matrices = [feed.block.matrix(vector) for feed in self._feeds]
        return self.add_up(matrices, vector, out, Precision.FULL)

    def add_up(
        self, matrices: Sequence[Array], vector: Array, out: Array, precision: Precision
    ) -> Array | None:
        """`multiply`, with the matrices of `vector` given in a form that suits `precision`."""
        backend, left_over = self._backend, None
        first_writes_all = bool(self._feeds) and self._feeds[0].product_rows == ALL
        if not first_writes_all:
            backend.fill(out, 0)
        for index, (block, source, product_rows, bias_rows) in enumerate(self._feeds):
            increment = index > 0 or not first_writes_all
            backend.matmul(source, matrices[index], out[product_rows], increment, precision)
            if left_over is None and bias_rows == ALL:
                left_over = block.bias(vector)
            else:
                backend.iadd(out[bias_rows], block.bias(vector))
        return left_over

    def transpose(self, cotangent: Array, out: Array) -> None:
        for block, source, product_rows, bias_rows in self._feeds:
            with self._backend.branch():
                self._backend.sum_cols(cotangent[bias_rows], block.bias(out))
                self._backend.matmul(source.T, cotangent[product_rows], block.matrix(out))


class StackedProduct:
    """A single product, for tensor cores, which need copies of operands anyway.

    The sources stand side by side, each followed by a column of ones for its bias. In TF32
    every operand is kept with its summed axis contiguous, which tensor cores read fastest.

    A `tangent` is a signal with room for the sources, and its matrix. The product includes theirs,
    which saves a pass over the result.
    """

    def __init__(
        self,
        scratch: Scratch,
        feeds: Sequence[Feed],
        rows: int,
        cols: int,
        tangent: tuple[Signal, Array] | None,
    ) -> None:
        backend = scratch.backend
        self._scratch = scratch
        self._places = places([feed.block for feed in feeds])
        width = self._places[-1][1].stop
        if tangent is None:
            self._left = self._sources = backend.matrix(rows, width, scratch.precision)
            self._right_t = self._weights_t = scratch.matrix(cols, width)
        else:
            signal, matrix = tangent
            self._left, self._sources = signal.with_room, signal.room
            self._right_t, matrix_t, self._weights_t = backend.side_by_side(
                cols, (matrix.shape[0], width), scratch.precision
            )
            scratch.keep_copy(matrix.T, matrix_t)
        self._sources_t = self._keep_sources(feeds)
        self._result = scratch.matrix(width, cols, Precision.FULL)
        for block, span in self._places:
            scratch.load_before_jvp(partial(_load, backend, block, self._weights_t[:, span]))

    def multiply(self, vector: Array, out: Array) -> None:
        """`vector` has been loaded already."""
        self._scratch.matmul(self._left, self._right_t.T, out)

    def transpose(self, cotangent: Array, out: Array) -> None:
        backend = self._scratch.backend
        with backend.branch():
            self._scratch.matmul(self._sources_t, cotangent, self._result)
            for block, span in self._places:
                backend.copy(self._result[span], block.whole(out))

    def _keep_sources(self, feeds: Sequence[Feed]) -> Array:
        """Have each refresh stack the sources, and return their transpose."""
        scratch, backend, sources = self._scratch, self._scratch.backend, self._sources
        is_tf32 = scratch.precision is Precision.TF32
        rows, width = sources.shape
        sources_t = backend.matrix(width, rows, scratch.precision) if is_tf32 else sources.T
        for feed, (_, span) in zip(feeds, self._places, strict=True):
            units, ones = slice(span.start, span.stop - 1), slice(span.stop - 1, span.stop)
            scratch.keep_copy(feed.source, sources[feed.product_rows, units])
            backend.fill(sources[feed.bias_rows, ones], 1)
            if is_tf32:
                scratch.keep_copy(feed.source.T, sources_t[units, feed.product_rows])
                backend.fill(sources_t[ones, feed.bias_rows], 1)
        return sources_t


def _load(backend: Backend, block: Block, out_t: Array, vector: Array) -> None:
    backend.copy(block.whole(vector).T, out_t)
