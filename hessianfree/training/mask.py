"""Reading ``net.mask``, which freezes weights."""

from collections.abc import Set
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend


def free_of(mask: Any, size: int) -> np.ndarray:
    """Whether each of so many weights is free of `mask`, which may be None."""
    free = np.ones(size, bool)
    if mask is None:
        return free
    try:
        free[mask if isinstance(mask, slice) else _as_index(mask, size)] = False
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(f"mask must be {size} booleans, or indices into W: {error}") from None
    return free


class DeviceMask:
    """A device vector that is 0 at frozen weights, else 1. It stays put, for replays."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend = backend
        self._vector = backend.vector(size)
        self._uploaded: np.ndarray | None = None

    def following(self, mask: Any) -> Array:
        """The vector for `mask` as it is now."""
        free = free_of(mask, self._vector.shape[0])
        if self._uploaded is None or not np.array_equal(free, self._uploaded):
            self._backend.upload(free, self._vector)
            self._uploaded = free
        return self._vector


def _as_index(mask: Any, size: int) -> np.ndarray:
    """Booleans or indices. A 0 or a 1 for each weight stands for booleans."""
    values = np.ravel(list(mask) if isinstance(mask, Set) else np.asarray(mask))
    if values.dtype == object:  # as from pandas
        values = np.array(values.tolist())
    if not values.size:
        return np.zeros(0, int)
    if values.dtype.kind not in "iuf" or not ((values == 0) | (values == 1)).all():
        return values
    could_be_indices = (
        values.dtype.kind != "f" and len(values) <= 2 and len(set(values)) == len(values)
    )
    if not could_be_indices:
        return values == 1
    if len(values) == size:
        raise ValueError(f"{values.tolist()} could mean either, so give True and False")
    return values
