"""The Gaussian prior that a weight decay stands for."""

import copy
from typing import NamedTuple, Self

import numpy as np

from hessianfree.loss_funcs import (
    BinaryCrossEntropy,
    CrossEntropy,
    NegativeLogLikelihood,
    SquaredError,
)
from hessianfree.loss_funcs.pairing import member
from hessianfree.nn.coordinates import Coordinates, Units
from hessianfree.objective.data import Dataset
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.base import stepper_of
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.scaling import Scaling
from hessianfree.training.survey import Survey

CROSS_ENTROPIES = CrossEntropy, BinaryCrossEntropy, NegativeLogLikelihood


class Prior(NamedTuple):
    """A weight decay, beside the mean loss. A `strength` of 0 leaves it to the evidence."""

    strength: float
    #: Whether it acts on the standard weights, as the automatic decay does, or on ``W``.
    is_standard: bool = False
    #: For each input, a factor on the decay of the weights that read it.
    input_factors: np.ndarray | None = None

    @classmethod
    def of_training(cls, learner: Learner) -> Self:
        """That of the net's optimizer. A decay beside another loss says nothing of a likelihood."""
        stepper = stepper_of(learner.optimizer())
        if not member(learner.loss, SquaredError, *CROSS_ENTROPIES):
            return cls(0.0)
        if automatic := stepper.automatic_decay():
            return cls(automatic.state.shown, is_standard=True)
        return cls(stepper.traits().weight_decay)

    def coordinates(self, learner: Learner, data: Dataset, free: np.ndarray) -> Coordinates:
        """Those in which it is the same for all weights."""
        model, (first, *_, last) = learner.model, learner.model.shapes
        factors = np.ones(first.width) if self.input_factors is None else self.input_factors
        by_input = Units(np.zeros(first.width), np.sqrt(factors))
        coordinates = Coordinates(model, by_input, np.ones(last.width), 1, True, free)
        if self.strength and not self.is_standard:
            return coordinates
        feed = Feed(learner, data)
        optimizer = learner.optimizer() if self.is_standard else None
        scaled = Scaling(learner, feed, Survey(learner, feed)).of_epoch(optimizer or HessianFree())
        if scaled.coordinates is None:
            return coordinates
        standard = copy.copy(scaled.coordinates)
        standard.is_loss_scaled, standard.sources = True, dict(standard.sources)
        for block, (shift, scale) in coordinates.sources.items():
            units = standard.sources.get(block, Units(shift, np.ones_like(scale)))
            standard.sources[block] = units._replace(scale=units.scale * scale)
        return standard
