"""The loops of a state-space layer, compiled."""

import math

import numpy as np

from hessianfree.backend.compiled import compiled, helper
from hessianfree.backend.contract import Activation, Array, Backend
from hessianfree.backend.state_space import ROUNDNESS, System

_EXPM1 = tuple(1 / math.factorial(power) for power in range(14, 0, -1))


class NumpyStateSpace(Backend):
    """But for the system's matrices, the arrays must be contiguous."""

    def scan_state_space(
        self, tanh: Activation | None, system: System, first: Array, rows: Array
    ) -> None:
        _forward(tanh is not None, ROUNDNESS, *_contiguous(system), first, rows)

    def scan_state_space_jvp(self, system: System, first: Array, rows: Array) -> None:
        _jvp(*_contiguous(system), first, rows)

    def scan_state_space_vjp(self, system: System, first: Array, rows: Array) -> None:
        _vjp(*_contiguous(system), first, rows)


def _contiguous(system: System) -> tuple[Array, Array, Array]:
    from_state, from_hidden, slopes = (np.require(x, requirements=["C", "W"]) for x in system)
    return from_state, from_hidden, slopes


@helper
def _tanh(x: float) -> float:
    """In plain arithmetic, so that it vectorises: a series for expm1, which is then doubled."""
    small = (20.0 if abs(x) > 20.0 else abs(x)) / -32.0
    e = 0.0
    for coefficient in _EXPM1:
        e = (e + coefficient) * small
    for _ in range(6):
        e *= e + 2.0
    return math.copysign(e / (e + 2.0), x)


@helper
def _add_state(from_state: Array, first: Array, rows: Array, row: int) -> None:
    count = len(first)
    for i in range(len(from_state)):
        state = first[row, i] if row < count else rows[row - count, i]
        for j in range(rows.shape[1]):
            rows[row, j] += state * from_state[i, j]


@helper
def _add_hidden(to_results: Array, hidden: Array, rows: Array, row: int) -> None:
    for j in range(len(to_results)):
        total = rows[row, j]
        for k in range(len(hidden)):
            total += hidden[k] * to_results[j, k]
        rows[row, j] = total


@compiled
def _forward(
    is_tanh: bool,
    roundness: float,
    from_state: Array,
    from_hidden: Array,
    slopes: Array,
    first: Array,
    rows: Array,
) -> None:
    to_results = from_hidden.T.copy()
    for row in range(len(rows)):
        _add_state(from_state, first, rows, row)
        hidden = rows[row, len(to_results) :]
        if is_tanh:
            for k in range(len(hidden)):
                hidden[k] = value = _tanh(hidden[k])
                slopes[row, k] = 1 - value * value
        else:
            for k in range(len(hidden)):
                value = math.sqrt(hidden[k] * hidden[k] + roundness)
                slopes[row, k], hidden[k] = hidden[k] / value, value
        _add_hidden(to_results, hidden, rows, row)


@compiled
def _jvp(from_state: Array, from_hidden: Array, slopes: Array, first: Array, rows: Array) -> None:
    to_results = from_hidden.T.copy()
    for row in range(len(rows)):
        _add_state(from_state, first, rows, row)
        hidden = rows[row, len(to_results) :]
        for k in range(len(hidden)):
            hidden[k] *= slopes[row, k]
        _add_hidden(to_results, hidden, rows, row)


@compiled
def _vjp(from_state: Array, from_hidden: Array, slopes: Array, first: Array, rows: Array) -> None:
    to_results, count = from_hidden.T.copy(), len(first)
    for row in range(len(rows) - 1, -1, -1):
        hidden = rows[row, len(to_results) :]
        for k in range(len(hidden)):
            hidden[k] = 0
        for j in range(len(to_results)):
            result = rows[row, j]
            for k in range(len(hidden)):
                hidden[k] += result * to_results[j, k] * slopes[row, k]
        for i in range(len(from_state)):
            total = 0.0
            for j in range(rows.shape[1]):
                total += rows[row, j] * from_state[i, j]
            if row < count:
                first[row, i] = total
            else:
                rows[row - count, i] += total
