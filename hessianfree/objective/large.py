"""Checks of all of a large array on the host, on several threads."""

import math
from typing import Any

import numpy as np

from hessianfree.support.readers import Readers

# In values. A block stays in the cache from one reduction to the next.
_LEAST, _BLOCK = 2**22, 2**18


def is_surely_finite(array: Any) -> bool:
    """True only if every value is; False also for a small array, or for huge values."""
    if not (blocks := _blocks(array)):
        return False
    with Readers() as readers:
        return all(readers.map(lambda x: math.isfinite(np.vdot(x, x)), blocks))


def with_same_range(array: Any) -> Any:
    """Values with the same least and greatest number: a few, or else the array itself."""
    if not (blocks := _blocks(array)):
        return array
    with Readers() as readers:
        return np.array(readers.map(lambda x: (np.fmin.reduce(x), np.fmax.reduce(x)), blocks))


def _blocks(array: Any) -> list[np.ndarray]:
    if not isinstance(array, np.ndarray) or array.size < _LEAST or not array.flags.c_contiguous:
        return []
    flat = np.asarray(array).reshape(-1)
    return [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]
