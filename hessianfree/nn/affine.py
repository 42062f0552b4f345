"""The three sweeps of ``sum(source @ matrix + bias)`` over a layer's incoming connections.

Where it saves a pass, a sweep leaves one bias to its caller, who adds it while applying the
nonlinearity.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer import Wiring
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import ALL, State


def affine(backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
    """Write the sum to rows of the logits, and return the bias that has yet to be added, if any.

    A recurrent layer's own previous output is not known yet, and is left out.
    """
    out = state.logits[rows]
    if state.given is None:
        feeds = [_Feed(link.block, link.source[rows]) for link in wiring.links]
        return _DirectProducts(backend, feeds).multiply(wiring.weights, out)
    if state.given is not state.logits:
        backend.copy(state.given[rows], out)
    return None


class AffineSweeps:
    """The derivatives of `affine`, and those by a recurrent matrix, whose source is now known."""

    def __init__(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        self._scratch = scratch
        feeds = [_Feed(link.block, link.source) for link in wiring.links]
        if wiring.loop is not None:
            feeds.append(_loop_feed(wiring.loop, state))
        self._products: _DirectProducts | _StackedProduct
        if scratch.precision is Precision.FULL:
            self._products = _DirectProducts(scratch.backend, feeds)
        else:
            self._products = _StackedProduct(scratch, feeds, *state.output.shape)
        self._varying_sources = [
            (link.signal, *scratch.both_ways(link.block, wiring.weights))
            for link in wiring.links
            if link.signal is not None
        ]

    def jvp(self, v: Array, out: Array) -> Array | None:
        """Write the tangent to `out`, and return the bias that has yet to be added, if any."""
        bias = self._products.multiply(v, out)
        for signal, matrix, _ in self._varying_sources:
            self._scratch.matmul(signal.array, matrix, out, increment=True)
        return bias

    def vjp(self, cotangent: Array, out: Array) -> None:
        """Pass `cotangent` on. It must stay unchanged until the backend's branches are joined."""
        # Earlier layers wait for the sources' cotangents only, so the rest runs on branches.
        self._products.transpose(cotangent, out)
        for signal, _, matrix_t in self._varying_sources:
            self._scratch.matmul(cotangent, matrix_t, signal.array, signal.claim())


class _Feed(NamedTuple):
    """A connection, and the rows of the layer that its product and its bias go to."""

    block: Block
    source: Array
    product_rows: slice = ALL
    bias_rows: slice = ALL


def _loop_feed(block: Block, state: State) -> _Feed:
    """A layer's own output one step earlier. At step 0 the bias stands in for it."""
    if state.earlier is not None:
        return _Feed(block, state.earlier, bias_rows=slice(0))
    return _Feed(block, state.output[: -state.count], slice(state.count, None), slice(state.count))


class _DirectProducts:
    """The sum as a linear map of a vector laid out like W, one connection at a time."""

    def __init__(self, backend: Backend, feeds: Sequence[_Feed]) -> None:
        self._backend = backend
        self._feeds = feeds

    def multiply(self, vector: Array, out: Array) -> Array | None:
        backend, left_over = self._backend, None
        first_writes_all = bool(self._feeds) and self._feeds[0].product_rows == ALL
        if not first_writes_all:
            backend.fill(out, 0)
        for index, (block, source, product_rows, bias_rows) in enumerate(self._feeds):
            increment = index > 0 or not first_writes_all
            backend.matmul(source, block.matrix(vector), out[product_rows], increment)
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


class _StackedProduct:
    """The same map as a single product, for tensor cores, which need copies of operands anyway.

    The sources stand side by side, each followed by a column of ones for its bias. Every operand
    is kept with its summed axis contiguous, which tensor cores read fastest.
    """

    def __init__(self, scratch: Scratch, feeds: Sequence[_Feed], rows: int, cols: int) -> None:
        backend = scratch.backend
        self._scratch = scratch
        edges = [0, *accumulate(feed.block.rows + 1 for feed in feeds)]
        spans = [slice(*pair) for pair in pairwise(edges)]
        self._sources = backend.matrix(rows, edges[-1], scratch.precision)
        self._sources_t = backend.matrix(edges[-1], rows, scratch.precision)
        for feed, span in zip(feeds, spans, strict=True):
            units, ones = slice(span.start, span.stop - 1), slice(span.stop - 1, span.stop)
            scratch.keep_copy(feed.source, self._sources[feed.product_rows, units])
            scratch.keep_copy(feed.source.T, self._sources_t[units, feed.product_rows])
            backend.fill(self._sources[feed.bias_rows, ones], 1)
            backend.fill(self._sources_t[ones, feed.bias_rows], 1)
        self._places = [(feed.block, span) for feed, span in zip(feeds, spans, strict=True)]
        self._weights_t = scratch.matrix(cols, edges[-1])
        self._result = scratch.matrix(edges[-1], cols, Precision.FULL)

    def multiply(self, vector: Array, out: Array) -> None:
        for block, span in self._places:
            self._scratch.backend.copy(block.whole(vector).T, self._weights_t[:, span])
        self._scratch.matmul(self._sources, self._weights_t.T, out)

    def transpose(self, cotangent: Array, out: Array) -> None:
        backend = self._scratch.backend
        with backend.branch():
            self._scratch.matmul(self._sources_t, cotangent, self._result)
            for block, span in self._places:
                backend.copy(self._result[span], block.whole(out))
