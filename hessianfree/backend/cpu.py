"""The NumPy backend, which is the reference for the others."""

import math
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.backend import cpu_threads, cpu_tuning, rowwise
from hessianfree.backend.contract import Activation, Array, Penalty, Precision
from hessianfree.backend.cpu_blocks import by_rows, sum_by_rows
from hessianfree.backend.cpu_cell_scans import CompiledCellScans
from hessianfree.backend.cpu_factors import NumpyFactors
from hessianfree.backend.cpu_gates import NumpyGates
from hessianfree.backend.cpu_images import NumpyImages
from hessianfree.backend.cpu_memory import NumpyMemory
from hessianfree.backend.cpu_mixed_scale import NumpyMixedScale
from hessianfree.backend.cpu_scans import CompiledScans
from hessianfree.backend.cpu_state_space import NumpyStateSpace
from hessianfree.backend.cpu_whitening import NumpyWhitening
from hessianfree.backend.rowwise import where_known


class NumpyBackend(
    CompiledCellScans,
    CompiledScans,
    NumpyMemory,
    NumpyFactors,
    NumpyGates,
    NumpyImages,
    NumpyMixedScale,
    NumpyStateSpace,
    NumpyWhitening,
):
    """Computes on the host, always at full precision."""

    def vector(self, size: int, dtype: DTypeLike | None = None) -> Array:
        return np.zeros(size, dtype or self.dtype)

    def matrix(self, rows: int, cols: int, precision: Precision = Precision.FULL) -> Array:
        return np.zeros((rows, cols), self.dtype)

    def to_device(self, values: np.ndarray) -> Array:
        return values

    def upload(self, values: np.ndarray, out: Array) -> None:
        out[...] = values

    def download(self, array: Array) -> np.ndarray:
        return array.copy()

    def is_known_set(self, flag: Array) -> bool:
        return bool(flag[0])

    def fill(self, out: Array, value: float) -> None:
        out.fill(value)

    def copy(self, source: Array, out: Array) -> None:
        out[...] = source

    def take_rows(self, source: Array, indices: Array, out: Array) -> None:
        width = out.shape[1]
        examples = source[indices].reshape(len(indices), -1, width)
        out.reshape(-1, len(indices), width)[...] = examples.swapaxes(0, 1)

    @by_rows
    def combine(self, a: float, x: Array, b: float, y: Array, out: Array) -> None:
        np.add(_scaled(a, x), _scaled(b, y), out=out)

    @by_rows
    def multiply(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        if increment:
            out += a * b
        else:
            np.multiply(a, b, out=out)

    def approach(self, share: Array, target: Array, out: Array) -> None:
        if share[0]:
            _approach(float(share[0]), target, out)

    @by_rows
    def shift_multiply(self, x: Array, row: Array, factor: Array, out: Array) -> None:
        x += row
        np.multiply(x, factor, out=out)

    @by_rows
    def iadd(self, a: Array, row: Array) -> None:
        a += row

    def scale_columns(self, a: Array, row: Array) -> None:
        a *= row

    def sum_cols(self, a: Array, out: Array, increment: bool = False) -> None:
        # BLAS is several times faster than `sum` along the first axis.
        _store(np.ones(len(a), a.dtype) @ a, out, increment)

    def dot(self, x: Array, y: Array, out: Array, increment: bool = False) -> None:
        out[0] = self.inner(x, y) + (out[0] if increment else 0)

    def inner(self, x: Array, y: Array) -> float:
        result = float(np.vdot(x, y))
        if not math.isfinite(result):  # float32 factors can be finite while their product is not
            return float(np.vdot(x.astype(np.float64), y))
        return result

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        increment: bool = False,
        precision: Precision = Precision.FULL,
    ) -> None:
        if out.size >= cpu_tuning.THREADS.block and _is_slow_square(a, b):
            b = np.empty_like(b)
            _copy(a, b.T)
        # `matmul` leaves BLAS for a slow loop when the summed axis has length 1; `dot` does not.
        if not increment and a.shape[1] != 1:
            np.matmul(a, b, out=out)
        elif not increment and out.flags.carray and a.dtype == b.dtype == out.dtype:
            np.dot(a, b, out=out)
        else:
            _store(np.dot(a, b), out, increment)

    def j_dot(
        self, matrices: Array, v: Array, out: Array, transpose: bool, increment: bool = False
    ) -> None:
        if transpose:
            product = v[:, None, :] @ matrices.reshape(len(v), v.shape[1], out.shape[1])
        else:
            product = matrices.reshape(len(v), out.shape[1], v.shape[1]) @ v[:, :, None]
        _store(product.reshape(out.shape), out, increment)

    @by_rows
    def activate(
        self, f: Activation, x: Array, bias: Array | None, out: Array, derivative: Array | None
    ) -> None:
        if bias is not None:
            x += bias
        value = f.value(x)
        if derivative is not None:
            derivative[...] = f.derivative(x, value)
        out[...] = value

    @by_rows
    def softmax(self, x: Array, out: Array) -> None:
        out[...] = rowwise.softmax(x)

    @by_rows
    def softmax_product(self, p: Array, v: Array, out: Array, scale: Array | None = None) -> None:
        np.multiply(p, v - np.vecdot(p, v)[:, None], out=out)
        if scale is not None:
            out *= scale

    @by_rows
    def log_softmax(self, x: Array, out: Array) -> None:
        out[...] = rowwise.log_softmax(x)

    def log_softmax_product(self, log_p: Array, v: Array, out: Array, transpose: bool) -> None:
        p = np.exp(log_p)
        shift = p * v.sum(axis=1, keepdims=True) if transpose else np.vecdot(p, v)[:, None]
        np.subtract(v, shift, out=out)

    def add_penalty(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        total: Array,
        weights: Array = None,
    ) -> None:
        total += scale * sum_by_rows(partial(_penalty_sum, penalty), x, targets, weights)

    @by_rows
    def add_penalty_gradient(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        out += scale * _weighted(penalty.derivative(x, targets), targets, weights)

    @by_rows
    def add_penalty_curvature(
        self,
        penalty: Penalty,
        x: Array,
        targets: Array | float,
        scale: float,
        out: Array,
        weights: Array = None,
    ) -> None:
        out += scale * _weighted(penalty.curvature(x, targets), targets, weights)

    def add_cross_entropy(self, logits: Array, targets: Array, scale: float, total: Array) -> None:
        total -= scale * (rowwise.known(targets) * rowwise.log_softmax(logits)).sum(dtype=float)

    @by_rows
    def add_cross_entropy_gradient(
        self, p: Array, targets: Array, scale: float, out: Array
    ) -> None:
        targets = rowwise.known(targets)
        out += scale * (targets.sum(axis=1, keepdims=True) * p - targets)

    def add_target_mass(self, targets: Array, scale: float, out: Array) -> None:
        out += scale * rowwise.target_mass(targets)

    def add_misclassified(self, x: Array, targets: Array, scale: float, total: Array) -> None:
        total += scale * rowwise.misclassified(x, targets).sum()


@by_rows
def _approach(share: float, target: Array, out: Array) -> None:
    out += share * (target - out)


def _is_slow_square(a: Array, b: Array) -> bool:
    """Whether NumPy would take ``a @ b`` for symmetric, and lose by it."""
    is_square = a.shape[1] <= 2 * len(a) and a.__array_interface__ == b.T.__array_interface__
    return is_square and cpu_threads.thread_count() >= cpu_tuning.THREADS.full_squares


@by_rows
def _copy(source: Array, out: Array) -> None:
    out[...] = source


def _scaled(factor: float, x: np.ndarray) -> np.ndarray:
    return x if factor == 1 else float(factor) * x


def _store(result: np.ndarray, out: np.ndarray, increment: bool) -> None:
    if increment:
        out += result
    else:
        out[...] = result


def _penalty_sum(penalty: Penalty, x: Array, targets: Array | float, weights: Array) -> float:
    return _weighted(penalty.value(x, targets), targets, weights).sum(dtype=np.float64)


def _weighted(values: Array, targets: Array | float, weights: Array) -> Array:
    known = where_known(values, targets)
    return known if weights is None else known * weights
