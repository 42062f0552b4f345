"""Averaging the weights, which cancels much of the noise that minibatches put in them.

A long average cancels the most, and a short one lags the least, so several compete.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from hessianfree.backend import Array
from hessianfree.training import tuning
from hessianfree.training.held_out import HeldOutRows
from hessianfree.training.learner import Learner


class WeightAverage:
    """Running averages, the best of which stands in for the weights between epochs.

    Parameters
    ----------
    learner : Learner
    earlier : int
        The updates of earlier runs. After many, the weights move slowly and an average may be long.
    """

    def __init__(self, learner: Learner, earlier: int) -> None:
        self._learner, self._earlier = learner, earlier
        self._means: list[Array] = []
        self._latest: Array = None
        #: How far each average moves towards the weights in an update.
        self.shares: Array = None
        self._count = self._compared_at = 0
        self._added_at = [0] * len(tuning.LOOP.recencies)
        self._shown: Hashable = None
        self._stand_in: int | None = None

    def add(self) -> None:
        """Take in the weights after an update."""
        shares = self.advance()
        if shares.any():
            self._learner.backend.upload(shares, self.shares)
            self.follow(self._learner.device_weights())

    def advance(self) -> np.ndarray:
        """Count an update, and return its `shares`. A long average needs only a sample of them."""
        tuned = tuning.LOOP
        if not self._count:
            self._allocate([None] * (1 + len(tuned.recencies)))
            self._added_at = [0] * len(self._means)
        self._count += 1
        shares = np.zeros(len(self._means))
        for index, recency in enumerate(tuned.recencies):
            span = min(self._count, 1 + (self._earlier + self._count - 1) / recency)
            share = (self._count - self._added_at[index]) / span
            if share >= tuned.least_share:
                shares[index], self._added_at[index] = share, self._count
        return shares

    def follow(self, weights: Array) -> None:
        """Move each average by its share. Weights that have not moved stay exactly as they are."""
        backend = self._learner.backend
        for index, mean in enumerate(self._means):
            backend.approach(self.shares[index : index + 1], weights, mean)

    def step_in_if_better(self, judge: HeldOutRows, calm: Callable[[], None]) -> bool:
        """Make the longest average the weights that is as good as any, and as the latest.

        If it is far better than the latest, the steps are told to `calm` down.
        """
        learner, backend = self._learner, self._learner.backend
        backend.copy(learner.device_weights(), self._latest)
        if self._count - self._compared_at >= tuning.LOOP.comparison_spacing * self._count:
            queued: dict[int | None, Callable[[], float]] = {None: judge.queue_quick_error()}
            for index, mean in enumerate(self._means):
                learner.weights.assign(backend, mean)
                queued[index] = judge.queue_quick_error()
            errors = {index: read() for index, read in queued.items()}
            good = (lowest := min(errors.values())) + judge.uncertainty(lowest)
            longest = (i for i in range(len(self._means)) if errors[i] <= good)
            self._stand_in, self._compared_at = next(longest, None), self._count
            if errors[None] > tuning.LOOP.most_noise * lowest > 0:
                calm()
        chosen = self._latest if self._stand_in is None else self._means[self._stand_in]
        learner.weights.assign(backend, chosen)
        self._shown = self._revision()
        return self._stand_in is not None

    def step_back(self) -> None:
        """Go on from the latest weights; or start afresh, if a user has changed or frozen any."""
        if self._is_outdated():
            self._count = self._compared_at = 0
        elif self._stand_in is not None:
            self._learner.weights.assign(self._learner.backend, self._latest)
        self._shown = None

    def state(self) -> dict[str, Any] | None:
        """The averages, and the latest weights if one stands in for them; None without any."""
        if not self._count or (self._shown is not None and self._is_outdated()):
            return None
        download, is_shown = self._learner.backend.download, self._shown is not None
        return {
            "counts": [self._earlier, self._count, self._compared_at, self._stand_in, is_shown],
            "added_at": list(self._added_at),
            "means": list(map(download, self._means)),
            "latest": download(self._latest) if is_shown and self._stand_in is not None else None,
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        """The inverse of `state`, once the weights have been restored."""
        if state is None:
            return
        means = state["means"]
        self._earlier, self._count, self._compared_at, self._stand_in, is_shown = state["counts"]
        self._added_at = list(state["added_at"])
        self._allocate([state["latest"], *means])
        self._shown = self._revision() if is_shown else None

    def _allocate(self, values: list[Any]) -> None:
        """The latest weights and the averages: from the host, or zeros for None."""
        learner, backend = self._learner, self._learner.backend
        self._latest, *self._means = (
            backend.vector(learner.model.size)
            if each is None
            else backend.to_device(learner.checked_vector("an average", each).copy())
            for each in values
        )
        self.shares = backend.vector(len(self._means), np.float64)

    def _is_outdated(self) -> bool:
        return self._shown != self._revision()

    def _revision(self) -> Hashable:
        learner = self._learner
        learner.device_weights()  # finds a user's edits
        return learner.backend, learner.weights.version, learner.mask_sum()
