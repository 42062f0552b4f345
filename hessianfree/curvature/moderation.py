"""A classifier's probabilities, averaged over a Gaussian posterior of its logits."""

from collections.abc import Callable

import numpy as np

_MOST_GAIN, _BISECTIONS = 1e3, 24


def moderated(logits: np.ndarray, variances: np.ndarray, gain: float) -> np.ndarray:
    """The logits of the averages, by MacKay's probit approximation."""
    return gain * logits / np.sqrt(1 + np.pi / 8 * variances)


def logit_gain(
    probabilities: Callable[[np.ndarray], np.ndarray],
    logits: np.ndarray,
    variances: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> float:
    """How many times as large the mean logits are as those at the mode, from training rows.

    Labels bound a logit on one side only, so the posterior is skewed, and a Gaussian around its
    mode doubts even the rows that it was fitted to. Under the true posterior, the mean gradient of
    the log density is 0. This gain makes it so in the direction that scales the logits.
    """
    at_mode, direction = probabilities(logits), weights * logits
    of_prior = max(float(np.vdot(targets - at_mode, direction)), 0.0)  # which the errors balance
    low, high = 1.0, _MOST_GAIN
    for _ in range(_BISECTIONS):
        gain = (low * high) ** 0.5
        doubts = at_mode - probabilities(moderated(logits, variances, gain))
        is_short = np.vdot(doubts, direction) > (gain - 1) * of_prior
        low, high = (gain, high) if is_short else (low, gain)
    return low
