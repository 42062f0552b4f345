"""Noise that grows or shrinks with the prediction, as that of prices and counts does."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np


@dataclass(frozen=True)
class NoiseTuning:
    """How cautiously a trend is estimated."""

    # The trend ends where this share of the rows is left on either side, too few to vouch for it.
    tail: float = 0.1
    # Its slope is shrunk, and is 0 unless its square is so many times its variance.
    least_significance: float = 3
    # From end to end, the log variance changes by at most this. So many slopes are tried.
    steepest: float = 6
    slopes: int = 121
    least_rows: int = 30


NOISE = NoiseTuning()


class NoiseTrend(NamedTuple):
    """For each target, the logarithm of a factor on its noise's variance, at two predictions.

    It is linear between those, and constant beyond.
    """

    low: np.ndarray
    high: np.ndarray
    at_low: np.ndarray
    at_high: np.ndarray

    @classmethod
    def flat(cls, targets: int) -> Self:
        """That of noise which is the same everywhere."""
        return cls(*np.zeros((4, targets)))

    @classmethod
    def of(cls, outputs: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> Self:
        """From predictions and their squared errors, with a column for each target."""
        columns = zip(outputs.T, squares.T, weights.T, strict=True)
        return cls(*np.transpose([_trend(x[w > 0], e[w > 0], w[w > 0]) for x, e, w in columns]))

    def factors(self, outputs: np.ndarray) -> np.ndarray:
        """Those for predictions with the targets on their last axis."""
        places = _places(outputs, self.low, self.high)
        return np.exp(self.at_low + (self.at_high - self.at_low) * places)


def _places(outputs: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (outputs.clip(low, high) - low) / np.where(high > low, high - low, 1)


def _trend(outputs: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> tuple[float, ...]:
    """By the Gaussian likelihood (Harvey 1976), with a standard error that does not rely on it."""
    if len(outputs) < NOISE.least_rows or not squares.any():
        return 0, 0, 0, 0
    low, high = np.quantile(outputs, [NOISE.tail, 1 - NOISE.tail])
    places, shares = _places(outputs, low, high), weights / weights.sum()
    centred, squares = places - shares @ places, squares / (shares @ squares)

    def level(slope: float) -> float:
        """The likeliest one in the centre. The likeliest slope makes it lowest."""
        return np.log(shares @ (squares * np.exp(-slope * centred)))

    slope = min(np.linspace(-NOISE.steepest, NOISE.steepest, NOISE.slopes), key=level)
    ratios = squares * np.exp(-slope * centred - level(slope))
    signal = (slope * (shares @ centred**2)) ** 2
    doubt = NOISE.least_significance * (shares @ (ratios - 1) ** 2) * (shares**2 @ centred**2)
    if signal <= doubt:
        return 0, 0, 0, 0
    slope *= 1 - doubt / signal
    at_low = level(slope) - slope * (shares @ places)
    return low, high, at_low, at_low + slope
