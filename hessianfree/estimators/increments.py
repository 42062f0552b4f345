"""Training on rows that only add to earlier ones, which are no longer at hand.

K-FAC's running factors stand for those. A step minimises the loss of its own batch plus theirs, as
in a Kalman filter. So the step of a few rows is in proportion to their weights, where a step to
their own minimum would not depend on those at all.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.curvature.kfac import KFACSettings
from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.objective import Objective
from hessianfree.objective.formats import Weighted
from hessianfree.optimizers import tuning
from hessianfree.optimizers.preconditioners import Kronecker, Point
from hessianfree.optimizers.strategies.base import require_finite_gradient

#: Fewer rows cannot speak for a data set: neither for its scaling, nor for its decay.
ENOUGH_ROWS = tuning.STEP.enough_examples


@dataclass(frozen=True)
class StreamTuning:
    """How firmly the earlier rows hold a step back."""

    # Without a fit to choose it, "auto" is weak, and weaker with each row.
    alpha: float = 0.1
    # Earlier rows count as at most so many times the root of their number. In full, they would hold
    # the net to what it made of them before it had learnt anything.
    memory: float = 12
    # The factors' damping is the first, plus the second over the rows that they have seen.
    least_damping: float = 3e-4
    first_damping: float = 2
    # The factors remember a few hundred batches, however small.
    most_decay: float = 0.995


STREAM = StreamTuning()


class Tally(NamedTuple):
    """Some rows and the sum of their weights, as the user gave them."""

    rows: float
    weight: float

    @property
    def mean(self) -> float:
        """The weight of a row."""
        return self.weight / self.rows

    def plus(self, other: tuple[float, float]) -> Self:
        """That of both."""
        return type(self)(self.rows + other[0], self.weight + other[1])


class Stream:
    """Minibatch updates of a net, which go on from the `state` that earlier ones left."""

    def __init__(
        self, net: FFNet, state: dict[str, Any] | None, alpha: float, observations: float
    ) -> None:
        self._net, self._decay = net, alpha / max(observations, ENOUGH_ROWS)
        self._memory = min(observations, STREAM.memory * math.sqrt(observations))
        counts: list[int] = state["counts"] if state else [0, 0]
        self._updates, self._rows = counts
        with net._learner.locked():
            settings = KFACSettings(most_decay=STREAM.most_decay)
            self._factors = Kronecker(net._learner.backend, net.W.size, settings)
            self._factors.load_state_dict(state["factors"] if state else {})

    def state(self) -> dict[str, Any]:
        """As plain data."""
        with self._net._learner.locked():
            return {"counts": [self._updates, self._rows], "factors": self._factors.state_dict()}

    def run(self, table: Table, emphasis: float) -> float:
        """Make a pass over rows that weigh so many times the mean of all; return their loss."""
        net, learner = self._net, self._net._learner
        weighted = table._replace(counts=table.counts * (emphasis / table.counts.mean()))
        order = net.rng.permutation(table.size)
        for rows in np.array_split(order, math.ceil(table.size / ENOUGH_ROWS)):
            inputs, targets, weights = weighted.take(rows)
            net.cache_minibatch(inputs, Weighted(targets, weights))
            with learner.locked():
                step = learner.backend.download(self._step(learner.own_objective()))
            net.W += step
        return net.error(None, *table.for_net())

    def _step(self, objective: Objective) -> Array:
        backend, period = objective.backend, tuning.CHOICE.inversion_period
        point = Point(objective, Precision.FULL, None, self._updates, period=period)
        self._updates, self._rows = self._updates + 1, self._rows + objective.count
        shift = self._decay + STREAM.least_damping + STREAM.first_damping / self._rows
        downhill, step, spare = (backend.vector(self._factors.size) for _ in range(3))
        backend.combine(-1, objective.gradient(), -self._decay, objective.weights, downhill)
        require_finite_gradient(backend, downhill)

        self._factors.fit(point, shift)
        self._factors.apply(downhill, step)
        objective.curvature(Precision.FULL).apply(step, spare)
        # This is both the slope along the step, and the factors' curvature along it.
        gain = backend.inner(downhill, step)
        of_earlier = gain * self._memory / objective.count
        of_batch = backend.inner(spare, step) + shift * backend.inner(step, step)
        backend.combine(gain / (of_batch + of_earlier or 1), step, 0, step, step)
        self._factors.look_ahead(point, shift, succeeded=True)
        return step
