"""The coordinates that a step is solved for in."""

from collections.abc import Callable
from typing import Generic, NamedTuple

from hessianfree.backend import Array
from hessianfree.objective import AnyObjective, Objective
from hessianfree.objective.sizes import Sizes
from hessianfree.objective.standardized import Ridge, Standardized
from hessianfree.objective.transform import Transform


class Frame(NamedTuple, Generic[AnyObjective]):
    """An objective as a strategy sees it, and the way back from there."""

    objective: AnyObjective
    #: On the examples that curvature products use.
    sample: AnyObjective
    #: The weight decay that is left to the strategy, and the curvature of what is not.
    weight_decay: float
    ridge: Ridge | None = None
    loss_scale: float = 1
    to_update: Callable[[Array], Array] = lambda step: step


class GivenCoordinates(Generic[AnyObjective]):
    """Those that the objective has, with curvature from all its examples."""

    def frame(
        self, objective: AnyObjective, sizes: Sizes, decay: float, count: int, seed: int
    ) -> Frame[AnyObjective]:
        """That of an update whose curvature needs `count` of the examples."""
        return Frame(objective, objective, decay)

    def release(self) -> None:
        """Free any device memory."""


class StandardCoordinates(GivenCoordinates[Objective]):
    """Those of a net's `Sizes`, if it has any, with curvature from a random sample."""

    _transform: Transform | None = None

    def frame(
        self, objective: Objective, sizes: Sizes, decay: float, count: int, seed: int
    ) -> Frame[Objective]:
        wanted = objective.backend, sizes.coordinates
        if self._transform and (self._transform.backend, self._transform.coordinates) != wanted:
            self.release()  # first, so that its memory is free
        if not sizes.coordinates:
            return Frame(objective, objective.part(count, seed), decay)
        self._transform = transform = self._transform or Transform(
            objective.backend, sizes.coordinates
        )
        scale = transform.coordinates.loss_scale
        standard = Standardized(objective, transform, decay / scale / transform.loss_factor)

        def to_update(step: Array) -> Array:
            return transform.apply(step, transform.update)

        return Frame(standard, standard.part(count, seed), 0.0, standard.ridge, scale, to_update)

    def release(self) -> None:
        self._transform = None
