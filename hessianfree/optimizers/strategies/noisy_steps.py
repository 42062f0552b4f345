"""The strategy for many small batches.

A step to one batch's own minimum is short-sighted (Wu et al. 2018): it shrinks as soon as noise
shows, long before the slow directions are done. These steps keep their length instead. The weights
then hover above a minimum, and the loop's average of them is the model.
"""

import math
from dataclasses import dataclass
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
    """The size of whitened steps, which falls with the number of updates."""

    tuned: tuning.NoisyTuning
    #: As a share of the first size.
    ceiling: float = 1.0

    def at(self, updates: int, rows: int) -> float:
        """That of an update on so many rows."""
        tuned = self.tuned
        share = min(1, updates / tuned.warm_up) * math.sqrt(min(1, rows / tuned.enough_rows))
        return tuned.first_size * share * self._share(updates)

    def observe(self, loss: float, usual_loss: float, updates: int) -> None:
        """Take in a loss, beside that of a net which has learnt nothing; 0 if that is unknown."""
        if loss > 0 and usual_loss:
            left = loss / usual_loss
            if not updates:
                self.ceiling = (left / self.tuned.close_fit) ** 0.25
            # The steps' own noise explains far less of a loss, so this only lifts it for new data.
            self.ceiling = max(self.ceiling, math.sqrt(left))

    def calm(self, updates: int) -> None:
        """Halve it."""
        self.ceiling = self._share(updates) / 2

    def _share(self, updates: int) -> float:
        return min(self.ceiling, (1 + updates / self.tuned.half_life) ** -0.5)


class NoisySteps(Strategy):
    """Steps along the running mean of whitened gradients, and never waits for a trial."""

    needs_safeguards = False

    def __init__(
        self, solver: ConjugateGradient, preconditioner: None, blocks: tuple[Block, ...]
    ) -> None:
        super().__init__(solver, preconditioner)
        assert isinstance(self.backend, Backend)
        self._layout = [list(block) for block in blocks]
        self._whitening = Whitening(self.backend, solver.size, blocks)
        self._size = StepSize(tuning.NOISY)

    def update(self, task: Task) -> Outcome:
        backend, objective, free = self.backend, task.objective, task.point.free
        direction, step, loss = self._whitening.vector, task.last_solution, None
        backend.combine(1, objective.gradient(), task.weight_decay, objective.weights, direction)
        if self._whitening.updates % tuning.NOISY.check_period == 0:
            loss = self._check(task)
        if free is not None:
            backend.multiply(direction, free, direction)
        self._whitening.apply(task.point.precision)
        size = self._size.at(self._whitening.updates, objective.count)
        backend.combine(-size, direction, -size * task.shrinkage, objective.weights, step)
        if free is not None:
            backend.multiply(step, free, step)
        report = None if loss is None else UpdateReport(loss, size, 0, 0, task.point.precision)
        return Outcome(step, task.damping, report)

    def calm(self) -> None:
        self._size.calm(self._whitening.updates)

    def state_dict(self) -> dict[str, Any]:
        whitening = self._whitening.state_dict()
        return {"blocks": self._layout, "whitening": whitening, "ceiling": self._size.ceiling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["blocks"] == self._layout:
            self._whitening.load_state_dict(state["whitening"])
            self._size.ceiling = state["ceiling"]

    def _check(self, task: Task) -> float:
        """Wait for the device, refuse an overflow, and return the objective."""
        base.require_finite_loss(loss := base.objective_now(task))
        base.require_finite_gradient(self.backend, self._whitening.vector)
        self._size.observe(loss, task.sizes.usual_loss, self._whitening.updates)
        return loss
