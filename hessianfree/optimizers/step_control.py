"""How far to trust CG's solution: backtracking, damping and line search (Martens 2010)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

#: Bounds on a step's gain as a share of the model's, beyond which the damping moves.
POOR_RATIO, GOOD_RATIO = 0.25, 0.75


def backtrack(count: int, loss_of: Callable[[int], float]) -> tuple[int, float]:
    """Walk back from the last of `count` candidates while the loss does not rise.

    Returns
    -------
    index, loss
    """
    best, best_loss = count - 1, loss_of(count - 1)
    for index in reversed(range(count - 1)):
        loss = loss_of(index)
        if loss > best_loss:
            break
        best, best_loss = index, loss
    return best, best_loss


def reduction_ratio(before: float, after: float, predicted: float, dtype: np.dtype) -> float:
    """The change in the loss as a share of the change that the quadratic model predicted."""
    if not math.isfinite(after):
        return -math.inf
    # A change that the loss cannot resolve says that the step is too timid, not that it is wrong.
    if abs(predicted) <= np.finfo(dtype).eps * abs(before):
        return 1.0
    return (after - before) / predicted


@dataclass(frozen=True)
class Schedule:
    """The Levenberg-Marquardt rule: the factors on the damping after a poor and a good step."""

    rise: float
    fall: float
    #: Damping this many times weaker than the curvature along a step has had no effect on it, and
    #: this many times stronger has left nothing else with any. It jumps back within that range.
    reach: float

    def adapt(
        self, damping: float, ratio: float, curvature: float, dtype: np.dtype, loss: float = 0
    ) -> float:
        """The next damping. `curvature` is that along the step, per squared length.

        A `loss` in standard units keeps it from falling below `rounding_floor`.
        """
        is_known = 0 < curvature < math.inf
        if ratio < POOR_RATIO:
            damping = max(damping * self.rise, curvature / self.reach if is_known else 0)
        elif ratio > GOOD_RATIO:
            fallen = min(damping * self.fall, curvature * self.reach if is_known else math.inf)
            damping = max(fallen, min(damping, rounding_floor(loss, dtype)))
        return bounded(damping, dtype)


def rounding_floor(loss: float, dtype: np.dtype) -> float:
    """The damping at which the gradient's rounding moves weights by at most ``eps**0.25``.

    Where there is no curvature, as between collinear inputs, nothing else holds them. That rounding
    is in proportion to the residuals, so a precise fit is not held back.
    """
    return float(np.finfo(dtype).eps) ** 0.75 * math.sqrt(min(abs(loss), 1))


def bounded(damping: float, dtype: np.dtype) -> float:
    """`damping` within bounds beyond which it makes no difference."""
    smallest = float(np.finfo(dtype).eps) ** 2
    return min(max(damping, smallest), 1 / smallest)


@dataclass(frozen=True)
class LineSearch:
    """Shortens a step until it meets Armijo's condition."""

    sufficient_decrease: float = 0.01
    shrink: float = 0.8
    tries: int = 60

    def __call__(
        self, before: float, at_full_step: float, slope: float, loss_at: Callable[[float], float]
    ) -> tuple[float, float]:
        """The share of the step to take, which is 0 if none helps, and the loss there."""
        rate, loss = 1.0, at_full_step
        for _ in range(self.tries):
            if loss <= before + rate * min(self.sufficient_decrease * slope, 0):
                return rate, loss
            rate *= self.shrink
            loss = loss_at(rate)
        return 0.0, before


line_search = LineSearch()
