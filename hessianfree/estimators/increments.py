"""Training on rows that only add to earlier ones, which are no longer at hand."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.estimators.table import Table
from hessianfree.ffnet import FFNet
from hessianfree.objective.formats import Weighted
from hessianfree.optimizers import HessianFree, tuning
from hessianfree.optimizers.base import stepper_of

#: Fewer rows cannot speak for a data set: neither for its scaling, nor for its decay.
ENOUGH_ROWS = tuning.STEP.enough_examples
#: Without a fit to choose it, "auto" is weak, and weaker with each row.
STREAM_ALPHA = 0.1
_MANY = 2**40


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


def train_further(
    net: FFNet,
    table: Table,
    emphasis: float,
    decay: float,
    passes: int,
    state: dict[str, Any] | None,
) -> tuple[list[float], dict[str, Any] | None]:
    """Make minibatch updates; return each pass's loss, and the optimizer's state for next time.

    K-FAC's running factors remember the earlier rows, and its steps suit the size of a batch.
    These rows weigh `emphasis` times as much as the mean of all so far.
    """
    weighted = table._replace(counts=table.counts * (emphasis / table.counts.mean()))
    net.optimizer = HessianFree(preconditioner="kronecker", plotting=False, weight_decay=decay)
    stepper, losses = stepper_of(net.optimizer), []
    if state is not None:
        stepper.load_state_dict(state)
    for _ in range(passes):
        order = net.rng.permutation(table.size)
        for rows in np.array_split(order, math.ceil(table.size / ENOUGH_ROWS)):
            inputs, targets, counts = weighted.take(rows)
            net.cache_minibatch(inputs, Weighted(targets, counts))
            net._learner.drawn_from = _MANY
            net.W += net.optimizer.compute_update()
        losses.append(net.error(None, *table.for_net()))
    return losses, stepper.state_dict()
