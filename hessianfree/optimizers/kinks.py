"""Going on along a kink of the loss, such as where a ReLU switches on for one example.

The Gauss-Newton model cannot see a kink. If the way down crosses one, a step fails however short
it is, so the damping rises until nothing moves. But a step across it changes the gradient by more
than the model expects, and that surplus y is normal to the kink. With ``y yᵀ / (y·step)`` added to
the curvature, as in a structured quasi-Newton method, later steps follow the kink.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from hessianfree.backend import Array, VectorBackend
from hessianfree.objective import Curvature
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import tuning
from hessianfree.optimizers.carried import Carried
from hessianfree.optimizers.cg import LinearSystem
from hessianfree.optimizers.step_control import bounded
from hessianfree.optimizers.strategies import Outcome, Strategy, Task, UpdateReport, base


def vectors_for(sizes: Sizes) -> int:
    """How many vectors like the weights `Kinks` may keep on such a problem."""
    tuned = tuning.KINKS
    normals = min(tuned.most_normals, tuned.most_values // sizes.weights)
    stays_the_same = sizes.is_full_batch and not sizes.drops  # or noise would shake the steps loose
    follows_kinks = sizes.has_kinks and stays_the_same and normals >= tuned.least_normals
    return normals + 1 if follows_kinks else 0


@dataclass
class Kinks:
    """Watches the updates on a batch that stays the same, and makes them where a kink is met."""

    #: The objective after the last update.
    loss: float | None = None
    #: The factor by which the damping has risen since progress was brisk.
    rise: float = 1.0
    #: How many more updates to make here, and how many normals have been found.
    patience: int = 0
    found: int = 0
    #: The gradient that the model expects, and then the normals, as one vector.
    vectors: Carried | None = None

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """The inverse of `state_dict`."""
        kinks = cls(**state)
        kinks.vectors = None if kinks.vectors is None else Carried(state["vectors"])
        return kinks

    def state_dict(self) -> dict[str, Any]:
        """Its fields, with any vectors on the host."""
        return vars(self) | {"vectors": self.vectors and self.vectors.copy()}

    def update(self, strategy: Strategy, task: Task) -> Outcome | None:
        """A step along kinks, if ordinary updates have stopped getting anywhere."""
        if not vectors_for(task.sizes):
            self.loss, self.rise, self.patience = None, 1.0, 0
        if self.patience or self.rise >= tuning.KINKS.suspect_rise:
            before = base.objective_now(task)
            rounding = math.sqrt(np.finfo(strategy.backend.dtype).eps)
            if math.isclose(before, self.loss or 0, rel_tol=rounding) and not task.options.solve:
                return self._along_kinks(strategy, task, before)
            self.rise = 1.0  # someone has changed the weights or the problem
        self.patience, self.vectors = 0, None
        return None

    def watch(self, task: Task, outcome: Outcome) -> None:
        """Take note of an ordinary update."""
        tuned, dtype = tuning.KINKS, task.objective.backend.dtype
        earlier, self.loss = self.loss, outcome.report and outcome.report.loss
        gain = (earlier - self.loss) / abs(earlier) if earlier and self.loss else math.inf
        rise = outcome.damping / bounded(task.damping, dtype)
        if gain > tuned.brisk_gain or rise > tuned.schedule.reach:  # a jump only finds its level
            self.rise = 1.0
        else:
            is_stuck = 0 <= gain < tuned.least_gain
            self.rise = max(self.rise * rise, tuned.suspect_rise if is_stuck else 1.0)

    def _along_kinks(self, strategy: Strategy, task: Task, before: float) -> Outcome:
        backend, solver, tuned = strategy.backend, strategy.solver, tuning.KINKS
        point, step = task.point, task.last_solution
        damping = bounded(task.damping / self.rise, backend.dtype)
        gradient = base.gradient_now(task)
        if point.free is not None:
            backend.multiply(gradient, point.free, gradient)
        curvature = point.objective.curvature(point.precision)
        shift = damping + task.weight_decay
        system = LinearSystem(curvature, gradient, shift, point.free, strategy.preconditioner)
        expected, normals = self._learn(strategy, task, system)

        strategy.fit(point, shift)
        # The preconditioner knows nothing of the normals, so each may take an iteration.
        more = min(self.found, normals.shape[0])
        iterations = min(task.iterations + more, task.options.iterations, tuned.most_iterations)
        stiffened = Curvature(partial(_stiffened, backend, curvature, normals), recordable=False)
        solver.arm(shift, task.options.tolerance)
        direction = solver.solve_from_zero(system._replace(curvature=stiffened), iterations)
        rate, after = _longest_step(task, direction, before)

        curvature.apply(step, expected)
        backend.combine(1, expected, task.weight_decay, step, expected)
        along = backend.inner(expected, step) / (backend.inner(step, step) or math.nan)
        backend.combine(1, expected, 1, gradient, expected)
        if rate == 1 or rate < tuned.short_step:
            damping = tuned.schedule.adapt(damping, rate, along, backend.dtype, before)
        strategy.look_ahead(point, damping + task.weight_decay, bool(rate))
        self.loss, self.rise = after, 1.0
        return Outcome(step, damping, UpdateReport(after, rate, iterations, 0, point.precision), 1)

    def _learn(self, strategy: Strategy, task: Task, system: LinearSystem) -> tuple[Array, Array]:
        """Keep the last step's surplus if it crossed a kink; return the two parts of `vectors`."""
        backend, solver, tuned = strategy.backend, strategy.solver, tuning.KINKS
        size, count, step = solver.size, vectors_for(task.sizes) - 1, task.last_solution
        is_first = False
        if not self.patience or self.vectors is None or self.vectors.size != (count + 1) * size:
            self.vectors = Carried(backend.vector((count + 1) * size), backend)
            is_first, self.found, self.patience = True, 0, tuned.patience
        self.patience -= 1
        vectors = self.vectors.on(backend)
        surplus, normals = vectors[:size], vectors[size:]

        if not is_first:
            backend.combine(math.sqrt(tuned.memory), normals, 0, normals, normals)
            backend.combine(1, system.gradient, -1, surplus, surplus)
            if system.free is not None:
                backend.multiply(surplus, system.free, surplus)
            along, modelled = backend.inner(surplus, step), solver.curvature_along(system, step)
            if math.inf > along > tuned.least_surplus * modelled > 0:
                stiffest = tuned.most_surplus * modelled / backend.inner(step, step)
                along = max(along, backend.inner(surplus, surplus) / stiffest)
                oldest = normals[self.found % count * size :][:size]
                backend.combine(along**-0.5, surplus, 0, surplus, oldest)
                self.found, self.patience = self.found + 1, tuned.patience
        return surplus, normals.reshape(count, size)


def _stiffened(
    backend: VectorBackend, curvature: Curvature, normals: Array, v: Array, out: Array
) -> None:
    """``out = (G + normalsᵀ normals) v``."""
    count, size = normals.shape
    shares = backend.vector(count).reshape(count, 1)
    curvature.apply(v, out)
    backend.matmul(normals, v.reshape(size, 1), shares)
    backend.matmul(normals.T, shares, out.reshape(size, 1), increment=True)


def _longest_step(task: Task, direction: Array, before: float) -> tuple[float, float]:
    """Halve a direction into the task's last solution; return its share and the loss after it.

    The first that does not raise the loss is taken, not the best: only crossing shows a kink.
    """
    backend, step = task.objective.backend, task.last_solution
    trial = backend.vector(step.shape[0])
    for rate in (0.5**halvings for halvings in range(tuning.KINKS.halvings)):
        backend.combine(rate, direction, 0, direction, step)
        if (after := base.objective_after(task, step, 1, trial)) <= before:
            return rate, after
    backend.fill(step, 0)
    return 0.0, before
