"""The epoch loop."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from hessianfree.backend import Precision
from hessianfree.loss_funcs import LossFunction
from hessianfree.optimizers.base import Optimizer, stepper_of
from hessianfree.optimizers.state import OptimizerMemory
from hessianfree.support import old_pickles, validation
from hessianfree.support.interrupts import deferred_interrupt
from hessianfree.training import horizons
from hessianfree.training.averaging import WeightAverage
from hessianfree.training.best import BestWeights
from hessianfree.training.convergence import Convergence
from hessianfree.training.feed import Feed
from hessianfree.training.held_out import HeldOutRows, Scores
from hessianfree.training.history import History
from hessianfree.training.identity import DataIdentity
from hessianfree.training.learner import Learner
from hessianfree.training.outputs import Outputs
from hessianfree.training.preflight import require_testable
from hessianfree.training.regularisation import Regulariser
from hessianfree.training.stopping import Limits
from hessianfree.training.updates import Updater


class Checkpoint(Protocol):
    """Where a run keeps its state."""

    def origin(self) -> tuple[str, list[Any]] | None:
        """The file's name and its fingerprints of the data, if a state has been saved."""

    def resume(self, restore: Callable[[dict[str, Any]], None]) -> None:
        """Call ``restore(state)`` if a state has been saved."""

    def is_due(self) -> bool:
        """Whether enough work has been done to be worth a save."""

    def save(self, content: Callable[[], tuple[np.ndarray, dict[str, Any]]], is_last: bool) -> None:
        """Save the results of ``content()``: the weights to predict with, and the state."""

    def amend(self, weights: np.ndarray) -> None:
        """Make these the weights to predict with, and leave the state as it was saved."""


