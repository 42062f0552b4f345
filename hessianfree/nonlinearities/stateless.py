"""The built-in nonlinearities that have no memory."""

from typing import Any

import numpy as np

from hessianfree.backend import activations, rowwise
from hessianfree.nonlinearities.base import Nonlinearity, Pointwise
from hessianfree.support import validation
from hessianfree.support.overrides import built_in


def logistic(x: np.ndarray) -> np.ndarray:
    """``1 / (1 + exp(-x))``."""
    with np.errstate(over="ignore"):
        return activations.logistic(x)


@built_in
class Linear(Pointwise):
    """The identity."""

    _kernel = "LINEAR"

    def activation(self, x: np.ndarray) -> np.ndarray:
        return x

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return np.ones_like(x)


@built_in
class Tanh(Pointwise):
    """The hyperbolic tangent."""

    _kernel = "TANH"

    def activation(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return 1 - a * a


@built_in
class Logistic(Pointwise):
    """The logistic sigmoid, ``1 / (1 + exp(-x))``."""

    _kernel = "LOGISTIC"

    def activation(self, x: np.ndarray) -> np.ndarray:
        return logistic(x)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return a * (1 - a)


@built_in
class ReLU(Pointwise):
    """The identity, clipped to the range from 0 to `max`. Its slope is 1 at both ends.

    Parameters
    ----------
    max : float, array_like or None
        The largest output, of all units or of each.
    """

    _kernel = "RELU"
    _constants = ("max",)

    def __init__(self, max: Any = 1e10) -> None:
        super().__init__()
        self.max = np.inf if max is None else max
        if not (validation.real_array("max", self.max, np.float64) > 0).all():
            raise ValueError(f"max must be above 0, not {max!r}")

    def activation(self, x: np.ndarray) -> np.ndarray:
        return activations.relu(x, self.max)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return np.equal(x, a)


@built_in
class Gaussian(Pointwise):
    """The bell curve ``exp(-x²)``."""

    _kernel = "GAUSSIAN"

    def activation(self, x: np.ndarray) -> np.ndarray:
        return activations.gaussian(x)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return -2 * (x * a)


@built_in
class SoftLIF(Pointwise):
    """The firing rate of a leaky integrate-and-fire neuron with a smoothed threshold.

    With the current ``j = sigma * softplus(x / sigma)``, the output is
    ``amp / (tau_ref + tau_rc * log(1 + 1 / j))``. From 34 sigma below 0, the neuron is silent.

    Parameters
    ----------
    sigma : float
        The width of the smoothing.
    tau_rc, tau_ref : float
        The membrane's time constant and the refractory period.
    amp : float
        The scale of the output.
    """

    _kernel = "SOFT_LIF"
    _constants = ("sigma", "tau_rc", "tau_ref", "amp")

    def __init__(
        self, sigma: float = 1, tau_rc: float = 0.02, tau_ref: float = 0.002, amp: float = 0.01
    ) -> None:
        super().__init__()
        self.sigma = validation.positive("sigma", sigma)
        self.tau_rc = validation.positive("tau_rc", tau_rc)
        self.tau_ref = validation.non_negative("tau_ref", tau_ref)
        self.amp = validation.number("amp", amp)

    def activation(self, x: np.ndarray) -> np.ndarray:
        return activations.soft_lif(x, self.sigma, self.tau_rc, self.tau_ref, self.amp)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        constants = self.sigma, self.tau_rc, self.tau_ref
        scaled, current, period = activations.soft_lif_dynamics(x, *constants)
        return a * self.tau_rc / period * (logistic(scaled) / current) / (1 + current)


@built_in
class Softmax(Nonlinearity):
    """Turns each row into probabilities.

    They are at least about 1e-15 in float32, or 1e-123 in float64, so their logarithms are finite.
    """

    def activation(self, x: np.ndarray) -> np.ndarray:
        return rowwise.softmax(np.asarray(x))

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return rowwise.softmax_jacobian(a)


@built_in
class LogSoftmax(Nonlinearity):
    """Turns each row into the logarithms of probabilities. Its loss is `NegativeLogLikelihood`."""

    def activation(self, x: np.ndarray) -> np.ndarray:
        return rowwise.log_softmax(np.asarray(x))

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return rowwise.log_softmax_jacobian(a)


_BY_NAME: dict[str, type[Nonlinearity]] = {
    kind.__name__.lower(): kind
    for kind in (Gaussian, Linear, Logistic, LogSoftmax, ReLU, SoftLIF, Softmax, Tanh)
} | {"sigmoid": Logistic, "log_softmax": LogSoftmax}


def as_nonlinearity(spec: Nonlinearity | type[Nonlinearity] | str) -> Nonlinearity:
    """Return the nonlinearity that an instance, a class or a name in any letter case stands for."""
    if isinstance(spec, str):
        if spec.lower() not in _BY_NAME:
            raise ValueError(f"unknown nonlinearity {spec!r}; the names are {', '.join(_BY_NAME)}")
        return _BY_NAME[spec.lower()]()
    if isinstance(spec, type) and issubclass(spec, Nonlinearity):
        return spec()
    if not isinstance(spec, Nonlinearity):
        raise TypeError(f"a nonlinearity must be a Nonlinearity or the name of one, not {spec!r}")
    return spec
