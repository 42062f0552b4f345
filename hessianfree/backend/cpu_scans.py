"""The CPU's scans through time, as compiled loops.

Their arrays have the shape (steps, examples, units), and an empty one stands for None, so that each
loop is compiled once for each dtype. ``nn/recurrence.py`` is their oracle.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hessianfree.backend import activations
from hessianfree.backend.compiled import compiled, helper
from hessianfree.backend.contract import Activation, Array, Backend, Diagonals, Precision


@dataclass(frozen=True)
class ScanTuning:
    """Where a compiled loop beats NumPy's, which spends microseconds on each step."""

    # The multiplications of a step. Beyond them, those microseconds hardly count, and BLAS would
    # start threads beside NumPy's.
    most_products: int = 2**18
    # The units of all examples in a forward step, plain and gated. NumPy evaluates their
    # nonlinearities several times as fast.
    most_units: int = 512
    most_cells: int = 1024


SCANS = ScanTuning()
# Up to so many multiplications, a plain loop is done before a call of BLAS would be.
_FEW_PRODUCTS = 1024
# With so few units, a step would spend most of its time in starting loops.
_IN_REGISTERS = 4
# A signal that fades ends in subnormal numbers, which many processors take 100 times as long for.
SMALLEST: dict[np.dtype, Any] = {np.dtype(code): np.finfo(code).tiny for code in "fd"}


class CompiledScans(Backend):
    """One call for all the steps of a layer."""

    def can_scan(self, width: int, count: int, precision: Precision, stateful: bool) -> bool:
        return count * width**2 <= SCANS.most_products

    def can_scan_forward(self, f: Activation, x: Array, count: int, stateful: bool) -> bool:
        rows, width = x.shape
        is_served = f.name in activations.KINDS and super().can_scan_forward(f, x, count, stateful)
        return is_served and rows > count and count * width <= SCANS.most_units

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
        rate, memory = (None, None) if leak is None else (leak[0][0], leak[1])
        _forward(
            activations.KINDS.index(f.name),
            np.array(f.constants, x.dtype),
            by_step(x, count),
            _for_all(bias, x, count),
            _for_all(rate, x, count),
            _transposed(matrix, x),
            _flat_steps(memory, x, count),
            _flat_steps(derivative, x, count),
        )
        if derivative is not None:  # which holds the logits
            derivative[...] = f.derivative(derivative, x)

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
        into, keep, readout = (_flat_steps(array, x, count) for array in jacobian)
        first, last = (readout, into) if reverse and len(keep) else (into, readout)
        bias, matrix_t = _for_all(bias, x, count), _transposed(matrix, x)
        steps, smallest = by_step(x, count), SMALLEST[x.dtype]
        if count == 1 and 0 < len(matrix_t) <= _IN_REGISTERS and len(first) and not len(keep):
            _linear_in_registers(steps[:, 0], bias, matrix_t, first, reverse, smallest)
        else:
            _linear(steps, bias, matrix_t, first, keep, last, reverse, smallest)


def by_step(rows: np.ndarray, count: int) -> np.ndarray:
    """A view of time-major rows, as (steps, examples, units)."""
    return rows.reshape(-1, count, rows.shape[1])


def _transposed(matrix: np.ndarray | None, like: np.ndarray) -> np.ndarray:
    return np.empty((0, 0), like.dtype) if matrix is None else matrix.T.copy()


def _flat_steps(rows: np.ndarray | None, x: np.ndarray, count: int) -> np.ndarray:
    return (x[:0] if rows is None else rows).reshape(-1, count * x.shape[1])


def _for_all(row: np.ndarray | None, x: np.ndarray, count: int) -> np.ndarray:
    """The row once for each example, so that a step is one flat loop; zeros for None."""
    out = np.empty((count, x.shape[1]), x.dtype)
    out[...] = 0 if row is None else row
    return out.ravel()


@helper
def flushed(x: float, smallest: float) -> float:
    """`x`, or 0 if it is subnormal."""
    return type(x)(0) if abs(x) < smallest else x


@helper
def multiply(steps: np.ndarray, step: int, matrix_t: np.ndarray, out: np.ndarray) -> None:
    """``out = steps[step] @ matrix_t.T``."""
    if len(out) * matrix_t.size > _FEW_PRODUCTS:
        np.dot(steps[step], matrix_t.T, out)
    else:
        _multiply_plainly(steps, step, matrix_t, out)


