"""The recipe for a strong preconditioner, with which a few CG iterations are all that pay."""

import math
from typing import Any

from hessianfree.backend import Array
from hessianfree.optimizers import step_control
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.optimizers.recipes import base
from hessianfree.optimizers.recipes.base import Outcome, Recipe, Task, UpdateReport
from hessianfree.optimizers.recipes.plane_search import PlaneSearch, Trial
from hessianfree.optimizers.step_control import Schedule

# The more an update costs, the quicker damping has to find its level.
_AFTER_ONE_ITERATION = Schedule(rise=1.5, fall=0.9, reach=30)
_AFTER_SEVERAL = Schedule(rise=1.5, fall=0.66, reach=30)
_AFTER_FULL_BATCH = Schedule(rise=2, fall=0.4, reach=30)
_AFTER_EXACT = Schedule(rise=3, fall=1 / 3, reach=100)

# A trial costs a forward sweep and a wait for the device. This many steps in a row may go without,
_MOST_ON_TRUST = 15
# each promising at most this many times the gain of the last one that was tried.
_TRUSTED_GAIN = 2

# With an exact factor, solves are cheap beside forming G. So a poor step is solved for again with
# more damping, and a step is corrected until it gains this share of what the model expects.
_SOLVES, _CORRECTIONS, _GOOD_ENOUGH = 8, 8, 0.9
_SHRINK, _SHRINKINGS = 0.4, 5


class ShortSolves(Recipe):
    """Steps to the minimum in the plane of CG's result and the last step, which is momentum."""

    preconditioner: Preconditioner

    def __init__(self, solver: ConjugateGradient, preconditioner: Preconditioner) -> None:
        super().__init__(solver, preconditioner)
        self._search = PlaneSearch(solver)
        self._trust = _Trust()
        self._trial_weights, self._candidate = (self.backend.vector(solver.size) for _ in range(2))

    def update(self, task: Task) -> Outcome:
        point, preconditioner = task.point, self.preconditioner
        damping = step_control.bounded(task.damping, self.backend.dtype)
        shift = damping + task.weight_decay
        curvature = point.objective.curvature(point.precision)
        preconditioner.fit(point, shift)
        system = LinearSystem(curvature, self._search.gradient, shift, point.free, preconditioner)
        if self._may_trust(task) and self._trust.spend():
            self._search.step_on_trust(task, system, self._trust.most_gain)
            fallen = step_control.bounded(damping * self._schedule(task).fall, self.backend.dtype)
            outcome = Outcome(task.last_solution, fallen)
        else:
            outcome = self._tried(task._replace(damping=damping), system)
        succeeded = outcome.ratio is None or outcome.ratio > 0
        if point.is_typical:
            preconditioner.look_ahead(point, outcome.damping + task.weight_decay, succeeded)
        return outcome

    def learnt(self) -> dict[str, Any]:
        return super().learnt() | {"trust": self._trust.state()}

    def recall(self, learnt: dict[str, Any]) -> None:
        super().recall(learnt)
        self._trust = _Trust(*learnt["trust"])

    def _tried(self, task: Task, system: LinearSystem) -> Outcome:
        """An update that does not raise the loss on its batch."""
        backend, damping, step = self.backend, task.damping, task.last_solution
        rate, is_exact = task.share, self.preconditioner.is_exact
        for solves in range(1, 1 + (_SOLVES if is_exact else 1)):
            if solves > 1:
                system = system._replace(shift=damping + task.weight_decay)
                self.preconditioner.damp(system.shift)
            trial = self._search.try_step(task, system)
            base.require_finite_loss(trial.before)
            if not trial.squared_length:
                base.require_finite_gradient(backend, system.gradient)
            after, expected = trial.after, trial.model_value(system.shift)
            if is_exact and rate == 1:
                after = self._correct(task, system, trial)
            ratio = step_control.reduction_ratio(trial.before, after, expected, backend.dtype)
            along = trial.curvature / (trial.squared_length or math.nan) + task.weight_decay
            damping = self._schedule(task).adapt(damping, ratio, along, backend.dtype)
            if ratio >= step_control.POOR_RATIO:
                break
        if task.point.is_typical:
            self._trust.review(ratio, -expected)

        share = 1.0
        if not after <= trial.before:
            share, after = self._shorten(task, trial.before, _SHRINKINGS if ratio <= 0 else 0)
        report = UpdateReport(after, rate * share, task.iterations, 0, task.point.precision)
        claim = (system, step, expected) if share == 1 and not is_exact else None
        return Outcome(step, damping, report, ratio, claim)

    def _correct(self, task: Task, system: LinearSystem, trial: Trial) -> float:
        """Bend the step along the valley, and return the loss after it.

        The same system is solved again for what is left of the loss's slope after the step. This is
        geodesic acceleration (Transtrum and Sethna 2012), and far cheaper than a new factor.
        """
        backend, step, candidate = self.backend, task.last_solution, self._candidate
        best, expected = trial.after, trial.model_value(system.shift)
        for _ in range(_CORRECTIONS):
            if not math.isfinite(best) or best - trial.before < _GOOD_ENOUGH * expected:
                break
            slope = task.objective.gradient_after_trial()
            if slope is None:
                break
            backend.combine(1, slope, system.shift, step, candidate)
            backend.combine(1, candidate, task.weight_decay, task.objective.weights, candidate)
            if system.free is not None:
                backend.multiply(candidate, system.free, candidate)
            self.solver.arm(system.shift)
            bend = self.solver.solve_from_zero(system._replace(gradient=candidate), task.iterations)
            backend.combine(1, step, 1, bend, candidate)
            loss = self._loss_after(task, candidate, 1)
            if not loss < best:
                break
            backend.copy(candidate, step)
            best = loss
        return best

    def _shorten(self, task: Task, before: float, tries: int) -> tuple[float, float]:
        """Scale the step until it lowers the loss, or else to 0; return the share and the loss."""
        step = task.last_solution
        for share in (_SHRINK**power for power in range(1, 1 + tries)):
            if (loss := self._loss_after(task, step, share)) < before:
                self.backend.combine(share, step, 0, step, step)
                return share, loss
        self.backend.fill(step, 0)
        return 0.0, before

    def _loss_after(self, task: Task, step: Array, share: float) -> float:
        return base.objective_after(task, step, share, self._trial_weights)

    def _schedule(self, task: Task) -> Schedule:
        if self.preconditioner.is_exact:
            return _AFTER_EXACT
        if task.iterations == 1:
            return _AFTER_ONE_ITERATION
        return _AFTER_FULL_BATCH if task.sizes.is_full_batch else _AFTER_SEVERAL

    def _may_trust(self, task: Task) -> bool:
        """Whether a trial would be a large part of an update that is one of many alike."""
        sizes = task.sizes
        is_cheap = task.iterations == 1 and not self.preconditioner.is_exact
        return is_cheap and not sizes.is_full_batch and not sizes.foreign and task.share == 1


class _Trust:
    """How many steps to take untried. It builds up while the model keeps being right."""

    def __init__(self, most_gain: float = 0, streak: int = 0, left: int = 0) -> None:
        #: What the model may promise of an untried step.
        self.most_gain = most_gain
        self._streak, self._left = streak, left

    def state(self) -> list[float]:
        return [self.most_gain, self._streak, self._left]

    def review(self, ratio: float, gain: float) -> None:
        self._streak = self._streak + 1 if ratio > step_control.GOOD_RATIO else 0
        self._left = min(self._streak // 2, _MOST_ON_TRUST)
        self.most_gain = _TRUSTED_GAIN * gain

    def spend(self) -> bool:
        self._left -= 1
        return self._left >= 0
