"""A controller's start: a few updates on each of some ever longer horizons.

A net that has just been drawn lets an unstable plant fall, and the derivatives of a whole fall lead
to poor minima. Over a few steps nothing has fallen yet, and each horizon steadies the next.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing, suppress

import numpy as np

from hessianfree.nn.coordinates import output_blocks
from hessianfree.objective.episodes import StepSource
from hessianfree.objective.truncation import Truncation
from hessianfree.optimizers import HessianFree, Optimizer
from hessianfree.optimizers.base import stepper_of
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.updates import Updater


def warm_up(
    learner: Learner,
    data: Feed,
    optimizer: Optimizer,
    minibatch_size: int | str | None,
    is_over: Callable[[], bool],
) -> None:
    """Change weights that were just drawn, if that lowers the loss of a `StepPlant`'s own steps.

    It leaves `optimizer` as it is, and does nothing for one that makes no Gauss-Newton steps.
    """
    source, tuned = data.own, tuning.HORIZONS
    is_plain = stepper_of(optimizer).traits().is_damped and not learner.calls_user_code(optimizer)
    if not isinstance(source, StepSource) or not is_plain:
        return
    if (truncation := Truncation.parse(learner.truncation)) and truncation.skips_steps:
        return  # the goals of a shorter horizon would lie in no window
    whole, drawn, (before,) = source.steps or 1, learner.weights.copy(), data.scores([None])
    halvings = min(max((whole // tuned.least_steps).bit_length() - 1, 0), tuned.most_halvings)
    with source.shortened(whole >> halvings):
        _calm(learner, data)
    for _ in range(tuned.most_rounds):
        with source.shortened(max(whole >> halvings, 1)):
            if not math.isfinite(data.scores([None])[0]):
                halvings += 1
                continue
            if not halvings:
                break
            halvings -= 1
            updates = _updates(Updater(learner, data, minibatch_size))
            with closing(updates), suppress(OverflowError):
                for _ in range(tuned.updates):
                    if not is_over():
                        next(updates)
    if not data.scores([None])[0] < before:
        learner.weights.host()[...] = drawn


def _calm(learner: Learner, data: Feed) -> None:
    """Shrink the commands while that lowers the loss much: their units are the plant's."""
    is_last = np.zeros(learner.model.size, bool)
    for block in output_blocks(learner.model):
        is_last[block.start : block.stop] = True
    shrinks, tuned = is_last & free_of(learner.mask, is_last.size), tuning.HORIZONS
    (loss,) = data.scores([None])
    for _ in range(tuned.most_shrinkings):
        weights = learner.weights.copy()
        learner.weights.host()[shrinks] *= tuned.shrink
        before, (loss,) = loss, data.scores([None])
        if loss > tuned.calmer * before:
            learner.weights.host()[...] = weights
            return


def _updates(updater: Updater) -> Generator[float, None, None]:
    """Those of a new optimizer, without end."""
    optimizer = HessianFree()
    while True:
        yield from updater.epoch(optimizer, printing=False)
