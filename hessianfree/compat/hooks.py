"""Routing training through the methods that a user's subclass has replaced."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.compat import finite_differences
from hessianfree.loss_funcs import LossFunction
from hessianfree.objective import Curvature, Objective
from hessianfree.objective.data import Rollout, Rows, Source
from hessianfree.objective.forward import HostForward
from hessianfree.support import validation
from hessianfree.support.overrides import is_overridden
from hessianfree.training.learner import Learner


class HookedLearner(Learner):
    """The learner of a net. It takes the fast path wherever the net's methods are untouched."""

    net: Any

    def select(self, rows: Rows | Rollout) -> None:
        if is_overridden(self.net, "cache_minibatch"):
            self.weights.host()
            self.net.cache_minibatch(*rows.data.as_given(), rows.indices)
        else:
            super().select(rows)

    def forward_replacement(self) -> HostForward | None:
        return self._call_forward if is_overridden(self.net, "forward") else None

    def objective(self) -> Objective:
        if is_overridden(self.net, "error", "calc_grad", "calc_G", "GPU_calc_G"):
            return HookedObjective(self)
        return super().objective()

    def score(self, data: Source, measure: LossFunction | None = None) -> float:
        if measure is None and is_overridden(self.net, "error"):
            return _loss_from(self.net.error, self.weights.host(), *data.as_given())
        return super().score(data, measure)

    def inspect_batch(self) -> None:
        if self.net.debug:
            finite_differences.spot_check(self.net)

    def _call_forward(self, inputs: Any, weights: np.ndarray, differentiate: bool) -> Any:
        return self.net.forward(inputs, weights, deriv=differentiate)


class HookedObjective:
    """An `Objective` that calls the net's replaced methods, and the library's for the rest."""

    product_flops = 0.0  # so that precision stays full

    def __init__(self, learner: HookedLearner) -> None:
        self._learner = learner
        self._net = learner.net

    @property
    def backend(self) -> Backend:
        return self._learner.backend

    @property
    def weights(self) -> Array:
        return self._learner.device_weights()

    def value(self) -> float:
        return _loss_from(self._net.error)

    def value_at(self, weights: Array) -> float:
        return _loss_from(self._net.error, self.backend.download(weights))

    def gradient(self) -> Array:
        return self.backend.to_device(self._checked("calc_grad", self._net.calc_grad()))

    def curvature(self, precision: Precision) -> Curvature:
        if is_overridden(self._net, "calc_G") or self._overrides_gpu_product():
            return Curvature(self._product, recordable=False)
        return self._learner.own_objective().curvature(precision)

    def _overrides_gpu_product(self) -> bool:
        return self._learner.use_gpu and is_overridden(self._net, "GPU_calc_G")

    def _product(self, v: Array, out: Array) -> None:
        # The override is told the damping, which it may apply in its own way. CG adds the usual
        # term itself, so that is taken out here.
        damping = getattr(self._net.optimizer, "damping", 0)
        vector = self.backend.download(v)
        if self._overrides_gpu_product():
            name, result = "GPU_calc_G", self._gpu_product(vector, damping)
        else:
            name, result = "calc_G", self._net.calc_G(vector.copy(), damping=damping)
        self.backend.upload(self._checked(name, result) - damping * vector, out)

    def _gpu_product(self, vector: np.ndarray, damping: float) -> np.ndarray:
        from pycuda import gpuarray

        result = self._net.GPU_calc_G(gpuarray.to_gpu(vector), damping=damping)
        return result.get() if isinstance(result, gpuarray.GPUArray) else result

    def _checked(self, method: str, result: Any) -> np.ndarray:
        size, dtype = self._learner.model.size, self.backend.dtype
        return validation.flat_vector(f"the result of {method}", result, size, dtype)


def _loss_from(error: Callable[..., Any], *arguments: Any) -> float:
    try:
        loss = np.asarray(error(*arguments), float).item()
    except OverflowError:
        return math.inf
    return loss if math.isfinite(loss) else math.inf
