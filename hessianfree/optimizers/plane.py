"""The update that goes with a strong preconditioner (Martens and Grosse 2015).

A few CG iterations give a direction. The step is the minimum of the quadratic model, under the
exact G, in the plane of that direction and the last step, which acts as momentum. Everything from
the gradient to the loss after the step is one recording, and the host reads its scalars once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, PlaneState
from hessianfree.objective import Objective
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.support.cache import RecentlyUsed

# What follows the plane's own scalars.
_LOSS, _TRIAL_LOSS, _SQUARED_WEIGHTS, _WEIGHTS_BY_STEP, _END = range(
    len(PlaneState), len(PlaneState) + 5
)


class Proposal(NamedTuple):
    """A step, and what is known along it. Losses include weight decay."""

    before: float
    after: float
    #: The step's products with the gradient, with itself under the undamped G, and with itself.
    slope: float
    curvature: float
    squared_length: float
    #: The decay of the weights, as a function of the share of the step that is taken.
    penalty: Callable[[float], float]

    def predicted(self, rate: float, shift: float) -> float:
        """The change in the loss that the model expects of a share of the step."""
        return rate * self.slope + rate**2 * (self.curvature + shift * self.squared_length) / 2


class PlaneSearch:
    """Proposes steps for vectors of one size.

    Attributes
    ----------
    gradient : array
        With weight decay, and zero at frozen weights.
    step : array
    """

    def __init__(self, solver: ConjugateGradient) -> None:
        self.backend: Backend = solver.backend
        self.gradient, self.step, self._trial, self._product = (
            self.backend.vector(solver.size) for _ in range(4)
        )
        self._solver = solver
        self._scalars = self.backend.vector(_END, np.float64)
        # For each of an epoch's two sizes of batch.
        self._recordings: RecentlyUsed[Callable[[], None]] = RecentlyUsed(2)

    def propose(
        self,
        objective: Objective,
        system: LinearSystem,
        last_step: Array,
        iterations: int,
        decay: float,
        rate: float,
    ) -> Proposal:
        """Find the step, and try `rate` of it. The gradient of `system` must be `gradient`."""
        backend = self.backend
        backend.upload(np.array([system.shift]), self._scalars[:1])
        if iterations > 1:
            self._solver.arm(system.shift)
        work = partial(self._work, objective, system, last_step, iterations, decay, rate)
        keys = objective.recording_key(), system.recording_key()
        if None in keys:
            work()
        else:
            key = *keys, id(last_step), iterations, decay, rate
            self._recordings.get(key, lambda: backend.record(work))()
        return _read(backend.download(self._scalars), decay, rate)

    def loss_along(self, objective: Objective, proposal: Proposal, rate: float) -> float:
        """The loss after a share of the step."""
        self.backend.combine(1, objective.weights, rate, self.step, self._trial)
        return objective.value_at(self._trial) + proposal.penalty(rate)

    def _work(
        self,
        objective: Objective,
        system: LinearSystem,
        last_step: Array,
        iterations: int,
        decay: float,
        rate: float,
    ) -> None:
        backend, weights, scalars = self.backend, objective.weights, self._scalars
        objective.write_value(self._at(_LOSS))
        backend.combine(1, objective.gradient(), decay, weights, self.gradient)
        if system.free is not None:
            backend.multiply(self.gradient, system.free, self.gradient)
            backend.multiply(last_step, system.free, last_step)
        direction = self._solver.few_iterations(system, iterations, last_step)

        self._measure_curvature(system, direction, last_step)
        pairs = {
            PlaneState.U_SLOPE: (direction, self.gradient),
            PlaneState.V_SLOPE: (last_step, self.gradient),
            PlaneState.UU: (direction, direction),
            PlaneState.UV: (direction, last_step),
            PlaneState.VV: (last_step, last_step),
        }
        for position, pair in pairs.items():
            with backend.branch():
                backend.dot(*pair, self._at(position))
        backend.join()
        backend.plane_step(direction, last_step, scalars, self.step)

        backend.combine(1, weights, rate, self.step, self._trial)
        if decay:
            backend.dot(weights, weights, self._at(_SQUARED_WEIGHTS))
            backend.dot(weights, self.step, self._at(_WEIGHTS_BY_STEP))
        objective.write_value(self._at(_TRIAL_LOSS), self._trial)

    def _measure_curvature(self, system: LinearSystem, u: Array, v: Array) -> None:
        if system.curvature.on_plane is not None:
            system.curvature.on_plane(u, v, self._scalars[PlaneState.UGU : PlaneState.U_SHARE])
            return
        system.curvature.apply(u, self._product)
        self.backend.dot(u, self._product, self._at(PlaneState.UGU))
        system.curvature.apply(v, self._product)
        self.backend.dot(u, self._product, self._at(PlaneState.UGV))
        self.backend.dot(v, self._product, self._at(PlaneState.VGV))

    def _at(self, position: int) -> Array:
        return self._scalars[position : position + 1]


def _read(scalars: np.ndarray, decay: float, rate: float) -> Proposal:
    numbers = scalars.tolist()
    u, v = numbers[PlaneState.U_SHARE : _LOSS]

    def square(first: int) -> float:
        uu, uv, vv = numbers[first : first + 3]
        return u * u * uu + 2 * u * v * uv + v * v * vv

    squared_length = square(PlaneState.UU)

    def penalty(rate: float) -> float:
        if not decay:
            return 0.0
        change = rate * (2 * numbers[_WEIGHTS_BY_STEP] + rate * squared_length)
        return decay / 2 * (numbers[_SQUARED_WEIGHTS] + change)

    after = numbers[_TRIAL_LOSS] + penalty(rate)
    return Proposal(
        before=numbers[_LOSS] + penalty(0),
        after=after if math.isfinite(after) else math.inf,
        slope=u * numbers[PlaneState.U_SLOPE] + v * numbers[PlaneState.V_SLOPE],
        curvature=square(PlaneState.UGU),
        squared_length=squared_length,
        penalty=penalty,
    )
