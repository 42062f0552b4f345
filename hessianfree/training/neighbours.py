"""How much of the targets their nearest neighbours explain. That much at least is no noise."""

import math

import numpy as np

from hessianfree.training import tuning


def explained_share(inputs: np.ndarray, targets: np.ndarray) -> float:
    """A lower confidence bound on that share of the variance, for examples along the first axis.

    It is the squared correlation of each target with that of the nearest other input.
    """
    inputs, targets = (_centred(values) for values in (inputs, targets))
    inputs /= np.where((spread := inputs.std(axis=0)) > 0, spread, 1)
    squares = np.vecdot(inputs, inputs)
    distances = squares[:, None] + squares - 2 * inputs @ inputs.T
    distances[distances <= 1e-12 * squares.max()] = np.inf  # a repeated row is no neighbour
    others = targets[distances.argmin(axis=1)]
    norms = np.linalg.norm(targets) * np.linalg.norm(others)
    if len(targets) <= 3 or not norms or np.isinf(distances).all():
        return 0.0
    correlation = min(abs(np.vdot(targets, others)) / norms, 1 - 1e-12)
    doubt = tuning.SEARCH.neighbour_errors / math.sqrt(len(targets) - 3)  # of Fisher's z
    return math.tanh(max(math.atanh(correlation) - doubt, 0)) ** 2


def _centred(values: np.ndarray) -> np.ndarray:
    """As a matrix whose columns have a mean of 0, which is also what NaN becomes."""
    values = values.reshape(len(values), -1).astype(float)
    counts = np.maximum(np.count_nonzero(~np.isnan(values), axis=0), 1)
    return np.nan_to_num(values - np.nansum(values, axis=0) / counts)
