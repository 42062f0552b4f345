"""The strategy for a factor that is dear to form and cheap to solve with."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hessianfree.optimizers import step_control
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.optimizers.strategies import Outcome, Strategy, Task, UpdateReport
from hessianfree.pytorch import tuning
from hessianfree.pytorch.bounds import Box, least_in_box
from hessianfree.pytorch.solves.gram import Factored, TorchGram
from hessianfree.pytorch.solves.objective import TorchObjective


class _Trial(NamedTuple):
    """A step that has been tried."""

    step: Tensor
    loss: float
    #: Its gain as a share of the model's, and the factor on the damping unless that is poor.
    ratio: float
    fall: float
    #: Along it, undamped and per squared length.
    curvature: float
    #: Whether the model's gain may be lost in rounding; and whether no other step would do better.
    is_negligible: bool
    is_at_minimum: bool


class LevenbergMarquardt(Strategy):
    """Solves for a step, and then again and again for what the step leaves of the gradient.

    The first such correction is geodesic acceleration (Transtrum and Sethna 2012). All take the
    same Jacobian and factor, so they follow a curved valley for the price of a call each.
    """

    def __init__(
        self,
        solver: ConjugateGradient,
        preconditioner: Preconditioner[Any] | None,
        factored: Factored,
    ) -> None:
        super().__init__(solver, preconditioner)
        self._factored, self._iterations = factored, 0
        self._free: Tensor | None = None  # the weights that this step moves, if bounds hold others

    def update(self, task: Task) -> Outcome:
        objective, dtype, tuned = task.objective, self.backend.dtype, tuning.STEP
        assert isinstance(objective, TorchObjective)
        damping = step_control.bounded(task.damping, dtype)
        for _ in range(tuned.solves):
            trial = self._tried(task._replace(damping=damping), objective)
            schedule = step_control.Schedule(tuned.rise, trial.fall, tuned.reach)
            is_fair = trial.ratio >= step_control.POOR_RATIO
            facts = trial.curvature, dtype, objective.relative_loss
            damping = schedule.adapt(damping, float(is_fair), *facts)
            if trial.ratio > 0 or trial.is_negligible:
                break

        step, after = _without_idle_leaps(objective, trial.step, trial.loss)
        objective.is_at_minimum, rate = trial.is_at_minimum, 1.0
        if trial.is_at_minimum or not after <= objective.value():
            tries = 0 if trial.is_negligible else tuned.shrinkings
            rate, after = _shortened(objective, step, tries)
        if rate:
            torch.mul(step, rate, out=task.last_solution)
        else:
            task.last_solution.zero_()
        report = UpdateReport(after, rate * task.share, self._iterations, 0, task.point.precision)
        return Outcome(task.last_solution, damping, report, trial.ratio)

    def _tried(self, task: Task, objective: TorchObjective) -> _Trial:
        """The step at the task's damping."""
        tuned, before, dtype = tuning.STEP, objective.value(), self.backend.dtype
        gradient = objective.pulled_back(objective.loss_gradient).double()
        self._factored.prepare(task.damping)
        self._free = None
        step = self._solve(task, gradient, objective.loss_gradient, torch.zeros_like(gradient))
        if objective.box and (objective.box.clip(step) != step).any():
            step = self._bounded(task, objective.box, gradient, step)
        slope, length = (torch.stack([gradient, step]) @ step).tolist()
        # At the model's own minimum, its second-order term follows from the first.
        damped = -slope if self._free is None else (step @ _damped_product(task, step)).item()
        curvature = _curvature_along(task, step, damped, length)
        step, expected = step * task.share, task.share * (slope + task.share * damped / 2)
        is_negligible = -expected <= np.finfo(dtype).eps ** 0.75 * abs(before)

        loss = objective.value_at(step)
        is_lost = not objective.trial_has_moved or (is_negligible and loss > before)
        is_lost |= -expected <= (tuned.roundings * np.finfo(dtype).eps) ** 2 * abs(before)
        if _is_as_expected(objective, loss, expected):
            ratio, fall = 1.0, tuned.timid_fall
        else:
            if not is_negligible:
                step, loss = self._corrected(task, objective, step, loss, expected)
            ratio = step_control.reduction_ratio(before, loss, expected, dtype)
            fall = tuned.close_fall if ratio > tuned.close_ratio else tuned.fair_fall
        if ratio < step_control.POOR_RATIO and objective.is_within_rounding(step):
            # More damping would only lose the next step in rounding too, and so on for good.
            ratio, fall, is_negligible, is_lost = 1.0, tuned.timid_fall, True, True
        # Damping is not to blame for a step that gains nothing, if it is below the curvature.
        is_at_minimum = is_lost and curvature > task.damping
        return _Trial(step, loss, ratio, fall, curvature, is_negligible, is_at_minimum)

    def _corrected(
        self, task: Task, objective: TorchObjective, step: Tensor, loss: float, expected: float
    ) -> tuple[Tensor, float]:
        """A step that has just been tried, and its loss, after as many corrections as pay."""
        tuned, mixer = tuning.STEP, _Anderson()
        is_exact = isinstance(self._factored, TorchGram)
        for _ in range(tuned.corrections if is_exact else tuned.sketch_corrections):
            left = objective.trial_loss_gradient
            if left is None or loss == math.inf or _is_as_expected(objective, loss, expected):
                break
            if task.share < 1:  # so much was to be left
                left = left - (1 - task.share) * objective.loss_gradient
            gradient = objective.pulled_back(left) + task.damping * step
            candidate = mixer.mixed(step, self._solve(task, gradient, left, step), gradient)
            if self._free is not None:  # mixing has rounded the others
                candidate = candidate.where(self._free, step)
            if not (found := objective.value_at(candidate)) < loss:
                break
            step, loss = candidate, found
        return step, loss

    def _bounded(self, task: Task, box: Box, gradient: Tensor, unbounded: Tensor) -> Tensor:
        """The step within bounds. Its corrections will leave the weights alone that meet one."""
        product, solve = partial(_damped_product, task), partial(self._iterated, task)
        box = Box(box.low.double(), box.high.double())
        step, self._free = least_in_box(box, gradient, unbounded, product, solve)
        return step

    def _solve(self, task: Task, gradient: Tensor, loss_gradient: Tensor, step: Tensor) -> Tensor:
        """As `TorchGram.newton_step`."""
        if isinstance(self._factored, TorchGram) and self._free is None:
            self._iterations = 1
            return self._factored.newton_step(gradient, loss_gradient, step)
        return self._iterated(task, gradient, self._free)

    def _iterated(self, task: Task, gradient: Tensor, free: Tensor | None) -> Tensor:
        """The Newton step of the free weights, by CG."""
        start, asked = self.backend.vector(self.solver.size), task.options.tolerance
        curvature, inverse = task.objective.curvature(task.point.precision), self.preconditioner
        iterations, mask = task.iterations, None
        if free is not None:  # the factor does not know of the others, and each may take one more
            iterations = min(iterations + int((~free).sum()), task.options.iterations)
            mask = free.to(start)
        system = LinearSystem(curvature, gradient.to(start), task.damping, mask, inverse)
        tolerance = asked and max(asked, tuning.SOLVES.sketch_tolerance)
        *_, last = self.solver.solve(system, start, iterations, tolerance)
        self._iterations += last.iteration + 1
        return last.vector.to(torch.float64, copy=True)


