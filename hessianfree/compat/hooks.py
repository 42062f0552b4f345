"""Routing training through the methods that a user's subclass has replaced."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.compat import finite_differences
from hessianfree.compat.shown_arrays import ShownArrays, WithCurvature
from hessianfree.loss_funcs import LossFunction
from hessianfree.objective import Curvature, Objective
from hessianfree.objective.batch import BatchObjective
from hessianfree.objective.chunked import Chunked
from hessianfree.objective.contract import Piece
from hessianfree.objective.criterion import accepts_any_targets, read_loss
from hessianfree.objective.data import Dataset, Rollout, Rows, Source
from hessianfree.objective.forward import HostForward
from hessianfree.optimizers import Optimizer
from hessianfree.support.overrides import is_overridden
from hessianfree.training.learner import Learner

_OBJECTIVE_METHODS = "error", "calc_grad", "calc_G", "GPU_calc_G"


class HookedLearner(Learner):
    """The learner of a net. It takes the fast path wherever the net's methods are untouched."""

    net: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shown = ShownArrays()
        self._takes_activations = False  # stays on, so that the engine is not rebuilt per batch
        self._edited_loss: LossFunction | None = None

    def select(self, rows: Rows | Rollout) -> None:
        if is_overridden(self.net, "cache_minibatch"):
            self._shown = ShownArrays()
            self.net.cache_minibatch(*rows.data.as_given(), rows.indices)
        else:
            self.cache(rows)

    def cache(self, rows: Rows | Rollout) -> None:
        """Make `rows` the current batch, without asking the net."""
        self.require_own_batch()
        self._shown = ShownArrays()
        super().select(rows)

    def shown(self) -> ShownArrays:
        """The arrays of the current batch that users have in their hands."""
        self.require_own_batch()
        self.device_weights()
        self._shown.follow(self.weights.version)
        return self._shown

    def own_objective(self) -> BatchObjective | Chunked:
        if not self._shown.is_empty and self.shown().new_edits():
            self._take_up(self._shown.edits)
        return super().own_objective()

    def optimizer(self) -> Optimizer | None:
        return self.net._optimizer

    def has_replaced_methods(self) -> bool:
        return is_overridden(self.net, "cache_minibatch", "forward", *_OBJECTIVE_METHODS)

    def sees_data_as_given(self) -> bool:
        return not is_overridden(self.net, "cache_minibatch", "forward")

    def shows_loss(self, optimizer: Optimizer) -> bool:
        return self.net.debug or self._takes_activations or super().shows_loss(optimizer)

    def batch_loss(self) -> LossFunction:
        edited = self._shown.edits.get("d2_loss") is not None
        return self._edited_loss if edited and self._edited_loss else super().batch_loss()

    def forward_replacement(self) -> HostForward | None:
        replaced = self._takes_activations or is_overridden(self.net, "forward")
        return self._call_forward if replaced else None

    def objective(self) -> Objective:
        refuse_bypassed_overrides(self.net)
        if is_overridden(self.net, *_OBJECTIVE_METHODS):
            return HookedObjective(self)
        return super().objective()

    def scores(
        self,
        data: Source,
        measures: Sequence[LossFunction | None],
        precision: Precision = Precision.FULL,
    ) -> list[float]:
        own = super().scores
        if not is_overridden(self.net, "error"):
            return own(data, measures, precision)
        return [
            own(data, [measure])[0]
            if measure
            else _loss_from(self.net.error, self.weights.host(), *data.as_given())
            for measure in measures
        ]

    def inspect_batch(self) -> None:
        if self.net.debug:
            finite_differences.spot_check(self.net)

    def _call_forward(self, inputs: Any, weights: np.ndarray, differentiate: bool) -> Any:
        result = self.net.forward(inputs, weights, deriv=differentiate)
        if not differentiate:
            return result
        edits = (self._shown.edits.get(name) for name in ("activations", "d_activations"))
        return [own if edit is None else edit for own, edit in zip(result, edits, strict=True)]

    def _take_up(self, edits: dict[str, Any]) -> None:
        """Make the objective follow arrays of the batch that a user has edited."""
        self._takes_activations |= any(
            edits.get(name) is not None for name in ("activations", "d_activations")
        )
        if edits.get("d2_loss") is not None:
            self._edited_loss = WithCurvature(self.loss, edits["d2_loss"])
        old = None if self.rows is None else self.rows.examples
        inputs, targets = (edits.get(key, getattr(old, key, None)) for key in ("inputs", "targets"))
        if inputs is None:
            self.rows = None
            return
        data = self.format.labelled(inputs, targets, accepts_any_targets(self.loss))
        assert isinstance(data, Dataset)
        if old is not None and old.inputs.shape == data.inputs.shape and data.lengths is None:
            data.lengths = old.lengths
        self.rows = data.rows()  # a new object, so that everything is computed again

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shown": ShownArrays(), "_edited_loss": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "HookedLearner":
        twin = memo[id(self)] = object.__new__(HookedLearner)
        with self.lock.taken():
            vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
            twin.rows = self.rows and self.rows.detached()  # unlike a pickle, it keeps the batch
        return twin


class HookedObjective:
    """An `Objective` that calls the net's replaced methods, and the library's for the rest."""

    def __init__(self, learner: HookedLearner) -> None:
        self._learner = learner
        self._net = learner.net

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

    def add_up(self, array: Array) -> None:
        pass

    def part(self, count: int, seed: int) -> Objective:
        if count >= self.count:
            return self
        if self._overrides_product():
            raise ValueError("curvature_batch cannot be used with a net that replaces calc_G")
        return self._learner.own_objective().part(count, seed)

    def recording_key(self) -> None:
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


def warn_of_bypassed_overrides(net: Any) -> None:
    """Warn of a replaced helper that is never called. Such a net may be a stored one."""
    if problem := _bypassed_overrides(net):
        warnings.warn(problem, stacklevel=3)


def refuse_bypassed_overrides(net: Any) -> None:
    """Refuse to train a net as if a helper that its class replaces were not there."""
    if problem := _bypassed_overrides(net):
        raise TypeError(problem)


def _bypassed_overrides(net: Any) -> str | None:
    """The complaint, unless whatever would call a replaced helper is the user's own too."""
    sweeps = {
        "get_weights": ["forward", "calc_grad", "calc_G"],
        "J_dot": ["calc_grad", "calc_G"],
    }
    for helper, callers in sweeps.items():
        if is_overridden(net, helper) and not all(is_overridden(net, name) for name in callers):
            return (
                f"{type(net).__name__} replaces {helper}, which the net's own computations do not "
                f"call, so it cannot be trained: replace {', '.join(callers)} as well, or instead"
            )
    return None
