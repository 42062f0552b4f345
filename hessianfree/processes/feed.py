"""A data set whose rows lie in several processes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hessianfree.backend import Precision
from hessianfree.loss_funcs import LossFunction
from hessianfree.objective import Objective
from hessianfree.objective.criterion import read_loss
from hessianfree.objective.data import Dataset, Source
from hessianfree.objective.evaluation import Queued
from hessianfree.objective.sizes import Sizes
from hessianfree.processes.objective import PLENTY, SharedObjective
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.training.feed import Feed, cut
from hessianfree.training.learner import Learner, Request

_STAND_IN = np.arange(1)


class SharedFeed(Feed):
    """The rows of all processes, numbered in the order of the ranks. All get the same results."""

    def __init__(
        self, group: ProcessGroup, learner: Learner, shard: Source, counts: np.ndarray
    ) -> None:
        super().__init__(learner, shard)
        self._group = group
        self._counts = counts
        self._objective: SharedObjective | None = None

    def __len__(self) -> int:
        return int(self._counts.sum())

    def sizes(self, batch: int, loss: LossFunction | None = None) -> Sizes:
        own = super().sizes(self._share_of(batch), loss), self.steps or 1
        each, longest = zip(*self._group.gather(own), strict=True)
        if len(steps := sorted(set(longest))) > 1:
            raise ValueError(f"the plants of all processes must have as many steps, not {steps}")
        return each[0]._replace(
            examples=len(self),
            batch=min(batch, len(self)),
            steps=max(sizes.steps for sizes in each),
            residuals=max(sizes.residuals for sizes in each),
            targets=float(np.average([sizes.targets for sizes in each], weights=self._counts)),
            is_split=True,
        )

    def deal(self, plan: Callable[[int], list[int]], is_hurried: bool) -> list[np.ndarray]:
        """Every batch takes the same share of each process's rows, so that none has to wait."""
        self._count_plants()
        rows = self.trained
        sizes, order = plan(len(rows)), None
        if self._group.rank == 0:
            order = self._shuffled(rows, len(sizes), is_hurried)
        if len(sizes) == 1:
            return [rows]
        if order is not None:
            by_rank = order[np.argsort(self._ranks_of(order), kind="stable")]
            turns = np.concatenate([(np.arange(n) + 0.5) / n for n in self._counts_of(rows)])
            order = by_rank[np.argsort(turns, kind="stable")]
        batches = cut(self._group.tell(order), sizes)  # type: ignore[arg-type]
        if sizes[0] >= PLENTY * self._group.size:  # like follows like, and keeps its buffers
            batches.sort(key=lambda batch: (-len(batch), *self._counts_of(batch)))
        return batches

    def select(self, indices: np.ndarray, is_order_seen: bool, request: Request) -> None:
        if self._objective is None or self._objective.backend is not self._learner.backend:
            self._objective = SharedObjective(self._group, self._learner)
        is_all = len(indices) == len(self)
        own = np.arange(len(self._data)) if is_all else self._own(indices)
        rows = self._rows(own if len(own) else _STAND_IN, is_order_seen)
        self._objective.select(rows, self._counts if is_all else self._counts_of(indices), request)

    def objective(self, request: Request) -> Objective:
        assert self._objective is not None
        return self._objective.refreshed(request)

    def queue_scores(
        self, measures: Sequence[LossFunction | None], precision: Precision = Precision.FULL
    ) -> Queued:
        self._count_plants()
        own = (
            super().queue_scores(measures, precision)()
            if self._has_rows()
            else [0.0] * len(measures)
        )
        shares = (self._counts / len(self)).tolist()
        found = [
            read_loss(sum(share * mean for share, mean in zip(shares, means, strict=True)))
            for means in zip(*self._group.gather(own), strict=True)
        ]
        return lambda: found

    def gather(self, value: Any) -> list[Any]:
        return self._group.gather(value)

    def fingerprint(self, method: str) -> list[int]:
        """That of the shards joined end to end, in one process."""
        self._count_plants()
        return super().fingerprint(method)

    def _has_rows(self) -> bool:
        return bool(self._counts[self._group.rank])

    def _examples(self, indices: np.ndarray) -> Dataset:
        own = self._own(indices)
        return Dataset.joined([*filter(None, self.gather(len(own) and super()._examples(own)))])

    def _subset(self, indices: np.ndarray) -> Feed:
        assert isinstance(self._data, Dataset)
        own = self._own(indices)
        shard = self._data.rows(own if len(own) else _STAND_IN).subset()
        return SharedFeed(self._group, self._learner, shard, self._counts_of(indices))

    def _count_plants(self) -> None:
        if not isinstance(self._data, Dataset):  # a curriculum may change their batches
            self._counts = np.array(self._group.gather(len(self._data)))

    def _ranks_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self._counts), indices, side="right")

    def _counts_of(self, indices: np.ndarray) -> np.ndarray:
        return np.bincount(self._ranks_of(indices), minlength=self._group.size)

    def _own(self, indices: np.ndarray) -> np.ndarray:
        """Those of the rows that this process has, by its own numbers."""
        shifted = indices - self._counts[: self._group.rank].sum()
        return shifted[(shifted >= 0) & (shifted < self._counts[self._group.rank])]
