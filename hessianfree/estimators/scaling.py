"""Standardising columns."""

from typing import NamedTuple, Self

import numpy as np

# A column whose values differ by no more than this many roundings is constant.
_ROUNDINGS = 8


class Scaling(NamedTuple):
    """A shift and a scale for each column."""

    mean: np.ndarray
    scale: np.ndarray
    is_constant: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray, reach: float = np.inf) -> Self:
        """Scale to a weighted mean of 0 and a variance of 1, or less to stay within `reach`."""
        largest = np.abs(values).max(axis=0)
        largest[largest == 0] = 1
        values = values / largest  # so that squares neither overflow nor vanish
        shares = counts / counts.sum()
        is_constant = np.ptp(values, axis=0) <= _ROUNDINGS * np.finfo(values.dtype).eps
        mean = np.where(is_constant, values[0], shares @ values)
        deviation = np.where(is_constant, 1, np.sqrt(shares @ (values - mean) ** 2))
        deviation = np.maximum(deviation, np.abs(values - mean).max(axis=0) / reach)
        return cls(mean * largest, deviation * largest, is_constant)

    @classmethod
    def identity(cls, columns: int) -> Self:
        """The scaling that changes nothing."""
        return cls(np.zeros(columns), np.ones(columns), np.zeros(columns, bool))

    def extended(
        self, values: np.ndarray, counts: np.ndarray, earlier: float, reach: float = np.inf
    ) -> Self:
        """That of these rows together with the `earlier` observations that it is of."""
        if not earlier:
            return self.of(values, counts, reach)
        spread = np.where(self.is_constant, 0, self.scale)
        rows = np.vstack([self.mean - spread, self.mean + spread, values])
        return self.of(rows, np.r_[earlier / 2, earlier / 2, counts], reach)

    def with_columns_of(self, other: Self, columns: np.ndarray) -> Self:
        """The same, but the `other` in the columns that a mask picks."""
        return type(self)(*(np.where(columns, *pair) for pair in zip(other, self, strict=True)))

    def with_constant_scale(self, scale: float) -> Self:
        """The same with this scale for the constant columns, which have none of their own."""
        return self._replace(scale=np.where(self.is_constant, scale, self.scale))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """From the user's units to the net's."""
        return (values - self.mean) / self.scale

    def undo(self, values: np.ndarray) -> np.ndarray:
        """From the net's units to the user's."""
        return values * self.scale + self.mean
