"""The three sweeps of ``sum(source @ matrix + bias)`` over a layer's incoming connections.

Each leaves the last bias to its caller, who adds it while applying the nonlinearity.
"""

from collections.abc import Sequence

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer import Link, Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State


def affine(backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array:
    """Write the sum to rows of the logits, and return the bias that has yet to be added, if any."""
    out = state.logits[rows]
    if wiring.links:
        for index, link in enumerate(wiring.links):
            matrix = link.block.matrix(wiring.weights)
            backend.matmul(link.source[rows], matrix, out, increment=index > 0)
        return _add_all_but_last_bias(backend, wiring.links, wiring.weights, out)
    if state.given is None:
        backend.fill(out, 0)
    elif state.given is not state.logits:
        backend.copy(state.given[rows], out)
    return None


def _add_all_but_last_bias(
    backend: Backend, links: Sequence[Link], vector: Array, out: Array
) -> Array:
    for link in links[:-1]:
        backend.iadd(out, link.block.bias(vector))
    return links[-1].block.bias(vector)


class MatrixSweeps:
    """The derivatives of ``source @ matrix`` for one connection.

    Every operand is kept with its summed axis contiguous, which tensor cores read fastest.
    """

    def __init__(self, scratch: Scratch, link: Link, weights: Array) -> None:
        self._scratch = scratch
        self._link = link
        matrix = link.block.matrix(weights)
        self._source = scratch.fixed(link.source)
        self._source_t = scratch.fixed(link.source.T)
        if link.signal is not None:
            self._matrix, self._matrix_t = scratch.both_ways(link.block, weights)
        self._tangent_t = scratch.stand_in(matrix.T)
        self._gradient = None
        if self._tangent_t is not None:
            self._gradient = scratch.matrix(link.block.rows, link.block.cols, Precision.FULL)

    def jvp(self, v: Array, out: Array, increment: bool) -> None:
        """Write the product's tangent to `out`, or add it."""
        tangent = self._link.block.matrix(v)
        if self._tangent_t is not None:
            self._scratch.backend.copy(tangent.T, self._tangent_t)
            tangent = self._tangent_t.T
        self._scratch.matmul(self._source, tangent, out, increment)
        if self._link.signal is not None:
            self._scratch.matmul(self._link.signal.array, self._matrix, out, increment=True)

    def to_weights(self, cotangent: Array, out: Array) -> None:
        """Write the matrix's cotangent to its place in `out`."""
        place = self._link.block.matrix(out)
        if self._gradient is None:
            self._scratch.matmul(self._source_t, cotangent, place)
        else:
            self._scratch.matmul(self._source_t, cotangent, self._gradient)
            self._scratch.backend.copy(self._gradient, place)

    def to_source(self, cotangent: Array) -> None:
        """Add to the cotangent of the source layer."""
        if (signal := self._link.signal) is not None:
            self._scratch.matmul(cotangent, self._matrix_t, signal.array, signal.claim())


class AffineSweeps:
    """The derivatives of `affine`."""

    def __init__(self, scratch: Scratch, wiring: Wiring) -> None:
        self._backend = scratch.backend
        self._links = wiring.links
        self._matrices = [MatrixSweeps(scratch, link, wiring.weights) for link in wiring.links]

    def jvp(self, v: Array, out: Array) -> Array:
        """Write the tangent to `out`, and return the bias that has yet to be added, if any."""
        if not self._links:
            self._backend.fill(out, 0)
            return None
        for index, matrix in enumerate(self._matrices):
            matrix.jvp(v, out, increment=index > 0)
        return _add_all_but_last_bias(self._backend, self._links, v, out)

    def vjp(self, cotangent: Array, out: Array) -> None:
        """Pass `cotangent` on. It must stay unchanged until the backend's branches are joined."""
        # Earlier layers wait for the sources' cotangents only, so the rest runs beside them.
        for link, matrix in zip(self._links, self._matrices, strict=True):
            with self._backend.branch():
                self._backend.sum_cols(cotangent, link.block.bias(out))
                matrix.to_weights(cotangent, out)
            matrix.to_source(cotangent)
