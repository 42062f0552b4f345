"""The ways of making a step: two from conjugate gradient, and one for many small batches."""

from hessianfree.optimizers.strategies.base import Outcome, Routine, Strategy, Task, UpdateReport
from hessianfree.optimizers.strategies.long_solves import LongSolves
from hessianfree.optimizers.strategies.noisy_steps import NoisySteps
from hessianfree.optimizers.strategies.short_solves import ShortSolves

__all__ = [
    "LongSolves",
    "NoisySteps",
    "Outcome",
    "Routine",
    "ShortSolves",
    "Strategy",
    "Task",
    "UpdateReport",
]
