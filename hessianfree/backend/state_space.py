"""The part of the backend contract for a state-space layer: its loops through time.

A row has the next state, the output and the hidden units side by side, and rows are time-major. The
bodies here take a step at a time in plain primitives, and are the oracle of compiled ones.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

#: A smooth absolute value is the root of this plus the square.
ROUNDNESS = 0.1


class System(NamedTuple):
    """The matrices within a step, and what a forward pass leaves for the derivative passes."""

    #: From the state to a whole row.
    from_state: Any
    #: From the hidden units to the columns before them.
    from_hidden: Any
    #: The hidden units' derivatives at every step.
    slopes: Any

    def parts(self, rows: Any) -> tuple[Any, Any, Any]:
        """Views of the next state, of that with the output, and of the hidden units."""
        order, results = self.from_state.shape[0], self.from_hidden.shape[1]
        return rows[:, :order], rows[:, :results], rows[:, results:]


class StateSpacePrimitives:
    """Scans in place. `first` has a row for each example: its state before the first step."""

    matmul: Callable[..., None]
    multiply: Callable[..., None]
    activate: Callable[..., None]
    copy: Callable[..., None]
    power: Callable[..., None]

    def scan_state_space(self, tanh: Any, system: System, first: Any, rows: Any) -> None:
        """Finish rows that hold all that comes from the inputs and the biases.

        The hidden units are the activation `tanh`, or for None a smooth absolute value.
        """
        state = first
        for step in _steps(rows, first):
            self.matmul(state, system.from_state, rows[step], True)
            state, results, hidden = system.parts(rows[step])
            if hidden.shape[1]:
                self._activate_hidden(tanh, hidden, system.slopes[step])
                self.matmul(hidden, system.from_hidden, results, True)

    def scan_state_space_jvp(self, system: System, first: Any, rows: Any) -> None:
        """The same for tangents."""
        state = first
        for step in _steps(rows, first):
            self.matmul(state, system.from_state, rows[step], True)
            state, results, hidden = system.parts(rows[step])
            if hidden.shape[1]:
                self.multiply(hidden, system.slopes[step], hidden)
                self.matmul(hidden, system.from_hidden, results, True)

    def scan_state_space_vjp(self, system: System, first: Any, rows: Any) -> None:
        """Its transpose. It overwrites `first`, and the hidden units' columns."""
        for step in reversed([*_steps(rows, first)]):
            state, results, hidden = system.parts(rows[step])
            if step.stop < rows.shape[0]:
                later = rows[step.stop : step.stop + first.shape[0]]
                self.matmul(later, system.from_state.T, state, True)
            if hidden.shape[1]:
                self.matmul(results, system.from_hidden.T, hidden)
                self.multiply(hidden, system.slopes[step], hidden)
        self.matmul(rows[: first.shape[0]], system.from_state.T, first)

    def _activate_hidden(self, tanh: Any, hidden: Any, slopes: Any) -> None:
        if tanh is not None:
            self.activate(tanh, hidden, None, hidden, slopes)
            return
        self.copy(hidden, slopes)
        self.multiply(hidden, hidden, hidden)
        self.power(hidden, ROUNDNESS, -0.5, hidden)
        self.multiply(slopes, hidden, slopes)
        self.power(hidden, 0, -1, hidden)


def _steps(rows: Any, first: Any) -> Iterator[slice]:
    count = first.shape[0]
    return (slice(start, start + count) for start in range(0, rows.shape[0], count))
