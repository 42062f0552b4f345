"""The working memory of the derivative passes, at one precision."""

from collections.abc import Callable, Hashable
from functools import partial

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.parameters import Block


class Scratch:
    """Allocates the arrays of a linearization, and keeps its copies of fixed operands current."""

    def __init__(self, backend: Backend, precision: Precision) -> None:
        self.backend = backend
        self.precision = precision
        self._upkeep: list[Callable[[], None]] = []
        self._follow_ups: list[Callable[[], None]] = []
        self._loads: list[Callable[[Array], None]] = []
        self._right_operands: dict[tuple[Block, bool], Array] = {}
        self._derived: dict[Hashable, Array] = {}
        self._reusable: dict[Hashable, Array] = {}
        self._handed_out = 0

    def matrix(self, rows: int, cols: int, precision: Precision | None = None) -> Array:
        """Allocate a matrix that a pass writes before it reads it."""
        self._handed_out += 1
        form = rows, cols, precision or self.precision
        if (self._handed_out, form) not in self._reusable:
            self._reusable[self._handed_out, form] = self.backend.matrix(*form)
        return self._reusable[self._handed_out, form]

    def signal_matrix(self, rows: int, cols: int) -> Array:
        """A `matrix` that products write, and other primitives too.

        A product that overflows leaves NaN in the padding, which only another product would
        overwrite. So `refresh` clears it.
        """
        known, out = len(self._reusable), self.matrix(rows, cols)
        if len(self._reusable) > known and self.precision is not Precision.FULL:
            self.keep_current(partial(self.backend.clear_padding, out))
        return out

    def signal_with_room(self, rows: int, cols: int) -> "Signal":
        """A signal whose `room` takes the values that it is the tangent of, and a column more."""
        whole, own, room = self.backend.side_by_side(rows, (cols, cols + 1), self.precision)
        self.keep_current(partial(self.backend.clear_padding, own))
        return Signal(own, room, whole)

    def rewind(self) -> None:
        """Hand out the same matrices again, for passes that never overlap with the earlier ones."""
        self._handed_out = 0

    def keep_copy(self, source: Array, copy: Array) -> None:
        """Make `refresh` copy `source`, which is fixed during a solve."""
        self.keep_current(partial(self.backend.copy, source, copy))

    def keep_current(self, work: Callable[[], None]) -> None:
        """Make `refresh` call `work`, beside the others: it must not read what they write."""
        self._upkeep.append(work)

    def after_refresh(self, work: Callable[[], None]) -> None:
        """Make `refresh` end with `work`, which may have branches of its own."""
        self._follow_ups.append(work)

    def load_before_jvp(self, load: Callable[[Array], None]) -> None:
        """Have ``load(v)`` called before the layer's `jvp`, beside the work of other layers."""
        self._loads.append(load)

    def take_loads(self) -> list[Callable[[Array], None]]:
        """Those that have been asked for since the last call."""
        loads, self._loads = self._loads, []
        return loads

    def fixed(self, source: Array) -> Array:
        """Return `source` in the form that products read fastest, as of the last `refresh`."""
        operand = self.backend.operand(source, self.precision)
        if operand is not source:
            self.keep_copy(source, operand)
        return operand

    def right_operand(self, block: Block, weights: Array, transposed: bool = False) -> Array:
        """A connection's matrix, or its transpose, ready to stand right in a product."""
        if (block, transposed) not in self._right_operands:
            matrix = block.matrix(weights)
            self._right_operands[block, transposed] = self.fixed(
                matrix if transposed else matrix.T
            ).T
        return self._right_operands[block, transposed]

    def derived(
        self, key: Hashable, make: Callable[[], tuple[Array, Callable[[], None] | None]]
    ) -> Array:
        """An array that all windows share. `make` returns it, and any work that refreshes it."""
        if key not in self._derived:
            self._derived[key], work = make()
            if work is not None:
                self.keep_current(work)
        return self._derived[key]

    def refresh(self) -> None:
        """Copy the fixed operands again, after a forward pass has changed them."""
        for work in self._upkeep:
            with self.backend.branch():  # most are too small to fill the device
                work()
        self.backend.join()
        for work in self._follow_ups:
            work()

    def recorded_refresh(self) -> Callable[[], None]:
        """A faster `refresh`, once every copy has been asked for."""
        has_work = self._upkeep or self._follow_ups
        return self.backend.record(self.refresh) if has_work else self.refresh

    def matmul(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """``out = a @ b``, or ``+=``."""
        self.backend.matmul(a, b, out, increment, self.precision)


class Signal:
    """A matrix that holds a tangent on the way up and, in its place, a cotangent on the way down.

    Attributes
    ----------
    started : bool
        Whether the downward pass has put anything in it yet.
    room, with_room : array or None
        Columns beside it, for the one layer that reads it; and both as one matrix.
    """

    def __init__(self, array: Array, room: Array = None, with_room: Array = None) -> None:
        self.array, self.room, self.with_room = array, room, with_room
        self.started = False

    def claim(self) -> bool:
        """Announce a contribution to the cotangent; return whether it must add to what is there."""
        started, self.started = self.started, True
        return started
