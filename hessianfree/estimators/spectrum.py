"""The eigenvalues of a net's Gauss-Newton matrix G, exactly or as an estimate."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.nonlinearities import Logistic, Softmax

# G, or its twin in residual space, is formed if it has at most this many rows.
_EXACT_SIDE = 1000
# G is measured on at most this many rows, which have at most this many activations.
_MOST_ROWS, _MOST_VALUES = 5000, 2**24
_CHUNK_ROWS = 1000
_PROBES, _LANCZOS_STEPS = 2, 40

# Of each connection: its inputs beside a 1, and the slopes of one residual by its outputs.
Factors = list[tuple[np.ndarray, np.ndarray]]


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
    """The spectrum of the mean G of a chain of dense layers."""
    table = table.sample(min(_MOST_ROWS, max(1, _MOST_VALUES // sum(net.shape))), rng)
    if min(net.W.size, table.targets.size) <= _EXACT_SIDE:
        return exact(net, table)
    net.cache_minibatch(*table.for_net())
    return estimated(net.calc_G, net.W.size, rng)


def exact(net: FFNet, table: Table) -> Spectrum:
    """G is RᵀR, with a row of R for each residual. RRᵀ has the same eigenvalues, but for zeros."""
    shares = table.counts / table.total
    if net.W.size <= table.targets.size:
        gram = np.zeros((net.W.size, net.W.size))
        for start in range(0, table.size, _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            for factors in _factors(net, table.inputs[rows], shares[rows]):
                root = np.hstack(
                    [(a[:, :, None] * d[:, None]).reshape(len(a), -1) for a, d in factors]
                )
                gram += root.T @ root
    else:
        gram = np.zeros((table.targets.size, table.targets.size))
        for connection in zip(*_factors(net, table.inputs, shares), strict=True):
            a, d = (np.vstack(side) for side in zip(*connection, strict=True))
            gram += (a @ a.T) * (d @ d.T)
    return Spectrum(np.linalg.eigvalsh(gram).clip(0), np.ones(len(gram)))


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


def _factors(net: FFNet, inputs: np.ndarray, shares: np.ndarray) -> Iterator[Factors]:
    """For each output, the factors whose outer products are its rows of R."""
    activations, slopes = net.forward(inputs, deriv=True)
    sources = [np.hstack([each, np.ones((len(each), 1))]) for each in activations[:-1]]
    outputs = activations[-1].astype(float)
    for unit, axis in enumerate(np.eye(net.shape[-1])):
        # A row of a square root of the loss's curvature at the logits.
        p, root = outputs[:, [unit]], axis
        if isinstance(net.layers[-1], Softmax):
            root = np.sqrt(p) * (axis - outputs)
        elif isinstance(net.layers[-1], Logistic):
            root = np.sqrt(p * (1 - p)) * axis
        cotangents = [np.sqrt(shares)[:, None] * root]
        for layer in range(net.n_layers - 2, 0, -1):
            connection = net.get_weights(net.W, (layer, layer + 1))
            assert connection is not None
            cotangents.insert(0, cotangents[0] @ connection[0].T * slopes[layer])
        yield list(zip(sources, cotangents, strict=True))
