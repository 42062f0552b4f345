"""Reading ``net.mask``, which freezes weights."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend


def free_of(mask: Any, size: int) -> np.ndarray:
    """Whether each of so many weights is free of `mask`."""
    # NumPy would read a tuple of indices as one for each axis, and an empty one as everything.
    is_tuple = isinstance(mask, tuple) and all(isinstance(each, Integral) for each in mask)
    if is_tuple or isinstance(mask, set):
        mask = list(mask)
    if _looks_like_flags(mask, size):
        warnings.warn(
            "mask holds a 0 or a 1 for each weight, but integers are indices: pass booleans",
            stacklevel=2,
        )
    free = np.ones(size, bool)
    try:
        free[mask] = False
    except IndexError as error:
        raise ValueError(f"mask must be {size} booleans, or indices into W: {error}") from None
    return free


class DeviceMask:
    """A device vector that is 0 at frozen weights, else 1. It stays put, for recordings."""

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


def _looks_like_flags(mask: Any, size: int) -> bool:
    is_integers = isinstance(mask, np.ndarray | list) and np.asarray(mask).dtype.kind in "iu"
    return is_integers and len(mask) == size > 2 and np.max(mask) <= 1
