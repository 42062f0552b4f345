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
from hessianfree.training.fingerprints import checksum
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.updates import Updater


def begin(learner: Learner, data: Feed, optimizer: Optimizer) -> None:
    """Make a warm-up due for weights that were just drawn, if it suits the plant and optimizer."""
    if _suits(learner, data, optimizer):
        whole, drawn, tuned = data.steps or 1, learner.weights.copy(), tuning.HORIZONS
        halvings = min(max((whole // tuned.least_steps).bit_length() - 1, 0), tuned.most_halvings)
        with data.own.shortened(whole >> halvings):
            _calm(learner, data)
        reached = checksum(learner.weights.copy())
        learner.warm_up = {"drawn": drawn, "reached": reached, "halvings": halvings, "rounds": 0}


def go_on(
    learner: Learner,
    data: Feed,
    optimizer: Optimizer,
    minibatch_size: int | str | None,
    is_over: Callable[[], bool],
) -> bool:
    """Make what is left of a warm-up, and return whether it has ended.

    Once the time `is_over`, it pauses between two horizons, where no optimizer has a state. In the
    end the drawn weights come back, unless it has lowered the loss of the plant's own steps.
    """
    own, learner.warm_up = learner.warm_up, None
    is_untouched = own is not None and own["reached"] == checksum(learner.weights.copy())
    left = data.gather(own if is_untouched else None)[0]
    if left is None or not _suits(learner, data, optimizer):
        return True
    halvings, whole, tuned = left["halvings"], data.steps or 1, tuning.HORIZONS
    for rounds in range(left["rounds"], tuned.most_rounds):
        try:
            if rounds > left["rounds"] and halvings and is_over() and _is_finite(data):
                return False
            with data.own.shortened(max(whole >> halvings, 1)):
                if not _is_finite(data):
                    halvings += 1
                    continue
                if not halvings:
                    break
                updates = _updates(Updater(learner, data, minibatch_size))
                with closing(updates), suppress(OverflowError):
                    for _ in range(tuned.updates):
                        next(updates)
                halvings -= 1
        finally:  # also after Ctrl-C
            reached = checksum(learner.weights.copy())
            learner.warm_up = left | {"reached": reached, "halvings": halvings, "rounds": rounds}
    learner.warm_up, warm, (loss,) = None, learner.weights.copy(), data.scores([None])
    learner.weights.host()[...] = left["drawn"]
    if loss < data.scores([None])[0]:
        learner.weights.host()[...] = warm
    return True


def _suits(learner: Learner, data: Feed, optimizer: Optimizer) -> bool:
    """Whether Gauss-Newton steps are made on a `StepPlant`, with each step in some window."""
    is_plain = stepper_of(optimizer).traits().is_damped and not learner.calls_user_code(optimizer)
    truncation = Truncation.parse(learner.truncation)
    skips_steps = truncation is not None and truncation.skips_steps
    return isinstance(data.own, StepSource) and is_plain and not skips_steps


def _is_finite(data: Feed) -> bool:
    return math.isfinite(data.scores([None])[0])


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
