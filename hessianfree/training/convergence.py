"""Telling when a run on noisy data has nothing more to gain."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hessianfree.objective.data import Dataset
from hessianfree.training import tuning
from hessianfree.training.feed import Feed
from hessianfree.training.held_out import squared_error_for
from hessianfree.training.learner import Learner


@dataclass
class _Gains:
    """The error after the last gain, how many updates it took, and how long ago that was."""

    error: float = math.inf
    updates_before: int = 0
    updates_since: int = 0
    epochs_since: int = 0


class Convergence:
    """Follows an error from epoch to epoch: that on held-out rows, or the training objective."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._gains = _Gains()

    def record(self, error: float, updates: int) -> None:
        """Take in the error after an epoch of so many updates."""
        gains = self._gains
        gains.updates_since += updates
        gains.epochs_since += 1
        if error + tuning.CONVERGENCE.least_gain * abs(error) < gains.error:
            self._gains = _Gains(error, gains.updates_before + gains.updates_since)

    def restart(self) -> None:
        """Count the next error as a gain, because it cannot be compared with the earlier ones."""
        self._gains.error = math.inf

    def is_reached(self, rows: Feed, is_whitened: bool) -> bool:
        """Whether the last gain is long ago, and the net has learnt something about these rows."""
        gains, tuned = self._gains, tuning.CONVERGENCE
        least_updates = tuned.least_whitened_updates if is_whitened else tuned.least_updates
        share = gains.updates_since / max(gains.updates_before + gains.updates_since, 1)
        return (
            math.isfinite(gains.error)
            and gains.epochs_since >= tuned.least_epochs
            and gains.updates_since >= least_updates
            and share >= tuned.idle_share
            and self._beats_the_mean(rows.excerpt)
        )

    def state(self) -> dict[str, Any]:
        """What `restore` takes."""
        return asdict(self._gains)

    def restore(self, state: dict[str, Any]) -> None:
        """The inverse of `state`."""
        self._gains = _Gains(**state)

    def _beats_the_mean(self, excerpt: Dataset | None) -> bool:
        """A hard task starts on a long plateau, where the net predicts the targets' mean."""
        learner = self._learner
        if excerpt is None:
            return False
        targets, shape = excerpt.targets, excerpt.rows().extent.shape(learner.model.shapes[-1])
        if np.shape(targets) != shape or targets.dtype != learner.format.dtype:
            return False  # only a user's loss knows what they mean
        known = np.ma.masked_invalid(targets.astype(float))
        of_the_mean = np.square(known - known.mean(axis=0)).filled(0).sum() / 2 / len(targets)
        unweighted = Dataset(excerpt.inputs, targets, excerpt.lengths, starts=excerpt.starts)
        (error,) = learner.queue_scores(unweighted, [squared_error_for(learner.loss)])()
        return bool(error < (1 - tuning.CONVERGENCE.least_explained) * of_the_mean)
