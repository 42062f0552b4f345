"""The part of the backend contract that CG and the strategies are written in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.backend.cg_state import RESIDUAL_FLOOR, CGState, CGStop, CGVectors
from hessianfree.backend.plane_state import PlaneState, best_shares

Array: TypeAlias = Any


class Precision(StrEnum):
    """The arithmetic of matrix products, from the fastest to the most exact."""

    BF16 = "bf16"
    TF32 = "tf32"
    FULL = "full"


class VectorBackend(ABC):
    """Vectors on one device, in one floating-point type. ``contract.py`` gives the rules."""

    #: Whether primitives are queued, so that the host runs ahead of the device.
    runs_ahead = False
    #: CG has converged when the squared norm of its residual is below this.
    residual_floor = RESIDUAL_FLOOR

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype: np.dtype[Any] = np.dtype(dtype)

    def precisions(self) -> tuple[Precision, ...]:
        """The precisions that this backend has."""
        return (Precision.FULL,)

    # Memory

    @abstractmethod
    def vector(self, size: int, dtype: DTypeLike | None = None) -> Array:
        """Allocate a vector of zeros."""

    @abstractmethod
    def upload(self, values: np.ndarray, out: Array) -> None:
        """Copy from the host."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Return a new copy on the host."""

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Return a `download` that waits for the work so far, and may see later work too."""
        return partial(self.download, array)

    # Scheduling

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a faster way to repeat `work`, which must only call primitives.

        A replay uses the same arrays and the same numbers as the first call did. Replays that
        `work` calls become part of it.
        """
        return work

    def lock(self) -> AbstractContextManager[None]:
        """Have the device to oneself inside, in any thread."""
        return nullcontext()

    def is_known_set(self, flag: Array) -> bool:
        """Whether ``flag[0]`` can be seen, without waiting for the device, not to be 0."""
        return False

    def branch(self) -> AbstractContextManager[None]:
        """Let the work inside overlap with the work that follows, until `join`."""
        return nullcontext()

    def join(self) -> None:  # noqa: B027
        """Make the work that follows wait for every branch."""

    # Plain primitives

    @abstractmethod
    def fill(self, out: Array, value: float) -> None:
        """``out[...] = value``."""

    @abstractmethod
    def copy(self, source: Array, out: Array) -> None:
        """``out[...] = source``."""

    @abstractmethod
    def combine(self, a: float, x: Array, b: float, y: Array, out: Array) -> None:
        """``out = a * x + b * y``."""

    @abstractmethod
    def multiply(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """``out = a * b``, or ``+=``."""

    @abstractmethod
    def power(self, x: Array, shift: float, exponent: float, out: Array) -> None:
        """``out = (x + shift) ** exponent``, or 0 where the base is not positive."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """``out = a @ b``, or ``+=``. `out` is neither input."""

    @abstractmethod
    def dot(self, x: Array, y: Array, out: Array, increment: bool = False) -> None:
        """``out[0] = (x * y).sum()``, or ``+=``, where `out` is float64."""

    # Fused primitives

    def cg_begin(self, vectors: CGVectors, gradient: Array, state: Array) -> None:
        """From the product with the solution, compute the residual and the model's value.

        That value is NaN if the residual has overflowed.
        """
        solution, residual, _, product, free = vectors
        scalars = self.download(state)
        self.combine(-1, product, -scalars[CGState.SHIFT], solution, residual)
        self.combine(1, residual, -1, gradient, residual)
        if free is not None:
            self.multiply(residual, free, residual)
        model = (self.inner(solution, gradient) - self.inner(solution, residual)) / 2
        scalars[CGState.MODEL] = model if self.inner(residual, residual) < math.inf else math.nan
        self.upload(scalars, state)

    def cg_advance(self, vectors: CGVectors, state: Array) -> None:
        """Step to the minimum along the direction, and decide whether to stop."""
        solution, residual, direction, product, free = vectors
        scalars = self.download(state)
        if scalars[CGState.STOP]:
            return
        iteration = int(scalars[CGState.ITERATIONS])
        alignment = float(scalars[CGState.ALIGNMENT])
        model = scalars[CGState.MODEL :]

        self.combine(1, product, scalars[CGState.SHIFT], direction, product)
        if free is not None:
            self.multiply(product, free, product)
        curvature = self.inner(direction, product)
        step = alignment / curvature if curvature > 0 else math.nan

        if 0 < step < np.finfo(self.dtype).max:
            self.combine(1, solution, step, direction, solution)
            self.combine(1, residual, -step, product, residual)
            squared_residual = self.inner(residual, residual)
            model[iteration + 1] = model[iteration] - step * alignment / 2
            scalars[CGState.LAST_ALIGNMENT] = alignment
            scalars[CGState.ALIGNMENT] = squared_residual
            if squared_residual < self.residual_floor:
                scalars[CGState.STOP] = CGStop.CONVERGED
            elif _is_slow(model[1:], iteration, scalars[CGState.TOLERANCE]):
                scalars[CGState.STOP] = CGStop.SLOW
        else:
            model[iteration + 1] = model[iteration]
            scalars[CGState.STOP] = CGStop.BREAKDOWN
        scalars[CGState.ITERATIONS] += 1
        self.upload(scalars, state)

    def cg_conjugate(self, preconditioned: Array, direction: Array, state: Array) -> None:
        """Turn the (preconditioned) residual into the next conjugate direction."""
        scalars = self.download(state)
        if not scalars[CGState.STOP]:
            ratio = scalars[CGState.ALIGNMENT] / scalars[CGState.LAST_ALIGNMENT]
            self.combine(ratio, direction, 1, preconditioned, direction)

    def cg_advance_and_conjugate(self, vectors: CGVectors, state: Array) -> None:
        """Both, without a preconditioner. If CG stops, the direction is undefined."""
        self.cg_advance(vectors, state)
        self.cg_conjugate(vectors.residual, vectors.direction, state)

    def plane_step(self, u: Array, v: Array, state: Array, out: Array) -> None:
        """Find the best step in the plane that `state` describes, and note its shares there."""
        scalars = self.download(state)
        u_share, v_share = scalars[PlaneState.U_SHARE :][:2] = best_shares(scalars)
        if v_share:
            self.combine(u_share, u, v_share, v, out)
        elif u_share:  # a vector without a share may be broken
            self.combine(u_share, u, 0, u, out)
        else:
            self.fill(out, 0)
        self.upload(scalars, state)

    # Conveniences that wait for the device, and so cannot be in a CUDA graph

    def inner(self, x: Array, y: Array) -> float:
        """Return ``x @ y`` on the host."""
        result = self.vector(1, np.float64)
        self.dot(x, y, result)
        return float(self.download(result)[0])


def _is_slow(model: np.ndarray, iteration: int, tolerance: float) -> bool:
    """The progress test of Martens (2010), on the model's value after each iteration."""
    span = max(10, iteration // 10)
    if iteration <= span:
        return False
    now, before = model[iteration], model[iteration - span]
    return before < 0 and (now - before) / now < tolerance * span
