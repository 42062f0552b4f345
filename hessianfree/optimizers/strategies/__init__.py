"""The two ways of making a step from conjugate gradient."""

from hessianfree.optimizers.strategies.base import Outcome, Strategy, Task, UpdateReport
from hessianfree.optimizers.strategies.long_solves import LongSolves
from hessianfree.optimizers.strategies.short_solves import ShortSolves

__all__ = ["LongSolves", "Outcome", "ShortSolves", "Strategy", "Task", "UpdateReport"]
