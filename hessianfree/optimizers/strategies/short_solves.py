"""The strategy for a strong preconditioner, with which a few CG iterations are all that pay."""

import math
from typing import Any

from hessianfree.backend import Array
from hessianfree.optimizers import step_control, tuning
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.optimizers.step_control import Schedule
from hessianfree.optimizers.strategies import base
from hessianfree.optimizers.strategies.base import Outcome, Strategy, Task, UpdateReport
from hessianfree.optimizers.strategies.plane_search import PlaneSearch, Trial


class ShortSolves(Strategy):
    """Steps to the minimum in the plane of CG's result and the last step, which is momentum."""

    def __init__(
        self, solver: ConjugateGradient, preconditioner: Preconditioner[Any] | None
    ) -> None:
        super().__init__(solver, preconditioner)
        self.damping_floor = tuning.STEP.short_floor
        self._is_exact = preconditioner is not None and preconditioner.is_exact
        self._search = PlaneSearch(solver)
        self._unchecked = _UncheckedSteps()
        self._trial_weights, self._candidate = (self.backend.vector(solver.size) for _ in range(2))

    def update(self, task: Task) -> Outcome:
        point, preconditioner = task.point, self.preconditioner
        damping = step_control.bounded(task.damping, self.backend.dtype)
        shift = damping + task.weight_decay
        curvature = point.objective.curvature(point.precision)
        self.fit(point, shift)
        system = LinearSystem(curvature, self._search.gradient, shift, point.free, preconditioner)
        if self._may_skip_trial(task) and self._unchecked.spend():
            self._search.step_unchecked(task, system, self._unchecked.most_gain)
            fallen = step_control.bounded(damping * self._schedule(task).fall, self.backend.dtype)
            outcome = Outcome(task.last_solution, fallen)
        else:
            outcome = self._tried(task._replace(damping=damping), system)
        succeeded = outcome.ratio is None or outcome.ratio > 0
        if point.is_typical:
            self.look_ahead(point, outcome.damping + task.weight_decay, succeeded)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trust": self._unchecked.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._unchecked = _UncheckedSteps(*state["trust"])

    def _tried(self, task: Task, system: LinearSystem) -> Outcome:
        """An update that does not raise the loss on its batch."""
        backend, damping, step = self.backend, task.damping, task.last_solution
        rate, is_exact = task.share, self._is_exact
        for solves in range(1, 1 + (tuning.STEP.exact_solves if is_exact else 1)):
            if solves > 1 and self.preconditioner:
                system = system._replace(shift=damping + task.weight_decay)
                self.preconditioner.damp(system.shift)
            trial = self._search.try_step(task, system)
            base.require_finite_loss(trial.before)
            if not trial.squared_length:
                base.require_finite_gradient(backend, system.gradient)
            after, expected = trial.after, trial.model_value(system.shift)
            if is_exact and rate == 1:
                after = self._accelerate(task, system, trial)
            ratio = step_control.reduction_ratio(trial.before, after, expected, backend.dtype)
            along = trial.curvature / (trial.squared_length or math.nan) + task.weight_decay
            damping = self._schedule(task).adapt(damping, ratio, along, backend.dtype, trial.before)
            if ratio >= step_control.POOR_RATIO:
                break
        if task.point.is_typical:
            self._unchecked.review(ratio, -expected)

        share = 1.0
        if not after <= trial.before:
            tries = tuning.STEP.shrinkings if ratio <= 0 else 0
            share, after = self._shorten(task, trial.before, tries)
        report = UpdateReport(after, rate * share, task.iterations, 0, task.point.precision)
        claim = (system, step, expected) if share == 1 and not is_exact else None
        return Outcome(step, damping, report, ratio, claim)

    def _accelerate(self, task: Task, system: LinearSystem, trial: Trial) -> float:
        """Add geodesic acceleration (Transtrum and Sethna 2012) to the step; return its loss.

        The same system is solved again for what is left of the loss's gradient after the step,
        which follows a curved valley far more cheaply than a new factor would.
        """
        backend, step, candidate = self.backend, task.last_solution, self._candidate
        best, expected = trial.after, trial.model_value(system.shift)
        for _ in range(tuning.STEP.accelerations):
            if not math.isfinite(best) or best - trial.before < tuning.STEP.good_enough * expected:
                break
            gradient = task.objective.gradient_after_trial()
            if gradient is None:
                break
            backend.combine(1, gradient, system.shift, step, candidate)
            backend.combine(1, candidate, task.weight_decay, task.objective.weights, candidate)
            if system.free is not None:
                backend.multiply(candidate, system.free, candidate)
            self.solver.arm(system.shift)
            remainder = system._replace(gradient=candidate)
            acceleration = self.solver.solve_from_zero(remainder, task.iterations)
            backend.combine(1, step, 1, acceleration, candidate)
            loss = self._loss_after(task, candidate, 1)
            if not loss < best:
                break
            backend.copy(candidate, step)
            best = loss
        return best

    def _shorten(self, task: Task, before: float, tries: int) -> tuple[float, float]:
        """Scale the step until it lowers the loss, or else to 0; return the share and the loss."""
        step = task.last_solution
        for share in (tuning.STEP.shrink**power for power in range(1, 1 + tries)):
            if (loss := self._loss_after(task, step, share)) < before:
                self.backend.combine(share, step, 0, step, step)
                return share, loss
        self.backend.fill(step, 0)
        return 0.0, before

    def _loss_after(self, task: Task, step: Array, share: float) -> float:
        return base.objective_after(task, step, share, self._trial_weights)

    def _schedule(self, task: Task) -> Schedule:
        tuned = tuning.STEP
        if self._is_exact:
            return tuned.after_exact
        if task.iterations == 1:
            return tuned.after_one_iteration
        return tuned.after_full_batch if task.sizes.is_full_batch else tuned.after_several

    def _may_skip_trial(self, task: Task) -> bool:
        """Whether a trial would be a large part of an update that is one of many alike."""
        sizes = task.sizes
        is_cheap = task.iterations == 1 and not self._is_exact
        return is_cheap and not sizes.is_full_batch and sizes.can.skip_trials and task.share == 1


class _UncheckedSteps:
    """How many steps to take unchecked. It builds up while the model keeps being right."""

    def __init__(self, most_gain: float = 0, streak: int = 0, left: int = 0) -> None:
        #: What the model may promise of an unchecked step.
        self.most_gain = most_gain
        self._streak, self._left = streak, left

    def state(self) -> list[float]:
        return [self.most_gain, self._streak, self._left]

    def review(self, ratio: float, gain: float) -> None:
        self._streak = self._streak + 1 if ratio > step_control.GOOD_RATIO else 0
        self._left = min(self._streak // 2, tuning.STEP.most_unchecked)
        self.most_gain = tuning.STEP.unchecked_gain * gain

    def spend(self) -> bool:
        self._left -= 1
        return self._left >= 0
