"""Noticing recurrent weights whose dynamics explode from the start."""

import warnings

import numpy as np

from hessianfree.nn.activation import memoryless_part
from hessianfree.nn.dense import Recurrent
from hessianfree.nn.model import Model
from hessianfree.nonlinearities.base import formula_of

# A little growth is usual in good starting points, and the nonlinearity tames it.
_TOLERATED_GROWTH = 1.6
_POWERS = 40


def warn_if_exploding(model: Model, weights: np.ndarray) -> None:
    """Warn once if a small disturbance of any recurrent layer at rest would grow fast."""
    for layer, _ in model.loops:
        formula = formula_of(memoryless_part(model.layers[layer].activation))
        if formula is None or not isinstance(model.layers[layer], Recurrent):  # gates tame theirs
            continue
        at_rest = np.zeros(1)
        slope = abs(float(formula.derivative(at_rest, formula.value(at_rest))[0]))
        matrices = (block.matrix(weights) for block in model.parts[layer, layer])
        growth = slope * max(map(_spectral_radius, matrices))
        if growth > _TOLERATED_GROWTH:
            warnings.warn(
                f"the starting dynamics of layer {layer} explode: a disturbance grows about "
                f"{growth:.1f} times per step, so the net may not learn. Leave out "
                "W_rec_params, or lower its coeff",
                stacklevel=5,
            )
            return


def _spectral_radius(matrix: np.ndarray) -> float:
    """An estimate from repeated products, which is far quicker than the eigenvalues."""
    vector, log_growth = np.cos(np.arange(len(matrix))), 0.0
    vector /= np.linalg.norm(vector)
    for _ in range(_POWERS):
        vector = vector @ matrix
        if not (length := np.linalg.norm(vector)):
            return 0.0
        vector /= length
        log_growth += np.log(length)
    return float(np.exp(log_growth / _POWERS))
