"""The LSTM and the GRU, and their three passes through time.

As in ``recurrence.py``, whatever comes from other layers is one product for all steps, and each
loop is the oracle of the backend's scan that replaces it where there is one.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.backend.gates import Cell, CellSignals, CellValues
from hessianfree.nn.affine import AffinePasses, sum_of_links
from hessianfree.nn.directions import Directed
from hessianfree.nn.layer import Fit, Passes, Signals, Wiring
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import State

# Added to the bias of the gate that keeps the memory, which is the second in both cells.
_KEEPING_BIAS = 1.0


class _Work(NamedTuple):
    """The arrays of a forward pass."""

    drive: Array
    memory: Array
    derivatives: Array | None
    matrix: Array
    #: Room for one step's product with `matrix`; None if a scan does those.
    product: Array | None


class Gated(Directed):
    """A layer of gated cells."""

    cell: Cell
    keeps_work = True
    bulk = 6
    _arguments = ("size",)

    def __init__(self, size: int, bidirectional: bool = False, skip_input: bool = False) -> None:
        super().__init__(size, "linear", bidirectional, skip_input)

    def fit(self, sources: Sequence[Shape]) -> Fit:
        if not sources:
            raise ValueError("must have a source, and has none")
        self.require_no_activation()
        return super().fit(sources)

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return source.channels_when_flat

    def adjust_initial(
        self, weights: np.ndarray, links: Sequence[Sequence[Block]], loops: Sequence[Block]
    ) -> None:
        for block in loops:
            block.bias(weights)[self.size : 2 * self.size] += _KEEPING_BIAS

    def prepare_one_way(self, scratch: Scratch, wiring: Wiring, state: State) -> None:
        backend, cell, (rows, width) = scratch.backend, self.cell, state.output.shape
        scans = backend.can_scan_cell((rows, width), state.count, scratch.precision, False)
        state.work = _Work(
            drive=backend.matrix(rows, cell.gates * width),
            memory=backend.matrix(rows, width) if cell is Cell.LSTM else state.output,
            derivatives=backend.matrix(rows, cell.derivatives * width)
            if state.differentiate
            else None,
            matrix=_recurrent_matrix(scratch, cell, wiring, scans, back=False),
            product=None if scans else backend.matrix(state.count, cell.gates * width),
        )

    def forward_one_way(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        work, rows = state.work, state.rows(steps)
        bias = sum_of_links(backend, wiring, rows, work.drive[rows])
        own_bias = wiring.loops[0].bias(wiring.weights)

        def values(steps: range) -> CellValues:
            rows, before = state.rows(steps), state.rows_at(steps.start - 1)
            if steps.start:
                last = state.output[before], work.memory[before]
            else:
                first = state.initial_output
                last = first, state.initial_memory if self.cell is Cell.LSTM else first
            derivatives = None if work.derivatives is None else work.derivatives[rows]
            results = state.output[rows], work.memory[rows], derivatives
            return CellValues(work.drive[rows], bias, own_bias, *last, *results)

        if work.product is None:
            backend.scan_cell(self.cell, values(steps), state.count, work.matrix, wiring.precision)
            return
        for step in steps:
            now = values(range(step, step + 1))
            product = None if now.last_output is None else work.product
            if product is not None:
                backend.matmul(now.last_output, work.matrix, product, False, wiring.precision)
            backend.cell_step(self.cell, now, product)

    def linearize_one_way(
        self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> Passes:
        return _CellPasses(self.cell, scratch, wiring, state, signals)


class LSTM(Gated):
    """Long short-term memory, with the gates (i, f, g, o) and both biases of ``torch.nn.LSTM``.

    Parameters
    ----------
    size : int
        The number of units in each direction.
    bidirectional : bool
        Whether as many units again run from each sequence's end to its start.
    skip_input : bool
        Whether the input, which must have `size` units, goes to every gate without a matrix.
    """

    cell, gates = Cell.LSTM, Cell.LSTM.gates
    keeps_memory = True


class GRU(Gated):
    """Gated recurrent units, with the gates (r, z, n) and both biases of ``torch.nn.GRU``.

    Parameters
    ----------
    size : int
        The number of units in each direction.
    bidirectional : bool
        Whether as many units again run from each sequence's end to its start.
    skip_input : bool
        Whether the input, which must have `size` units, goes to every gate without a matrix.
    """

    cell, gates = Cell.GRU, Cell.GRU.gates


def _recurrent_matrix(
    scratch: Scratch, cell: Cell, wiring: Wiring, scans: bool, back: bool
) -> Array:
    """The matrix, or `back` its transpose, in the form that the scan or else a product reads."""
    backend, precision, (block,) = scratch.backend, scratch.precision, wiring.loops
    if not scans:
        return scratch.right_operand(block, wiring.weights, back)
    make = partial(backend.scan_operand, cell, block.matrix(wiring.weights), back, precision)
    return scratch.derived((block, back), make)


class _CellPasses:
    """Carries a tangent forward through time, and a cotangent backward."""

    def __init__(
        self, cell: Cell, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> None:
        assert signals.output is not None
        self._cell, self._scratch, self._count = cell, scratch, state.count
        rows, width = state.output.shape
        own = drive = scratch.signal_matrix(rows, cell.gates * width)
        maps = [(wiring, drive)]
        if cell is Cell.GRU:  # its reset gate scales only its own share
            own = scratch.signal_matrix(*drive.shape)
            maps = [(wiring._replace(loops=()), drive), (wiring._replace(links=()), own)]
        self._maps = [
            (AffinePasses(scratch, part, state, steady_bias=True), out) for part, out in maps
        ]
        derivatives = scratch.fixed(state.part_of(state.work.derivatives))
        self._signals = CellSignals(drive, own, signals.output.array, derivatives)
        scans = scratch.backend.can_scan_cell((rows, width), state.count, scratch.precision, True)
        self._matrices = [
            _recurrent_matrix(scratch, cell, wiring, scans, back) for back in (False, True)
        ]
        self._steps: list[CellSignals] = []  # unless a scan takes them
        if not scans:
            self._steps = [self._signals.rows(state.rows_at(step)) for step in state.steps]
            self._carried = scratch.matrix(state.count, width, Precision.FULL)

    def jvp(self, v: Array) -> None:
        biases = [affine.jvp(v, out) for affine, out in self._maps]
        self._scratch.backend.clear_padding(self._signals.output)
        self._through_time(biases, back=False)

    def vjp(self, out: Array | None) -> None:
        self._through_time([], back=True)
        for affine, cotangent in self._maps:
            affine.vjp(cotangent, out)

    def layer_ios(self) -> list[LayerIO]:
        return [io for affine, cotangent in self._maps for io in affine.layer_ios(cotangent)]

    def _through_time(self, biases: Sequence[Array], back: bool) -> None:
        scratch, backend, matrix = self._scratch, self._scratch.backend, self._matrices[back]
        if not self._steps:
            backend.scan_linear_cell(
                self._cell, self._signals, biases, self._count, matrix, back, scratch.precision
            )
            return
        self._signals.add_biases(backend, biases)
        backend.fill(self._carried, 0)
        result = None
        for step in reversed(self._steps) if back else self._steps:
            if result is not None:
                scratch.matmul(result, matrix, step.output if back else step.own, increment=True)
            backend.linear_cell_step(self._cell, step, self._carried, back)
            result = step.own if back else step.output
