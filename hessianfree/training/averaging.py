"""Averaging the weights, which cancels much of the noise that minibatches put in them."""

import math
from typing import Any

from hessianfree.backend import Array, Precision
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.learner import Learner


class WeightAverage:
    """A running average, which stands in for the weights between epochs if it is better."""

    def __init__(self, learner: Learner, data: Feed) -> None:
        self._learner = learner
        self._data = data
        self._sample: Feed | None = None
        self._sample_rows = math.ceil(tuning.LOOP.compared_rows / data.sizes(len(data)).worth)
        self._mean: Array = None
        self._latest: Array = None
        self._count = self._compared_at = 0
        self._shown: tuple[object, int] | None = None
        self._stands_in = False

    def add(self) -> None:
        """Take in the weights after an update."""
        backend, weights = self._learner.backend, self._learner.device_weights()
        if not self._count:
            self._mean, self._latest = (backend.vector(weights.shape[0]) for _ in range(2))
        share = tuning.LOOP.recency / (tuning.LOOP.recency + self._count)
        # A difference, so that weights that have not moved stay exactly as they are.
        backend.combine(1, weights, -1, self._mean, self._latest)
        backend.combine(1, self._mean, share, self._latest, self._mean)
        self._count += 1

    def step_in_if_better(self, precision: Precision) -> bool:
        """Make the average the weights, if it has the lower loss on a sample of the rows."""
        learner, backend = self._learner, self._learner.backend
        backend.copy(learner.device_weights(), self._latest)
        if tuning.LOOP.recency * (self._count - self._compared_at) >= self._count:
            mean, latest = (self._loss_of(x, precision) for x in (self._mean, self._latest))
            self._stands_in, self._compared_at = bool(mean < latest), self._count
        learner.weights.assign(backend, self._mean if self._stands_in else self._latest)
        self._shown = backend, learner.weights.version
        return self._stands_in

    def step_back(self) -> None:
        """Go on from the latest weights; or start afresh, if a user has changed the weights."""
        if self._is_outdated():
            self._count = self._compared_at = 0
        elif self._stands_in:
            self._learner.weights.assign(self._learner.backend, self._latest)
        self._shown = None

    def state(self) -> dict[str, Any] | None:
        """The average, and the latest weights if it stands in for them; None if there is none."""
        if not self._count or (self._shown is not None and self._is_outdated()):
            return None
        download = self._learner.backend.download
        return {
            "counts": [self._count, self._compared_at, self._stands_in, self._shown is not None],
            "mean": download(self._mean),
            "latest": download(self._latest) if self._shown and self._stands_in else None,
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """The inverse of `state`, once the weights have been restored."""
        if state is None:
            return
        learner, backend = self._learner, self._learner.backend
        self._count, self._compared_at, self._stands_in, is_shown = state["counts"]
        self._mean, self._latest = (
            backend.to_device(learner.checked_vector("an average", values).copy())
            for values in (
                state["mean"],
                state["mean"] if state["latest"] is None else state["latest"],
            )
        )
        learner.device_weights()
        self._shown = (backend, learner.weights.version) if is_shown else None

    def _is_outdated(self) -> bool:
        self._learner.device_weights()  # finds a user's edits
        return self._shown != (self._learner.backend, self._learner.weights.version)

    def _loss_of(self, weights: Array, precision: Precision) -> float:
        self._sample = self._sample or self._data.sample(self._sample_rows)
        self._learner.weights.assign(self._learner.backend, weights)
        return self._sample.scores([None], precision)[0]
