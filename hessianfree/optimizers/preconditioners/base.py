"""The contract of a preconditioner."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple

from hessianfree.backend import Array, Precision, VectorBackend
from hessianfree.objective import AnyObjective
from hessianfree.objective.standardized import Ridge


class Point(NamedTuple, Generic[AnyObjective]):
    """Where an update starts: what a preconditioner may be fitted to."""

    #: On the examples that curvature products use.
    objective: AnyObjective
    precision: Precision
    free: Array | None
    #: How many updates came before; the seed of any sampling.
    number: int
    #: Whether the batch is like the run's others, and so worth learning from.
    is_typical: bool = True
    #: The part of the objective's curvature that its pieces lack.
    ridge: Ridge | None = None
    #: The most updates from one inversion of K-FAC's factors to the next. With more than 1, the
    #: inversions run in the background of an update, and serve from the next one on.
    period: int = 1
    #: How many rows an example's step counts as.
    worth: float = 1.0

    def with_ridge(self, shift: float) -> float:
        """A shift, raised by the multiple of the identity that the `ridge` is like."""
        return shift + self.ridge.typical if self.ridge else shift


class Preconditioner(ABC, Generic[AnyObjective]):
    """A symmetric positive approximation of ``(G + shift I)⁻¹``, for vectors of one size."""

    #: Whether it is the inverse itself. Then `fit` is dear, and further solves with it are cheap.
    is_exact = False

    def __init__(self, backend: VectorBackend, size: int) -> None:
        self.backend = backend
        self.size = size

    @abstractmethod
    def fit(self, point: Point[AnyObjective], shift: float) -> None:
        """Get ready for an update."""

    @abstractmethod
    def apply(self, residual: Array, out: Array) -> None:
        """Multiply a vector."""

    def dry_run(self, objective: AnyObjective, precision: Precision, residuals: int) -> object:
        """On a backend that only counts, allocate what `fit` would; return what keeps it."""
        self.fit(Point(objective, precision, None, 0), 1.0)
        return self

    def replay_key(self) -> Hashable | None:
        """What a CUDA graph of `apply` freezes; None if there can be none."""
        return self

    def damp(self, shift: float) -> None:
        """Follow a change of the shift within an update."""

    def look_ahead(self, point: Point[AnyObjective], shift: float, succeeded: bool) -> None:
        """Learn from an update that has just ended, before the weights move."""

    def state_dict(self) -> dict[str, Any]:
        """What it carries from one update to the next, as numbers and arrays on the host."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned, on any backend."""
