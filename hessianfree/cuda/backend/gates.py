"""The launches of the primitives for gated and bidirectional recurrences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hessianfree.backend import Array, Precision
from hessianfree.backend.gates import Cell, CellSignals, CellValues
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import BLOCK, NO_LIMIT, PACK, Grid, ceil_div

# As in cuda_src/gate_scan.cuh and tensor_cores.cuh.
CELL_WIDTH, CELL_TILE, CHUNK = 128, 2, 16

# At full precision a scan reads the matrix at every step. Beyond this, cuBLAS does better.
_PLAIN_WIDTH = 64


class GpuGates(GpuRuntime):
    """One persistent launch for a narrow layer, and a product and a launch per step otherwise."""

    def flip_steps(
        self, source: Array, lengths: Array, out: Array, increment: bool = False
    ) -> None:
        self._pointwise(
            "flip_steps", out, source=source, lengths=lengths, out=out, increment=increment
        )

    def cell_step(self, cell: Cell, values: CellValues, product: Array) -> None:
        grid = _thread_per_unit(values.output)
        self.launch("cell_step", grid, cell=cell.name, product=product, **values._asdict())

    def linear_cell_step(
        self, cell: Cell, signals: CellSignals, carried: Array, back: bool
    ) -> None:
        arguments = {"cell": cell.name, "carried": carried, "back": back, **signals._asdict()}
        self.launch("linear_cell_step", _thread_per_unit(carried), **arguments)

    def can_scan_cell(
        self, shape: tuple[int, int], count: int, precision: Precision, is_linear: bool
    ) -> bool:
        return shape[1] <= (_PLAIN_WIDTH if precision is Precision.FULL else CELL_WIDTH)

    def scan_operand(
        self, cell: Cell, matrix: Array, back: bool, precision: Precision
    ) -> tuple[Array, Callable[[], None]]:
        if precision is Precision.FULL:
            source = matrix.T if back else matrix
            out = self.matrix(*source.shape)
            return out, partial(self.copy, source, out)
        out = self.vector(cell.gates * CELL_WIDTH**2 // 2)  # two halves in each
        grid = Grid((CELL_WIDTH // CHUNK, cell.gates), (BLOCK, 1, 1))
        pack = partial(self.launch, "pack_cell_matrix", grid, matrix=matrix, back=back, out=out)
        return out, pack

    def scan_cell(
        self, cell: Cell, values: CellValues, count: int, matrix: Array, precision: Precision
    ) -> None:
        self._scan("scan_cell", count, precision, cell=cell.name, matrix=matrix, **values._asdict())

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
        signals.add_biases(self, biases)
        arguments = {"cell": cell.name, "matrix": matrix, "back": back, **signals._asdict()}
        self._scan("scan_linear_cell", count, precision, **arguments)

    def _scan(self, kernel: str, count: int, precision: Precision, **arguments: Any) -> None:
        grid = Grid((ceil_div(count, CELL_TILE), 1), (BLOCK, 1, 1))
        name = kernel if precision is Precision.FULL else f"{kernel}_halves"
        self.launch(name, grid, count=count, **arguments)


def _thread_per_unit(step: Array) -> Grid:
    return Grid.over_packs((step.shape[0], PACK * step.shape[1]), NO_LIMIT)
