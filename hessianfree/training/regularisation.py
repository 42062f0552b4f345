"""Choosing the strength of ``weight_decay="auto"``, from one epoch to the next."""

import math

from hessianfree.optimizers.base import Optimizer, stepper_of
from hessianfree.optimizers.decay import AutomaticDecay, DecayState
from hessianfree.optimizers.strategies.base import weight_penalty
from hessianfree.training import tuning
from hessianfree.training.learner import Learner
from hessianfree.training.updates import Updater


class Regulariser:
    """The weight decay of a run. All its state is the stepper's, and so outlasts the run."""

    def __init__(self, learner: Learner, optimizer: Optimizer, updater: Updater) -> None:
        self._learner, self._optimizer, self._updater = learner, optimizer, updater

    @property
    def is_automatic(self) -> bool:
        """Whether the decay is chosen here. A plant's is not, nor that of data in unknown units."""
        return self._automatic() is not None

    @property
    def strength(self) -> float:
        """That in force: the user's on ``W``, or the automatic one on the standard weights."""
        if decay := self._automatic():
            return decay.state.strength
        return stepper_of(self._optimizer).traits().weight_decay

    def penalty(self) -> float:
        """What the decay adds to the loss at the current weights, in the loss's own units."""
        learner, strength = self._learner, self.strength
        if strength and (decay := self._automatic()):
            return strength / 2 * self._squared_norm(decay)
        return weight_penalty(learner.backend, learner.device_weights(), strength)

    def after_epoch(self, train_loss: float, held_out_loss: float | None) -> None:
        """Set the strength of the next epoch, given the net's loss at the current weights."""
        decay = self._automatic()
        if decay and held_out_loss is not None and (squared_norm := self._squared_norm(decay)):
            # At MacKay's fixed point, decay * |w|² is the generalisation gap.
            follow(decay.state, max(held_out_loss - train_loss, 0) / squared_norm)

    def _automatic(self) -> AutomaticDecay | None:
        decay = stepper_of(self._optimizer).automatic_decay()
        return decay if decay and self._updater.scaling.knows_units(self._optimizer) else None

    def _squared_norm(self, decay: AutomaticDecay) -> float:
        """That of the standard weights, times the scale of the loss."""
        learner, coordinates = self._learner, self._updater.scaled.coordinates
        weights, free = learner.device_weights(), learner.free_weights()
        found = decay.coordinates.squared_norm(learner.backend, coordinates, weights, free)
        return found * (coordinates.loss_scale if coordinates else 1)


def follow(state: DecayState, target: float) -> None:
    """Move the level towards a target, smoothed in the logarithm, and the strength after it."""
    tuned = tuning.DECAY
    if not math.isfinite(target):
        return
    if state.level:
        state.level *= min(max(target / state.level, 1 / tuned.reach), tuned.reach) ** tuned.rate
    else:
        state.level = tuned.first_share * target
    if not state.strength / tuned.step <= state.level <= state.strength * tuned.step:
        state.strength = state.level
