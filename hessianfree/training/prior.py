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
        inputs = Units.standard(first.width)
        coordinates = Coordinates(model, inputs, np.ones(last.width), 1, True, free)
        if self.strength and not self.is_standard:
            return coordinates
        feed = Feed(learner, data)
        optimizer = learner.optimizer() if self.is_standard else None
        scaled = Scaling(learner, feed, Survey(learner, feed)).of_epoch(optimizer or HessianFree())
        if scaled.coordinates is None:
            return coordinates
        standard = copy.copy(scaled.coordinates)
        standard.is_loss_scaled = True
        return standard
