"""The Jacobian of a NumPy function of rows, by differences that check themselves.

They take any code, where complex steps and dual numbers would go wrong on ``abs``, ``clip`` or an
assignment. A central difference counts once it agrees with the one before, of a longer step. On a
kink, that is the mean of the two slopes. On a jump, none ever agree, and the gentler side counts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class DifferenceTuning:
    """The steps, and when two differences agree."""

    # As a share of the column's largest value. Most functions then need only the first two steps.
    first_step: float = 1e-4
    rounded_first_step: float = 3e-2  # for a function that computes in float32
    shrink: float = 10
    tries: int = 6
    # The later of two differences is about a hundred times closer to the truth than to the earlier.
    agreement: float = 1e-7
    roundings: float = 8
    # A column that is smaller all through a rollout holds only rounding errors, and shows no unit.
    least_scale: float = 1e-12


TUNING = DifferenceTuning()


def jacobian(
    function: Callable[..., np.ndarray],
    arguments: Sequence[np.ndarray],
    centre: np.ndarray,
    index: int,
) -> np.ndarray:
    """That by one argument, as (rows, results, columns). `centre` is the function's value."""
    given = arguments[index]

    def of_column(column: int) -> np.ndarray:
        def moved_to(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
            chosen = [each[rows] for each in arguments]
            chosen[index][:, column] = values
            return function(*chosen).astype(float)

        x = given[:, column]
        scale = abs(x).max(where=np.isfinite(x), initial=0)
        # A net's commands may start out tiny, whatever the plant's units.
        is_known = scale > (1 if index else TUNING.least_scale)
        return _slopes(moved_to, x, centre, scale if is_known else 1)

    with np.errstate(all="ignore"):
        return np.stack([of_column(column) for column in range(given.shape[1])], axis=-1)


def _slopes(
    moved_to: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    centre: np.ndarray,
    scale: float,
) -> np.ndarray:
    rounding = TUNING.roundings * np.finfo(centre.dtype).eps
    first = TUNING.first_step if centre.dtype == np.float64 else TUNING.rounded_first_step
    found, earlier = np.full(centre.shape, np.nan), np.full(centre.shape, np.nan)
    is_open = np.isfinite(centre)
    for attempt in range(TUNING.tries):
        if not (rows := np.flatnonzero(is_open.any(axis=1))).size:
            break
        step, here, middle = scale * first / TUNING.shrink**attempt, x[rows, None], centre[rows]
        above, below = here + step, here - step
        right = (moved_to(above[:, 0], rows) - middle) / (above - here)
        left = (middle - moved_to(below[:, 0], rows)) / (here - below)
        central = (left + right) / 2
        noise = rounding * (abs(middle) + abs(here * central)) / step
        agrees = abs(central - earlier[rows]) <= TUNING.agreement * abs(central) + noise
        gentler = np.where(np.isnan(left) | (abs(right) < abs(left)), right, left)
        found[rows] = np.where(is_open[rows], np.where(agrees, central, gentler), found[rows])
        is_open[rows] &= ~agrees
        earlier[rows] = central
    return found
