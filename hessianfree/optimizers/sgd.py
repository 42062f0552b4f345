"""Gradient descent."""

import numpy as np

from hessianfree.backend import Array
from hessianfree.objective import Objective
from hessianfree.optimizers.base import DeviceOptimizer
from hessianfree.support import validation


class SGD(DeviceOptimizer):
    """Plain stochastic gradient descent.

    Parameters
    ----------
    l_rate : float or array_like
        The learning rate, for all weights or for each. It may be changed between updates.
    plotting : bool
        Whether to keep each batch's loss in ``plots``.
    """

    def __init__(self, l_rate: float = 1, plotting: bool = False) -> None:
        super().__init__(plotting)
        self.l_rate = validation.non_negative_each("l_rate", l_rate)

    def device_update(self, objective: Objective, free: Array | None) -> Array:
        backend, gradient = objective.backend, objective.gradient()
        update = backend.vector(gradient.shape[0])
        if np.ndim(self.l_rate):
            rates = validation.flat_vector("l_rate", self.l_rate, gradient.shape[0], backend.dtype)
            backend.multiply(backend.to_device(-rates), gradient, update)
        else:
            backend.combine(-float(self.l_rate), gradient, 0, update, update)
        if free is not None:
            backend.multiply(update, free, update)
        if self.plotting:
            self.plots["training error"].append(objective.value())
        return update

    def describe_update(self) -> str:
        return f"rate {np.mean(self.l_rate):.3g}"
