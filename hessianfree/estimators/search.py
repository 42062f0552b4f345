"""Choosing ``alpha``: lower it in stages, and keep the stage with the best score.

Iterating MacKay's re-estimate alone, as ``trainbr`` does, ends in a net that fits the noise when
weights outnumber rows. The evidence itself tells such a net from a good one, so it decides, and
the re-estimate only lengthens the strides.
"""

import math
from typing import NamedTuple

import numpy as np

from hessianfree.estimators.trainer import Trainer

#: Strong enough to leave a net on standardised data nearly linear.
STRONGEST = 30.0
_WEAKEST = 1e-14
# Each stage divides alpha by a factor between these.
_SHORT_STRIDE, _LONG_STRIDE = math.sqrt(10), 10.0
# A stage may use one in so many of the epochs.
_STAGES = 15
# The search ends when so many stages in a row are less probable than the best by this log ratio.
_MISSES, _DECISIVE = 2, 5.0
# Between stages, fresh weights are added: this share of them, or less in proportion to the error.
_NUDGE, _NUDGE_PER_ERROR = 0.1, 0.3


class _Candidate(NamedTuple):
    score: float
    alpha: float
    weights: np.ndarray


def search(trainer: Trainer, alpha: float, fresh_weights: np.ndarray) -> float:
    """Train from `alpha` downwards; leave the best weights in the net, and return their alpha."""
    net, epochs = trainer.net, math.ceil(trainer.epochs_left / _STAGES)
    best, misses = None, 0
    while True:
        trainer.train(alpha, epochs)
        score, suggestion = trainer.judge(alpha)
        if best is None or score > best.score:
            best = _Candidate(score, alpha, net.W.copy())
        misses = misses + 1 if score < best.score - _DECISIVE else 0
        alpha = min(max(suggestion, alpha / _LONG_STRIDE), alpha / _SHORT_STRIDE)
        if misses == _MISSES or alpha < _WEAKEST or trainer.is_exact or not trainer.epochs_left:
            break
        # Decay leaves spare units at 0, where they have no gradient. A close fit needs no jolt.
        nudge = min(_NUDGE, _NUDGE_PER_ERROR * math.sqrt(2 * trainer.losses[-1]))
        net.W = net.W + nudge * fresh_weights
        trainer.damping = max(trainer.damping, nudge**2)

    net.W = best.weights.copy()
    if trainer.epochs_left and not trainer.is_exact:
        trainer.train(best.alpha, trainer.epochs_left)
        if trainer.judge(best.alpha).score < best.score:
            net.W = best.weights
    return float(best.alpha)


def resumed(trainer: Trainer, alpha: float) -> float:
    """Where to start from a net that was trained with `alpha`, perhaps on other data."""
    alpha = max(alpha, _WEAKEST)
    suggestion = trainer.judge(alpha).suggestion
    if math.isinf(suggestion):
        return alpha
    return min(max(suggestion, alpha / _SHORT_STRIDE), alpha * _SHORT_STRIDE, STRONGEST)
