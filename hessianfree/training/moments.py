"""The sizes of the columns of data, and the units that make them standard."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import Penalty
from hessianfree.backend.rowwise import class_axis
from hessianfree.nn.coordinates import Units
from hessianfree.objective.data import Dataset
from hessianfree.training import tuning

# So many values are measured at a time, which bounds the memory.
_BLOCK_VALUES = 2**13


class Ordinary(NamedTuple):
    """The largest spreads of the columns that are left as they are, and their means in spreads."""

    inputs: float
    targets: float
    offset: float


#: What trains as fast as standard data does, and what still trains.
NARROW, WIDE = Ordinary(1.3, 0.8, 2), Ordinary(4, 4, 4)


class Moments(NamedTuple):
    """What some rows show of each column. One without any value is taken to be all zeros."""

    mean: np.ndarray
    deviation: np.ndarray
    #: Like the deviation, but positive, and fit to divide by.
    spread: np.ndarray
    #: How much larger the spread may really be.
    doubt: np.ndarray
    varies_rarely: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        """Measure the rows of a matrix, in which NaN is no value."""
        blocks = np.array_split(rows, min(rows.size // _BLOCK_VALUES + 1, rows.shape[1]), axis=1)
        count, mean, deviation, reach, modal = np.hstack([*map(_measured, blocks)])
        deviation[deviation <= np.finfo(rows.dtype).eps * abs(mean)] = 0  # only rounding
        spread = np.where(
            deviation > 0, np.maximum(deviation, reach / tuning.DATA.reach), abs(mean)
        )
        varies_rarely = (modal >= tuning.DATA.rarely_varies * count) | (deviation == 0)
        # Such as a pixel at the border: magnified, it would swamp the others where it does vary.
        usual = min(1, spread.max()) or 1
        spread = np.where(varies_rarely, np.maximum(spread, usual), spread)
        doubt = tuning.DATA.chance ** (-1 / np.maximum(count - 1, 1))
        return cls(mean, deviation, spread, doubt, varies_rarely)

    def as_inputs(self, ordinary: Ordinary) -> Units:
        """The units that standardise each column which is not of an ordinary size already."""
        is_left = self._is_within(self.spread, ordinary.inputs)
        is_left &= self._is_central(self.spread, ordinary.offset)
        return Units(np.where(is_left, 0, self.mean), np.where(is_left, 1, self.spread))

    def as_targets(self, ordinary: Ordinary) -> Units:
        """Likewise, but columns of a like size have one scale, and so keep their proportions."""
        order = np.argsort(-self.spread)
        spreads = self.spread[order]
        is_first = np.append(
            True, spreads[:-1] > tuning.DATA.gap * (spreads * self.doubt[order])[1:]
        )
        shared = np.empty_like(spreads)
        shared[order] = spreads[is_first][np.cumsum(is_first) - 1]
        is_left = self._is_within(shared, ordinary.targets)
        is_central = is_left & self._is_central(shared, ordinary.offset)
        scale = np.where(is_left, 1, shared / tuning.DATA.target_spread)
        return Units(np.where(is_central, 0, self.mean), scale)

    def cost_of_missing(self, penalties: Sequence[Penalty], by: np.ndarray | float) -> np.ndarray:
        """For each column, the loss of an output that is so far from a target at the mean.

        It is NaN unless the loss is less where the two meet.
        """
        with np.errstate(all="ignore"):
            below, on, above = (
                sum((p.value(self.mean + side * by, self.mean) for p in penalties), 0 * self.mean)
                for side in (-1, 0, 1)
            )
            cost = (below + above) / 2 - on
            return np.where((below > on) & (above > on) & np.isfinite(cost), cost, np.nan)

    def _is_within(self, spread: np.ndarray, most: float) -> np.ndarray:
        return (spread * self.doubt >= tuning.DATA.least_spread) & (spread <= most)

    def _is_central(self, spread: np.ndarray, most: float) -> np.ndarray:
        return abs(self.mean) <= np.maximum(1, most * np.clip(1, spread, spread * self.doubt))


def _measured(rows: np.ndarray) -> np.ndarray:
    """Each column's count, mean, deviation and largest deviation, and the count of its median."""
    values = np.array(rows.T, np.float64, order="C")  # a copy, to sort
    count = np.maximum(np.count_nonzero(~np.isnan(values), axis=1), 1)
    values.sort()
    median = np.nan_to_num(np.take_along_axis(values, (count[:, None] - 1) // 2, axis=1))
    errors = values - median  # so that a constant column has no deviation at all
    modal, shift = np.count_nonzero(errors == 0, axis=1), np.nansum(errors, axis=1) / count
    errors = np.nan_to_num(errors - shift[:, None], copy=False)
    with np.errstate(over="ignore", under="ignore"):
        deviation = np.sqrt(np.vecdot(errors, errors) / count)
    return np.array([count, median[:, 0] + shift, deviation, abs(errors).max(axis=1), modal])


def rows_of(data: Dataset, values: np.ndarray) -> np.ndarray:
    """The inputs or targets of an excerpt, with a row for each real step or pixel."""
    if data.lengths is not None:
        return np.concatenate(data.trimmed(values))
    return as_rows(values)


def as_rows(values: np.ndarray) -> np.ndarray:
    """With a row for each example, step or pixel."""
    by_channel = np.moveaxis(values, class_axis(values), -1)
    return by_channel.reshape(-1, by_channel.shape[-1])
