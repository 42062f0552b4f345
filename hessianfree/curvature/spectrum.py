"""The eigenvalues of G, exactly or as an estimate, and the log-determinant that they give."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.curvature.gram import Gram
from hessianfree.objective import Objective

#: How many vectors like the weights an estimate works in.
LANCZOS_VECTORS = 3


class Spectrum(NamedTuple):
    """Eigenvalues, and how many of G's each stands for. Those that rounding hides are 0."""

    values: np.ndarray
    multiplicities: np.ndarray

    @classmethod
    def exact(cls, objective: Objective, free: Array | None) -> Self:
        """From the Gram matrix of the weights where `free` is not 0. It may leave out zeros."""
        backend = objective.backend
        gram = Gram(backend, objective.weights.shape[0])
        gram.form(objective, free)
        return cls.of(backend.download(gram.matrix))

    @classmethod
    def of(cls, matrix: np.ndarray) -> Self:
        """That of a matrix on the host."""
        values = np.linalg.eigvalsh(_finite(matrix))
        return cls(_resolved(values, matrix.dtype), np.ones(len(values)))

    @classmethod
    def estimated(cls, objective: Objective, free: Array | None, products: int) -> Self:
        """By stochastic Lanczos quadrature, with a node at 0 (Gauss-Radau).

        Until that converges, it counts too few parameters. The probe is always the same, so
        estimates err alike, which leaves their differences more accurate than they are.
        """
        return next(cls.estimates(objective, free, [products]))

    @classmethod
    def estimates(
        cls, objective: Objective, free: Array | None, products: Iterable[int]
    ) -> Iterator[Self]:
        """What `estimated` gives for each of some rising counts, at the cost of the last taken."""
        lanczos = _Lanczos(objective, free)
        for count in products:
            matrix = lanczos.tridiagonal(count)
            if len(matrix) == count > 1:  # the last entry that makes it singular
                values, vectors = np.linalg.eigh(matrix[:-1, :-1])
                if values[0] > 0:
                    matrix[-1, -1] = matrix[-1, -2] ** 2 * np.sum(vectors[-1] ** 2 / values)
            values, vectors = np.linalg.eigh(matrix)
            yield cls(_resolved(values, objective.backend.dtype), lanczos.size * vectors[0] ** 2)

    @property
    def trace(self) -> float:
        """The sum of the eigenvalues."""
        return float(self.multiplicities @ self.values)

    def effective_parameters(self, decay: float) -> float:
        """``trace(G / (G + decay))``: how many weights the data determine, and not the decay."""
        return float(self.multiplicities @ (self.values / (self.values + decay)))

    def log_determinant(self, decay: float) -> float:
        """``log det(I + G / decay)``."""
        return float(self.multiplicities @ np.log1p(self.values / decay))


def _finite(matrix: np.ndarray) -> np.ndarray:
    """A curvature that has overflowed tells nothing, and counts as none."""
    return matrix if np.isfinite(matrix).all() else np.zeros_like(matrix)


def _resolved(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.where(values > np.finfo(dtype).eps * values.max(initial=0), values, 0).astype(float)


class _Lanczos:
    """Quadrature survives the loss of orthogonality, so no basis is kept."""

    def __init__(self, objective: Objective, free: Array | None) -> None:
        self._backend, self._free = objective.backend, free
        self._multiply = objective.curvature(Precision.FULL).apply
        backend, size = objective.backend, objective.weights.shape[0]
        self._vectors = [backend.vector(size) for _ in range(LANCZOS_VECTORS)]
        signs = np.random.default_rng(0).integers(2, size=size, dtype=np.int8) * 2 - 1
        backend.upload(signs.astype(backend.dtype), self._vectors[-1])
        self._diagonal: list[float] = []
        self._norms = [self._next_norm()]
        #: The number of free weights.
        self.size = self._norms[0] ** 2

    def tridiagonal(self, most: int) -> np.ndarray:
        """The matrix after so many products in all, or fewer if they have found all there is."""
        backend, diagonal, norms = self._backend, self._diagonal, self._norms
        previous, vector, product = self._vectors
        rounding = np.finfo(backend.dtype).eps
        while len(diagonal) < most and norms[-1] > rounding * max(diagonal, default=0):
            backend.copy(vector, previous)
            backend.combine(1 / norms[-1], product, 0, product, vector)
            self._multiply(vector, product)
            backend.combine(1, product, -norms[-1], previous, product)
            diagonal.append(backend.inner(vector, product))
            backend.combine(1, product, -diagonal[-1], vector, product)
            norms.append(self._next_norm())
        beside = norms[1 : len(diagonal)]
        return _finite(np.diag(diagonal or [0.0]) + np.diag(beside, 1) + np.diag(beside, -1))

    def _next_norm(self) -> float:
        product = self._vectors[-1]
        if self._free is not None:
            self._backend.multiply(product, self._free, product)
        return self._backend.inner(product, product) ** 0.5
