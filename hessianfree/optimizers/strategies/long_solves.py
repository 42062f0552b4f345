"""The strategy of Martens (2010), for CG with a weak preconditioner or none."""

import math
from typing import Any

from hessianfree.backend import Array
from hessianfree.optimizers import step_control, tuning
from hessianfree.optimizers.cg import ConjugateGradient, Iterate, LinearSystem
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.optimizers.strategies import base
from hessianfree.optimizers.strategies.base import Outcome, Strategy, Task, UpdateReport
from hessianfree.support import validation


class LongSolves(Strategy):
    """Solves from a shrunken copy of the last solution, and walks back through CG's iterates."""

    def __init__(
        self,
        solver: ConjugateGradient,
        preconditioner: Preconditioner[Any] | None,
        schedule: step_control.Schedule | None = None,
    ) -> None:
        super().__init__(solver, preconditioner)
        self.damping_floor = tuning.STEP.long_floor
        self._schedule = schedule or tuning.STEP.after_long_solve

    def update(self, task: Task) -> Outcome:
        backend, before = self.backend, base.objective_now(task)
        base.require_finite_loss(before)
        system = self._system(task)
        iterates = self._solve(task, system)
        trial = backend.vector(self.solver.size)

        def loss_after(iterate: Iterate, rate: float = 1) -> float:
            return base.objective_after(task, iterate.vector, rate, trial)

        index, after = step_control.backtrack(len(iterates), lambda i: loss_after(iterates[i]))
        chosen, final = iterates[index], iterates[-1]
        ratio = step_control.reduction_ratio(before, after, chosen.model_value, backend.dtype)
        slope = backend.inner(system.gradient, chosen.vector)
        length = backend.inner(chosen.vector, chosen.vector)
        curvature = self._curvature_along(task, system, chosen, slope, length)
        damping = self._schedule.adapt(task.damping, ratio, curvature, backend.dtype, before)

        share = task.share
        if share < 1:
            after = loss_after(chosen, share)
        rate, after = step_control.line_search(
            before, after, share * slope, lambda rate: loss_after(chosen, share * rate)
        )
        rate *= share
        update = backend.vector(self.solver.size)
        if rate and math.isfinite(length):
            backend.combine(rate, chosen.vector, 0, update, update)
        backtracked = len({iterate.iteration for iterate in iterates[index:]}) - 1
        report = UpdateReport(after, rate, final.iteration + 1, backtracked, task.point.precision)
        return Outcome(update, damping, report, ratio, (system, final.vector, final.model_value))

    def _system(self, task: Task) -> LinearSystem:
        backend, point, gradient = self.backend, task.point, base.gradient_now(task)
        shift = task.damping + task.weight_decay
        self.fit(point, step_control.bounded(shift, backend.dtype))
        curvature = point.objective.curvature(point.precision)
        return LinearSystem(curvature, gradient, shift, point.free, self.preconditioner)

    def _solve(self, task: Task, system: LinearSystem) -> list[Iterate]:
        backend = self.backend
        start: Array = backend.vector(self.solver.size)
        backend.combine(tuning.STEP.warm_start, task.last_solution, 0, start, start)
        if task.options.solve is None:
            iterates = self.solver.solve(system, start, task.iterations, task.options.tolerance)
        else:
            found = task.options.solve(backend.download(start), backend.download(system.gradient))
            iterates = [self._users_iterate(system, *each) for each in found]
        backend.copy(iterates[-1].vector, task.last_solution)
        if not math.isfinite(backend.inner(task.last_solution, task.last_solution)):
            backend.fill(task.last_solution, 0)
        return iterates

    def _users_iterate(self, system: LinearSystem, iteration: int, delta: Any) -> Iterate:
        backend, size = self.backend, self.solver.size
        values = validation.flat_vector("a solution of CG", delta, size, backend.dtype)
        backend.upload(values, vector := backend.vector(size))
        if system.free is not None:
            backend.multiply(vector, system.free, vector)
        return Iterate(iteration, vector, self.solver.model_value(system, vector))

    def _curvature_along(
        self, task: Task, system: LinearSystem, step: Iterate, slope: float, length: float
    ) -> float:
        """The undamped curvature along a step, per squared length."""
        if not 0 < length < math.inf:
            return math.nan
        found = 2 * (step.model_value - slope) / length - task.damping
        if found > task.damping / 100:
            return found
        # Damping swamps it, and the difference is mostly rounding.
        undamped = system._replace(shift=task.weight_decay)
        return self.solver.curvature_along(undamped, step.vector) / length
