"""What protects the weights where a lower loss on the batch does not mean a better net.

That is so at the start, when a long step can saturate units for good, and on a very small batch,
whose best step can ruin the fit of all the other rows.
"""

import math
from dataclasses import dataclass

from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.recipes import Outcome, Recipe, ShortSolves, Task
from hessianfree.optimizers.step_control import GOOD_RATIO, bounded

# Less damping than this at the start is as good as none. Plain CG keeps more of what 0.4.0 did.
_UNDAMPED, _PLAIN_UNDAMPED = 1e-5, 1e-9
# The first step is made again with so much more damping, at most so many times.
_FIRST_RISE, _FIRST_TRIES = 10, 12

#: So many examples with a target can speak for the others.
_ENOUGH_EXAMPLES = 256
# On fewer, the damping is at least this many times the typical gradient's norm, which bounds the
# typical step. It follows the gradients down, so a fit without noise is not held back. A long solve
# fits its batch far more closely than a short one.
_SHORT_FLOOR, _LONG_FLOOR = 0.03, 0.3
_GRADIENT_MEMORY = 0.98


@dataclass
class Safeguards:
    """Makes a recipe's updates, with more damping or a shorter step where that is called for."""

    has_started: bool = False
    is_undamped: bool = False
    mean_square_gradient: float | None = None

    def update(self, recipe: Recipe, task: Task, is_plain: bool) -> Outcome:
        """`is_plain` says that the user has asked for plain CG, whose first step is as 0.4.0's."""
        needs_good_step = not (self.has_started or is_plain)
        if not self.has_started:
            self.is_undamped = task.damping < (_PLAIN_UNDAMPED if is_plain else _UNDAMPED)

        outcome = self._on_any_batch(recipe, task)
        for _ in range(_FIRST_TRIES):
            is_good = outcome.ratio is None or outcome.ratio > GOOD_RATIO
            has_risen = outcome.damping > bounded(task.damping, recipe.backend.dtype)
            if self.is_undamped and (has_risen or not is_good):
                self.is_undamped, needs_good_step, damping = False, not is_plain, 1.0
            elif needs_good_step and not is_good:
                damping = max(outcome.damping, _FIRST_RISE * task.damping)
            else:
                break
            recipe.backend.fill(task.last_solution, 0)
            outcome = self._on_any_batch(recipe, task := task._replace(damping=damping))
        self.has_started = True
        return outcome

    def _on_any_batch(self, recipe: Recipe, task: Task) -> Outcome:
        objective, sizes = task.objective, task.sizes
        share = _share_of_step(objective.count, sizes)
        if share == 1:
            return recipe.update(task)
        square = objective.backend.inner(gradient := objective.gradient(), gradient)
        is_remainder = _share_of_step(sizes.batch, sizes) == 1
        if not is_remainder and math.isfinite(square):
            earlier = square if self.mean_square_gradient is None else self.mean_square_gradient
            square = _GRADIENT_MEMORY * earlier + (1 - _GRADIENT_MEMORY) * square
            self.mean_square_gradient = square
        strength = _SHORT_FLOOR if isinstance(recipe, ShortSolves) else _LONG_FLOOR
        damping = max(task.damping, strength * (1 - share) * math.sqrt(square))
        share *= objective.count / sizes.batch
        careful = task._replace(damping=damping, share=share)
        if not is_remainder:
            return recipe.update(careful)
        # An epoch's small last batch says nothing of what its others need, so it leaves no trace.
        objective.backend.fill(aside := recipe.spare_solution, 0)
        careful = careful._replace(last_solution=aside, point=task.point._replace(is_typical=False))
        return recipe.update(careful)._replace(damping=task.damping)


def _share_of_step(count: int, sizes: Sizes) -> float:
    """The share of its best step that a batch of `count` examples takes."""
    # The targets of one sequence say less than as many that are independent.
    worth = min(sizes.targets, math.sqrt(sizes.targets)) * sizes.worth
    enough = min(sizes.examples, _ENOUGH_EXAMPLES / worth if worth else 0)
    return math.sqrt(count / enough) if count < enough else 1.0
