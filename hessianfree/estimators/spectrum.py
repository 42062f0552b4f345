"""The eigenvalues of a net's Gauss-Newton matrix G, exactly or as an estimate."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.objective.gram import Gram

# G, or its twin in residual space, is formed if it has at most this many rows.
_EXACT_SIDE = 1000
# G is measured on at most this many rows, which have at most this many activations.
_MOST_ROWS, _MOST_VALUES = 5000, 2**24
_PROBES, _LANCZOS_STEPS = 2, 40


class Spectrum(NamedTuple):
    """Eigenvalues, and how many of G's each stands for."""

    values: np.ndarray
    multiplicities: np.ndarray

    def effective_parameters(self, decay: float) -> float:
        """``trace(G / (G + decay))``: how many weights the data determine, and not the decay."""
        return float(self.multiplicities @ (self.values / (self.values + decay)))

    def log_determinant(self, decay: float) -> float:
        """``log det(I + G / decay)``."""
        return float(self.multiplicities @ np.log1p(self.values / decay))


def measure(net: FFNet, table: Table, rng: np.random.Generator) -> Spectrum:
    """The spectrum of the mean G on a table."""
    table = table.sample(min(_MOST_ROWS, max(1, _MOST_VALUES // sum(net.shape))), rng)
    if min(net.W.size, table.targets.size) <= _EXACT_SIDE and (found := exact(net, table)):
        return found
    net.cache_minibatch(*table.for_net())
    return estimated(net.calc_G, net.W.size, rng)


def exact(net: FFNet, table: Table) -> Spectrum | None:
    """From the matrix itself; None if the rows need chunks, and G is too large for that."""
    # The rounding of a float32 matrix would swamp a weak decay.
    twin = FFNet(
        net._learner.current_model().layers,
        loss_type=net.loss,
        load_weights=net.W.astype(np.float64),
        dtype=np.float64,
        use_gpu=net.use_gpu,
    )
    learner = twin._learner
    with learner.turn():
        twin.cache_minibatch(*table.for_net())
        objective, gram = learner.own_objective(), Gram(learner.backend, net.W.size)
        learner.let_go()  # or the buffers would wait for the garbage collector
        if objective.is_split and net.W.size > _EXACT_SIDE:
            return None
        gram.form(objective)
        values = np.linalg.eigvalsh(learner.backend.download(gram.matrix))
    return Spectrum(values.clip(0), np.ones(len(values)))


def estimated(
    multiply: Callable[[np.ndarray], np.ndarray], size: int, rng: np.random.Generator
) -> Spectrum:
    """Stochastic Lanczos quadrature. Where it has not converged, it counts too many parameters."""
    values, shares = [], []
    for _ in range(_PROBES):
        nodes, vectors = np.linalg.eigh(_tridiagonal(multiply, rng.choice([-1.0, 1.0], size)))
        values.append(nodes.clip(0))
        shares.append(vectors[0] ** 2)
    return Spectrum(np.concatenate(values), np.concatenate(shares) * size / _PROBES)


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
