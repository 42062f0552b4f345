"""Pointwise losses of a value `x` and a target `t`. ``cuda_src/penalty.cu`` is their twin.

Each has a value, a derivative, and the curvature that the Gauss-Newton matrix uses.
"""

import numpy as np

from hessianfree.backend import Penalty
from hessianfree.backend.activations import softplus
from hessianfree.backend.rowwise import probability_floor
from hessianfree.nonlinearities.stateless import logistic


def off_zero(probability: np.ndarray) -> np.ndarray:
    """Keep a probability far enough from 0 to take its logarithm or divide by its square."""
    return np.maximum(probability, probability_floor(np.result_type(probability, np.float32)))


SQUARED = Penalty(
    "SQUARED",
    value=lambda x, t: np.square(x - t) / 2,
    derivative=lambda x, t: x - t,
    curvature=lambda x, t: np.ones_like(x),
)

ABSOLUTE = Penalty(
    "ABSOLUTE",
    value=lambda x, t: np.abs(x - t),
    derivative=lambda x, t: np.where(x > t, 1, -1).astype(x.dtype),
    curvature=lambda x, t: np.zeros_like(x),
)

NEGATIVE_LOG = Penalty(
    "NEGATIVE_LOG",
    value=lambda x, t: -t * np.log(off_zero(x)),
    derivative=lambda x, t: -t / off_zero(x),
    curvature=lambda x, t: t / np.square(off_zero(x)),
)

BERNOULLI = Penalty(
    "BERNOULLI",
    value=lambda x, t: NEGATIVE_LOG.value(x, t) + NEGATIVE_LOG.value(1 - x, 1 - t),
    derivative=lambda x, t: NEGATIVE_LOG.derivative(x, t) - NEGATIVE_LOG.derivative(1 - x, 1 - t),
    curvature=lambda x, t: NEGATIVE_LOG.curvature(x, t) + NEGATIVE_LOG.curvature(1 - x, 1 - t),
)

#: NEGATIVE_LOG of ``exp(x)``. Its curvature takes the sum of the row's targets as `t`. Seen through
#: a log-softmax, that is the exact curvature in the logits.
LIKELIHOOD = Penalty(
    "LIKELIHOOD",
    value=lambda x, t: -t * x,
    derivative=lambda x, t: -t * np.ones_like(x),
    curvature=lambda x, t: np.exp(x) * t * (t > 0),
)

#: NEGATIVE_LOG of ``logistic(x)``, with the Gauss-Newton curvature that it has through the output.
NEGATIVE_LOG_OF_LOGIT = Penalty(
    "NEGATIVE_LOG_OF_LOGIT",
    value=lambda x, t: t * softplus(-x),
    derivative=lambda x, t: -t * logistic(-x),
    curvature=lambda x, t: t * np.square(logistic(-x)),
)

#: BERNOULLI of ``logistic(x)``, with its exact curvature in `x`.
BERNOULLI_OF_LOGIT = Penalty(
    "BERNOULLI_OF_LOGIT",
    value=lambda x, t: (np.maximum(x, 0) - t * x) + softplus(-np.abs(x)),
    derivative=lambda x, t: (1 - t) * logistic(x) - t * logistic(-x),
    curvature=lambda x, t: logistic(x) * logistic(-x),
)
