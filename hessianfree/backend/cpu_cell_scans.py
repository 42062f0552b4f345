"""The CPU's scans of gated cells, as compiled loops, in the manner of ``cpu_scans.py``.

Gates and derivatives have the shape (steps, examples, gates, units). ``nn/gated.py`` is the oracle.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import cells, cpu_scans
from hessianfree.backend.compiled import compiled, helper
from hessianfree.backend.contract import Array, Backend, Precision
from hessianfree.backend.cpu_scans import SMALLEST, by_step, flushed, multiply
from hessianfree.backend.gates import Cell, CellSignals, CellValues

_LSTM_GATES = Cell.LSTM.gates


class CompiledCellScans(Backend):
    """One call for all the steps of a layer."""

    def can_scan_cell(
        self, shape: tuple[int, int], count: int, precision: Precision, is_linear: bool
    ) -> bool:
        (rows, width), tuned = shape, cpu_scans.SCANS
        pays = is_linear or (rows > count and count * width <= tuned.most_cells)
        return pays and self.can_scan(width, _LSTM_GATES * count, precision, True)

    def scan_operand(
        self, cell: Cell, matrix: Array, back: bool, precision: Precision
    ) -> tuple[Array, Callable[[], None]]:
        source = matrix if back else matrix.T
        out = self.matrix(*source.shape)
        return out, partial(self.copy, source, out)

    def scan_cell(
        self, cell: Cell, values: CellValues, count: int, matrix: Array, precision: Precision
    ) -> None:
        width, last = values.output.shape[1], (values.last_output, values.last_memory)
        output, memory = (
            np.full((1, count, width), 0 if x is None else x, self.dtype) for x in last
        )
        derivatives = values.drive[:0] if values.derivatives is None else values.derivatives
        biases = np.zeros((2, cell.gates * width), self.dtype)  # like a step of two examples
        biases[0], biases[1] = (0 if x is None else x for x in (values.bias, values.own_bias))
        _forward(
            _by_gate(values.drive, count, width),
            _by_gate(biases, 2, width),
            matrix,
            output,
            memory,
            by_step(values.output, count),
            by_step(values.memory, count),
            _by_gate(derivatives, count, width),
        )

    def scan_linear_cell(
        self,
        cell: Cell,
        signals: CellSignals,
        biases: Sequence[Array],
        count: int,
        matrix: Array,
        back: bool,
        precision: Precision,
    ) -> None:
        drive, own, output, derivatives = signals
        width = output.shape[1]
        by_gate = (_by_gate(x, count, width) for x in (drive, own, derivatives))
        arguments: Any = *by_gate, by_step(output, count), matrix, SMALLEST[self.dtype]
        signals.add_biases(self, biases)
        (_vjp if back else _jvp)(*arguments)


def _by_gate(rows: np.ndarray, count: int, width: int) -> np.ndarray:
    return rows.reshape(-1, count, rows.shape[1] // width, width)


@helper
def _gates(x: Array, t: int, example: int, j: int) -> tuple[Any, ...]:
    """Those of one unit. A GRU's last comes twice, so that both cells have one type."""
    return x[t, example, 0, j], x[t, example, 1, j], x[t, example, 2, j], x[t, example, -1, j]


@helper
def _derivatives(x: Array, t: int, example: int, j: int) -> tuple[Any, ...]:
    first = x[t, example, 0, j], x[t, example, 1, j], x[t, example, 2, j]
    return *first, x[t, example, 3, j], x[t, example, 4, j], x[t, example, -1, j]


@helper
def _plus(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


@helper
def _store(values: tuple[Any, ...], x: Array, t: int, example: int, j: int) -> None:
    for gate in range(len(values)):
        x[t, example, gate, j] = values[gate]


@compiled
def _forward(
    drive: Array,
    biases: Array,
    matrix_t: Array,
    last_output: Array,
    last_memory: Array,
    output: Array,
    memory: Array,
    derivatives: Array,
) -> None:
    steps, count, gates, width = drive.shape
    product = np.zeros((count, gates * width), drive.dtype)
    recurrent = product.reshape(1, count, gates, width)
    for t in range(steps):
        multiply(output if t else last_output, max(t - 1, 0), matrix_t, product)
        for example in range(count):
            for j in range(width):
                given = _plus(_gates(drive, t, example, j), _gates(biases, 0, 0, j))
                own = _plus(_gates(recurrent, 0, example, j), _gates(biases, 0, 1, j))
                last = last_memory[0, example, j]
                if gates == _LSTM_GATES:
                    h, kept, of_lstm = cells.lstm(given, own, last)
                    if len(derivatives):
                        _store(of_lstm, derivatives, t, example, j)
                else:
                    h, kept, of_gru = cells.gru(given, own, last)
                    if len(derivatives):
                        _store(of_gru, derivatives, t, example, j)
                output[t, example, j] = h
                memory[t, example, j] = last_memory[0, example, j] = kept


@compiled
def _jvp(
    drive: Array, own: Array, derivatives: Array, output: Array, matrix_t: Array, smallest: float
) -> None:
    steps, count, gates, width = drive.shape
    product = np.zeros((count, gates * width), drive.dtype)
    shares, flat = product.reshape(1, count, gates, width), product.reshape(-1)
    flat_own, carried = own.reshape(steps, -1), np.zeros((count, width), drive.dtype)
    for t in range(steps):
        if t:
            multiply(output, t - 1, matrix_t, product)
        # Apart, because a short loop is only vectorised if it reads few arrays.
        for i in range(len(flat)):
            flat[i] += flat_own[t, i]
        for example in range(count):
            for j in range(width):
                share, d = _gates(shares, 0, example, j), _derivatives(derivatives, t, example, j)
                if gates == _LSTM_GATES:  # whose `own` is its `drive`
                    tangent, kept = cells.lstm_jvp(share, d, carried[example, j])
                else:
                    given = _gates(drive, t, example, j)
                    tangent, kept = cells.gru_jvp(given, share, d, carried[example, j])
                output[t, example, j] = flushed(tangent, smallest)
                carried[example, j] = flushed(kept, smallest)


@compiled
def _vjp(
    drive: Array, own: Array, derivatives: Array, output: Array, matrix_t: Array, smallest: float
) -> None:
    steps, count, gates, width = drive.shape
    product, carried = np.zeros((count, width), drive.dtype), np.zeros((count, width), drive.dtype)
    own_rows = own.reshape(steps, count, gates * width)
    for t in range(steps - 1, -1, -1):
        if t < steps - 1:
            multiply(own_rows, t + 1, matrix_t, product)
        for example in range(count):
            for j in range(width):
                cotangent = flushed(output[t, example, j] + product[example, j], smallest)
                d = _derivatives(derivatives, t, example, j)
                if gates == _LSTM_GATES:
                    of_gates, kept = cells.lstm_vjp(cotangent, d, carried[example, j])
                    _store(of_gates, own, t, example, j)
                else:
                    of_drive, of_own, kept = cells.gru_vjp(cotangent, d, carried[example, j])
                    _store(of_drive, drive, t, example, j)
                    _store(of_own, own, t, example, j)
                carried[example, j] = flushed(kept, smallest)
