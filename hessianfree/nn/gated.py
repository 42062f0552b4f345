"""The LSTM and the GRU, and their three passes through time.

As in ``recurrence.py``, whatever comes from other layers is one product for all steps, and each
loop is the oracle of the backend's scan that replaces it where there is one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.backend.gates import Cell, CellSignals, CellValues
from hessianfree.nn.affine import AffinePasses, sum_of_links
from hessianfree.nn.directions import Directed, flag
from hessianfree.nn.layer import Fit, Passes, Signals, Wiring
from hessianfree.nn.layer_io import Feed, LayerIO
from hessianfree.nn.parameters import Block, Form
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
    #: Room for a learnt start: any cells, and then the output.
    start: list[Array]


class Gated(Directed):
    """A layer of gated cells."""

    cell: Cell
    keeps_work = True
    bulk = 6
    learn_start = False
    _arguments = ("size",)

    def __init__(
        self,
        size: int,
        bidirectional: bool = False,
        skip_input: bool = False,
        learn_start: bool = False,
    ) -> None:
        super().__init__(size, "linear", bidirectional, skip_input)
        self.learn_start = flag("learn_start", learn_start)
        if self.learn_start and self.bidirectional:
            raise ValueError("a bidirectional layer cannot have learn_start")

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | ({"learn_start": True} if self.learn_start else {})

    def fit(self, sources: Sequence[Shape]) -> Fit:
        if not sources:
            raise ValueError("must have a source, and has none")
        self.require_no_activation()
        fit, start = super().fit(sources), Form(0, (1 + self.keeps_memory) * self.size)
        return fit._replace(loops=[*fit.loops, start]) if self.learn_start else fit

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return source.channels_when_flat

    def adjust_initial(
        self, weights: np.ndarray, links: Sequence[Sequence[Block]], loops: Sequence[Block]
    ) -> None:
        for block in loops[: 1 + self.bidirectional]:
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
            start=[
                backend.matrix(state.count, width)
                for _ in range(self.learn_start * (1 + self.keeps_memory))
            ],
        )
        if self.learn_start and state.differentiate:
            state.earlier = backend.matrix(rows, width)

    def forward_one_way(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        work, rows = state.work, state.rows(steps)
        bias = sum_of_links(backend, wiring, rows, work.drive[rows])
        own_bias = wiring.loops[0].bias(wiring.weights)

        first = self._first(backend, wiring, state) if steps.start == 0 else (None, None)

        def values(steps: range) -> CellValues:
            rows, before = state.rows(steps), state.rows_at(steps.start - 1)
            output, memory = (state.output[before], work.memory[before]) if steps.start else first
            derivatives = None if work.derivatives is None else work.derivatives[rows]
            results = state.output[rows], work.memory[rows], derivatives
            return CellValues(work.drive[rows], bias, own_bias, output, memory, *results)

        if work.product is None:
            backend.scan_cell(self.cell, values(steps), state.count, work.matrix, wiring.precision)
        for step in () if work.product is None else steps:
            now = values(range(step, step + 1))
            product = None if now.last_output is None else work.product
            if product is not None:
                backend.matmul(now.last_output, work.matrix, product, False, wiring.precision)
            backend.cell_step(self.cell, now, product)
        if self.learn_start and steps.stop == state.steps.stop:
            state.note_earlier(backend, work.start[-1])

    def _first(self, backend: Backend, wiring: Wiring, state: State) -> tuple[Array, Array]:
        """The output and the memory before step 0. None stands for zeros."""
        start, output = state.work.start, state.initial_output
        for part in start:
            backend.fill(part, 0)
        if not _is_learnt(wiring, state):
            return output, state.initial_memory if self.cell is Cell.LSTM else output
        bias = wiring.loops[1].bias(wiring.weights)
        for index, part in enumerate(start):
            backend.iadd(part, bias[index * self.size : (index + 1) * self.size])
        return start[-1], start[0]

    def linearize_one_way(
        self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> Passes:
        kind = _PassesWithStart if self.learn_start else _CellPasses
        return kind(self.cell, scratch, wiring, state, signals)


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
    learn_start : bool
        Whether sequences that are given no initial state start in a learnt one, and not in zeros.

    Notes
    -----
    In ``get_weights`` the gates lie side by side. The recurrent connection's bias acts at every
    step, and starts 1 higher in f, which keeps the memory. A learnt start is the bias of
    ``(post, post, 1)``, with the cells first, if the layer runs one way.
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
    learn_start : bool
        Whether sequences that are given no initial state start in a learnt one, and not in zeros.

    Notes
    -----
    In ``get_weights`` the gates lie side by side. The recurrent connection's bias acts at every
    step, and starts 1 higher in z, which keeps the memory. A learnt start is the bias of
    ``(post, post, 1)``, if the layer runs one way.
    """

    cell, gates = Cell.GRU, Cell.GRU.gates


