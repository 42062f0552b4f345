"""Which outputs the built-in nonlinearities can give."""

import math
from typing import Any, NamedTuple

import numpy as np

from hessianfree.nonlinearities.base import Nonlinearity, Pointwise, is_plain
from hessianfree.nonlinearities.stateful import memoryless_part
from hessianfree.nonlinearities.stateless import Linear, LogSoftmax, Softmax


class Range(NamedTuple):
    """The bounds of all units or of each, and whether the units of a row sum to 1."""

    low: Any = -math.inf
    high: Any = math.inf
    sums_to_one: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether any value is out of reach."""
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """The outputs that come closest to some rows. NaN stays NaN."""
        if self.sums_to_one:
            # The projection on the simplex shifts a row, and clips it (Duchi et al. 2008).
            sums = np.cumsum(-np.sort(-rows), axis=1)
            shifts = ((sums - 1) / np.arange(1, rows.shape[1] + 1)).max(axis=1, keepdims=True)
            rows = rows - np.nan_to_num(shifts)
        return np.clip(rows, self.low, self.high)

    def holds(self, rows: np.ndarray) -> bool:
        """Whether all values but NaN are within reach."""
        return not (abs(rows - self.nearest(rows)) > 0).any()

    def __str__(self) -> str:
        span = f"values from {np.min(self.low):.3g} to {np.max(self.high):.3g}"
        return f"{span} that sum to 1" if self.sums_to_one else span


def range_of(nonlinearity: Nonlinearity) -> Range:
    """The range of a nonlinearity. That of a user's class is not known, and so has no bounds."""
    function = memoryless_part(nonlinearity)
    if is_plain(function, Softmax):
        return Range(0, 1, sums_to_one=True)
    if is_plain(function, LogSoftmax):
        return Range(high=0)
    if is_plain(function, Linear) or not is_plain(function, Pointwise):
        return Range()
    # Trying inputs of every size serves formulas too, and constants that differ between units.
    sizes = np.append(np.geomspace(1e-9, 1e9, 1801), [0, 1e30])
    with np.errstate(all="ignore"):
        outputs = function.activation(np.append(-sizes, sizes)[:, None])
    return Range(np.fmin.reduce(outputs), np.fmax.reduce(outputs))
