"""The working memory of the derivative sweeps, at one precision."""

from collections.abc import Callable, Hashable

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.parameters import Block


class Scratch:
    """Allocates the arrays of a linearization, and keeps its copies of fixed operands current."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        self.backend = backend
        self.precision = precision
        self._copies: dict[Hashable, tuple[Array, Array]] = {}
        self._reusable: dict[Hashable, Array] = {}
        self._handed_out = 0

    def matrix(self, rows: int, cols: int, precision: Precision | None = None) -> Array:
        """Allocate a matrix for a tangent or a cotangent."""
        key = rows, cols, precision or self.precision
        return self._reuse(key, lambda: self.backend.matrix(*key))

    def stand_in(self, like: Array) -> Array | None:
        """Allocate a matrix for products to use instead of one like `like`, if they need it."""
        return self._reuse(like.shape, lambda: self._operand(like))

    def rewind(self) -> None:
        """Hand out the same matrices again, for sweeps that never overlap with the earlier ones."""
        self._handed_out = 0

    def fixed(self, source: Array, name: Hashable = None) -> Array:
        """Return `source` in the form that products read fastest, as of the last `refresh`.

        Sources of one `name` share a copy.
        """
        key = len(self._copies) if name is None else name
        if key not in self._copies:
            if (copy := self._operand(source)) is None:
                return source
            self._copies[key] = source, copy
        return self._copies[key][1]

    def both_ways(self, block: Block, weights: Array) -> tuple[Array, Array]:
        """A connection's matrix and its transpose, each ready to stand right in a product."""
        matrix = block.matrix(weights)
        return self.fixed(matrix.T, (block, "forward")).T, self.fixed(matrix, (block, "back")).T

    def refresh(self) -> None:
        """Copy the fixed operands again, after a forward pass has changed them."""
        for source, copy in self._copies.values():
            self.backend.copy(source, copy)

    def matmul(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """``out = a @ b``, or ``+=``."""
        self.backend.matmul(a, b, out, increment, self.precision)

    def _operand(self, source: Array) -> Array | None:
        operand = self.backend.operand(source, self.precision)
        return None if operand is source else operand

    def _reuse(self, kind: Hashable, allocate: Callable[[], Array]) -> Array:
        self._handed_out += 1
        key = self._handed_out, kind
        if key not in self._reusable:
            self._reusable[key] = allocate()
        return self._reusable[key]


class Signal:
    """A matrix that holds a tangent on the way up and, in its place, a cotangent on the way down.

    Attributes
    ----------
    started : bool
        Whether the downward sweep has put anything in it yet.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self.started = False

    def claim(self) -> bool:
        """Announce a contribution to the cotangent; return whether it must add to what is there."""
        started, self.started = self.started, True
        return started