def _is_learnt(wiring: Wiring, state: State) -> bool:
    """Whether these steps follow a learnt start."""
    is_given = state.initial_output is not None or state.initial_memory is not None
    return len(wiring.loops) > 1 and state.first_step == 0 and not is_given


def _recurrent_matrix(
    scratch: Scratch, cell: Cell, wiring: Wiring, scans: bool, back: bool
) -> Array:
    """The matrix, or `back` its transpose, in the form that the scan or else a product reads."""
    backend, precision, block = scratch.backend, scratch.precision, wiring.loops[0]
    if not scans:
        return scratch.right_operand(block, wiring.weights, back)
    make = partial(backend.scan_operand, cell, block.matrix(wiring.weights), back, precision)
    return scratch.derived((block, back), make)


class _CellPasses:
    """Carries a tangent forward through time, and a cotangent backward."""

    #: The rows of its signals that come before step 0.
    _lead = 0

    def __init__(
        self, cell: Cell, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> None:
        assert signals.output is not None
        self._cell, self._scratch, self._count = cell, scratch, state.count
        width, rows = state.output.shape[1], self._lead + state.output.shape[0]
        own = drive = scratch.signal_matrix(rows, cell.gates * width)
        maps = [(wiring, drive)]
        if cell is Cell.GRU:  # its reset gate scales only its own share
            own = scratch.signal_matrix(*drive.shape)
            maps = [(wiring._replace(loops=()), drive), (wiring._replace(links=()), own)]
        self._maps = [
            (
                AffinePasses(scratch, part, state, steady_bias=True),
                out[self._lead :] if self._lead else out,
            )
            for part, out in maps
        ]
        derivatives = state.part_of(state.work.derivatives)
        self._signals = CellSignals(drive, own, *self._sides(signals.output.array, derivatives))
        scans = scratch.backend.can_scan_cell((rows, width), state.count, scratch.precision, True)
        self._matrices = [
            _recurrent_matrix(scratch, cell, wiring, scans, back) for back in (False, True)
        ]
        self._steps: list[CellSignals] = []  # unless a scan takes them
        if not scans:
            steps = range(rows // state.count)
            self._steps = [self._signals.rows(state.rows_at(step)) for step in steps]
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

    def _sides(self, output: Array, derivatives: Array) -> tuple[Array, Array]:
        """These two, as the steps read them."""
        return output, self._scratch.fixed(derivatives)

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


class _PassesWithStart(_CellPasses):
    """A learnt start is one more step, whose last gates go straight to any cells and the output."""

    def __init__(
        self, cell: Cell, scratch: Scratch, wiring: Wiring, state: State, signals: Signals
    ) -> None:
        self._lead, width = state.count, state.output.shape[1]
        self._gates = slice(2 * width, cell.gates * width)
        super().__init__(cell, scratch, wiring, state, signals)
        self._first = self._signals.drive[: self._lead, self._gates]
        rows = slice(None if _is_learnt(wiring, state) else 0)
        self._start = Feed(wiring.loops[1], state.output[: self._lead, :0], bias_rows=rows)
        self._ones = scratch.backend.matrix(1, self._lead, scratch.precision)
        scratch.backend.fill(self._ones[:, rows], 1)

    def jvp(self, v: Array) -> None:
        backend, signals = self._scratch.backend, self._signals
        for affine, out in self._maps:
            if (bias := affine.jvp(v, out)) is not None:
                backend.iadd(out, bias)
        for gates in signals.drive, signals.own:
            backend.fill(gates[: self._lead], 0)
        backend.iadd(self._first[self._start.bias_rows], self._start.block.bias(v))
        self._through_time([None] * len(self._maps), back=False)
        backend.clear_padding(self._output)
        backend.copy(signals.output[self._lead :], self._output)

    def vjp(self, out: Array | None) -> None:
        backend, signal = self._scratch.backend, self._signals.output
        backend.fill(signal[: self._lead], 0)
        backend.copy(self._output, signal[self._lead :])
        super().vjp(out)
        if out is not None:
            self._scratch.matmul(self._ones, self._first, self._start.block.whole(out))

    def layer_ios(self) -> list[LayerIO]:
        return [*super().layer_ios(), LayerIO([self._start], self._first)]

    def _sides(self, output: Array, derivatives: Array) -> tuple[Array, Array]:
        scratch, self._output, rows = self._scratch, output, self._lead + output.shape[0]
        longer = scratch.backend.matrix(rows, derivatives.shape[1], scratch.precision)
        scratch.backend.fill(longer[: self._lead, self._gates], 1)
        scratch.keep_copy(derivatives, longer[self._lead :])
        return scratch.signal_matrix(rows, output.shape[1]), longer
