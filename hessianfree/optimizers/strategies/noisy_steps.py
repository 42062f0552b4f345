"""The strategy for many small batches.

A step to one batch's own minimum is short-sighted (Wu et al. 2018): it shrinks as soon as noise
shows, long before the slow directions are done. These steps keep their length instead. The weights
then hover above a minimum, and the loop's average of them is the model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.curvature.whitening import Whitening
from hessianfree.nn.parameters import Block
from hessianfree.optimizers import tuning
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.strategies import base
from hessianfree.optimizers.strategies.base import Outcome, Routine, Strategy, Task, UpdateReport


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
        self._backend = self.backend
        self._layout = [list(block) for block in blocks]
        self._whitening = Whitening(self.backend, solver.size, blocks)
        self._size = StepSize(tuning.NOISY)
        #: Those of the gradient and of the weights: first in the direction, and then in the step.
        self._factors = self.backend.vector(4, np.float64)

    def update(self, task: Task) -> Outcome:
        whitening, precision = self._whitening, task.point.precision
        is_check = whitening.updates % tuning.NOISY.check_period == 0
        loss, gradient = self._checked(task) if is_check else (None, task.objective.gradient())
        size = self._size.at(whitening.updates + 1, task.objective.count)
        self.backend.upload(_factors(task, size), self._factors)
        self._step(task, gradient, partial(whitening.apply, precision))
        report = None if loss is None else UpdateReport(loss, size, 0, 0, precision)
        return Outcome(task.last_solution, task.damping, report)

    def routine(self, task: Task) -> Routine:
        whitening, precision, free = self._whitening, task.point.precision, task.point.free

        def advance() -> tuple[tuple[np.ndarray, ...], bool]:
            momentum, adapts = whitening.advance()
            size = self._size.at(whitening.updates, task.objective.count)
            return (_factors(task, size), np.array(momentum)), adapts

        def step(adapts: bool) -> None:
            gradient = task.objective.gradient()
            self._step(task, gradient, partial(whitening.whiten, precision, adapts))

        return Routine(
            updates=-whitening.updates % tuning.NOISY.check_period,
            key=(self, precision, id(free), id(task.last_solution)),
            inputs=(self._factors, whitening.momentum),
            advance=advance,
            step=step,
            update=task.last_solution,
        )

    def calm(self) -> None:
        self._size.calm(self._whitening.updates)

    def state_dict(self) -> dict[str, Any]:
        whitening = self._whitening.state_dict()
        return {"blocks": self._layout, "whitening": whitening, "ceiling": self._size.ceiling}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["blocks"] == self._layout:
            self._whitening.load_state_dict(state["whitening"])
            self._size.ceiling = state["ceiling"]

    def _step(self, task: Task, gradient: Array, whiten: Callable[[], None]) -> None:
        backend, weights, free = self._backend, task.objective.weights, task.point.free
        direction, step = self._whitening.vector, task.last_solution
        backend.combine_by(self._factors[:2], gradient, weights, direction)
        if free is not None:
            backend.multiply(direction, free, direction)
        whiten()
        backend.combine_by(self._factors[2:], direction, weights, step)
        if free is not None:
            backend.multiply(step, free, step)

    def _checked(self, task: Task) -> tuple[float, Array]:
        """Wait for the device, refuse an overflow, and return the objective and the gradient."""
        base.require_finite_loss(loss := base.objective_now(task))
        base.require_finite_gradient(self.backend, gradient := task.objective.gradient())
        self._size.observe(loss, task.sizes.usual_loss, self._whitening.updates)
        return loss, gradient


def _factors(task: Task, size: float) -> np.ndarray:
    return np.array([1, task.weight_decay, -size, -size * task.shrinkage])
