"""A decay for each input: automatic relevance determination (MacKay 1994).

An input with the decay ``alpha / relevance²`` is the same as that input times its relevance, under
the decay `alpha` of all other weights. So a net needs only one decay.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hessianfree.curvature.effective import EffectiveParameters
from hessianfree.nn.parameters import Block


@dataclass(frozen=True)
class RelevanceTuning:
    """When and how the decays are re-estimated."""

    # Fewer rows cannot tell inputs apart. With more, useless inputs cost little. The Gram matrix
    # has at most so many rows, and takes at most so many multiplications.
    rows: tuple[int, int] = 32, 50_000
    largest_side: int = 2048
    most_work: float = 2.5e10
    # A weak decay and a head start let the net find a signal that has no trend. The first estimate
    # would take it for noise.
    first_alpha: float = 0.03
    head_start: int = 8
    # An estimate costs about two updates, and moves a decay by at most this factor.
    period: int = 3
    stride: float = 5
    # The test error is lowest near so many times MacKay's re-estimate, which itself ends in a net
    # that fits the noise wherever weights outnumber rows.
    over_estimate: float = 2.5
    over_estimate_for_labels: float = 2
    # A regression's later weights get this much more again. Large ones behind small first weights
    # make the net a polynomial, which extrapolates wildly.
    later_factor: float = 1.6
    # Decays that were fitted to the rows make a regression too sure. Its intervals cover what they
    # should with this share of them as the prior.
    prior_share: float = 0.2
    # An input's decay is drawn to the typical one, as if by so many more effective parameters. It
    # has half a say in what is typical with so many of its own.
    pooling: float = 0.5
    half_say: float = 2
    least_relevance: float = 1e-4
    # On other rows, an input starts with at least this share of the highest relevance.
    revival: float = 0.1
    # The decays have settled when so many estimates raise the evidence by less than `tol` for each
    # target, of which there count to be at least so many.
    patience: int = 2
    least_values: int = 1000
    # Exact updates pay where the noise is below this share of the variance. Elsewhere K-FAC's cost
    # less, and fit less of the noise.
    precise: float = 0.01
    neighbour_rows: int = 512


RELEVANCE = RelevanceTuning()
_TINY = 1e-100


class Decays(NamedTuple):
    """Those of a net on standardised inputs, beside the sum of the rows' losses."""

    alpha: float
    relevance: np.ndarray

    @classmethod
    def first(cls, inputs: int) -> Self:
        """Those that a new net starts with."""
        return cls(RELEVANCE.first_alpha, np.ones(inputs))

    @property
    def of_prior(self) -> float:
        """The `alpha` for a regression's error bars."""
        return self.alpha * (RELEVANCE.prior_share if (self.relevance != 1).any() else 1)

    def revived(self) -> Self:
        """Those to start with on other rows, which may have more noise, or use other inputs."""
        least = RELEVANCE.revival * self.relevance.max()
        return type(self)(max(self.alpha, RELEVANCE.first_alpha), self.relevance.clip(least))

    def weakened(self) -> Self:
        """Those for a net that is known to miss something."""
        return self._replace(alpha=max(self.alpha / RELEVANCE.stride, _TINY))

    def reestimated(
        self,
        weights: np.ndarray,
        first: Block,
        effective: EffectiveParameters,
        noise: float,
        later_factor: float = 1,
    ) -> Self:
        """A step towards ``noise * effective parameters / |weights|²``, for each group of weights.

        The `weights` are for inputs that have been multiplied by their relevance.
        """
        tuned, counts = RELEVANCE, effective.by_input.clip(_TINY)
        squares = np.square(first.matrix(weights), dtype=float).sum(axis=1)
        # One more weight of size 1 keeps this finite where a bias of 0 is all that there is.
        others = (effective.total - counts.sum() + 1) / (weights @ weights - squares.sum() + 1)
        alpha = float(_towards(self.alpha, later_factor * noise * others))

        logs = np.log(counts / (squares * self.relevance**2).clip(_TINY))
        typical = np.average(logs, weights=counts / (counts + tuned.half_say))
        pooled = (counts * logs + tuned.pooling * typical) / (counts + tuned.pooling)
        decays = _towards(self.alpha / self.relevance**2, noise * np.exp(pooled))
        bounds = tuned.least_relevance, 1 / tuned.least_relevance
        is_used = squares > 0  # a constant input never is
        return type(self)(alpha, (np.sqrt(alpha / decays) * is_used).clip(*bounds))


def for_scaled_inputs(weights: np.ndarray, first: Block, factors: np.ndarray) -> np.ndarray:
    """The weights that give the same outputs once the inputs have been multiplied by `factors`."""
    weights = weights.copy()
    first.matrix(weights)[...] /= factors[:, None]
    return weights


def _towards(now: float | np.ndarray, goal: float | np.ndarray) -> np.ndarray:
    return np.clip(goal, now / RELEVANCE.stride, now * RELEVANCE.stride).clip(_TINY)
