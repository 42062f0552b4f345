"""The objective on a batch whose rows lie in several processes."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any, Self

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.objective import Objective
from hessianfree.objective.contract import Piece
from hessianfree.objective.data import Rollout, Rows
from hessianfree.objective.summed import Summed
from hessianfree.processes.process_group import ProcessGroup
from hessianfree.support.cache import RecentlyUsed
from hessianfree.training.learner import Learner, Request

#: With so many rows for each process, one more or fewer is of no statistical account.
PLENTY = 16


class SharedObjective(Summed):
    """The sum of each process's objective on its own rows.

    A process that has none takes part with a stand-in, whose loss counts for nothing.
    """

    def __init__(self, group: ProcessGroup, learner: Learner) -> None:
        super().__init__(learner.backend, learner.device_weights())
        self._group, self._learner = group, learner
        self._term: Callable[[], Any]  # weak, because the engine may want its memory back
        self._counts: np.ndarray
        self._part: SharedObjective | None = None
        # By their terms, whose arrays they would otherwise keep alive.
        self._products: MutableMapping[Objective, RecentlyUsed[Callable[[], None]]]
        self._products = weakref.WeakKeyDictionary()

    def select(self, rows: Rows | Rollout, counts: np.ndarray, request: Request) -> None:
        """Make `rows` the learner's batch, and this process's share of one with these counts."""
        self._count_rows(counts)
        self._learner.select(rows, self._as_a_share(request))

    def refreshed(self, request: Request) -> Self:
        """Itself, for use until the learner is next asked for an objective."""
        self._term = weakref.ref(self._learner.own_objective(self._as_a_share(request)))
        return self

    def terms(self) -> Iterator[Objective]:
        yield self._term()

    def pieces(self) -> Iterator[Piece]:
        rank = self._group.rank
        return (piece._replace(place=(rank, *piece.place)) for piece in super().pieces())

    def all_reduce(self, array: Array) -> None:
        self._group.all_reduce(self.backend, array)

    def part(self, count: int, seed: int) -> Objective:
        if count >= self.count:
            return self
        # Each process gives its proportion. Sizes that stay the same keep their buffers.
        rank, size = self._group.rank, self._group.size
        rounding = 0 if count >= PLENTY * size else np.random.default_rng(seed).integers(self.count)
        counts = np.diff((np.cumsum(self._counts) * count + rounding) // self.count, prepend=0)
        part = self._part = self._part or SharedObjective(self._group, self._learner)
        part._count_rows(counts)
        own = max(int(counts[rank]), 1)
        part._term = weakref.ref(self._term().part(own, seed * size + rank, part._scale))
        return part

    def _apply(self, precision: Precision, v: Array, out: Array) -> None:
        """An exchange cannot be recorded, but the product before it can."""
        curvature = self._term().curvature(precision)
        multiply: Callable[[], None] = partial(curvature.apply, v, out)
        if curvature.recordable:
            products = self._products.setdefault(self._term(), RecentlyUsed(4))
            key = curvature, id(v), id(out)
            multiply = products.get(key, partial(self.backend.record, multiply))
        multiply()
        self.all_reduce(out)

    def _count_rows(self, counts: np.ndarray) -> None:
        self._counts, self.count = counts, int(counts.sum())
        self._scale = 1 / self.count if counts[self._group.rank] else 0.0
        self.forget()

    def _as_a_share(self, request: Request) -> Request:
        return request._replace(scale=self._scale, rank=self._group.rank)