class _Anderson:
    """Mixes the iterates of a fixed-point iteration, so that the mix needs the least correction."""

    def __init__(self) -> None:
        self._history: list[Tensor] = []

    def mixed(self, step: Tensor, correction: Tensor, gradient: Tensor) -> Tensor:
        """The next iterate. Corrections are measured by the matrix that they were solved with."""
        self._history.append(torch.stack([step + correction, correction, gradient]))
        if len(self._history) == 1:
            return self._history[0][0]
        iterates, corrections, gradients = torch.stack(self._history, 1)
        products = (corrections @ gradients.T).cpu()
        products.diagonal().mul_(1 + 1e-10)
        shares, _ = torch.linalg.solve_ex(products, torch.ones_like(products[0]))
        return (shares / shares.sum()).to(step.device) @ iterates


def _product(task: Task, step: Tensor) -> Tensor:
    """``G step``."""
    task.objective.curvature(task.point.precision).apply(step, product := step.clone())
    return product


def _damped_product(task: Task, step: Tensor) -> Tensor:
    return _product(task, step) + task.damping * step


def _curvature_along(task: Task, step: Tensor, damped: float, length: float) -> float:
    """The undamped curvature along a step per squared length, given the whole damped one."""
    if not 0 < length < math.inf:
        return math.nan
    if (found := damped / length - task.damping) > task.damping / 100:
        return found
    # Damping swamps it, and the difference may be mostly rounding.
    return (step @ _product(task, step)).item() / length


def _is_as_expected(objective: TorchObjective, loss: float, expected: float) -> bool:
    """Whether a trial has gained all that the model said, or was too short to change a weight."""
    is_close = loss - objective.value() < tuning.STEP.good_enough * expected
    return is_close or not objective.trial_has_moved


def _without_idle_leaps(
    objective: TorchObjective, step: Tensor, loss: float
) -> tuple[Tensor, float]:
    """A step and its loss, less the leaps of weights that it hardly needs.

    A rate that goes to infinity would never return, but a weight near zero must be able to leave.
    """
    gain = objective.value() - loss
    if not gain >= 0 or (leaps := objective.leaps(step)) is None:
        return step, loss
    found = objective.value_at(held := step * ~leaps)
    is_idle = found - loss <= tuning.STEP.idle_share * min(gain, abs(loss))
    return (held, found) if is_idle else (step, loss)


def _shortened(objective: TorchObjective, step: Tensor, tries: int) -> tuple[float, float]:
    """The first share of a step that lowers the loss, or else 0; and the loss there."""
    for share in (tuning.STEP.shrink**power for power in range(1, 1 + tries)):
        if (loss := objective.value_at(share * step)) < objective.value():
            return share, loss
    return 0.0, objective.value()
