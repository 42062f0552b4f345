"""Diagonal preconditioners (Martens 2010)."""

from hessianfree.backend import Array, Backend, VectorBackend
from hessianfree.curvature.diagonal import SquaredGradients
from hessianfree.objective import AnyObjective, Objective
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner

# Less than the whole inverse, because the estimate's extremes are unreliable.
_EXPONENT = -0.75


class DiagonalPower(Preconditioner[AnyObjective]):
    """A power of a damped estimate of G's `diagonal`, which it keeps in `scales`."""

    def __init__(self, backend: VectorBackend, diagonal: Array, scales: Array) -> None:
        super().__init__(backend, diagonal.shape[0])
        self._diagonal, self._scales = diagonal, scales

    def fit(self, point: Point[AnyObjective], shift: float) -> None:
        self.backend.power(self._diagonal, point.with_ridge(shift), _EXPONENT, self._scales)

    def apply(self, residual: Array, out: Array) -> None:
        self.backend.multiply(residual, self._scales, out)


class FisherDiagonal(DiagonalPower[Objective]):
    """That of the empirical Fisher matrix, measured anew for each update."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._squares = SquaredGradients(backend, size)
        super().__init__(backend, self._squares.mean, self._squares.mean)

    def fit(self, point: Point[Objective], shift: float) -> None:
        self._squares.measure(point.objective, point.precision)
        super().fit(point, shift)
