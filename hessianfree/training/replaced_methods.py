"""The adapter through which training calls the methods of a net that a user has replaced."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.objective import Curvature, Objective
from hessianfree.objective.contract import Piece
from hessianfree.objective.criterion import read_loss
from hessianfree.objective.data import Rollout, Rows, Source
from hessianfree.support.overrides import is_overridden

_OBJECTIVE_METHODS = "error", "calc_grad", "calc_G", "GPU_calc_G"
#: The methods whose replacements training calls.
HONOURED = "cache_minibatch", "forward", *_OBJECTIVE_METHODS
# Those that it never calls, each with the methods that a user would expect to call it.
_NEVER_CALLED = {
    "get_weights": ["forward", "calc_grad", "calc_G"],
    "J_dot": ["calc_grad", "calc_G"],
    "_run_epoch": ["run_epochs"],
}


def ignored_replacement(net: Any) -> str | None:
    """Why the net cannot be trained, if it has a method that only the library's would call."""
    for name, callers in _NEVER_CALLED.items():
        is_replaced = hasattr(net, name) and is_overridden(net, name)
        if is_replaced and not all(is_overridden(net, caller) for caller in callers):
            return (
                f"{type(net).__name__} replaces {name}, which the net's own computations do not "
                f"call, so it cannot be trained: replace {', '.join(callers)} as well, or instead"
            )
    return None


def refuse_ignored_replacement(net: Any) -> None:
    """Refuse to train a net as if a method that it replaces were not there."""
    if problem := ignored_replacement(net):
        raise TypeError(problem)


class ReplacedMethods:
    """Calls a net's own methods in the forms that a `Learner` needs."""

    def __init__(self, net: Any) -> None:
        self._net = net

    def cache_minibatch(self, rows: Rows | Rollout) -> None:
        """Have the net make `rows` its batch."""
        self._net.cache_minibatch(*rows.data.as_given(), rows.indices)

    def forward(self, inputs: Any, weights: np.ndarray, differentiate: bool) -> Any:
        """A `HostForward`."""
        return self._net.forward(inputs, weights, deriv=differentiate)

    def error(self, data: Source) -> float:
        """The loss on a whole data set."""
        return _loss_from(self._net.error, self._net._learner.weights.host(), *data.as_given())

    def objective(self) -> Objective | None:
        """The objective on the current batch; None if the library's own serves."""
        return _Objective(self._net) if is_overridden(self._net, *_OBJECTIVE_METHODS) else None


class _Objective:
    """An `Objective` that calls the net's replaced methods, and the library's for the rest."""

    def __init__(self, net: Any) -> None:
        self._net, self._learner = net, net._learner

    @property
    def count(self) -> int:
        assert self._learner.rows is not None
        return self._learner.rows.extent.count

    @property
    def is_split(self) -> bool:
        return self._learner.own_objective().is_split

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

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        value = self.value() if weights is None else self.value_at(weights)
        self.backend.upload(np.array([value]), out)

    def gradient(self) -> Array:
        return self.backend.to_device(self._checked("calc_grad", self._net.calc_grad()))

    def gradient_after_trial(self) -> None:
        return None

    def curvature(self, precision: Precision) -> Curvature:
        if self._overrides_product():
            return Curvature(self._product, recordable=False)
        return self._learner.own_objective().curvature(precision)

    def pieces(self) -> Iterator[Piece]:
        return self._learner.own_objective().pieces()

    def all_reduce(self, array: Array) -> None:
        pass

    def part(self, count: int, seed: int) -> Objective:
        if count >= self.count:
            return self
        if self._overrides_product():
            raise ValueError("curvature_batch cannot be used with a net that replaces calc_G")
        return self._learner.own_objective().part(count, seed)

    def replay_key(self) -> None:
        return None

    def _overrides_product(self) -> bool:
        return is_overridden(self._net, "calc_G") or self._overrides_gpu_product()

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
        return self._learner.checked_vector(f"the result of {method}", result)


def _loss_from(error: Callable[..., Any], *arguments: Any) -> float:
    try:
        return read_loss(error(*arguments))
    except OverflowError:
        return math.inf
