"""The built-in nonlinearities of single units, for NumPy's arrays and for compiled loops alike.

``cuda_src/activations.cuh`` is their twin.
"""

import numpy as np

from hessianfree.backend.compiled import helper
from hessianfree.backend.vectors import Array

#: The names of those that `value` knows, in the order of its `kind`.
KINDS = "LINEAR", "TANH", "LOGISTIC", "RELU", "GAUSSIAN", "SOFT_LIF"
#: From so many sigma below 0, a soft LIF neuron is silent.
SILENT = -34.0


@helper
def value(kind: int, x: float, constants: np.ndarray) -> float:
    """One of `KINDS`, of one number."""
    if kind == 0:
        return x
    if kind == 1:
        return np.tanh(x)
    if kind == 2:
        return logistic(x)
    if kind == 3:
        return relu(x, constants[0])
    if kind == 4:
        return gaussian(x)
    return soft_lif(x, constants[0], constants[1], constants[2], constants[3])


@helper
def logistic(x: Array) -> Array:
    """``1 / (1 + exp(-x))``. The overflow far below 0 is harmless."""
    return 1 / (1 + np.exp(np.negative(x)))


@helper
def softplus(x: Array) -> Array:
    """``log(1 + exp(x))``, without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@helper
def relu(x: Array, most: Array) -> Array:
    """`x`, clipped to the range from 0 to `most`."""
    return np.minimum(np.maximum(x, 0), most)


@helper
def gaussian(x: Array) -> Array:
    """``exp(-x²)``."""
    return np.exp(-np.square(x))


@helper
def soft_lif(x: Array, sigma: float, tau_rc: float, tau_ref: float, amp: float) -> Array:
    """The firing rate of a leaky integrate-and-fire neuron with a smoothed threshold."""
    scaled, _, period = soft_lif_dynamics(x, sigma, tau_rc, tau_ref)
    return (scaled > SILENT) * (amp / period)


@helper
def soft_lif_dynamics(x: Array, sigma: float, tau_rc: float, tau_ref: float) -> tuple[Array, ...]:
    """The input in units of sigma, the current, and the time between spikes."""
    scaled = np.maximum(np.divide(x, sigma), SILENT)
    current = sigma * softplus(scaled)
    return scaled, current, tau_ref + tau_rc * np.log1p(1 / current)
