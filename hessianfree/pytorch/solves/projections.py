"""Noticing that a user's own code moves the weights back after each step.

A projection after a Newton step ends at a wrong point, because the other weights have counted on
a move that is then undone. So a clamp is taken for a bound, and any other projection is refused
once it has brought the steps to a halt.
"""

import math

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.bounds import Box


class Projections:
    """Compares the weights that a step finds with those that the last one found and left."""

    def __init__(self) -> None:
        self._found = self._left = torch.empty(0)
        self._has_gained, self._undone = False, 0

    def clamps(self, weights: Tensor) -> Box | None:
        """The bounds at which weights have been put back to where they were, if any have."""
        found, left, tuned = self._found, self._left, tuning.STEP
        is_alike = left.shape == weights.shape and left.device == weights.device
        if not is_alike or torch.equal(weights, left):
            self._undone = 0
            return None
        is_undone = weights.dist(found) < tuned.undone_share * left.dist(found)
        self._undone = self._undone + 1 if is_undone and self._has_gained else 0
        is_back = (weights == found) & (weights != left)
        if self._undone >= tuned.undone_steps and not is_back.any():
            self._undone = 0
            raise ValueError(
                "the parameters are moved back after each step, so they rest at a point that is no "
                "minimum: give bounds=, or compute the constrained values inside the closure"
            )
        # A step that is taken back whole has most likely just been turned down.
        is_turned_down = torch.equal(weights, found) and 0 < self._undone < tuned.undone_steps
        if is_turned_down or not is_back.any():
            return None
        return Box(
            weights.where(is_back & (left < weights), -math.inf),
            weights.where(is_back & (left > weights), math.inf),
        )

    def leave(self, found: Tensor, left: Tensor, clamps: Box | None, has_gained: bool) -> Tensor:
        """Take note of a step, and return the weights that it is to end at.

        Those on a clamp go a rounding beyond it, so the next step sees whether it is still there.
        """
        if clamps:
            left = left.where(left != clamps.low, left.nextafter(left - math.inf))
            left = left.where(left != clamps.high, left.nextafter(left + math.inf))
        self._found, self._left, self._has_gained = found, left, has_gained
        return left
