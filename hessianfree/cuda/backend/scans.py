"""The launches of the scans through time."""

from typing import Any

from hessianfree.backend import Activation, Array, Diagonals, Precision
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import BLOCK, NARROW, Grid, ceil_div, formula_arguments

# As in cuda_src/scan.cuh, cluster.cuh, scan_cluster.cu and scan_step.cu.
SCAN_TILE, STEP_TILE = 8, 32
CLUSTER, CLUSTER_WIDTH, CLUSTER_EXAMPLES = 8, 512, 24

# With more blocks per multiprocessor than this, a step is large enough for cuBLAS to do better.
_STEP_WAVES = 2


class GpuScans(GpuRuntime):
    """One launch if a block or a cluster can hold a layer's matrix, and else one per step."""

    def can_scan(self, width: int, count: int, precision: Precision, stateful: bool) -> bool:
        if width <= NARROW:
            return True
        fits = _step_grid(width, count).block_count <= _STEP_WAVES * self.device.multiprocessors
        fits = fits or self._has_clusters_for(width, count)
        return fits and precision is not Precision.FULL and not stateful

    def scan_forward(
        self,
        f: Activation,
        x: Array,
        count: int,
        bias: Array | None,
        matrix: Array | None,
        leak: tuple[Array, Array] | None,
        derivative: Array | None,
    ) -> None:
        rate, memory = leak or (None, None)
        arguments = {"bias": bias, "matrix": matrix, "rate": rate, "memory": memory}
        arguments |= formula_arguments(f)
        self._persistent("scan_forward", x, count, {"derivative": derivative}, **arguments)

    def scan_linear(
        self,
        x: Array,
        count: int,
        bias: Array | None,
        matrix: Array | None,
        jacobian: Diagonals,
        reverse: bool,
        precision: Precision,
    ) -> None:
        if x.shape[1] > NARROW:
            self._wide(x, count, bias, matrix, jacobian.into, reverse)
            return
        stateful = jacobian.keep is not None
        kernel = "scan_stateful" if stateful else "scan_linear"
        by_columns = matrix is not None and matrix.transposed
        self._persistent(
            kernel if precision is Precision.FULL else f"{kernel}_tf32",
            x,
            count,
            jacobian._asdict() if stateful else {"into": jacobian.into},
            bias=bias,
            matrix=matrix.T if matrix is not None and by_columns else matrix,
            by_columns=by_columns,
            reverse=reverse,
        )

    def _persistent(
        self, kernel: str, x: Array, count: int, like_x: dict[str, Array], **arguments: Any
    ) -> None:
        assert all(array is None or array.stride == x.stride for array in like_x.values())
        grid = Grid((ceil_div(count, SCAN_TILE), 1), (BLOCK, 1, 1))
        self.launch(kernel, grid, x=x, count=count, **like_x, **arguments)

    def _has_clusters_for(self, width: int, count: int) -> bool:
        # A cluster's multiprocessors are neighbours, so some are left over.
        at_once = self.device.multiprocessors // (CLUSTER + 1)
        fits = width <= CLUSTER_WIDTH and count <= _STEP_WAVES * at_once * CLUSTER_EXAMPLES
        return fits and self.device.largest_cluster >= CLUSTER

    def _wide(
        self, x: Array, count: int, bias: Array, matrix: Array, derivative: Array, reverse: bool
    ) -> None:
        if self._has_clusters_for(x.shape[1], count):
            assert derivative is None or derivative.stride == x.stride
            grid = Grid((CLUSTER, ceil_div(count, CLUSTER_EXAMPLES)), (BLOCK, 1, 1))
            arrays = {"x": x, "bias": bias, "matrix_t": matrix.T, "derivative": derivative}
            self.launch("scan_cluster", grid, count=count, reverse=reverse, **arrays)
            return
        steps = [slice(start, start + count) for start in range(0, x.shape[0], count)]
        previous = None
        for rows in reversed(steps) if reverse else steps:
            self.launch(
                "scan_step",
                _step_grid(x.shape[1], count),
                x=x[rows],
                bias=bias,
                previous=previous,
                matrix_t=matrix.T,
                derivative=None if derivative is None else derivative[rows],
            )
            previous = x[rows]


def _step_grid(width: int, count: int) -> Grid:
    return Grid((ceil_div(width, STEP_TILE), ceil_div(count, STEP_TILE)), (BLOCK, 1, 1))
