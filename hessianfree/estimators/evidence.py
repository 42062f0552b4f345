"""MacKay's evidence for a weight decay: how probable it makes the data.

The decay is a Gaussian prior on the weights. The posterior is taken to be Gaussian around the
trained weights, with the Gauss-Newton matrix as its curvature.
"""

import math
from typing import NamedTuple

import numpy as np

from hessianfree import nn
from hessianfree.curvature.spectrum import Spectrum
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.loss_funcs import SquaredError

_TINY = 1e-300
# G, or its twin in residual space, is formed if it has at most this many rows.
_EXACT_SIDE = 1000
# G is measured on at most this many rows, which have at most this many activations.
_MOST_ROWS, _MOST_VALUES = 5000, 2**24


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
    eigenvalues = measured_spectrum(net, table, np.random.default_rng(seed))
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


def measured_spectrum(net: FFNet, table: Table, rng: np.random.Generator) -> Spectrum:
    """The spectrum of the mean G on a table."""
    table = table.sample(min(_MOST_ROWS, max(1, _MOST_VALUES // sum(net.shape))), rng)
    if min(net.W.size, table.targets.size) <= _EXACT_SIDE and (found := exact_spectrum(net, table)):
        return found
    net.cache_minibatch(*table.for_net())
    return Spectrum.estimated(net._learner.own_objective(), None, 80)


def exact_spectrum(net: FFNet, table: Table) -> Spectrum | None:
    """From the matrix itself; None if the rows need chunks, and G is too large for that."""
    layers = [nn.Input(net.shape[0]), *map(nn.Dense, net.shape[1:], net.layers[1:])]
    # The rounding of a float32 matrix would swamp a weak decay.
    weights = net.W.astype(np.float64)
    twin = FFNet(
        layers, loss_type=net.loss, load_weights=weights, dtype=np.float64, use_gpu=net.use_gpu
    )
    return twin.gauss_newton(*table.for_net()).spectrum(_EXACT_SIDE)
