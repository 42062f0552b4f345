"""One pass over the data: batches, and the updates made on them."""

import math
from collections.abc import Iterator

import numpy as np

from hessianfree.backend import Array
from hessianfree.backend.mirror import Snapshot
from hessianfree.objective.data import Dataset, Rollout, Rows, Source
from hessianfree.optimizers.base import Optimizer, stays_on_device
from hessianfree.support import validation
from hessianfree.training.learner import Learner


class Updater:
    """Trains a learner on a data set, and never leaves it with weights that overflow.

    Attributes
    ----------
    last_update : array
        What was last added to the weights.
    """

    def __init__(self, learner: Learner, data: Source, minibatch_size: int | None) -> None:
        self.last_update: Array = None
        self._learner = learner
        self._data = data
        self._all_rows = data.rows() if isinstance(data, Dataset) else None
        size = validation.whole_number("minibatch_size", minibatch_size or 0, 0)
        self._batch_size = size or len(data)
        self._last_good: Snapshot | None = None

    def epoch(self, optimizer: Optimizer, printing: bool) -> Iterator[None]:
        """Update the weights once per batch, yielding after each."""
        for rows in self._batches(optimizer):
            try:
                self._learner.select(rows)
                loss = self._learner.objective().value()
            except OverflowError:
                loss = math.inf
            self.require_finite(loss)
            self._learner.inspect_batch()
            self._apply(self._ask(optimizer, printing))
            yield

    def require_finite(self, loss: float) -> None:
        """Note the weights as good if `loss` is finite; else go back to the last good ones."""
        learner = self._learner
        if math.isfinite(loss):
            self._last_good = Snapshot.of(learner.backend, learner.device_weights())
            return
        if self._last_good is None:
            raise StartingLossError(
                f"the loss {learner.loss!r} is not finite at the starting weights; "
                "check the loss, the weights and the scale of the data"
            )
        learner.weights.host()[...] = self._last_good.host()
        raise OverflowError(
            f"training diverged: the loss {learner.loss!r} is no longer finite. W holds the last "
            "weights at which it was; try a smaller learning rate"
        )

    def _batches(self, optimizer: Optimizer) -> Iterator[Rows | Rollout]:
        order = self._learner.rng.permutation(len(self._data))
        whole = self._batch_size >= len(self._data)
        if self._all_rows and whole and not self._learner.calls_user_code(optimizer):
            yield self._all_rows  # nothing can see their order, so they can stay where they are
            return
        for start in range(0, len(order), self._batch_size):
            yield self._data.rows(order[start : start + self._batch_size])

    def _ask(self, optimizer: Optimizer, printing: bool) -> Array:
        learner = self._learner
        if stays_on_device(optimizer):
            with np.errstate(all="ignore"):  # `_apply` reports overflow
                return optimizer.device_update(*learner.problem())
        name = f"the result of {type(optimizer).__name__}.compute_update"
        result = optimizer.compute_update(printing)
        backend = learner.backend
        update = backend.to_device(learner.checked_vector(name, result).copy())
        if (free := learner.free_weights()) is not None:
            backend.multiply(update, free, update)
        return update

    def _apply(self, update: Array) -> None:
        learner, backend = self._learner, self._learner.backend
        moved = backend.vector(learner.model.size)
        with np.errstate(all="ignore"):
            backend.combine(1, learner.device_weights(), 1, update, moved)
            if not math.isfinite(backend.inner(moved, moved)):
                raise OverflowError(
                    "training diverged: an update is not finite. W holds the weights from before "
                    "it; try a smaller learning rate"
                )
        learner.weights.assign(backend, moved)
        self.last_update = update


class StartingLossError(ValueError, OverflowError):
    """The loss is not finite before any update: bad input, and an overflow too."""
