"""The epoch loop."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from hessianfree.backend import Precision
from hessianfree.backend.mirror import Snapshot
from hessianfree.loss_funcs import LossFunction
from hessianfree.objective.data import Source
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.base import DeviceOptimizer, Optimizer
from hessianfree.support import validation
from hessianfree.training import stopping
from hessianfree.training.averaging import WeightAverage
from hessianfree.training.history import History
from hessianfree.training.learner import Learner
from hessianfree.training.outputs import Outputs
from hessianfree.training.updates import Updater


@dataclass
class Run:
    """One call of ``run_epochs``, which documents the fields."""

    learner: Learner
    optimizer: Optimizer
    data: Source
    test: Source | None
    test_err: LossFunction | None
    max_epochs: int
    minibatch_size: int | str | None
    target_err: float | None
    max_time: float | None
    callback: Callable[[History], object] | None
    outputs: Outputs
    started: float  # by `time.perf_counter`

    def __post_init__(self) -> None:
        self.max_epochs = validation.whole_number("max_epochs", self.max_epochs, 0)
        self._target = (
            -math.inf
            if self.target_err is None
            else validation.number("target_err", self.target_err)
        )
        self._time_limit = (
            math.inf if self.max_time is None else validation.number("max_time", self.max_time)
        )
        if self._time_limit < 0:
            raise ValueError(f"max_time must be at least 0 seconds, not {self.max_time!r}")
        self._updater = Updater(self.learner, self.data, self.minibatch_size)
        self._average = WeightAverage(self.learner, self.data)
        self._history = History()
        self._objectives: list[float] = []
        self._scored_version: int | None = None

    def train(self) -> History:
        """Run epochs until there is a reason to stop."""
        learner, history = self.learner, self._history
        learner.best_weights = learner.best_error = None
        with learner.training(self.optimizer):
            for epoch in range(self.max_epochs):
                learner.epoch = epoch
                self._run_epoch(epoch)
                self._score()
                self.outputs.after_epoch(
                    learner, self.optimizer, history, self._updater.last_update
                )
                history.stop_reason = self._stop_reason(self._called_off())
                if history.stop_reason:
                    break
            self._score_last_exactly()
        history.stop_reason = history.stop_reason or "max_epochs"
        self.outputs.after_run(history)
        return history

    def _elapsed(self) -> float:
        return time.perf_counter() - self.started

    def _run_epoch(self, epoch: int) -> None:
        schedule = self._updater.schedule
        self._average.step_back()
        with closing(self._updater.epoch(self.optimizer, self.outputs.reports(epoch))) as updates:
            for _ in updates:
                if schedule.averages:
                    self._average.add()
                if self._elapsed() >= self._time_limit:
                    break
        history, optimizer = self._history, self.optimizer
        history.minibatch_size.append(schedule.size)
        history.averaged.append(
            schedule.averages and self._average.step_in_if_better(self._updater.precision)
        )
        choice = optimizer.choice if isinstance(optimizer, HessianFree) else None
        history.preconditioner.append(choice.preconditioner if choice else None)
        history.CG_iter.append(choice.iterations if choice else None)
        history.curvature_batch.append(choice.curvature_batch if choice else None)

    def _score(self) -> None:
        learner, history = self.learner, self._history
        train_error, test_error = self._errors(self._updater.precision)
        if learner.best_error is None or test_error < learner.best_error:
            learner.best_error = test_error
            learner.best_weights = Snapshot.of(learner.backend, learner.device_weights())

        penalty = 0.0
        if isinstance(self.optimizer, DeviceOptimizer):
            penalty = self.optimizer.weight_penalty(learner.backend, learner.device_weights())
        self._objectives.append(train_error + penalty)
        history.train_error.append(train_error)
        history.test_error.append(test_error)
        history.seconds.append(self._elapsed())
        self._scored_version = learner.weights.version

    def _score_last_exactly(self) -> None:
        """Replace the last errors, if tensor cores have rounded them, with what `error` gives."""
        learner, history = self.learner, self._history
        learner.device_weights()  # finds a callback's edits
        if (
            self._updater.precision is Precision.FULL
            or self._scored_version != learner.weights.version
        ):
            return
        is_best = learner.best_error == history.test_error[-1]
        history.train_error[-1], history.test_error[-1] = self._errors(Precision.FULL)
        if is_best:
            learner.best_error = history.test_error[-1]

    def _errors(self, precision: Precision) -> tuple[float, float]:
        """The training error and the test error. Test data is always at full precision."""
        measures = [None, self.test_err] if self.test is None and self.test_err else [None]
        errors = self.learner.scores(self.data, measures, precision)
        self._updater.require_finite(errors[0])
        if self.test is not None:
            errors += self.learner.scores(self.test, [self.test_err])
        return errors[0], errors[-1]

    def _called_off(self) -> bool:
        if self.callback is None:
            return False
        with self.learner.weights.watching(True):
            return bool(self.callback(self._history))

    def _stop_reason(self, called_off: bool) -> str | None:
        errors = self._history.test_error
        reasons = {
            "target_err": errors[-1] < self._target,
            "callback": called_off,
            "overfitting": self.test is not None and stopping.is_overfitting(errors),
            "stalled": stopping.has_stalled(self._objectives, self.learner.backend.dtype),
            "max_time": self._elapsed() >= self._time_limit,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
