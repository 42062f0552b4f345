"""The best step in the plane of a new direction and the last step (Martens and Grosse 2015).

Everything from the gradient to the loss after the step is one CUDA graph. Its scalars stay on the
device, so the host need not wait for it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, PlaneState
from hessianfree.objective import VectorObjective
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.strategies.base import Task
from hessianfree.support.cache import RecentlyUsed

# What follows the plane's own scalars.
_LOSS, _TRIAL_LOSS, _SQUARED_WEIGHTS, _WEIGHTS_BY_STEP, _END = range(
    len(PlaneState), len(PlaneState) + 5
)


class Trial(NamedTuple):
    """What is known of a step that has been tried. Losses include weight decay."""

    before: float
    after: float
    #: The step's products with the gradient, with itself under the undamped G, and with itself.
    slope: float
    curvature: float
    squared_length: float

    def model_value(self, shift: float) -> float:
        """The change in the loss that the quadratic model expects."""
        return self.slope + (self.curvature + shift * self.squared_length) / 2


class PlaneSearch:
    """Finds steps for weights of one size.

    Attributes
    ----------
    gradient : array
        With weight decay, and zero at frozen weights. It must be that of the systems.
    """

    def __init__(self, solver: ConjugateGradient) -> None:
        self.backend = backend = solver.backend
        self.gradient, self._trial_weights = (backend.vector(solver.size) for _ in range(2))
        self._solver = solver
        self._scalars = backend.vector(_END, np.float64)
        # With and without a trial, for each of an epoch's two sizes of batch.
        self._replays: RecentlyUsed[Callable[[], None]] = RecentlyUsed(4)

    def step_unchecked(self, task: Task, system: LinearSystem, most_gain: float) -> None:
        """Replace the last step with the next, shortened if the model promises too much of it."""
        self._armed(task, system, most_gain, tries=False)()

    def try_step(self, task: Task, system: LinearSystem) -> Trial:
        """Replace the last step with the task's share of the best; measure the loss after it."""
        self._armed(task, system, math.inf, tries=True)()
        numbers = self.backend.download(self._scalars).tolist()
        u, v = numbers[PlaneState.U_SHARE : _LOSS]

        def combined(first: int, weights: list[float]) -> float:
            # A vector without a share may be broken.
            return sum(w * x for w, x in zip(weights, numbers[first:], strict=False) if w)

        squares = [u * u, 2 * u * v, v * v]
        squared_length = combined(PlaneState.UU, squares)
        penalty = task.weight_decay / 2 * numbers[_SQUARED_WEIGHTS]
        change = task.weight_decay * (numbers[_WEIGHTS_BY_STEP] + squared_length / 2)
        after = numbers[_TRIAL_LOSS] + (penalty + change)
        return Trial(
            before=numbers[_LOSS] + penalty,
            after=after if math.isfinite(after) else math.inf,
            slope=combined(PlaneState.U_SLOPE, [u, v]),
            curvature=combined(PlaneState.UGU, squares),
            squared_length=squared_length,
        )

    def _armed(
        self, task: Task, system: LinearSystem, most_gain: float, tries: bool
    ) -> Callable[[], None]:
        """Upload the scalars, and return `_work` or its replay."""
        settings = np.array([system.shift, task.share, most_gain])
        self.backend.upload(settings, self._scalars[: len(settings)])
        if task.iterations > 1:
            self._solver.arm(system.shift)
        frozen = task.iterations, task.weight_decay, tries
        work = partial(self._work, task.objective, system, task.last_solution, *frozen)
        keys = task.objective.replay_key(), system.replay_key()
        if None in keys:
            return work
        key = *keys, id(task.last_solution), *frozen
        return self._replays.get(key, lambda: self.backend.record(work))

    def _work(
        self,
        objective: VectorObjective,
        system: LinearSystem,
        step: Array,
        iterations: int,
        decay: float,
        tries: bool,
    ) -> None:
        backend, weights = self.backend, objective.weights
        backend.combine(1, objective.gradient(), decay, weights, self.gradient)
        if system.free is not None:
            backend.multiply(self.gradient, system.free, self.gradient)
            backend.multiply(step, system.free, step)
        if iterations == 1:  # its product would only find a length, which the plane does anyway
            direction = self._solver.first_direction(system)
        else:
            direction = self._solver.solve_from_zero(system, iterations)
        self._measure_plane(system, direction, step)
        backend.plane_step(direction, step, self._scalars, step)
        if tries:
            objective.write_value(self._at(_LOSS))
            backend.combine(1, weights, 1, step, self._trial_weights)
            objective.write_value(self._at(_TRIAL_LOSS), self._trial_weights)
            if decay:
                backend.dot(weights, weights, self._at(_SQUARED_WEIGHTS))
                backend.dot(weights, step, self._at(_WEIGHTS_BY_STEP))

    def _measure_plane(self, system: LinearSystem, u: Array, v: Array) -> None:
        backend, curvature = self.backend, system.curvature
        pairs = {
            PlaneState.U_SLOPE: (u, self.gradient),
            PlaneState.V_SLOPE: (v, self.gradient),
            PlaneState.UU: (u, u),
            PlaneState.UV: (u, v),
            PlaneState.VV: (v, v),
        }
        for position, (x, y) in pairs.items():
            with backend.branch():
                backend.dot(x, y, self._at(position))
        if not curvature.recordable:  # it may make replays of its own, which cannot join these
            backend.join()
        if curvature.on_plane is not None:
            curvature.on_plane(u, v, self._scalars[PlaneState.UGU : PlaneState.U_SHARE])
        else:
            product = self._trial_weights
            curvature.apply(u, product)
            backend.dot(u, product, self._at(PlaneState.UGU))
            curvature.apply(v, product)
            backend.dot(u, product, self._at(PlaneState.UGV))
            backend.dot(v, product, self._at(PlaneState.VGV))
        backend.join()

    def _at(self, position: int) -> Array:
        return self._scalars[position : position + 1]
