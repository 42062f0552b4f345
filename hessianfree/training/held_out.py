"""A few of the training rows that no update sees, and that so show how the net does on new ones."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hessianfree import loss_funcs
from hessianfree.backend import Precision
from hessianfree.loss_funcs import LossFunction, output_loss
from hessianfree.loss_funcs.pairing import member
from hessianfree.objective.criterion import ScaledLoss
from hessianfree.optimizers.base import Optimizer
from hessianfree.support import validation
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner
from hessianfree.training.updates import Updater

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Scores(NamedTuple):
    """Those of the weights that an epoch has ended with."""

    #: The net's loss on the rows that are trained on, and on those that are held out, if any are.
    trained_loss: float
    loss: float | None = None
    #: Without outliers: the same again, and the `HeldOutRows.measure`.
    typical_loss: float | None = None
    error: float | None = None


class HeldOutRows:
    """Chooses the rows, keeps them out of the batches, and scores them.

    Attributes
    ----------
    feed : Feed or None
        The rows, if there are any.
    """

    def __init__(self, learner: Learner, data: Feed, updater: Updater) -> None:
        self._learner, self._data, self._updater = learner, data, updater
        self._count = 0
        self.feed: Feed | None = None

    @property
    def are_unseen(self) -> bool:
        """Whether the net is known to have never trained on them, in any run."""
        return self.feed is not None and self._learner.unseen is not None

    def choose(self, optimizer: Optimizer) -> None:
        """Settle how many to hold out: none, unless there are many rows or they are wide."""
        data, schedule, tuned = self._data, self._updater.schedule, tuning.HELD_OUT
        rows = len(data)
        if tuned.least > tuned.most_share * rows:
            count = round(tuned.most_share * rows)
            if (
                count >= tuned.least_wide
                and self._are_wide()
                and self._suit(optimizer, rows - count)
            ):
                self._count = count
            return
        with_enough_targets = tuned.least / np.clip(data.sizes(rows).targets, 1 / rows, 1)
        wanted = round(max(with_enough_targets, min(tuned.share * rows, tuned.most)))
        if wanted > tuned.most_share * rows:
            return
        batch = schedule.first_size(rows - wanted)
        is_called_for = batch < rows - wanted or (schedule.is_automatic and self._are_wide())
        if is_called_for and self._suit(optimizer, rows - wanted):
            # Each size of batch has its own buffers and graphs, so one size is faster than two.
            even = rows - batch * round((rows - wanted) / batch)
            self._count = even if abs(even - wanted) <= tuned.leeway * wanted else wanted

    def take_out(self) -> None:
        """Keep the chosen rows out of every batch from now on."""
        learner, data = self._learner, self._data
        if not self._count:
            learner.unseen = None
            return
        self.feed = data.hold_out(spread_rows(len(data), self._count))
        fingerprint = [self._count, *data.fingerprint("sample")]
        is_known = learner.unseen == fingerprint or learner.has_drawn_weights()
        learner.unseen = fingerprint if data.gather(is_known)[0] else None

    def measure(self) -> LossFunction:
        """What weights are compared by. A cross-entropy can rise while the mistakes still fall."""
        loss, scaled = self._learner.loss, self._updater.scaled.loss
        kinds = loss_funcs.CrossEntropy, loss_funcs.BinaryCrossEntropy
        if member(loss, *kinds, loss_funcs.NegativeLogLikelihood):
            return squared_error_for(loss)
        return scaled if isinstance(scaled, ScaledLoss) and scaled.columns else loss

    def queue_scores(self) -> Callable[[float], Scores]:
        """Those of the current weights, to be read later, given their loss on all the rows."""
        if self.feed is None:
            return Scores
        means, share = self._queue_means(self._updater.precision), self._count / len(self._data)

        def read(loss_on_all: float) -> Scores:
            (loss, *_), typical = means()
            return Scores((loss_on_all - share * loss) / (1 - share), loss, typical[0], typical[-1])

        return read

    def queue_error(self, precision: Precision = Precision.FULL) -> Callable[[], float]:
        """The typical `measure` of the current weights."""
        means = self._queue_means(precision)
        return lambda: means()[1][-1]

    def queue_quick_error(self) -> Callable[[], float]:
        """The same at the updates' precision; without held-out rows, the loss on a few others."""
        if self.feed is not None:
            return self.queue_error(self._updater.precision)
        scores = self._sample.queue_scores([None], self._updater.precision)
        return lambda: scores()[0]

    def uncertainty(self, error: float) -> float:
        """How far the errors of two equally good nets differ, if they rest on a few wrong labels.

        Such a count has Poisson's variance, but about three quarters of it are the same for both.
        """
        if self.feed is None or not self._updater.survey.has_labels(self._learner.loss):
            return 0.0
        return math.sqrt(max(error, 0) / self._count) / 2

    def _suit(self, optimizer: Optimizer, rows: int) -> bool:
        """Whether training on so many does without the exact factor, which needs none held out."""
        choice = self._updater.choice_for(optimizer, self._updater.schedule.first_size(rows))
        return choice is not None and choice.preconditioner != "exact"

    def _are_wide(self) -> bool:
        """Whether a row has many targets, and the net could learn each row by heart.

        The evidence would take the targets for independent, and miss that. A few rows show it.
        """
        sizes = self._data.sizes(len(self._data))
        if sizes.steps * sizes.pixels > 1 or not sizes.can.factor or sizes.weights < sizes.examples:
            return False
        return self._updater.survey.values_per_example(self._learner.loss) >= tuning.HELD_OUT.wide

    def _queue_means(self, precision: Precision) -> Callable[[], tuple[list[float], list[float]]]:
        """Those of the loss and any other `measure`; and typical ones, which a half bounds.

        One row far from all others can hold most of a close fit's error, and says nothing of noise.
        """
        assert self.feed is not None
        measure = self.measure()
        measures = [None] if measure is self._learner.loss else [None, measure]
        of_all = self.feed.queue_scores(measures, precision)
        if self._updater.survey.has_labels(self._learner.loss):
            return lambda: (means := of_all(), means)
        of_half, share = self._half.queue_scores(measures, precision), len(self._half) / self._count

        def read() -> tuple[list[float], list[float]]:
            means, halves = of_all(), np.array(of_half())
            better = np.minimum(halves, (means - share * halves) / (1 - share))
            bounds = np.where(better > 0, tuning.HELD_OUT.most_over_half * better, np.inf)
            return means, np.minimum(means, bounds).tolist()

        return read

    @cached_property
    def _half(self) -> Feed:
        assert self.feed is not None
        return self.feed.sample(self._count // 2)

    @cached_property
    def _sample(self) -> Feed:
        worth = self._data.sizes(len(self._data)).worth
        return self._data.sample(math.ceil(tuning.LOOP.compared_rows / worth))

    def state(self) -> int:
        """How many rows there are."""
        return self._count

    def restore(self, state: Any) -> None:
        """The inverse of `state`, in place of `choose`."""
        self._count = validation.whole_number("the count of held-out rows", state, 0)
        if 2 * self._count > len(self._data):
            raise ValueError(f"it holds out {self._count} of {len(self._data)} rows")


def spread_rows(rows: int, count: int) -> np.ndarray:
    """So many of the rows, spread evenly but with no period that sorted data could share."""
    return np.sort((np.arange(1, count + 1) * _GOLDEN_RATIO % 1 * rows).astype(int))


def squared_error_for(loss: LossFunction) -> LossFunction:
    """The squared error of what a net with this loss predicts."""
    gives_logarithms = member(loss, loss_funcs.NegativeLogLikelihood)
    return _SquaredErrorOfExp() if gives_logarithms else loss_funcs.SquaredError()


class _SquaredErrorOfExp(LossFunction):
    @output_loss
    def loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.exp(output) - targets) ** 2 / 2
