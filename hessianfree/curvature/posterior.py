"""What a net keeps of the Laplace approximation to its posterior."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from hessianfree.curvature.covariance import (
    Covariance,
    DenseCovariance,
    KroneckerCovariance,
    KroneckerLayer,
)
from hessianfree.curvature.noise import NoiseTrend
from hessianfree.nn.model import Model
from hessianfree.support import validation


@dataclass(frozen=True, eq=False)
class Posterior:
    """A Gaussian around a net's weights. It holds sums over the examples, and none of them.

    Attributes
    ----------
    noise_std : ndarray or None
        The standard deviation of each target's noise, in its own units. None for a classifier.
    effective_parameters : float
        How many weights the data determine, and not the decay.
    weight_decay : float
        That which stands for the prior.
    """

    noise_std: np.ndarray | None
    effective_parameters: float
    weight_decay: float
    #: For noise of size 1; and for each target, what its own noise multiplies the variances by.
    covariance: Covariance = field(repr=False)
    dispersion: np.ndarray = field(repr=False)
    #: How the noise around a prediction differs from `noise_std`.
    noise_trend: NoiseTrend = field(repr=False)
    #: For a classifier, as `moderation.logit_gain` gives it.
    logit_gain: float = field(repr=False)
    #: Of the weights that it is around.
    checksum: int = field(repr=False)

    @property
    def method(self) -> str:
        """Either "exact" or "kfac"."""
        return "exact" if isinstance(self.covariance, DenseCovariance) else "kfac"

    def state(self) -> dict[str, Any]:
        """As plain data."""
        form, state = self.covariance, vars(self) | {"noise_trend": np.array(self.noise_trend)}
        if isinstance(form, DenseCovariance):
            return state | {"covariance": {"triangle": form.triangle}}
        return state | {"covariance": {"layers": [layer._asdict() for layer in form.layers]}}

    @classmethod
    def from_state(cls, state: dict[str, Any], model: Model) -> Self:
        """The inverse of `state`, which refuses what does not fit the model."""
        size, stored, noise = model.size, state["covariance"], state["noise_std"]
        covariance: Covariance
        if "triangle" in stored:
            covariance = DenseCovariance(size, _array(stored["triangle"], size * (size + 1) // 2))
        else:
            covariance = KroneckerCovariance(size, [_layer(x, size) for x in stored["layers"]])
        targets = model.shapes[-1].width
        return cls(
            None if noise is None else _array(noise, targets),
            float(state["effective_parameters"]),
            float(state["weight_decay"]),
            covariance,
            _array(state["dispersion"], targets),
            NoiseTrend(*_array(state["noise_trend"], len(NoiseTrend._fields), targets)),
            float(_array(state["logit_gain"])),
            int(state["checksum"]),
        )


def _array(values: Any, *shape: int) -> np.ndarray:
    array = np.array(values, np.float64)  # a copy, since joblib may have mapped it from a file
    if array.shape != shape:
        raise ValueError(f"an array of its posterior has shape {array.shape}, not {shape}")
    validation.require_finite("its posterior", array)
    return array


def _layer(stored: dict[str, Any], size: int) -> KroneckerLayer:
    inputs, gradients = np.shape(stored["inputs"]), np.shape(stored["gradients"])
    layer = KroneckerLayer(
        np.array(stored["bounds"], np.int64).reshape(-1, 8),
        _array(stored["inputs"], *inputs),
        _array(stored["gradients"], *gradients),
        _array(stored["variances"], inputs[0], gradients[0]),
        _array(stored["shifts"], inputs[0]),
    )
    for block, span, units in layer.parts:
        fits = layer.variances[span, units].shape == (block.height, block.cols)
        if not fits or not 0 <= block.start <= block.stop <= size:
            raise ValueError("a layer of its posterior does not fit its weights")
    return layer
