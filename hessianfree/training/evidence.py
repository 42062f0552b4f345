"""MacKay's evidence for a net and its weight decay: how probable they make the data.

The decay is a Gaussian prior on the standard weights. The posterior is taken to be Gaussian around
the current weights, with the Gauss-Newton matrix as its curvature. Logarithms are in nats.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hessianfree.curvature.spectrum import Spectrum
from hessianfree.training import tuning

_TINY = 1e-300
# A decay is suggested from these, so that rounding seldom changes the suggestion.
_STRENGTHS = np.logspace(-20, 3, 8 * 23 + 1).tolist()


class Observations(NamedTuple):
    """How much data there is."""

    examples: float
    #: The targets of all of them. A label counts as one, however many classes there are.
    values: float
    #: Whether they are labels under a cross-entropy, whose noise the net itself predicts.
    #: Otherwise the noise has whichever size is most probable.
    are_labels: bool


class Evidence(NamedTuple):
    """The terms of the log evidence at some weights. Losses are per example, in standard scale."""

    strength: float
    loss: float
    #: How far the loss lies above that of a perfect fit.
    deviance: float
    penalty: float
    #: Half the log-determinant: what it costs to specify the weights.
    complexity: float
    #: The effective number of parameters.
    determined: float
    #: The strength with the highest evidence at these weights, which is MacKay's re-estimate.
    suggestion: float

    @classmethod
    def of(
        cls,
        data: Observations,
        spectrum: Spectrum,
        loss: float,
        deviance: float,
        squared_norm: float,
        strength: float,
    ) -> "Evidence":
        """That of weights which were trained with this strength; for 0, with the `suggestion`."""

        def at(decay: float, suggestion: float = 0.0) -> "Evidence":
            complexity = spectrum.log_determinant(decay) / 2
            terms = loss, deviance, decay / 2 * squared_norm, complexity
            return cls(decay, *terms, spectrum.effective_parameters(decay), suggestion)

        strongest = at(_STRENGTHS[-1])
        best = max(_STRENGTHS, key=lambda decay: at(decay).gain_over(strongest, data))
        return at(strength or best, best)

    @staticmethod
    def settled(estimates: Iterable["Evidence"], data: Observations) -> "Evidence":
        """The first of some ever better estimates that adds little to the one before, or the last.

        A rough one understates what a close fit costs, and so would take noise for signal.
        """
        last = None
        for found in estimates:
            if last and abs(found.gain_over(last, data)) < tuning.SEARCH.settled * data.values:
                break
            last = found
        return found

    def gain_over(self, other: "Evidence", data: Observations) -> float:
        """The logarithm of how many times as probable it makes the data as the other does."""
        if data.are_labels:
            fit = data.examples * (other.loss + other.penalty - self.loss - self.penalty)
        else:
            closer = min(self, other, key=lambda each: each.loss)  # whose deviance is the surer
            own, others = (
                max(closer.deviance + (each.loss - closer.loss) + each.penalty, _TINY)
                for each in (self, other)
            )
            fit = data.values / 2 * (math.log(others) - math.log(own))
        return fit - self.complexity + other.complexity

    def nat(self, data: Observations) -> float:
        """The fall of the objective that gains one nat."""
        misfit = self.deviance + self.penalty
        return 1 / data.examples if data.are_labels else 2 * misfit / data.values
