"""What keeps training on very small batches from blowing up.

A step that is best for a few rows, and which the model predicts well on them, can ruin the fit of
all the others. So only a share of it is taken, and the damping cannot fall below a floor.
"""

import math

from hessianfree.backend import Array
from hessianfree.optimizers.recipes.base import Task

#: A batch of this many rows, counting each step of a sequence, can speak for the others.
_ENOUGH_ROWS = 256
_MEMORY = 0.98


def share_of_step(task: Task) -> float:
    """The share of the best step to take; 1 unless the batch is very small."""
    enough = min(task.sizes.examples * task.sizes.steps, _ENOUGH_ROWS)
    return min(1.0, math.sqrt(task.objective.count * task.sizes.steps / enough))


class DampingFloor:
    """The least damping: `strength` times the typical gradient's norm, which bounds a typical step.

    It follows the gradients down, so a fit without noise is not held back.
    """

    def __init__(self, strength: float) -> None:
        self._strength = strength
        self._mean_square: float | None = None

    def after(self, task: Task, gradient: Array) -> float:
        """Take in an update's gradient, and return the floor for the next."""
        if (share := share_of_step(task)) == 1:
            return 0.0
        square = task.objective.backend.inner(gradient, gradient)
        if math.isfinite(square):
            earlier = square if self._mean_square is None else self._mean_square
            self._mean_square = _MEMORY * earlier + (1 - _MEMORY) * square
        return self._strength * (1 - share) * math.sqrt(self._mean_square or 0)
