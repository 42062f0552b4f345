"""The two ways of making a step from conjugate gradient."""

from hessianfree.optimizers.recipes.base import Outcome, Recipe, Task, UpdateReport
from hessianfree.optimizers.recipes.long_solves import LongSolves
from hessianfree.optimizers.recipes.short_solves import ShortSolves

__all__ = ["LongSolves", "Outcome", "Recipe", "ShortSolves", "Task", "UpdateReport"]
