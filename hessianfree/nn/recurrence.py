"""The three passes through time of a layer that remembers.

Whatever comes from other layers is known for all steps before these begin, so only the product
with the layer's own previous output and the nonlinearity are in the loop. Each loop is written
out step by step, and is the oracle of the backend's scan that replaces it where there is one.
"""

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import activate, jacobian_of, memoryless_part
from hessianfree.nn.jacobians import Diagonal
from hessianfree.nn.layer import Signals, Wiring
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.nonlinearities import Nonlinearity
from hessianfree.nonlinearities.base import formula_of


def recur(
    backend: Backend,
    nonlinearity: Nonlinearity,
    wiring: Wiring,
    state: State,
    bias: Array | None,
    steps: range,
) -> None:
    """Finish steps whose logits hold all that comes from other layers, but for `bias`."""
    matrix = None if wiring.loop is None else wiring.loop.matrix(wiring.weights)

    def add_previous(step: int) -> None:
        if wiring.loop is None:
            return
        logits = state.logits[state.rows_at(step)]
        previous = state.output[state.rows_at(step - 1)] if step else state.initial_output
        if previous is None:
            backend.iadd(logits, wiring.loop.bias(wiring.weights))
        else:
            backend.matmul(previous, matrix, logits, increment=True)

    formula = formula_of(memoryless_part(nonlinearity))
    whole_in_place = steps == state.steps and state.logits is state.output
    if (
        formula
        and whole_in_place
        and backend.can_scan_forward(formula, state.output, state.count, nonlinearity.stateful)
    ):
        add_previous(0)
        derivative = state.jacobian.entries if isinstance(state.jacobian, Diagonal) else None
        leak = state.rates and (state.rates[0][:1], state.memory)
        backend.scan_forward(formula, state.output, state.count, bias, matrix, leak, derivative)
        return
    if bias is not None:
        backend.iadd(state.logits[state.rows(steps)], bias)
    for step in steps:
        add_previous(step)
        activate(backend, nonlinearity, state, None, state.rows_at(step))


class RecurrentStage:
    """Carries a layer's tangent forward through time, and its cotangent backward."""

    def __init__(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> None:
        assert signals.output is not None
        backend = scratch.backend
        self._scratch = scratch
        self._signal = signals.output
        self.cotangent = self._output = signals.output.array
        self._logits = None if signals.logits is None else signals.logits.array
        self.drive = self._output if self._logits is None else self._logits
        self._count = state.count
        self._jacobian = jacobian_of(state).prepared(scratch)
        self._forward_matrix = self._backward_matrix = None
        if wiring.loop is not None:
            self._forward_matrix = scratch.right_operand(wiring.loop, wiring.weights)
            self._backward_matrix = scratch.right_operand(wiring.loop, wiring.weights, True)

        diagonals = self._jacobian.diagonals() if self._logits is None else None
        width, stateful = self._output.shape[1], bool(diagonals and diagonals.keep is not None)
        scans = diagonals and backend.can_scan(width, state.count, scratch.precision, stateful)
        self._diagonals = diagonals if scans else None
        self._steps = [
            (self._output[rows], self.drive[rows], self._jacobian.rows(rows))
            for rows in (state.rows_at(step) for step in ([] if scans else state.steps))
        ]

    def jvp(self, bias: Array | None) -> None:
        """Turn `drive`, plus `bias`, into the tangent of the output."""
        backend, precision = self._scratch.backend, self._scratch.precision
        if self._diagonals is not None:
            self._scan(bias, self._forward_matrix, reverse=False)
            return
        self._jacobian.restart(backend)
        if self._logits is not None:
            backend.fill(self._output, 0)  # no product overwrites its padding, should that overflow
        if bias is not None:
            backend.iadd(self.drive, bias)
        previous = None
        for output, logits, jacobian in self._steps:
            if previous is not None and self._forward_matrix is not None:
                backend.matmul(previous, self._forward_matrix, logits, True, precision)
            if self._logits is not None:
                backend.copy(logits, output)
            jacobian.apply(backend, output)
            previous = output

    def vjp(self) -> None:
        """Leave the cotangent of the logits in `cotangent`."""
        backend, precision = self._scratch.backend, self._scratch.precision
        if not self._signal.claim():
            backend.fill(self._output, 0)
        if self._diagonals is not None:
            self._scan(None, self._backward_matrix, reverse=True)
        else:
            self._jacobian.restart(backend)
            later = None
            for output, logits, jacobian in reversed(self._steps):
                if later is not None and self._backward_matrix is not None:
                    backend.matmul(later, self._backward_matrix, output, True, precision)
                jacobian.apply_transpose(backend, output)
                if self._logits is not None:
                    backend.combine(1, output, 1, logits, output)
                later = output

    def _scan(self, bias: Array | None, matrix: Array | None, reverse: bool) -> None:
        assert self._diagonals is not None
        backend, precision = self._scratch.backend, self._scratch.precision
        backend.scan_linear(
            self._output, self._count, bias, matrix, self._diagonals, reverse, precision
        )
