"""The inverse itself, from a Cholesky factor. With it, an update is Levenberg-Marquardt's.

In residual space it is that of RRᵀ: ``(RᵀR + s I)⁻¹ = (I - Rᵀ (RRᵀ + s I)⁻¹ R) / s``.
"""

from collections.abc import Hashable
from functools import partial

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.objective.contract import Objective
from hessianfree.objective.gram import SQUARES, Gram
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner

#: The largest matrix that is factored has this many rows.
LARGEST_SIDE = 16384
# Rounding in a sum and in its factor moves each entry by a few roundings of the diagonal.
_MARGIN_ROUNDINGS = 8


def require_room(
    weights: int, residuals: int, dtype: np.dtype, rows: str = "batch or curvature_batch"
) -> None:
    """Refuse a problem whose matrix is too large. `rows` is what sets the residuals' number."""
    side = min(weights, residuals)
    if side > LARGEST_SIDE:
        raise ValueError(
            f'preconditioner="exact" would factor a matrix of {side:,} by {side:,}, which needs '
            f"{SQUARES * side**2 * dtype.itemsize / 2**30:,.1f} GiB: there are {weights:,} "
            f"weights and {residuals:,} residuals, and one of the two must be at most "
            f'{LARGEST_SIDE:,}. Use "auto", a smaller net, or a smaller {rows}'
        )


class Exact(Preconditioner):
    """The factor of the damped G, or of its twin in residual space."""

    is_exact = True

    def __init__(self, backend: Backend, size: int) -> None:
        super().__init__(backend, size)
        self._gram = Gram(backend, size)
        self._numbers = backend.vector(2, np.float64)
        self._matrix: Array = None  # the one that `_factor` was recorded for

    def fit(self, point: Point, shift: float) -> None:
        self._gram.form(point.objective, point.free, point.ridge.apply if point.ridge else None)
        self._follow_gram()
        self.damp(shift)

    def dry_run(self, objective: Objective, precision: Precision, residuals: int) -> object:
        passing = self._gram.dry_run(objective, residuals)
        self._follow_gram()
        return passing

    def damp(self, shift: float) -> None:
        backend = self.backend
        if not self._gram.in_weight_space:
            # The subtraction in `apply` loses everything below the rounding of the largest term.
            shift = max(
                shift, _margin(backend) * np.sqrt(backend.inner(self._matrix, self._matrix))
            )
        backend.upload(np.array([1, shift], float), self._numbers)
        self._factor()

    def apply(self, residual: Array, out: Array) -> None:
        gram = self._gram
        if gram.in_weight_space:
            self._solve(residual.reshape(self.size, 1), out.reshape(self.size, 1))
            return
        # The division by the shift is left out: CG does not mind the scale.
        gram.root.apply(residual, gram.residuals, self._column)
        self._solve(self._column, self._column)
        gram.root.apply_transpose(self._column, gram.residuals, out)
        self.backend.combine(1, residual, -1, out, out)

    def recording_key(self) -> Hashable:
        if self._gram.in_weight_space:
            return self._factor
        return self._factor, self._gram.root, tuple(self._gram.residuals)

    def _follow_gram(self) -> None:
        backend, gram, side = self.backend, self._gram, self._gram.side
        if gram.matrix is self._matrix:
            return
        self._matrix, (damped, self._inverse_root) = gram.matrix, gram.spares
        self._column, self._spare = (backend.vector(side).reshape(side, 1) for _ in range(2))
        arrays = gram.matrix, self._numbers, damped, self._inverse_root
        self._factor = backend.record(partial(_factor, backend, *arrays))

    def _solve(self, column: Array, out: Array) -> None:
        self.backend.matmul(self._inverse_root, column, self._spare)
        self.backend.matmul(self._inverse_root.T, self._spare, out)


def _margin(backend: Backend) -> float:
    return _MARGIN_ROUNDINGS * float(np.finfo(backend.dtype).eps)


def _factor(backend: Backend, gram: Array, numbers: Array, damped: Array, out: Array) -> None:
    backend.damp(gram, numbers, _margin(backend), damped)
    backend.inverse_root(damped, out)
