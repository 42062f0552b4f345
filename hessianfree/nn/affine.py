"""The three passes of ``sum(source @ matrix + bias)`` over a layer's incoming connections.

Where that saves work, a pass leaves one bias to its caller, who adds it while applying the
nonlinearity. A connection whose matrix has no rows adds its source as it is, to every gate.
"""

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.affine_products import DirectProducts, StackedProduct
from hessianfree.nn.layer import Link, Wiring
from hessianfree.nn.layer_io import Feed, LayerIO
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import ALL, State

_NARROWING = 8
# A recurrent layer's products with so few sources are passes over memory, so one beats several.
_MOST_STACKED_ON_HOST = 64


def affine(backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
    """Write the sum to rows of the logits, and return the bias that has yet to be added, if any.

    A recurrent layer's own previous output is not known yet, and is left out.
    """
    out = state.logits[rows]
    if state.given is None:
        return sum_of_links(backend, wiring, rows, out)
    if state.given is not state.logits:
        backend.copy(state.given[rows], out)
    return None


def sum_of_links(backend: Backend, wiring: Wiring, rows: slice, out: Array) -> Array | None:
    """`affine`, from rows of the sources to `out`."""
    feeds = [_link_feed(link, rows) for link in wiring.links]
    matrices = [link.matrix for link in wiring.links]
    bias = DirectProducts(backend, feeds).add_up(matrices, wiring.weights, out, wiring.precision)
    for link in filter(_skips_matrix, wiring.links):
        _add_to_gates(backend, link.source[rows], out)
    return bias


class AffinePasses:
    """The derivatives of `affine`, and those by a recurrent matrix, whose source is now known.

    That matrix's bias only stands in for it at step 0, unless it is a `steady_bias`. The other
    biases are those of `bias_rows`.
    """

    def __init__(
        self,
        scratch: Scratch,
        wiring: Wiring,
        state: State,
        steady_bias: bool = False,
        bias_rows: slice = ALL,
    ) -> None:
        self._scratch = scratch
        self.feeds = feeds = [
            _link_feed(link, ALL)._replace(bias_rows=bias_rows) for link in wiring.links
        ]
        if wiring.loop is not None:
            feed = _loop_feed(wiring.loop, state)
            feeds.append(feed._replace(bias_rows=ALL) if steady_bias else feed)
        self._products: DirectProducts | StackedProduct
        varying = [
            (link.signal, link.block)
            for link in wiring.links
            if link.signal and not _skips_matrix(link)
        ]
        is_narrow = sum(feed.block.height for feed in feeds) <= _MOST_STACKED_ON_HOST
        recurs = wiring.loop is not None or steady_bias
        if scratch.precision is Precision.FULL and not (
            scratch.backend.is_host and recurs and is_narrow
        ):
            self._products = DirectProducts(scratch.backend, feeds)
        else:
            shape = state.output.shape[0], feeds[0].block.cols
            roomy = (
                (signal, block.matrix(wiring.weights)) for signal, block in varying if signal.room
            )
            self._products = StackedProduct(scratch, feeds, *shape, next(roomy, None))
        self._upward = [
            (signal, scratch.right_operand(block, wiring.weights))
            for signal, block in varying
            if not signal.room  # or the stacked product includes it
        ]
        self._downward = [
            (signal, scratch.right_operand(block, wiring.weights, transposed=True))
            for signal, block in varying
        ]
        # Both its products are then passes over memory, and one would only hold up the other.
        self._narrows = any(block.rows >= _NARROWING * block.cols for _, block in varying)
        self._skipping = [
            link.signal for link in wiring.links if link.signal and _skips_matrix(link)
        ]

    def jvp(self, v: Array, out: Array) -> Array | None:
        """Write the tangent to `out`, and return the bias that has yet to be added, if any.

        `v` must be the linearization's own vector, which may have been loaded beforehand.
        """
        bias = self._products.multiply(v, out)
        for signal, matrix in self._upward:
            self._scratch.matmul(signal.array, matrix, out, increment=True)
        for signal in self._skipping:
            _add_to_gates(self._scratch.backend, signal.array, out)
        return bias

    def vjp(self, cotangent: Array, out: Array | None) -> None:
        """Pass `cotangent` on. It must stay unchanged until the backend's branches are joined."""
        # Earlier layers wait for the sources' cotangents only, so the rest runs on branches.
        if out is not None and not self._narrows:
            self._products.transpose(cotangent, out)
        for signal, matrix_t in self._downward:
            self._scratch.matmul(cotangent, matrix_t, signal.array, signal.claim())
        if out is not None and self._narrows:
            self._products.transpose(cotangent, out)
        for signal in self._skipping:
            for gate in _gates(cotangent, signal.array):
                if signal.claim():
                    self._scratch.backend.combine(1, signal.array, 1, gate, signal.array)
                else:
                    self._scratch.backend.copy(gate, signal.array)

    def layer_ios(self, cotangent: Array) -> list[LayerIO]:
        return [LayerIO(self.feeds, cotangent)]


def _skips_matrix(link: Link) -> bool:
    return link.block.rows == 0


def _link_feed(link: Link, rows: slice) -> Feed:
    return Feed(link.block, link.source[rows, : link.block.rows])


def _gates(matrix: Array, source: Array) -> list[Array]:
    """Views of the parts of `matrix` that are as wide as `source`."""
    width = source.shape[1]
    return [matrix[:, start : start + width] for start in range(0, matrix.shape[1], width)]


def _add_to_gates(backend: Backend, source: Array, out: Array) -> None:
    for gate in _gates(out, source):
        backend.combine(1, gate, 1, source, gate)


def _loop_feed(block: Block, state: State) -> Feed:
    """A layer's own output one step earlier. At step 0 the bias stands in for it."""
    if state.earlier is not None:
        return Feed(block, state.earlier, bias_rows=slice(0))
    return Feed(block, state.output[: -state.count], slice(state.count, None), slice(state.count))
