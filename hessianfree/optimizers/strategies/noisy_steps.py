"""The strategy for many small batches.

A step to one batch's own minimum is short-sighted (Wu et al. 2018): it shrinks as soon as noise
shows, long before the slow directions are done. These steps keep their length instead. The weights
then hover above a minimum, and the loop's average of them is the model.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from hessianfree.backend import Backend
from hessianfree.curvature.whitening import Whitening
from hessianfree.nn.parameters import Block
from hessianfree.optimizers import tuning
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.strategies import base
from hessianfree.optimizers.strategies.base import Outcome, Strategy, Task, UpdateReport


@dataclass
class StepSize:
    """It falls with the number of updates, and once a fit is precise, with the loss too."""

    updates: int = 0
    #: The loss of a net that has learnt nothing, and the recent one.
    first_loss: float = 0.0
    loss: float = 0.0

    def observe(self, loss: float, usual: float) -> None:
        """Take in a batch's loss. `usual` stands in for the first, if the net has been trained."""
        self.first_loss = max(self.first_loss or abs(loss), usual)
        if loss <= 0:  # it has no known floor, or the batch has no targets
            return
        smoothed = math.sqrt(loss * (self.loss or loss))
        self.loss = min(smoothed, tuning.NOISY.most_rise * (self.loss or loss))

    def next(self, rows: float) -> float:
        """That of the next update, on so many rows."""
        tuned = tuning.NOISY
        self.updates += 1
        size = tuned.first_size * min(1, self.updates / tuned.warm_up)
        size *= math.sqrt(min(1, rows / tuned.enough_rows) / (1 + self.updates / tuned.half_life))
        if self.loss:
            size *= min(1, self.loss / (tuned.precise * self.first_loss)) ** 0.25
        return size


class NoisySteps(Strategy):
    """Steps along the running mean of whitened gradients, and never waits for a trial."""

    needs_safeguards = False

    def __init__(
        self, solver: ConjugateGradient, preconditioner: None, blocks: tuple[Block, ...]
    ) -> None:
        super().__init__(solver, preconditioner)
        assert isinstance(self.backend, Backend)
        self._layout = [list(block) for block in blocks]
        self._whitening, self._size = Whitening(self.backend, solver.size, blocks), StepSize()

    def update(self, task: Task) -> Outcome:
        backend, objective, free = self.backend, task.objective, task.point.free
        direction, step, loss = self._whitening.vector, task.last_solution, None
        backend.combine(1, objective.gradient(), task.weight_decay, objective.weights, direction)
        if self._size.updates % tuning.NOISY.check_period == 0:
            loss = self._check(task)
        if free is not None:
            backend.multiply(direction, free, direction)
        self._whitening.apply(task.point.precision)
        size = self._size.next(objective.count * task.sizes.worth)
        backend.combine(-size, direction, -size * task.shrinkage, objective.weights, step)
        if free is not None:
            backend.multiply(step, free, step)
        report = None if loss is None else UpdateReport(loss, size, 0, 0, task.point.precision)
        return Outcome(step, task.damping, report)

    def state_dict(self) -> dict[str, Any]:
        whitening = self._whitening.state_dict()
        return {"blocks": self._layout, "whitening": whitening, "size": asdict(self._size)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["blocks"] == self._layout:
            self._whitening.load_state_dict(state["whitening"])
            self._size = StepSize(**state["size"])

    def _check(self, task: Task) -> float:
        """Wait for the device, refuse an overflow, and return the objective."""
        base.require_finite_loss(loss := base.objective_now(task))
        base.require_finite_gradient(self.backend, self._whitening.vector)
        self._size.observe(loss, task.sizes.usual_loss)
        return loss
