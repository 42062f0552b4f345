"""The coordinates that a step is solved for in."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple

from hessianfree.backend import Array, Backend
from hessianfree.nn.coordinates import Coordinates
from hessianfree.objective import AnyObjective, Objective
from hessianfree.objective.sizes import Sizes
from hessianfree.objective.standardized import Ridge, Standardized
from hessianfree.objective.transform import Transform
from hessianfree.support.cache import RecentlyUsed


class Decay(NamedTuple):
    """The strengths of a decay of ``W``, and of one of the standard weights."""

    given: float = 0.0
    standard: float = 0.0


class Frame(NamedTuple, Generic[AnyObjective]):
    """An objective as a strategy sees it, and the way back from there."""

    objective: AnyObjective
    #: On the examples that curvature products use.
    sample: AnyObjective
    #: The weight decay that is left to the strategy, and the curvature of what is not.
    weight_decay: float
    ridge: Ridge | None = None
    loss_scale: float = 1
    #: What has to be done again when the weights have moved.
    follow: Callable[[], None] = lambda: None
    #: The map from a step to an update, and the vector that it writes. None for the identity.
    transform: Transform | None = None

    def to_update(self, step: Array) -> Array:
        """Turn a step into a change of the weights."""
        return self.transform.apply(step, self.transform.update) if self.transform else step


class GivenCoordinates(Generic[AnyObjective]):
    """Those that the objective has, with curvature from all its examples."""

    def frame(
        self, objective: AnyObjective, sizes: Sizes, decay: Decay, count: int, seed: int
    ) -> Frame[AnyObjective]:
        """That of an update whose curvature needs `count` of the examples."""
        return Frame(objective, objective, sum(decay))

    def release(self) -> None:
        """Free any device memory."""


class StandardCoordinates(GivenCoordinates[Objective]):
    """Those of a net's `Sizes`, if it has any, with curvature from a random sample."""

    _transform: Transform | None = None

    def __init__(self) -> None:
        self._replays: RecentlyUsed[Callable[[], None]] = RecentlyUsed(1)

    def frame(
        self, objective: Objective, sizes: Sizes, decay: Decay, count: int, seed: int
    ) -> Frame[Objective]:
        transform = self._transform_for(objective.backend, sizes.coordinates)
        if transform is None:
            return Frame(objective, objective.part(count, seed), sum(decay))
        scale = transform.coordinates.loss_scale
        standard = Standardized(objective, transform, decay.given / scale / transform.loss_factor)
        if decay.standard:
            work = partial(transform.start_at, objective.weights)
            follow = self._replays.get(
                id(objective.weights), partial(objective.backend.record, work)
            )
        else:  # so that no step is rounded to the size of the weights
            follow = partial(objective.backend.fill, transform.origin, 0)
        follow()
        sample = standard.part(count, seed)
        return Frame(standard, sample, decay.standard, standard.ridge, scale, follow, transform)

    def squared_norm(
        self, backend: Backend, coordinates: Coordinates | None, weights: Array, free: Array | None
    ) -> float:
        """That of the standard weights which are free to move."""
        if transform := self._transform_for(backend, coordinates):
            weights = transform.standardize(weights, transform.spare)
        if free is None:
            return backend.inner(weights, weights)
        backend.multiply(weights, free, moving := backend.vector(weights.shape[0]))
        return backend.inner(moving, moving)

    def release(self) -> None:
        self._transform, self._replays = None, RecentlyUsed(1)

    def _transform_for(self, backend: Backend, coordinates: Coordinates | None) -> Transform | None:
        last = self._transform and (self._transform.backend, self._transform.coordinates)
        if last != (backend, coordinates):
            self.release()  # first, so that its memory is free
            self._transform = Transform(backend, coordinates) if coordinates else None
        return self._transform
