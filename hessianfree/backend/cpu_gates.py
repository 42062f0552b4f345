"""The NumPy forms of the primitives for gated and bidirectional recurrences."""

import numpy as np

from hessianfree.backend import cells
from hessianfree.backend.contract import Array, Backend
from hessianfree.backend.gates import Cell, CellSignals, CellValues


class NumpyGates(Backend):
    """The reference for the GPU's kernels, and for the CPU's compiled loops."""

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
        step = cells.lstm if cell is Cell.LSTM else cells.gru
        output, memory, derivatives = step(_parts(drive, width), _parts(own, width), memory)
        values.output[...], values.memory[...] = output, memory
        if values.derivatives is not None:
            np.concatenate(derivatives, axis=1, out=values.derivatives)

    def linear_cell_step(
        self, cell: Cell, signals: CellSignals, carried: Array, back: bool
    ) -> None:
        drive, own, (output,), derivatives = (_parts(array, carried.shape[1]) for array in signals)
        if cell is Cell.LSTM and back:
            own[...], carried[...] = cells.lstm_vjp(output, derivatives, carried)
        elif cell is Cell.LSTM:
            output[...], carried[...] = cells.lstm_jvp(own, derivatives, carried)
        elif back:
            drive[...], own[...], carried[...] = cells.gru_vjp(output, derivatives, carried)
        else:
            output[...], carried[...] = cells.gru_jvp(drive, own, derivatives, carried)


def _parts(matrix: np.ndarray, width: int) -> np.ndarray:
    """A view whose first axis is the gate."""
    return matrix.reshape(len(matrix), -1, width).swapaxes(0, 1)
