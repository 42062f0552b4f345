"""The inverse itself. With it, an update is Levenberg-Marquardt's."""

from collections.abc import Hashable

import numpy as np

from hessianfree.backend import Array, Backend, Precision, VectorBackend
from hessianfree.curvature.gram import SQUARES, Gram
from hessianfree.curvature.inverse import DampedInverse, GramInverse
from hessianfree.objective import AnyObjective, Objective
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner

#: The largest matrix that is factored has this many rows.
LARGEST_SIDE = 16384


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


class GivenInverse(Preconditioner[AnyObjective]):
    """That of a Gram matrix which has been formed already."""

    is_exact = True

    def __init__(self, backend: VectorBackend, size: int, inverse: DampedInverse) -> None:
        super().__init__(backend, size)
        self._inverse = inverse

    def fit(self, point: Point[AnyObjective], shift: float) -> None:
        self.damp(shift)

    def damp(self, shift: float) -> None:
        self._inverse.damp(shift)

    def apply(self, residual: Array, out: Array) -> None:
        self._inverse.apply(residual, out)


class Exact(GivenInverse[Objective]):
    """That of the Gram matrix of each update's objective."""

    _inverse: GramInverse

    def __init__(self, backend: Backend, size: int) -> None:
        self._gram = Gram(backend, size)
        super().__init__(backend, size, GramInverse(self._gram))

    def fit(self, point: Point[Objective], shift: float) -> None:
        self._gram.form(point.objective, point.free, point.ridge.apply if point.ridge else None)
        self._inverse.follow_gram()
        self.damp(shift)

    def dry_run(self, objective: Objective, precision: Precision, residuals: int) -> object:
        passing = self._gram.dry_run(objective, residuals)
        self._inverse.follow_gram()
        return passing

    def replay_key(self) -> Hashable:
        return self._inverse.replay_key()
