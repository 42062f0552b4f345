"""The eigenvalues of G, exactly or as an estimate, and the log-determinant that they give."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from hessianfree.curvature.gram import Gram
from hessianfree.objective import Objective

_PROBES, _LANCZOS_STEPS = 2, 40


class Spectrum(NamedTuple):
    """Eigenvalues, and how many of G's each stands for."""

    values: np.ndarray
    multiplicities: np.ndarray

    @classmethod
    def exact(cls, objective: Objective, free: np.ndarray) -> Self:
        """From the Gram matrix of the weights that are `free`. It may leave out zeros."""
        backend, gram = objective.backend, Gram(objective.backend, free.size)
        gram.form(objective, None if free.all() else backend.to_device(free.astype(backend.dtype)))
        values = np.linalg.eigvalsh(backend.download(gram.matrix))
        return cls(values.clip(0), np.ones(len(values)))

    @classmethod
    def estimated(
        cls, multiply: Callable[[np.ndarray], np.ndarray], size: int, rng: np.random.Generator
    ) -> Self:
        """By stochastic Lanczos quadrature. Until that converges, it counts too many parameters."""
        values, shares = [], []
        for _ in range(_PROBES):
            nodes, vectors = np.linalg.eigh(_tridiagonal(multiply, rng.choice([-1.0, 1.0], size)))
            values.append(nodes.clip(0))
            shares.append(vectors[0] ** 2)
        return cls(np.concatenate(values), np.concatenate(shares) * size / _PROBES)

    def effective_parameters(self, decay: float) -> float:
        """``trace(G / (G + decay))``: how many weights the data determine, and not the decay."""
        return float(self.multiplicities @ (self.values / (self.values + decay)))

    def log_determinant(self, decay: float) -> float:
        """``log det(I + G / decay)``."""
        return float(self.multiplicities @ np.log1p(self.values / decay))


def _tridiagonal(multiply: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """Lanczos' matrix. Quadrature survives the loss of orthogonality, so no basis is kept."""
    previous, vector, norm = np.zeros_like(start), start / np.linalg.norm(start), 0.0
    diagonal, beside = [], []
    for _ in range(_LANCZOS_STEPS):
        product = multiply(vector) - norm * previous
        diagonal.append(vector @ product)
        product -= diagonal[-1] * vector
        norm = float(np.linalg.norm(product))
        beside.append(norm)
        if norm <= np.finfo(float).eps * max(map(abs, diagonal)):
            break
        previous, vector = vector, product / norm
    return np.diag(diagonal) + np.diag(beside[:-1], 1) + np.diag(beside[:-1], -1)
