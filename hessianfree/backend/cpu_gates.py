"""The NumPy forms of the primitives for gated and bidirectional recurrences.

``cuda_src/gate_cells.cuh`` is their twin.
"""

import numpy as np

from hessianfree.backend.contract import Array, Backend
from hessianfree.backend.gates import Cell, CellSignals, CellValues


class NumpyGates(Backend):
    """The reference for the GPU's kernels."""

    def flip_steps(
        self, source: Array, lengths: Array, out: Array, increment: bool = False
    ) -> None:
        count = len(lengths)
        steps = np.arange(len(source) // count)[:, None]
        mirrored = np.where(steps < lengths, lengths - 1 - steps, steps)
        flipped = source[(mirrored * count + np.arange(count)).ravel()]
        out[...] = out + flipped if increment else flipped

    def cell_step(self, cell: Cell, values: CellValues, product: Array) -> None:
        width = values.output.shape[1]
        drive = values.drive if values.bias is None else values.drive + values.bias
        own = values.own_bias[None] if product is None else product + values.own_bias
        memory = 0 if values.last_memory is None else values.last_memory
        step = _lstm if cell is Cell.LSTM else _gru
        step(_parts(drive, width), _parts(own, width), memory, values)

    def linear_cell_step(
        self, cell: Cell, signals: CellSignals, carried: Array, back: bool
    ) -> None:
        drive, own, (output,), derivatives = (_parts(array, carried.shape[1]) for array in signals)
        _LINEAR[cell, back](drive, own, output, derivatives, carried)


def _parts(matrix: np.ndarray, width: int) -> np.ndarray:
    """A view whose first axis is the gate."""
    return matrix.reshape(len(matrix), -1, width).swapaxes(0, 1)


def _logistic(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5


def _lstm(drive: Array, own: Array, last: Array, out: CellValues) -> None:
    a = drive + own
    (i, f), g, o = _logistic(a[:2]), np.tanh(a[2]), _logistic(a[3])
    written, kept = i * g, f * last
    squashed = np.tanh(np.add(written, kept, out=out.memory))
    h = np.multiply(o, squashed, out=out.output)
    if out.derivatives is not None:
        lost = 1 - f
        by_gates = written * (1 - i), kept * lost, i - written * g, h * (1 - o)
        np.concatenate([*by_gates, lost, o - h * squashed], axis=1, out=out.derivatives)


def _gru(drive: Array, own: Array, last: Array, out: CellValues) -> None:
    r, z = _logistic(drive[:2] + own[:2])
    n = np.tanh(drive[2] + r * own[2])
    kept = z * (last - n)
    np.add(n, kept, out=out.output)
    if out.derivatives is not None:
        lost = 1 - z
        by_n = lost * (1 - n * n)
        by_own = by_n * r
        by_gates = by_own * own[2] * (1 - r), kept * lost, by_n
        np.concatenate([*by_gates, lost, by_own], axis=1, out=out.derivatives)


def _lstm_jvp(drive: Array, own: Array, output: Array, derivatives: Array, carried: Array) -> None:
    drive *= derivatives[:4]
    carried += drive[0] + drive[1] + drive[2] - derivatives[4] * carried
    np.add(drive[3], derivatives[5] * carried, out=output)


def _lstm_vjp(drive: Array, own: Array, output: Array, derivatives: Array, carried: Array) -> None:
    carried += derivatives[5] * output
    np.multiply(derivatives[:3], carried, out=drive[:3])
    np.multiply(derivatives[3], output, out=drive[3])
    carried -= derivatives[4] * carried


def _gru_jvp(drive: Array, own: Array, output: Array, derivatives: Array, carried: Array) -> None:
    drive[:2] += own[:2]
    drive *= derivatives[:3]
    carried += drive[0] + drive[1] + drive[2] + derivatives[4] * own[2] - derivatives[3] * carried
    output[...] = carried


def _gru_vjp(drive: Array, own: Array, output: Array, derivatives: Array, carried: Array) -> None:
    carried += output
    np.multiply(derivatives[:3], carried, out=drive)
    own[:2] = drive[:2]
    np.multiply(derivatives[4], carried, out=own[2])
    carried -= derivatives[3] * carried


_LINEAR = {
    (Cell.LSTM, False): _lstm_jvp,
    (Cell.LSTM, True): _lstm_vjp,
    (Cell.GRU, False): _gru_jvp,
    (Cell.GRU, True): _gru_vjp,
}
