"""Initial weights. The order of the random draws is fixed, so that seeded programs repeat."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from hessianfree.support import validation

Rng: TypeAlias = np.random.RandomState | np.random.Generator

SPARSE_FAN_IN = 15


def as_rng(rng: Any) -> Rng:
    """Return the source of random numbers that the argument ``rng`` stands for."""
    if rng is None:
        return np.random.RandomState()
    if isinstance(rng, Integral):
        return np.random.RandomState(validation.whole_number("rng", rng, 0))
    if not hasattr(rng, "permutation"):
        raise TypeError(f"rng must be a seed, a RandomState or a Generator, not {rng!r}")
    return rng


def _sparse(rng: Rng, rows: int, cols: int) -> np.ndarray:
    """A few strong inputs per unit (Martens 2010)."""
    matrix = np.zeros((rows, cols))
    for column in matrix.T:
        chosen = rng.choice(rows, min(SPARSE_FAN_IN, rows), replace=False)
        column[chosen] = rng.standard_normal(len(chosen))
    return matrix


def _orthogonal(rng: Rng, rows: int, cols: int) -> np.ndarray:
    """Orthonormal rows or columns, whichever are fewer, drawn uniformly."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, cols), min(rows, cols))))
    q *= np.copysign(1, np.diag(r))  # the factorisation alone favours some signs
    return q if rows >= cols else q.T


_KINDS: dict[str, Callable[[Rng, int, int], np.ndarray]] = {
    "sparse": _sparse,
    "orthogonal": _orthogonal,
    "uniform": lambda rng, rows, cols: rng.uniform(-1, 1, (rows, cols)) / np.sqrt(rows),
    "gaussian": lambda rng, rows, cols: rng.standard_normal((rows, cols)),
    "scaled": lambda rng, rows, cols: rng.standard_normal((rows, cols)) / np.sqrt(rows),
}


def initial_weights(
    rng: Rng, shapes: Sequence[tuple[int, int]], coeff: Any, biases: Any, init_type: Any
) -> np.ndarray:
    """Draw a matrix and set a bias for each shape, and return them as one flat vector."""
    options = (
        one_each(name, value, len(shapes))
        for name, value in [("coeff", coeff), ("biases", biases), ("init_type", init_type)]
    )
    parts = [np.empty(0)]
    for (rows, cols), scale, bias, kind in zip(shapes, *options, strict=True):
        if kind not in _KINDS:
            raise ValueError(f"init_type must be one of {', '.join(_KINDS)}, not {kind!r}")
        parts += [(scale * _KINDS[kind](rng, rows, cols)).ravel(), np.broadcast_to(bias, cols)]
    return np.concatenate(parts)


def one_each(name: str, value: Any, count: int) -> list[Any]:
    """Return one value per matrix, from a single value or a list of them."""
    if not isinstance(value, list | tuple) and np.ndim(value) == 0:
        return [value] * count
    # A longer list is fine: one list may serve nets of several depths.
    if len(value) < count:
        raise ValueError(f"{name} must be one value, or one for each of {count} matrices")
    return list(value)[:count]
