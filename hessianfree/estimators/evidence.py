"""MacKay's evidence for a weight decay: how probable it makes the data.

The decay is a Gaussian prior on the weights. The posterior is taken to be Gaussian around the
trained weights, with the Gauss-Newton matrix as its curvature.
"""

import math
from typing import NamedTuple

import numpy as np

from hessianfree.estimators import spectrum
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import SquaredError

_TINY = 1e-300


class Verdict(NamedTuple):
    """What the data say of a net that was trained with some ``alpha``."""

    #: A log probability, up to a constant.
    score: float
    #: The ``alpha`` to try next, if there is an opinion.
    suggestion: float = math.inf


def weigh(net: FFNet, table: Table, alpha: float, seed: int) -> Verdict:
    """The log evidence, and MacKay's re-estimate of `alpha`.

    With the same `seed`, estimates err alike, which leaves their differences accurate.
    """
    loss, decay = float(net.error(None, *table.for_net())), alpha / table.total
    squared_norm = float(net.W @ net.W)
    eigenvalues = spectrum.measure(net, table, np.random.default_rng(seed))
    determined = eigenvalues.effective_parameters(decay)
    fit = log_likelihood(net, table, loss + decay / 2 * squared_norm)
    noise = 1.0
    if isinstance(net.loss, SquaredError):
        noise = 2 * loss * table.total / max(table.total * net.shape[-1] - determined, 1)
    return Verdict(
        fit - eigenvalues.log_determinant(decay) / 2,
        noise * determined / max(squared_norm, _TINY),
    )


def log_likelihood(net: FFNet, table: Table, loss: float) -> float:
    """That of a table with this mean loss. Squared errors get their most probable variance."""
    if isinstance(net.loss, SquaredError):
        return -table.total * net.shape[-1] / 2 * math.log(max(loss, _TINY))
    return -table.total * loss
