"""A PyTorch problem in the form that the Gauss-Newton stepper takes."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hessianfree.backend import Precision
from hessianfree.objective import Curvature
from hessianfree.pytorch import tuning
from hessianfree.pytorch.backend import TorchBackend
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.calls.problem import WholeProblem
from hessianfree.pytorch.derivatives.capture import Capture
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.solves import scaling


class TorchObjective:
    """A `VectorObjective` whose weights are the step, measured in `units`.

    The stepper damps all weights alike, so the units are what scales the damping.

    Attributes
    ----------
    loss_gradient, trial_loss_gradient : Tensor
        By the outputs, at the start and at the last trial. That is None if its outputs were others.
    box : Box or None
        That of the step. A step that leaves it is cut off there.
    trial_has_moved : bool
        Whether the last trial was long enough to change a weight.
    is_at_minimum : bool
        Set by a strategy which has found that only rounding is left to gain.
    """

    def __init__(
        self,
        backend: TorchBackend,
        problem: WholeProblem,
        linear: WholeLinearization,
        units: Tensor,
        capture: Capture | None,
        bounds: Box | None,
    ) -> None:
        self.backend, self._capture, self._bounds = backend, capture, bounds
        self.box = bounds and bounds.for_steps(problem.weights, units)
        self.weights = torch.zeros_like(problem.weights)
        self.count = problem.count
        self._problem, self._linear, self._units = problem, linear, units
        self.loss_gradient = linear.loss_gradient
        self._gradient = units * linear.gradient
        self.trial_loss_gradient: Tensor | None = None
        self.trial_has_moved = self.is_at_minimum = False

    def parameters_at(self, weights: Tensor) -> Tensor:
        """The values that the parameters have after a step."""
        step = weights.to(self._units.dtype)
        values = torch.addcmul(self._problem.weights, self._units, step)
        if not (self.box and self._bounds):
            return values
        # Rounding must not leave a weight just beyond its bound, or just short of it.
        values = self._bounds.low.where(step <= self.box.low, self._bounds.clip(values))
        return self._bounds.high.where(step >= self.box.high, values)

    def leaps(self, step: Tensor) -> Tensor | None:
        """Which weights a step takes far beyond their size, if any do and there are no layers."""
        if scaling.has_layers(self._problem):
            return None
        sizes = self._problem.weights.abs()
        found = (self.parameters_at(step).abs() > tuning.STEP.leap * sizes) & (sizes > 0)
        return found if found.any() else None

    def is_within_rounding(self, step: Tensor) -> bool:
        """Whether a step moves no output by much more than a rounding of the weights does."""
        weights, change = self._problem.weights, self._units * step
        is_short = change.norm() <= torch.finfo(weights.dtype).eps ** 0.5 * weights.norm()
        return bool(is_short) and not self._linear.stands_out(change.to(weights))

    @cached_property
    def relative_loss(self) -> float:
        """The loss, over the square of what the weights do to the outputs. It has no unit."""
        size = (self._problem.weights.double() / self._units).nan_to_num(0, 0, 0).norm().item()
        return self.value() / size / size if size else 1.0

    def value(self) -> float:
        return self._problem.loss

    def value_at(self, weights: Tensor) -> float:
        self.trial_loss_gradient = None
        parameters = self.parameters_at(weights)
        change = parameters.dist(self._problem.weights, math.inf).item()
        self.trial_has_moved = change != 0
        if not 0 < change < math.inf:
            return math.inf if change else self.value()
        if self._capture:
            value, self.trial_loss_gradient = self._capture.evaluate(parameters)
        else:
            value, self.trial_loss_gradient = self._linear.trial(parameters)
        return value if math.isfinite(value) else math.inf

    def write_value(self, out: np.ndarray, weights: Tensor | None = None) -> None:
        out[0] = self.value() if weights is None else self.value_at(weights)

    def gradient(self) -> Tensor:
        return self._gradient.to(self._units.dtype)

    def gradient_after_trial(self) -> Tensor | None:
        if self.trial_loss_gradient is None:
            return None
        return self.pulled_back(self.trial_loss_gradient).to(self._units.dtype)

    def pulled_back(self, loss_gradient: Tensor) -> Tensor:
        """A gradient by the outputs as one by the step, with all the digits that J has."""
        if loss_gradient is self.loss_gradient:
            return self._gradient
        return self._units * self._linear.vjp(loss_gradient)

    def curvature(self, precision: Precision) -> Curvature:
        return Curvature(self._multiply, recordable=False, on_plane=self._on_plane)

    def replay_key(self) -> None:
        return None

    def _multiply(self, v: Tensor, out: Tensor) -> None:
        out.copy_(self._units * self._linear.product(self._units * v))

    def _on_plane(self, u: Tensor, v: Tensor, out: np.ndarray) -> None:
        def along(part: Linearization) -> Tensor:
            ju, jv = (part.jacobian.jvp(self._units * x).double() for x in (u, v))
            hu, hv = part.hessian_times(ju), part.hessian_times(jv)
            return torch.stack([ju @ hu, ju @ hv, jv @ hv])

        out[:] = self._linear.sum(along).tolist()