@helper
def _multiply_plainly(steps: np.ndarray, step: int, matrix_t: np.ndarray, out: np.ndarray) -> None:
    for example in range(len(out)):
        for j in range(len(matrix_t)):
            total = out.dtype.type(0)
            for k in range(matrix_t.shape[1]):
                total += steps[step, example, k] * matrix_t[j, k]
            out[example, j] = total


@compiled
def _forward(
    kind: int,
    constants: Array,
    x: Array,
    bias: Array,
    rate: Array,
    matrix_t: Array,
    memory: Array,
    logits: Array,
) -> None:
    product = np.zeros(x.shape[1:], x.dtype)
    flat, recurrent = x.reshape(len(x), -1), product.reshape(-1)
    for t in range(len(x)):
        if t and len(matrix_t):
            multiply(x, t - 1, matrix_t, product)
        for i in range(len(bias)):
            logit = flat[t, i] + bias[i] + recurrent[i]
            if len(memory):
                memory[0, i] = rate[i] * logit + (1 - rate[i]) * memory[0, i]
                logit = memory[0, i]
            if len(logits):
                logits[t, i] = logit
            flat[t, i] = activations.value(kind, logit, constants)


@compiled
def _linear(
    x: Array,
    bias: Array,
    matrix_t: Array,
    first: Array,
    keep: Array,
    last: Array,
    reverse: bool,
    smallest: float,
) -> None:
    product, carried = np.zeros(x.shape[1:], x.dtype), np.zeros(len(bias), x.dtype)
    flat, recurrent = x.reshape(len(x), -1), product.reshape(-1)
    for done in range(len(x)):
        t = len(x) - 1 - done if reverse else done
        before = t + 1 if reverse else t - 1
        if done and len(product) * matrix_t.size > _FEW_PRODUCTS:
            multiply(x, before, matrix_t, product)
        elif done:  # the same, without counting references to the arrays, which takes as long
            _multiply_plainly(x, before, matrix_t, product)
        # Two loops, because only the simpler is vectorised.
        if not len(keep):
            for i in range(len(bias)):
                v = flat[t, i] + bias[i] + recurrent[i]
                flat[t, i] = flushed(v * first[t, i] if len(first) else v, smallest)
            continue
        for i in range(len(bias)):
            v = flat[t, i] + bias[i] + recurrent[i]
            v = v * first[t, i] if len(first) else v
            if done:
                v += keep[max(t, before), i] * carried[i]
            carried[i] = flushed(v, smallest)
            flat[t, i] = flushed(v * last[t, i] if len(last) else v, smallest)


@helper
def _unit(x: Array, t: int, j: int, bias: Array, matrix_t: Array, before: Any) -> Any:
    """What comes into a unit, from the four values of the step `before`."""
    first = before[0] * matrix_t[j, 0] + before[1] * matrix_t[j, 1]
    return x[t, j] + bias[j] + first + (before[2] * matrix_t[j, 2] + before[3] * matrix_t[j, 3])


@compiled
def _linear_in_registers(
    x: Array, bias: Array, matrix_t: Array, slopes: Array, reverse: bool, smallest: float
) -> None:
    """`_linear` for one sequence of up to four units. With fewer, the last one is repeated."""
    (steps, width), zero = x.shape, x.dtype.type(0)
    padded = np.zeros((width, _IN_REGISTERS), x.dtype)
    for j, k in np.ndindex(width, width):
        padded[j, k] = matrix_t[j, k]
    b, c, d = min(1, width - 1), min(2, width - 1), width - 1
    now = zero, zero, zero, zero
    for done in range(steps):
        t = steps - 1 - done if reverse else done
        now = (
            flushed(_unit(x, t, 0, bias, padded, now) * slopes[t, 0], smallest),
            flushed(_unit(x, t, b, bias, padded, now) * slopes[t, b], smallest),
            flushed(_unit(x, t, c, bias, padded, now) * slopes[t, c], smallest),
            flushed(_unit(x, t, d, bias, padded, now) * slopes[t, d], smallest),
        )
        x[t, 0], x[t, b], x[t, c], x[t, d] = now
