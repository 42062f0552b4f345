"""The working memory of the derivative sweeps, at one precision."""

from hessianfree.backend import Array, Backend, Precision


class Scratch:
    """Allocates the arrays of a linearization, and keeps its copies of fixed operands current."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        self.backend = backend
        self.precision = precision
        self._copies: list[tuple[Array, Array]] = []
        self._matrices: dict[tuple[int, int, int], Array] = {}
        self._handed_out = 0

    def matrix(self, rows: int, cols: int) -> Array:
        """Allocate a matrix for a tangent or a cotangent."""
        self._handed_out += 1
        key = self._handed_out, rows, cols
        if key not in self._matrices:
            self._matrices[key] = self.backend.matrix(rows, cols, self.precision)
        return self._matrices[key]

    def rewind(self) -> None:
        """Hand out the same matrices again, for sweeps that never overlap with the earlier ones."""
        self._handed_out = 0

    def stand_in(self, like: Array) -> Array | None:
        """Allocate a matrix for products to use instead of one like `like`, if they need it."""
        operand = self.backend.operand(like, self.precision)
        return None if operand is like else operand

    def fixed(self, source: Array) -> Array:
        """Return `source` in the form that products read fastest, as of the last `refresh`."""
        copy = self.stand_in(source)
        if copy is None:
            return source
        self._copies.append((source, copy))
        return copy

    def refresh(self) -> None:
        """Copy the fixed operands again, after a forward pass has changed them."""
        for source, copy in self._copies:
            self.backend.copy(source, copy)

    def matmul(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """``out = a @ b``, or ``+=``."""
        self.backend.matmul(a, b, out, increment, self.precision)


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
