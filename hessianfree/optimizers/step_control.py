"""How far to trust CG's solution: backtracking, damping and line search (Martens 2010)."""

import math
from collections.abc import Callable

import numpy as np

_SUFFICIENT_DECREASE = 0.01
_SHRINK = 0.8
_LINE_SEARCH_TRIES = 60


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


def adapt_damping(damping: float, ratio: float, dtype: np.dtype) -> float:
    """The Levenberg-Marquardt rule, within bounds beyond which damping makes no difference."""
    if ratio < 0.25:
        damping *= 1.5
    elif ratio > 0.75:
        damping *= 0.66
    smallest = float(np.finfo(dtype).eps) ** 2
    return min(max(damping, smallest), 1 / smallest)


def line_search(
    before: float, at_full_step: float, slope: float, loss_at: Callable[[float], float]
) -> tuple[float, float]:
    """Shorten a step until it meets Armijo's condition.

    Returns
    -------
    rate, loss
        The share of the step to take, which is 0 if none helps, and the loss there.
    """
    rate, loss = 1.0, at_full_step
    for _ in range(_LINE_SEARCH_TRIES):
        if loss <= before + rate * min(_SUFFICIENT_DECREASE * slope, 0):
            return rate, loss
        rate *= _SHRINK
        loss = loss_at(rate)
    return 0.0, before
