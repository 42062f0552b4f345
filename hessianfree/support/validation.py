"""Checks of arguments, with errors that name the argument and what was expected."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an integer of at least `minimum`."""
    problem = f"{name} must be a whole number of at least {minimum}, not {value!r}"
    if not _is_number(value):
        raise TypeError(problem)
    if not math.isfinite(value) or value != int(value) or value < minimum:
        raise ValueError(problem)
    return int(value)


def number(name: str, value: Any) -> float:
    """Return `value` as a float that is not NaN."""
    if not _is_number(value):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a finite float of at least 0."""
    if not 0 <= number(name, value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}")
    return float(value)


def non_negative_each(name: str, value: Any) -> Any:
    """Like `non_negative`, for one number or an array of them."""
    if np.ndim(value) == 0:
        return non_negative(name, value)
    array = real_array(name, value, np.float64)
    for extreme in (array.min(), array.max()):
        non_negative(name, extreme)
    return array


def positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    if not 0 < number(name, value) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value!r}")
    return float(value)


def real_array(name: str, values: Any, dtype: DTypeLike) -> np.ndarray:
    """Return `values` as a C-ordered array of `dtype`, copied only if it has to be."""
    if values is None:
        raise TypeError(f"{name} must be an array of real numbers, not None")
    try:
        if is_masked(values):
            values = np.ma.filled(values.astype(float), np.nan)
        array = np.asarray(values)
        if array.dtype.kind == "O" and hasattr(values, "isna"):  # pandas has its own NaNs
            array = np.where(values.isna(), np.nan, array)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        with np.errstate(over="ignore"):  # `require_finite` reports the position
            return np.asarray(array, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a rectangular array of real numbers: {error}") from None


def is_masked(values: Any) -> bool:
    """Whether it is a masked array. Others spare the import of ``numpy.ma``, which is slow."""
    return hasattr(values, "mask") and isinstance(values, np.ma.MaskedArray)


def flat_vector(name: str, values: Any, size: int, dtype: DTypeLike) -> np.ndarray:
    """Return `values` as a vector with one entry per weight."""
    vector = real_array(name, values, dtype)
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), like W, not {vector.shape}")
    return vector


def require_finite(
    name: str, array: np.ndarray, allow_nan: bool = False, first_row: int = 0
) -> None:
    """Raise an error that gives the position of the first entry that is not finite."""
    if math.isfinite(np.vdot(array, array)):  # one quick pass settles the usual case
        return
    bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
    if bad.any():
        position = np.unravel_index(bad.argmax(), array.shape)
        where = ", ".join(str(i + first_row * (axis == 0)) for axis, i in enumerate(position))
        expected = f"finite in {array.dtype}" + (", or NaN for none" if allow_nan else "")
        raise ValueError(f"{name}[{where}] is {array[position]}; every value must be {expected}")


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iuf"
    return isinstance(value, (float, int, Real))  # the abstract class alone is slow
