"""What a strategy is given for an update, and what it gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Precision, VectorBackend
from hessianfree.objective import VectorObjective
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.cg import ConjugateGradient, LinearSystem
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.preconditioners import Point, Preconditioner


class LossNotFiniteError(OverflowError):
    """The loss is not finite at the weights that an update starts from."""


class UpdateReport(NamedTuple):
    """What one update did."""

    loss: float
    rate: float
    iterations: int
    backtracked: int
    precision: Precision


class Task(NamedTuple):
    """The problem and the settings of one update."""

    objective: VectorObjective
    point: Point[Any]
    sizes: Sizes
    #: What the last update left to go on from. This one overwrites it.
    last_solution: Array
    damping: float
    weight_decay: float
    #: The CG iterations that suit the preconditioner.
    iterations: int
    options: Options
    #: The share of the best step to take.
    share: float = 1.0
    #: The rate at which noisy steps shrink the weights, per unit of their size.
    shrinkage: float = 0.0


class Outcome(NamedTuple):
    """An update, and what making it has shown."""

    update: Array
    damping: float
    #: None, like the rest, if the update was unchecked.
    report: UpdateReport | None = None
    ratio: float | None = None
    #: A system, a vector, and the value that the model was believed to have there.
    claim: tuple[LinearSystem, Array, float] | None = None


class Routine(NamedTuple):
    """Updates that need no look at any result, in a half for the host and a half for the device."""

    #: How many of them come next.
    updates: int
    #: All that a replay of `step` freezes.
    key: Hashable
    #: Float64 vectors of the numbers that change.
    inputs: tuple[Array, ...]
    #: Counts an update, and returns the values of its `inputs`, and its variant.
    advance: Callable[[], tuple[tuple[np.ndarray, ...], Any]]
    #: Turns the objective's gradient into `update`, for a variant, by primitives alone.
    step: Callable[[Any], None]
    update: Array


class Strategy(ABC):
    """Makes updates on one backend, for weights of one size."""

    #: On a very small batch, the least damping per norm of the typical gradient.
    damping_floor: float
    #: Whether it steps to a batch's own minimum, which can ruin the fit of the other rows.
    needs_safeguards = True

    def __init__(
        self, solver: ConjugateGradient, preconditioner: Preconditioner[Any] | None
    ) -> None:
        self.backend = solver.backend
        self.solver = solver
        self.preconditioner = preconditioner

    @cached_property
    def spare_solution(self) -> Array:
        """Stands in for ``last_solution`` in an update that is to leave that alone."""
        return self.backend.vector(self.solver.size)

    @abstractmethod
    def update(self, task: Task) -> Outcome:
        """Compute an update, which is finite and lasts until the next."""

    def routine(self, task: Task) -> Routine | None:
        """The updates after the one that it has just made, if they are a matter of routine."""
        return None

    def fit(self, point: Point[Any], shift: float) -> None:
        """Get any preconditioner ready for an update."""
        if self.preconditioner is not None:
            self.preconditioner.fit(point, shift)

    def look_ahead(self, point: Point[Any], shift: float, succeeded: bool) -> None:
        """Let any preconditioner learn from an update that has just ended."""
        if self.preconditioner is not None:
            self.preconditioner.look_ahead(point, shift, succeeded)

    def calm(self) -> None:  # noqa: B027
        """As for a `Stepper`."""

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one update to the next, as numbers and arrays on the host."""
        return {"preconditioner": self.preconditioner and self.preconditioner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any backend."""
        if self.preconditioner is not None:
            self.preconditioner.load_state_dict(state["preconditioner"])


def weight_penalty(backend: VectorBackend, weights: Array, decay: float) -> float:
    """``decay / 2 * |weights|²``."""
    if not decay:
        return 0.0
    squared_norm = backend.inner(weights, weights)
    return decay / 2 * squared_norm if math.isfinite(squared_norm) else math.inf


def objective_now(task: Task) -> float:
    """The loss with its weight decay, at the current weights."""
    objective = task.objective
    return objective.value() + weight_penalty(
        objective.backend, objective.weights, task.weight_decay
    )


def objective_after(task: Task, step: Array, share: float, weights: Array) -> float:
    """The same after a share of a step, or infinity. `weights` gets those that it is at."""
    objective, backend = task.objective, task.objective.backend
    backend.combine(1, objective.weights, share, step, weights)
    if not math.isfinite(squared_norm := backend.inner(weights, weights)):
        return math.inf
    return objective.value_at(weights) + task.weight_decay / 2 * squared_norm


def gradient_now(task: Task) -> Array:
    """That of `objective_now`, in a new vector."""
    objective, backend = task.objective, task.objective.backend
    gradient = backend.vector(objective.weights.shape[0])
    backend.combine(1, objective.gradient(), task.weight_decay, objective.weights, gradient)
    require_finite_gradient(backend, gradient)
    return gradient


def require_finite_loss(loss: float) -> None:
    """Refuse to start an update from where the loss has overflowed."""
    if not math.isfinite(loss):
        raise LossNotFiniteError("the loss is not finite at the current weights")


def require_finite_gradient(backend: VectorBackend, gradient: Array) -> None:
    """Refuse to go on from where the gradient has overflowed."""
    if not math.isfinite(backend.inner(gradient, gradient)):
        raise OverflowError("the gradient is not finite, although the loss is")
