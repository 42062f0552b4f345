"""A data set as training uses it: dealt into batches, and scored."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.backend import Precision
from hessianfree.loss_funcs import LossFunction
from hessianfree.objective import Objective
from hessianfree.objective.data import Dataset, Rollout, Rows, Source
from hessianfree.objective.episodes import StepSource
from hessianfree.objective.evaluation import Queued
from hessianfree.objective.sizes import Sizes
from hessianfree.training import fingerprints, tuning
from hessianfree.training.learner import Learner, Request, Scaled


class Feed:
    """The examples of a learner, all in this process."""

    def __init__(self, learner: Learner, data: Source) -> None:
        self._learner = learner
        self._data = data
        self._all_rows = data.rows() if isinstance(data, Dataset) else None
        self._not_held_out: np.ndarray | None = None
        self._mixed: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._data)

    @property
    def own(self) -> Any:
        """The `Source` of this process."""
        return self._data

    @property
    def steps(self) -> int | None:
        """The length of the longest sequence, or of a plant's rollout now."""
        return self._data.steps

    def mean_steps(self) -> float:
        """The real steps of a data set's sequences, on average over all processes."""

        def of_shard(data: Dataset) -> int:
            return len(data) * (data.steps or 1) if data.lengths is None else data.lengths.sum()

        return self._total(of_shard) / len(self)

    @property
    def trained(self) -> np.ndarray:
        """The rows that are dealt into batches."""
        return np.arange(len(self)) if self._not_held_out is None else self._not_held_out

    def hold_out(self, indices: np.ndarray) -> "Feed":
        """Leave some rows out of every batch, and return them. `scores` still counts them."""
        self._not_held_out, self._mixed = np.delete(np.arange(len(self)), indices), None
        return self._subset(indices)

    def sizes(self, batch: int, loss: LossFunction | None = None) -> Sizes:
        """The sizes of training on batches of so many examples."""
        return self._learner.sizes_of(self._data, batch, loss)

    def planned(self, batch: int, scaled: Scaled, precision: Precision = Precision.FULL) -> Sizes:
        """Like `sizes`, with a plan for the memory, whose limit may be refused."""
        sizes = self.sizes(batch, scaled.loss)
        sizes = sizes._replace(coordinates=scaled.coordinates, is_standard=scaled.is_standard)
        sizes = sizes._replace(examples=max(len(self.trained), sizes.batch))
        return self._learner.planned(
            sizes, self._data, self._share_of(batch), scaled.loss, precision
        )

    def deal(self, plan: Callable[[int], list[int]], is_hurried: bool) -> list[np.ndarray]:
        """The rows of each batch of an epoch. ``plan(examples)`` gives their counts."""
        rows = self.trained
        counts = plan(len(rows))
        return cut(self._shuffled(rows, len(counts), is_hurried), counts)

    def select(self, indices: np.ndarray, is_order_seen: bool, request: Request) -> None:
        """Make some rows the current batch."""
        self._learner.select(self._rows(indices, is_order_seen), request)

    def objective(self, request: Request) -> Objective:
        """The objective on the current batch."""
        return self._learner.objective(request)

    def scores(
        self, measures: Sequence[LossFunction | None], precision: Precision = Precision.FULL
    ) -> list[float]:
        """Each measure, or for None the loss, on all the examples at the current weights."""
        return self.queue_scores(measures, precision)()

    def queue_scores(
        self, measures: Sequence[LossFunction | None], precision: Precision = Precision.FULL
    ) -> Queued:
        """The same, to be read later."""
        return self._learner.queue_scores(self._data, measures, precision)

    def sample(self, count: int) -> "Feed":
        """At most so many of the examples, and always the same ones."""
        if not isinstance(self._data, Dataset) or len(self) <= count:
            return self
        return self._subset(np.random.default_rng(0).choice(len(self), count, replace=False))

    @cached_property
    def excerpt(self) -> Dataset | None:
        """Enough of the examples to see their scale, on the host; None for a plant."""
        return self.excerpt_of(tuning.DATA.excerpt_rows, tuning.DATA.excerpt_values)

    def excerpt_of(self, rows: int, values: int) -> Dataset | None:
        """An `excerpt` of at most so many rows, and about so many values."""
        data = self._data
        if not isinstance(data, Dataset):
            return None
        values_each = max(array.size for array in data.arrays) / len(data)
        count = int(np.clip(values / values_each, tuning.DATA.least_excerpt_rows, rows))
        chosen = np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False)
        return self._examples(np.sort(chosen))

    def gather(self, value: Any) -> list[Any]:
        """What each process of the run passes as `value`."""
        return [value]

    def fingerprint(self, method: str) -> list[int]:
        """Plain data by which the examples are known again; a `Plant`, by its shape.

        "rows" tells any other examples from these, in whatever order. "sample" reads only a few.
        "values" is what some older checkpoints have.
        """
        data = self._data
        if isinstance(data, StepSource):
            return [len(self), sum(self.gather(data.plant._checksum()))]
        if not isinstance(data, Dataset):
            return [len(self), data.steps or 1] if method == "rows" else [len(self)]
        shape = [len(self), *data.inputs.shape[1:]]
        if method == "sample":
            sample = self._examples(fingerprints.sampled_rows(len(self)))
            return [*shape, *fingerprints.checksums(sample)]
        if method == "values":
            return [len(self), self._total(fingerprints.sum_of_values) % 2**63]
        return [*shape, self._hash_of_rows]

    @cached_property
    def _hash_of_rows(self) -> int:
        return self._total(fingerprints.sum_of_row_hashes) % 2**64

    def _shuffled(self, rows: np.ndarray, batches: int, is_hurried: bool) -> np.ndarray:
        """The `trained` rows. A full shuffle of many takes half as long as their quickest epoch."""
        rng = self._learner.rng
        pieces = max(tuning.LOOP.shuffled_pieces, tuning.LOOP.pieces_per_batch * batches)
        if not is_hurried or len(rows) < 2 * pieces:
            return rng.permutation(rows)
        if self._mixed is None:
            self._mixed = np.random.default_rng(0).permutation(rows)
        order, length = np.roll(self._mixed, rng.choice(len(rows))), len(rows) // pieces
        whole = order[len(rows) % length :].reshape(-1, length)
        whole[...] = whole[rng.permutation(len(whole))]
        return order

    def _total(self, of_shard: Callable[[Dataset], int]) -> int:
        assert isinstance(self._data, Dataset)
        return sum(self.gather(of_shard(self._data) if self._has_rows() else 0))

    def _has_rows(self) -> bool:
        """Whether this process has examples of its own."""
        return True

    def _share_of(self, batch: int) -> int:
        """How many of a batch's examples this process has."""
        return math.ceil(min(batch, len(self)) * len(self._data) / len(self))

    def _examples(self, indices: np.ndarray) -> Dataset:
        """Some of the examples, by increasing indices, on the host."""
        assert isinstance(self._data, Dataset)
        return self._data.rows(indices).examples

    def _subset(self, indices: np.ndarray) -> "Feed":
        assert isinstance(self._data, Dataset)
        return Feed(self._learner, self._data.rows(indices).subset())

    def _rows(self, indices: np.ndarray, is_order_seen: bool) -> Rows | Rollout:
        if self._all_rows and len(indices) == len(self._data) and not is_order_seen:
            return self._all_rows  # they can stay where they are
        return self._data.rows(indices)


def cut(order: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    """Split a sequence of rows into batches."""
    return np.split(order, np.cumsum(counts[:-1], dtype=int))
