"""Gradient descent."""

import numpy as np

from hessianfree.backend import Array, VectorBackend
from hessianfree.objective import VectorObjective
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.base import BuiltInOptimizer
from hessianfree.optimizers.stepper import NetStepper, Stepper, StepPlan, Summary
from hessianfree.support import validation


class SGD(BuiltInOptimizer):
    """Plain stochastic gradient descent.

    Parameters
    ----------
    l_rate : float or array_like
        The learning rate, for all weights or for each. It may be changed between updates.
    plotting : bool
        Whether to keep each batch's loss in ``plots``.
    """

    _SETTINGS = "l_rate", "plotting"

    def __init__(self, l_rate: float = 1, plotting: bool = False) -> None:
        super().__init__(plotting)
        self.l_rate = validation.non_negative_each("l_rate", l_rate)

    @property
    def _stepper(self) -> NetStepper:
        return GradientDescent(self)


class GradientDescent(Stepper[VectorObjective, StepPlan]):
    """Steps down the gradient, with the settings that an `SGD` has at the time."""

    def __init__(self, settings: SGD) -> None:
        self._settings = settings

    def plan(self, sizes: Sizes, backend: VectorBackend) -> StepPlan:
        return StepPlan()

    def step(self, plan: StepPlan, objective: VectorObjective, free: Array | None) -> Array:
        backend, gradient, rate = objective.backend, objective.gradient(), self._settings.l_rate
        update = backend.vector(gradient.shape[0])
        if np.ndim(rate):
            rates = validation.flat_vector("l_rate", rate, gradient.shape[0], backend.dtype)
            backend.upload(-rates, update)
            backend.multiply(update, gradient, update)
        else:
            backend.combine(-float(rate), gradient, 0, update, update)
        if free is not None:
            backend.multiply(update, free, update)
        if self._settings.plotting:
            self._settings.plots["training error"].append(objective.value())
        return update

    def summary(self) -> Summary:
        rate = getattr(self._settings, "l_rate", None)  # a subclass may do without one
        return Summary("" if rate is None else f"rate {np.mean(rate):.3g}")
