"""A PyTorch problem in the form that the Gauss-Newton stepper takes."""

import math

import numpy as np
import torch
from torch import Tensor

from hessianfree.backend import Precision
from hessianfree.objective import Curvature
from hessianfree.pytorch.backend import TorchBackend
from hessianfree.pytorch.linearization import Linearization
from hessianfree.pytorch.problem import Evaluation, Problem


class TorchObjective:
    """A `VectorObjective` whose weights are the step, measured in `units`.

    The stepper damps all weights alike, so the units are what scales the damping.
    """

    def __init__(
        self, backend: TorchBackend, problem: Problem, linear: Linearization, units: Tensor
    ) -> None:
        self.backend = backend
        self.weights = torch.zeros_like(problem.weights)
        self.count = problem.count
        self._problem, self._linear, self._units = problem, linear, units
        self._value = problem.start.loss.item()
        self._gradient = units * linear.gradient
        self._trial_gradient: Tensor | None = None

    def parameters_at(self, weights: Tensor) -> Tensor:
        """The values that the parameters have after a step."""
        return torch.addcmul(self._problem.weights, self._units, weights)

    def value(self) -> float:
        return self._value

    def value_at(self, weights: Tensor) -> float:
        self._trial_gradient = None
        parameters = self.parameters_at(weights)
        if not parameters.isfinite().all():
            return math.inf
        value = self._problem.evaluate(parameters, self._read)
        return value if math.isfinite(value) else math.inf

    def write_value(self, out: np.ndarray, weights: Tensor | None = None) -> None:
        out[0] = self.value() if weights is None else self.value_at(weights)

    def gradient(self) -> Tensor:
        return self._gradient

    def gradient_after_trial(self) -> Tensor | None:
        if self._trial_gradient is None:
            return None
        return (self._units * self._linear.vjp(self._trial_gradient)).to(self._units.dtype)

    def curvature(self, precision: Precision) -> Curvature:
        return Curvature(self._multiply, recordable=False, on_plane=self._on_plane)

    def replay_key(self) -> None:
        return None

    def _read(self, trial: Evaluation) -> float:
        if trial.shapes == self._problem.start.shapes:  # a mask may select other outputs there
            self._trial_gradient = trial.loss_gradient(self._problem.direct, self.weights, False)
        return trial.loss.item()

    def _multiply(self, v: Tensor, out: Tensor) -> None:
        out.copy_(self._units * self._linear.product(self._units * v))

    def _on_plane(self, u: Tensor, v: Tensor, out: np.ndarray) -> None:
        ju, jv = (self._linear.jvp(self._units * x).double() for x in (u, v))
        hu, hv = self._linear.hessian_times(ju), self._linear.hessian_times(jv)
        out[:] = torch.stack([ju @ hu, ju @ hv, jv @ hv]).tolist()
