"""Choosing the strength of ``weight_decay="auto"``, from one epoch to the next.

With held-out rows it follows the generalisation gap. Without, `Search` goes by the evidence.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.optimizers.base import Optimizer, stepper_of
from hessianfree.optimizers.decay import AutomaticDecay, DecayState
from hessianfree.optimizers.strategies.base import weight_penalty
from hessianfree.training import tuning
from hessianfree.training.evidence import Evidence
from hessianfree.training.feed import Feed
from hessianfree.training.gap import Reading, follow_gap
from hessianfree.training.gauge import Gauge
from hessianfree.training.learner import Learner
from hessianfree.training.mask import free_of
from hessianfree.training.search import Fit, Search
from hessianfree.training.updates import Updater


class Regulariser:
    """The weight decay of a run. All its state is the stepper's, and so outlasts the run."""

    def __init__(
        self, learner: Learner, optimizer: Optimizer, data: Feed, updater: Updater
    ) -> None:
        self._learner, self._optimizer = learner, optimizer
        self._data, self._updater = data, updater

    @property
    def is_automatic(self) -> bool:
        """Whether the decay is chosen here. A plant's is not, nor that of data in unknown units."""
        return self._automatic() is not None

    @property
    def is_searching(self) -> bool:
        """Whether errors may rise or stand still because strengths are being tried."""
        decay = self._automatic()
        return decay is not None and Search.of(decay.state).is_under_way

    @property
    def strength(self) -> float:
        """The user's on ``W``, or the automatic one of the weights that users get."""
        if decay := self._automatic():
            return _shown(decay.state)
        return stepper_of(self._optimizer).traits().weight_decay

    def penalty(self) -> float:
        """What the decay adds to the loss at the current weights, in the loss's own units."""
        learner, strength = self._learner, self.strength
        if strength and (decay := self._automatic()):
            gauge = self._gauge(decay)
            return strength / 2 * gauge.squared_norm() * gauge.loss_scale
        return weight_penalty(learner.backend, learner.device_weights(), strength)

    def start(self) -> None:
        """Go on with the last run's search, unless its weights, data or loss have changed."""
        decay = self._automatic()
        if decay is None or decay.state.search is None:
            return
        state, loss = decay.state, self._data.scores([None])[0]
        if not math.isclose(loss, state.loss, rel_tol=tuning.SEARCH.same_loss):
            state.search, state.trial, state.strength = None, None, state.shown

    def before_epoch(self) -> None:
        """Follow the mask, and put weights that are on trial in the place of their stand-in."""
        if (decay := self._automatic()) is None:
            return
        state, free = decay.state, self._count_free()
        if state.level and free > (state.free or free):
            state.forget_gap()
        state.free = free
        if state.trial is None:
            return
        stand_in, trial, state.trial = Search.of(state).stand_in, state.trial, None
        assert stand_in is not None and trial is not None
        if np.array_equal(self._learner.weights.copy(), stand_in.weights):
            _assign(self._learner, trial)
        else:  # a user has edited them
            state.search, state.strength = None, state.shown

    def choose_weights(self, train_loss: float) -> bool:
        """End an epoch without held-out rows; return whether other weights have been put in."""
        decay, learner = self._automatic(), self._learner
        if decay is None or learner.has_replaced_methods():
            return False
        state, version = decay.state, learner.weights.version
        search, state.level = Search.of(state), 0.0
        net = _Trainee(learner, self._optimizer, self._gauge(decay), state, train_loss)
        if state.search is None and state.strength:
            search = Search.afresh(net)
        else:
            search.advance(net)
        state.search = search.state()
        if stand_in := search.stand_in:
            state.trial = learner.weights.copy()
            _assign(learner, stand_in.weights)
        return learner.weights.version != version

    def after_epoch(self, train_loss: float, held_out_loss: float | None) -> None:
        """Take in the losses of the weights that the epoch has ended with."""
        if (decay := self._automatic()) is None:
            return
        decay.state.loss, gauge = train_loss, self._gauge(decay)
        if held_out_loss is not None and (squared_norm := gauge.squared_norm()):
            decay.state.search = None
            choice = stepper_of(self._optimizer).summary().choice
            may_shrink = bool(choice and choice.is_whitened) and gauge.observations().are_labels
            trained = len(self._data.trained)
            losses = train_loss / gauge.loss_scale, held_out_loss / gauge.loss_scale
            counts = len(self._data) - trained, self._count_free() / trained
            usual = self._updater.usual_loss() if self._is_regression() else 0
            follow_gap(decay.state, Reading(*losses, *counts, squared_norm, may_shrink, usual))
            if decay.state.level > tuning.DECAY.emptying and gauge.net_is_empty():
                decay.state.forget_gap()
        decay.state.shown = _shown(decay.state)

    def _is_regression(self) -> bool:
        survey, loss = self._updater.survey, self._learner.loss
        return survey.is_zero_on_target(loss) and not survey.has_labels(loss)

    def _count_free(self) -> int:
        mask, size = self._learner.mask, self._learner.model.size
        return size if mask is None else int(free_of(mask, size).sum())

    def _automatic(self) -> AutomaticDecay | None:
        decay = stepper_of(self._optimizer).automatic_decay()
        return decay if decay and self._updater.scaling.knows_units(self._optimizer) else None

    def _gauge(self, decay: AutomaticDecay) -> Gauge:
        updater = self._updater
        return Gauge(self._learner, self._data, updater.survey, updater.scaled, decay)


class _Trainee:
    """The `Trainee` of a run."""

    def __init__(
        self, learner: Learner, optimizer: Any, gauge: Gauge, state: DecayState, train_loss: float
    ) -> None:
        self._learner, self._optimizer, self._gauge = learner, optimizer, gauge
        self._state, self._train_loss = state, train_loss
        self.data = gauge.observations()
        self.size = learner.model.size

    @property
    def strength(self) -> float:
        return self._state.strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._state.strength = value

    @cached_property
    def loss(self) -> float:
        return self._gauge.standard_loss(self._train_loss)

    def underfits(self) -> bool:
        return self._gauge.underfits(self._train_loss)

    def objective(self) -> float:
        return self.loss + self.strength / 2 * self._gauge.squared_norm()

    def evidence(self) -> Evidence:
        return self._gauge.evidence(self.loss, self.strength)

    def keep(self, evidence: Evidence) -> Fit:
        return Fit(self._learner.weights.copy(), float(self._optimizer.damping), evidence)

    def go_back(self, fit: Fit) -> None:
        _assign(self._learner, fit.weights)
        self._optimizer.damping = fit.damping


def _shown(state: DecayState) -> float:
    stand_in = Search.of(state).stand_in
    return stand_in.evidence.strength if stand_in else state.strength


def _assign(learner: Learner, weights: np.ndarray) -> None:
    """Give the learner these weights, but for any that have been frozen since."""
    free = free_of(learner.mask, learner.model.size)
    chosen = np.where(free, weights, learner.weights.copy()).astype(learner.format.dtype)
    learner.weights.assign(learner.backend, learner.backend.to_device(chosen))
