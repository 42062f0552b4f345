"""The automatic decay of a run with held-out rows.

At the fixed point of MacKay's evidence, ``decay * |w|²`` is the effective number of parameters
times the noise per row. That is also how much lower the loss is on the training rows than on new
ones: a gap that can be measured for any loss, and vanishes on a plateau and as a fit becomes exact.
"""

import math
from typing import NamedTuple

from hessianfree.optimizers.decay import DecayState
from hessianfree.training import tuning


class Reading(NamedTuple):
    """What an epoch has shown. The losses are in standard scale."""

    train_loss: float
    held_out_loss: float
    held_out_rows: int
    #: Counting only those that are free to move.
    weights_per_row: float
    #: Of the standard weights.
    squared_norm: float
    #: Whether whitened steps are learning labels.
    may_shrink: bool
    #: That of an untrained net, for a regression whose loss can vanish; otherwise 0.
    usual_loss: float


def follow_gap(state: DecayState, reading: Reading) -> None:
    """Move the decay towards what the gap asks for."""
    tuned, rows = tuning.DECAY, reading.held_out_rows
    train_loss, held_out_loss = reading.train_loss, reading.held_out_loss
    if not math.isfinite(held_out_loss):
        return
    if state.chance is None or state.chance[0] != rows:
        state.chance = [rows, _by_chance(train_loss, held_out_loss, rows)]
        return
    gap = max(held_out_loss - train_loss - state.chance[1] * abs(train_loss), 0)
    if train_loss < tuned.plateau * reading.usual_loss:
        gap = max(gap, tuned.least_gap * train_loss / math.sqrt(rows))
    memorised = min(gap / held_out_loss, 1) if reading.may_shrink and held_out_loss > 0 else 0
    shrinkage = tuned.shrinkage * max(memorised - tuned.least_memorised, 0)
    state.shrinkage += tuned.rate * (shrinkage - state.shrinkage)
    factor = tuned.gap_factor * math.sqrt(min(reading.weights_per_row, 1))
    gap = min((1 - memorised) * gap, tuned.widest_gap * abs(train_loss))
    _follow(state, factor * gap / reading.squared_norm)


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
