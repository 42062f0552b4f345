"""Going on along a kink of the loss, such as where a ReLU switches on for one example.

The Gauss-Newton model cannot see a kink. If the way down crosses one, a step fails however short
it is, so the damping rises until nothing moves. But a step across it changes the gradient by more
than the model expects, and that surplus y is normal to the kink. With ``y yᵀ / (y·step)`` added to
the curvature, as in a structured quasi-Newton method, later steps follow the kink.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import Array
from hessianfree.objective import Curvature
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.cg import LinearSystem
from hessianfree.optimizers.recipes import Outcome, Recipe, Task, UpdateReport, base
from hessianfree.optimizers.step_control import Schedule, bounded

# A kink is suspected when the damping has risen so far since a step last gained the first share of
# the loss, or when one gains less than the second. A jump beyond `reach` only finds its level.
_SUSPECT_RISE, _BRISK_GAIN, _LEAST_GAIN = 10, 0.01, 1e-4
# Ordinary updates take over again after so many that have met no kink.
_PATIENCE = 10
# So many normals are kept, in so many values. A net that large has too many kinks to rest on one.
_MOST_NORMALS, _LEAST_NORMALS, _MOST_VALUES = 32, 4, 2**21
# A surplus counts from this share of the model's curvature, and up to this multiple of it.
_LEAST_SURPLUS, _MOST_SURPLUS = 0.1, 1e4
# The share of a normal's curvature that is left an update later, so that steps can leave its kink.
_MEMORY = 0.6
# The damping falls after a whole step, and rises after one that was cut to less than this share.
_SCHEDULE, _SHORT_STEP = Schedule(rise=1.5, fall=0.5, reach=1e4), 0.2
_HALVINGS, _MOST_ITERATIONS = 24, 250


def vectors_for(sizes: Sizes) -> int:
    """How many vectors like the weights `Kinks` may keep on such a problem."""
    normals = min(_MOST_NORMALS, _MOST_VALUES // sizes.weights)
    stays_the_same = sizes.is_full_batch and not sizes.drops  # or noise would shake the steps loose
    return normals + 1 if sizes.has_kinks and stays_the_same and normals >= _LEAST_NORMALS else 0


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
    vectors: Array = None
    #: Where that is; None for a NumPy array.
    backend: Any = field(default=None, repr=False)

    def update(self, recipe: Recipe, task: Task, ordinary: Callable[[], Outcome]) -> Outcome:
        """The `ordinary` update, unless that has stopped getting anywhere."""
        if not vectors_for(task.sizes):
            self.loss, self.rise, self.patience = None, 1.0, 0
        if self.patience or self.rise >= _SUSPECT_RISE:
            before = base.objective_now(task)
            rounding = math.sqrt(np.finfo(recipe.backend.dtype).eps)
            if math.isclose(before, self.loss or 0, rel_tol=rounding) and task.solve is None:
                return self._along_kinks(recipe, task, before)
            self.rise = 1.0  # someone has changed the weights or the problem
        self.patience, self.vectors, self.backend = 0, None, None
        outcome = ordinary()
        self._watch(task, outcome, recipe.backend.dtype)
        return outcome

    def state(self) -> dict[str, Any]:
        """The keywords that build it again, with any vectors on the host."""
        state = {name: value for name, value in vars(self).items() if name != "backend"}
        if self.backend is not None:
            with self.backend.turn():
                state["vectors"] = self.backend.download(self.vectors)
        return state

    def _watch(self, task: Task, outcome: Outcome, dtype: np.dtype) -> None:
        earlier, self.loss = self.loss, outcome.report and outcome.report.loss
        gain = (earlier - self.loss) / abs(earlier) if earlier and self.loss else math.inf
        rise = outcome.damping / bounded(task.damping, dtype)
        if gain > _BRISK_GAIN or rise > _SCHEDULE.reach:
            self.rise = 1.0
        else:
            self.rise = max(self.rise * rise, _SUSPECT_RISE if 0 <= gain < _LEAST_GAIN else 1.0)

    def _along_kinks(self, recipe: Recipe, task: Task, before: float) -> Outcome:
        backend, solver, point, step = recipe.backend, recipe.solver, task.point, task.last_solution
        damping = bounded(task.damping / self.rise, backend.dtype)
        gradient = base.gradient_now(task)
        if point.free is not None:
            backend.multiply(gradient, point.free, gradient)
        curvature = point.objective.curvature(point.precision)
        shift = damping + task.weight_decay
        system = LinearSystem(curvature, gradient, shift, point.free, recipe.preconditioner)
        expected, normals = self._learn(recipe, task, system)

        if recipe.preconditioner is not None:
            recipe.preconditioner.fit(point, shift)
        # The preconditioner knows nothing of the normals, so each may take an iteration.
        more = min(self.found, normals.shape[0])
        iterations = min(task.iterations + more, task.most_iterations, _MOST_ITERATIONS)
        stiffened = Curvature(partial(_stiffened, backend, curvature, normals), recordable=False)
        solver.arm(shift, task.tolerance)
        direction = solver.solve_from_zero(system._replace(curvature=stiffened), iterations)
        rate, after = _longest_step(task, direction, before)

        curvature.apply(step, expected)
        backend.combine(1, expected, task.weight_decay, step, expected)
        along = backend.inner(expected, step) / (backend.inner(step, step) or math.nan)
        backend.combine(1, expected, 1, gradient, expected)
        if rate == 1 or rate < _SHORT_STEP:
            damping = _SCHEDULE.adapt(damping, rate, along, backend.dtype)
        if recipe.preconditioner is not None:
            recipe.preconditioner.look_ahead(point, damping + task.weight_decay, bool(rate))
        self.loss, self.rise = after, 1.0
        return Outcome(step, damping, UpdateReport(after, rate, iterations, 0, point.precision), 1)

    def _learn(self, recipe: Recipe, task: Task, system: LinearSystem) -> tuple[Array, Array]:
        """Keep the last step's surplus if it crossed a kink; return the two parts of `vectors`."""
        backend: Any = recipe.backend
        size, count, step = recipe.solver.size, vectors_for(task.sizes) - 1, task.last_solution
        is_first = not self.patience or self.vectors.shape != ((count + 1) * size,)
        if is_first:
            self.vectors, self.found, self.patience = (
                backend.vector((count + 1) * size),
                0,
                _PATIENCE,
            )
        elif self.backend is not backend:
            values, self.vectors = self.state()["vectors"], backend.vector((count + 1) * size)
            backend.upload(values, self.vectors)
        self.backend, self.patience = backend, self.patience - 1
        surplus, normals = self.vectors[:size], self.vectors[size:]

        if not is_first:
            backend.combine(math.sqrt(_MEMORY), normals, 0, normals, normals)
            backend.combine(1, system.gradient, -1, surplus, surplus)
            if system.free is not None:
                backend.multiply(surplus, system.free, surplus)
            along, modelled = (
                backend.inner(surplus, step),
                recipe.solver.curvature_along(system, step),
            )
            if math.inf > along > _LEAST_SURPLUS * modelled > 0:
                stiffest = _MOST_SURPLUS * modelled / backend.inner(step, step)
                along = max(along, backend.inner(surplus, surplus) / stiffest)
                oldest = normals[self.found % count * size :][:size]
                backend.combine(along**-0.5, surplus, 0, surplus, oldest)
                self.found, self.patience = self.found + 1, _PATIENCE
        return surplus, normals.reshape(count, size)


def _stiffened(backend: Any, curvature: Curvature, normals: Array, v: Array, out: Array) -> None:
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
    for rate in (0.5**halvings for halvings in range(_HALVINGS)):
        backend.combine(rate, direction, 0, direction, step)
        if (after := base.objective_after(task, step, 1, trial)) <= before:
            return rate, after
    backend.fill(step, 0)
    return 0.0, before
