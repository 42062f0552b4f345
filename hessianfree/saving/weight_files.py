"""Reading bare weight vectors: the argument ``load_weights``."""

import os
from typing import Any

import numpy as np

from hessianfree.support import validation


def read_weights(source: Any, size: int, dtype: np.dtype) -> np.ndarray:
    """Return a checked copy of an array of weights, or of the one in a ``.npy`` file."""
    if isinstance(source, str | bytes | os.PathLike) or hasattr(source, "read"):
        weights = _read_file(source)
    elif isinstance(source, np.ndarray):
        weights = source
    else:
        weights = validation.real_array("load_weights", source, dtype)
    if weights.shape != (size,):
        raise IndexError(f"load_weights must hold this net's {size} weights, not {weights.shape}")
    if weights.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"load_weights must have this net's dtype, {dtype}, not {weights.dtype}")
    validation.require_finite("load_weights", weights)
    return np.array(weights, dtype)


def _read_file(source: Any) -> np.ndarray:
    try:
        if hasattr(source, "read"):
            return np.lib.format.read_array(source)
        # Mapped, so that a header that claims an absurd size allocates nothing.
        return np.lib.format.open_memmap(source, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(
            f"load_weights must be a whole .npy file of weights, which {source!r} is not: {error}"
            ". A file from net.save opens with hf.load"
        ) from None
