"""The primitives of the GPU backend: for each, its grid and its launches."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.backend import Activation, Array, Penalty, Precision
from hessianfree.backend.rowwise import probability_floor
from hessianfree.cuda.backend.chains import GpuChains
from hessianfree.cuda.backend.dry import DryLaunches
from hessianfree.cuda.backend.factors import GpuFactors
from hessianfree.cuda.backend.gates import GpuGates
from hessianfree.cuda.backend.images import GpuImages
from hessianfree.cuda.backend.mixed_scale import GpuMixedScale
from hessianfree.cuda.backend.products import GpuProducts
from hessianfree.cuda.backend.scans import GpuScans
from hessianfree.cuda.backend.solves import GpuSolves
from hessianfree.cuda.backend.whitening import GpuWhitening
from hessianfree.cuda.driver.array import DeviceArray, with_padding
from hessianfree.cuda.driver.kernels import (
    BLOCK,
    NO_LIMIT,
    ONE_BLOCK,
    PACK,
    WARP,
    Grid,
    ceil_div,
    formula_arguments,
    kind_of,
    power_of_two,
)

ENTRIES_EACH = 4  # as in cuda_src/j_dot.cu
LINE_BYTES = 16  # as in cuda_src/pointwise.cu


class GpuBackend(
    GpuSolves,
    GpuChains,
    GpuProducts,
    GpuScans,
    GpuFactors,
    GpuGates,
    GpuImages,
    GpuMixedScale,
    GpuWhitening,
):
    """Computes on the GPU, with the kernels of ``cuda_src`` and with cuBLAS."""

    def precisions(self) -> tuple[Precision, ...]:
        return self._precisions

    @cached_property
    def _precisions(self) -> tuple[Precision, ...]:
        has_tensor_types = self.device.capability >= (8, 0)
        if self.dtype == np.float32 and has_tensor_types and self.device.cublas:
            return tuple(Precision)
        return (Precision.FULL,)

    def dry(self) -> Any:
        return _DryGpuBackend(self.dtype)

    # Plain primitives

    def fill(self, out: Array, value: float) -> None:
        if value == 0:  # the padding too, in case an overflow has reached it
            out = out.padded
            if out.is_contiguous and out.size:
                self._clear(out)
                return
        self._pointwise("fill", out, out=out, value=value)

    def clear_padding(self, out: Array) -> None:
        whole, (rows, cols) = out.padded, out.shape
        for strip in whole[rows:], whole[:rows, cols:]:
            self.fill(strip, 0)

    def copy(self, source: Array, out: Array) -> None:
        if source.transposed:
            grid = Grid.over_tiles(source.shape, WARP, WARP)
            kernel = "transpose" if source.dtype == out.dtype else "transpose_converted"
            self.launch(kernel, grid, source=source.T, out=out)
        else:
            self._pointwise(
                "copy" if source.dtype == out.dtype else "convert", out, source=source, out=out
            )

    def take_rows(self, source: Array, indices: Array, out: Array) -> None:
        self._pointwise("take_rows", out, source=source, indices=indices, out=out)

    def combine(self, a: float, x: Array, b: float, y: Array, out: Array) -> None:
        self._pointwise("combine", out, a=a, x=x, b=b, y=y, out=out)

    def multiply(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        scales = a is out and not increment
        a, b, out = with_padding(a, b, out)
        if scales and _has_whole_lines(out) and _has_whole_lines(b):
            lines = ceil_div(out.shape[0], 2) * out.shape[1] * out.dtype.itemsize // LINE_BYTES
            grid = Grid((ceil_div(lines, BLOCK), 1), (BLOCK, 1, 1))
            self.launch("scale_lines", grid, x=out, factors=b)
        else:
            self._pointwise("multiply", out, a=a, b=b, out=out, increment=increment)

    def iadd(self, a: Array, row: Array) -> None:
        self._pointwise("iadd", a, a=a, shift=row)

    def scale_columns(self, a: Array, row: Array) -> None:
        self._pointwise("scale_columns", a, a=a, factors=row)

    def sum_cols(self, a: Array, out: Array, increment: bool = False) -> None:
        grid = Grid.over_packs(a.shape, self.device.resident_blocks, rows_each=8)
        if grid.blocks[1] > 1:
            partials = self._partials((grid.blocks[1], a.shape[1]), self.dtype)
            self.launch("sum_cols", grid, a=a, out=partials, increment=False)
            a = partials
            # Narrow blocks, so that many threads share each column's partial sums.
            grid = Grid.over_packs(a.shape, NO_LIMIT, rows_each=a.shape[0], least_width=2)
        self.launch("sum_cols", grid, a=a, out=out, increment=increment)

    def dot(self, x: Array, y: Array, out: Array, increment: bool = False) -> None:
        self._sum("dot", self._filling(x), 1, out, increment, x=x, y=y)

    def j_dot(
        self, matrices: Array, v: Array, out: Array, transpose: bool, increment: bool = False
    ) -> None:
        arguments = {"matrices": matrices, "v": v, "out": out, "increment": increment}
        if transpose:
            self._pointwise("j_dot_transposed", out, **arguments)
        else:
            lanes = min(power_of_two(ceil_div(v.shape[1], 2 * PACK)), WARP)
            blocks = ceil_div(out.shape[0] * ceil_div(out.shape[1], ENTRIES_EACH), BLOCK // lanes)
            self.launch("j_dot", Grid((max(blocks, 1), 1), (lanes, BLOCK // lanes, 1)), **arguments)

    # Nonlinearities

    def activate(
        self, f: Activation, x: Array, bias: Array | None, out: Array, derivative: Array | None
    ) -> None:
        chosen = formula_arguments(f)
        self._pointwise("activate", out, **chosen, x=x, bias=bias, out=out, derivative=derivative)

    def softmax(self, x: Array, out: Array) -> None:
        self._rowwise("softmax", x, x=x, least=probability_floor(self.dtype), out=out)

    def softmax_product(self, p: Array, v: Array, out: Array, scale: Array | None = None) -> None:
        self._rowwise("softmax_product", p, p=p, v=v, scale=scale, out=out)

    def log_softmax(self, x: Array, out: Array) -> None:
        self._rowwise("log_softmax", x, x=x, out=out)

    def log_softmax_product(self, log_p: Array, v: Array, out: Array, transpose: bool) -> None:
        self._rowwise("log_softmax_product", v, log_p=log_p, v=v, transpose=transpose, out=out)

    # Losses

    def add_penalty(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        total: Array,
        weights: Array = None,
    ) -> None:
        arguments = self._penalty_arguments(penalty, x, targets, weights)
        self._sum("penalty_sum", self._filling(x), scale, total, increment=True, **arguments)

    def add_penalty_gradient(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        arguments = self._penalty_arguments(penalty, x, targets, weights)
        self._pointwise("add_penalty_derivative", x, order=1, scale=scale, out=out, **arguments)

    def add_penalty_curvature(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        arguments = self._penalty_arguments(penalty, x, targets, weights)
        self._pointwise("add_penalty_derivative", x, order=2, scale=scale, out=out, **arguments)

    def add_cross_entropy(self, logits: Array, targets: Array, scale: float, total: Array) -> None:
        grid = Grid.over_whole_rows(logits.shape, self.device.resident_blocks)
        self._sum("cross_entropy_sum", grid, scale, total, True, logits=logits, targets=targets)

    def add_cross_entropy_gradient(
        self, p: Array, targets: Array, scale: float, out: Array
    ) -> None:
        self._rowwise("add_cross_entropy_gradient", p, p=p, targets=targets, scale=scale, out=out)

    def add_target_mass(self, targets: Array, scale: float, out: Array) -> None:
        self._rowwise("add_target_mass", targets, targets=targets, scale=scale, out=out)

    def add_misclassified(self, x: Array, targets: Array, scale: float, total: Array) -> None:
        grid = Grid.over_whole_rows(x.shape, self.device.resident_blocks)
        self._sum("misclassified_sum", grid, scale, total, True, x=x, targets=targets)

    # Fused primitives

    def shift_multiply(self, x: Array, row: Array, factor: Array, out: Array) -> None:
        self._pointwise("shift_multiply", out, x=x, shift=row, factor=factor, out=out)

    def combine_by(self, factors: Array, x: Array, y: Array, out: Array) -> None:
        self._pointwise("combine_by", out, factors=factors, x=x, y=y, out=out)

    def approach(self, share: Array, target: Array, out: Array) -> None:
        self.launch("approach", self._filling(out), share=share, target=target, out=out)

    def read_next(self, tape: Array, out: Array) -> None:
        self.launch("read_next", ONE_BLOCK, tape=tape, out=replace(out, dtype=tape.dtype))

    # Rows and losses

    def _rowwise(self, kernel: str, over: Array, /, **arguments: Any) -> None:
        self.launch(kernel, Grid.over_whole_rows(over.shape, NO_LIMIT), **arguments)

    def _penalty_arguments(
        self, penalty: Penalty, x: Array, targets: Any, weights: Array
    ) -> dict[str, Any]:
        is_array = isinstance(targets, DeviceArray)
        return {
            "kind": kind_of(penalty),
            "x": x,
            "targets": targets if is_array else None,
            "target": 0 if is_array else targets,
            "least": probability_floor(self.dtype),
            "weights": weights,
        }


class _DryGpuBackend(DryLaunches, GpuBackend):
    pass


def _has_whole_lines(x: DeviceArray) -> bool:
    spans = x.pointer, x.stride * x.dtype.itemsize, x.shape[-1] * x.dtype.itemsize
    return len(x.shape) == 2 and 0 < x.size < 2**31 and not any(n % LINE_BYTES for n in spans)
