"""The automatic decay of a run with held-out rows.

At the fixed point of MacKay's evidence, ``decay * |w|²`` is the effective number of parameters
times the noise per row. That is also how much lower the loss is on the training rows than on new
ones: a gap that can be measured for any loss, and vanishes on a plateau and as a fit becomes exact.
"""

import math

from hessianfree.optimizers.decay import DecayState
from hessianfree.training import tuning


def follow_gap(
    state: DecayState,
    train_loss: float,
    held_out_loss: float,
    rows: int,
    squared_norm: float,
    may_shrink: bool,
) -> None:
    """Move the decay towards what the standard losses on these many held-out rows ask for."""
    tuned = tuning.DECAY
    if not math.isfinite(held_out_loss):
        return
    if state.chance is None or state.chance[0] != rows:
        state.chance = [rows, _by_chance(train_loss, held_out_loss, rows)]
        return
    gap = max(held_out_loss - train_loss - state.chance[1] * abs(train_loss), 0)
    memorised = min(gap / held_out_loss, 1) if may_shrink and held_out_loss > 0 else 0
    state.shrinkage += tuned.rate * (tuned.shrinkage * memorised**2 - state.shrinkage)
    _follow(state, tuned.gap_factor * (1 - memorised) * gap / squared_norm)


def _by_chance(train_loss: float, held_out_loss: float, rows: int) -> float:
    """The share by which the held-out rows are just harder, as it shows before much is learnt."""
    most = tuning.DECAY.chance / math.sqrt(rows)
    return min(max((held_out_loss - train_loss) / abs(train_loss or 1), -most), most)


def _follow(state: DecayState, target: float) -> None:
    """Move the level towards a target, smoothed in the logarithm, and the strength after it."""
    tuned = tuning.DECAY
    state.level = max(state.level, tuned.least_share * target)
    if state.level:
        state.level *= min(max(target / state.level, 1 / tuned.reach), tuned.reach) ** tuned.rate
    if not state.strength / tuned.step <= state.level <= state.strength * tuned.step:
        state.strength = state.level