@dataclass
class Run:
    """One call of ``run_epochs``, which documents the fields."""

    learner: Learner
    optimizer: Optimizer
    data: Feed
    test: Feed | None
    test_err: LossFunction | None
    minibatch_size: int | str | None
    limits: Limits
    callback: Callable[[History], object] | None
    restore_best: bool | None
    checkpoint: Checkpoint | None
    identity: DataIdentity
    outputs: Outputs
    started: float  # by `time.perf_counter`

    def __post_init__(self) -> None:
        require_testable(self.learner, self.data, self.test, self.test_err)
        self._updater = Updater(self.learner, self.data, self.minibatch_size)
        self._updater.prepare(self.optimizer)
        self._regulariser = Regulariser(self.learner, self.optimizer, self.data, self._updater)
        self._average = WeightAverage(self.learner, self.learner.updates)
        self._memory: Any = self.checkpoint and OptimizerMemory(self.optimizer)
        self._held_out = HeldOutRows(self.learner, self.data, self._updater)
        self._convergence = Convergence(self.learner)
        self._best = BestWeights(
            self.learner, self.data, self.test, self.test_err, self._held_out, self.restore_best
        )
        self._first_frozen: Any = self.checkpoint and self.learner.frozen()
        self._is_resumed = False
        self._history = History()
        self._epochs = 0
        # What the stopping rules judge: a callback may edit the history, and the data may change.
        self._objectives: list[float] = []
        self._test_errors: list[float] = []
        self._scored_version: int | None = None
        self._earlier_seconds = 0.0  # of the calls that a checkpoint comes from
        self._is_interrupted: Callable[[], bool] = lambda: False

    def train(self) -> History:
        """Run epochs until there is a reason to stop."""
        learner, history = self.learner, self._history
        learner.best_weights = learner.best_error = None
        if self.checkpoint is not None:
            self.checkpoint.resume(self._restore)
        try:
            with self._interrupts() as self._is_interrupted, learner.training(self.optimizer):
                with self._best.restored_after(history):
                    self._hold_out()
                    if not self._is_resumed:
                        self._start()
                    if self.limits.max_epochs == 0 or self._warms_up():
                        self._run_epochs()
                    self._score_last_exactly()
                if self.checkpoint is not None:
                    self.checkpoint.amend(learner.weights.copy())
            history.stop_reason = history.stop_reason or "max_epochs"
        except Exception:
            if self.checkpoint is not None and self._best.replaces_latest:
                with suppress(Exception):  # the disk or the device may be what failed
                    self.checkpoint.amend(self._best.model())
            raise
        finally:
            self.outputs.after_run(history)
        return history

    def _hold_out(self) -> None:
        """A resumed run keeps the rows that it had."""
        if self.limits.max_epochs > 0:
            if not self._is_resumed and self._regulariser.is_automatic:
                self._held_out.choose(self.optimizer)
            self._held_out.take_out()
        self._best.know_data()

    def _start(self) -> None:
        will_train = self.limits.max_epochs > 0
        self._best.start(will_train)
        if will_train:
            if not (is_drawn := self.data.gather(self.learner.has_drawn_weights())[0]):
                self._updater.suit_to_loss(lambda: self.data.scores([None])[0])
            self._updater.scaling.adapt_start(self.optimizer, self._updater.memory)
            if is_drawn:
                horizons.begin(self.learner, self.data, self.optimizer)
            self._regulariser.start()

    def _warms_up(self) -> bool:
        """Whether no warm-up is left. If it pauses, that is reported as an epoch of no update."""
        parts = self.learner, self.data, self.optimizer, self.minibatch_size
        if horizons.go_on(*parts, lambda: self._is_out_of_time() or self._is_interrupted()):
            return True
        self._save(is_last=True)
        if not self._is_interrupted():
            self._updater.last_update = self.learner.backend.vector(self.learner.model.size)
            self._close_epoch()
            self._history.stop_reason = "max_time"
        return False

    def _interrupts(self) -> AbstractContextManager[Callable[[], bool]]:
        return deferred_interrupt(self.checkpoint is not None)

    def _run_epochs(self) -> None:
        history = self._history
        if self._test_errors and not self._updater.remaining:
            history.stop_reason = self._stop_reason(called_off=False, out_of_time=False)
        while not history.stop_reason and self._epochs < self.limits.max_epochs:
            self.learner.epoch = epoch = self._epochs
            self._update_for_an_epoch(epoch)
            if is_cut_short := bool(self._updater.remaining):
                self._save(is_last=True)  # before the epoch is closed, so that it can go on
                if self._is_interrupted():
                    return
            self._close_epoch()
            try:
                # With a checkpoint, the callback's turn comes when a later call ends this epoch.
                with self._best.following_edits(), self._restarting_after_edits():
                    called_off = not (is_cut_short and self.checkpoint) and self._called_off()
            except KeyboardInterrupt:
                self._save(is_last=True)
                raise
            if self.checkpoint is not None:
                self.identity.update()
            history.stop_reason = self._stop_reason(called_off, self._is_out_of_time())
            is_last = bool(history.stop_reason) or epoch + 1 == self.limits.max_epochs
            if not is_cut_short:
                is_last = is_last or self._is_interrupted()
                self._save(is_last)
            if is_last:
                return

    def _update_for_an_epoch(self, epoch: int) -> None:
        updater = self._updater
        if not updater.remaining:
            self._average.step_back()
            self._regulariser.before_epoch()
            if self._objectives:
                updater.suit_to_loss(lambda: self._objectives[-1])
        updates = updater.epoch(self.optimizer, self.outputs.reports(epoch), self._average)
        with closing(updates):
            for share in updates:
                self._after_update()
                self.outputs.advance(self.limits.share_done(epoch + share, self._elapsed()))
                if self._is_out_of_time() or self._is_interrupted():
                    return
                if updater.remaining:
                    self._save(is_last=False)
                self.learner.lock.let_others_go()

    def _after_update(self) -> None:
        if self._updater.schedule.averages:
            self._average.add()

    def _close_epoch(self) -> None:
        history, optimizer, schedule = self._history, self.optimizer, self._updater.schedule
        stepper = stepper_of(optimizer)
        averaged = schedule.averages and self._average.step_in_if_better(
            self._held_out, stepper.calm
        )
        history.weight_decay.append(self._regulariser.strength)
        errors = self._queue_errors(self._updater.precision)
        held_out = self._held_out.queue_scores()
        self._score(*errors())
        self._judge(held_out(history.train_error[-1]))
        self._epochs += 1
        choice = stepper.summary().choice
        history.minibatch_size.append(schedule.size)
        history.averaged.append(averaged)
        history.preconditioner.append(choice.preconditioner if choice else None)
        history.CG_iter.append(choice.iterations if choice else None)
        history.curvature_batch.append(choice.curvature_batch if choice else None)
        self.outputs.after_epoch(self.learner, optimizer, history, self._updater.last_update)
        self.outputs.write_weights(self._best.model)

    def _score(self, train_error: float, test_error: float) -> None:
        learner, history = self.learner, self._history
        if self._held_out.feed is None and self._regulariser.choose_weights(train_error):
            train_error, test_error = self._queue_errors(self._updater.precision)()
        self._best.offer(test_error, self._epochs)

        self._objectives.append(train_error + self._regulariser.penalty())
        self._test_errors.append(test_error)
        history.train_error.append(train_error)
        history.test_error.append(test_error)
        history.seconds.append(self._earlier_seconds + self._elapsed())
        self._scored_version = learner.weights.version

    def _judge(self, scores: Scores) -> None:
        """Tell all that goes by the held-out rows, or else by the objective, how an epoch did."""
        history, regulariser = self._history, self._regulariser
        history.held_out_error.append(scores.loss)
        regulariser.after_epoch(scores.trained_loss, scores.typical_loss)
        if scores.error is None:
            if regulariser.is_searching or len(set(history.weight_decay[-2:])) > 1:
                self._convergence.restart()
            self._convergence.record(self._objectives[-1], self._updater.made)
        else:
            self._convergence.record(scores.error, self._updater.made)
            if self._best.falls_back:
                uncertainty = self._held_out.uncertainty(scores.error)
                self._best.fallback.offer(scores.error, self._epochs, uncertainty)

    def _score_last_exactly(self) -> None:
        """Replace the last errors, if tensor cores have rounded them, with what `error` gives."""
        learner, history = self.learner, self._history
        learner.device_weights()  # finds a callback's edits
        is_current = self._scored_version == learner.weights.version
        if is_current and history.test_error and self._updater.precision is not Precision.FULL:
            is_best = learner.best_error == history.test_error[-1]
            history.train_error[-1], history.test_error[-1] = self._queue_errors(Precision.FULL)()
            if is_best:
                learner.best_error = history.test_error[-1]

    def _queue_errors(self, precision: Precision) -> Callable[[], tuple[float, float]]:
        """The training error and the test error. Test data is always at full precision."""
        measures = [None, self.test_err] if self.test is None and self.test_err else [None]
        of_data = self.data.queue_scores(measures, precision)

        def read() -> tuple[float, float]:
            errors = of_data()
            self._updater.require_finite(errors[0])
            if self.test is not None:
                errors += self.test.scores([self.test_err])
            return errors[0], errors[-1]

        return read

    @contextmanager
    def _restarting_after_edits(self) -> Iterator[None]:
        """If a callback changes the net inside, the run neither undoes that nor judges by it."""
        before = self.learner.revision()
        try:
            yield
        finally:
            if self.learner.revision() != before:
                self._best.fallback.forget()
                self._convergence.restart()

    def _called_off(self) -> bool:
        if self.callback is None:
            return False
        learner = self.learner
        with learner.weights.watching(True), learner.lock.passed_on(), self.outputs.aside():
            return bool(self.callback(self._history))

    def _elapsed(self) -> float:
        return time.perf_counter() - self.started

    def _is_out_of_time(self) -> bool:
        return self._elapsed() >= self.limits.max_time

    def _stop_reason(self, called_off: bool, out_of_time: bool) -> str | None:
        errors, dtype = self._test_errors, self.learner.format.dtype
        exact = partial(self._updater.survey.target_error, self.test_err or self.learner.loss)
        flags = self._has_converged(), called_off, out_of_time, self._regulariser.is_searching
        return self.limits.reason(errors, self._objectives, dtype, exact, *flags)

    def _has_converged(self) -> bool:
        """First-order steps may only be waiting for a new rate, and a full batch for its epochs."""
        schedule = self._updater.schedule
        is_noisy = schedule.size < len(self.data)
        return (
            not self.limits.has_own_rule
            and (is_noisy or self.limits.is_timed)
            and stepper_of(self.optimizer).traits().is_damped
            and self._convergence.is_reached(self._held_out.feed or self.data, schedule.is_whitened)
        )

    def _save(self, is_last: bool) -> None:
        if self.checkpoint is not None and (is_last or self.checkpoint.is_due()):
            self.checkpoint.save(lambda: (self._best.model(), self._state()), is_last)

    def _state(self) -> dict[str, Any]:
        return {
            "data": [self.identity.first, self.identity.latest],
            "weights": self.learner.weights.copy(),
            "frozen": [self._first_frozen, self.learner.frozen()],
            "best": self._best.state(),
            "held_out": self._held_out.state(),
            "fallback": self._best.fallback.state(),
            "convergence": self._convergence.state(),
            "seconds": self._earlier_seconds + self._elapsed(),
            "history": vars(self._history),
            "epochs": self._epochs,
            "objectives": self._objectives,
            "test_errors": self._test_errors,
            "learner": self.learner.state(),
            "updater": self._updater.state(),
            "average": self._average.state(),
            "optimizer": self._memory.state(),
            "plots": self.outputs.state(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._epochs = validation.whole_number("epochs", state["epochs"], 0)
        self._earlier_seconds = validation.non_negative("seconds", state["seconds"])
        stored = old_pickles.history_state(state["history"])
        history = {name: stored[name] for name in vars(self._history)}
        vars(self._history).update(history, stop_reason=None)
        self._objectives, self._test_errors = state["objectives"], state["test_errors"]
        self._updater.restore(state["updater"], self.identity.fits_batches)
        self._memory.restore(state["optimizer"])
        self.outputs.restore(state["plots"])
        self._restore_mask(*state["frozen"])
        self._best.restore(state["best"])
        self._held_out.restore(state["held_out"])
        self._convergence.restore(state["convergence"])
        self.learner.restore(state["weights"], state["learner"])
        frozen: Any = self.learner.frozen()
        if np.array_equal(frozen, state["frozen"][1]):  # or these would move newly frozen weights
            self._average.restore(state["average"])
            self._best.fallback.restore(state["fallback"])
        self._is_resumed = True

    def _restore_mask(self, first: Any, latest: Any) -> None:
        """Take up the mask that a callback has set, unless the user now gives another."""
        given = self._first_frozen
        if np.array_equal(given, latest):
            self._first_frozen = first
        elif np.array_equal(given, first):
            self.learner.freeze(latest)
