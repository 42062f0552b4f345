"""Dividing a limit on memory among the optimizer, the data, a batch and evaluation."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hessianfree.backend import Backend
from hessianfree.backend.memory import MemoryLimitError, in_words
from hessianfree.nn.model import Model
from hessianfree.objective.chunked import Chunked, Layout
from hessianfree.objective.grouping import Grouping
from hessianfree.objective.memory.costs import Costs, MemoryRequirement, TrainingCosts, Work
from hessianfree.support.cache import RecentlyUsed

# Of the free memory. A pool that has no limit rounds its blocks up, and others need some too.
_DEFAULT_SHARE = 0.75
# A sixteenth of the limit is left to the backend's streams and to slack, and another to evaluation.
_PARTS = 16
# No net holds more than so many arrays like its activations, or like its weights.
_MOST_ARRAYS, _MOST_VECTORS = 32, 64
# Several slots make chunks smaller, so they must keep at least this share of the batch.
_SLOTS, _WORTH_KEEPING = 4, 1 / 8


class Job(NamedTuple):
    """Training on batches of `count` examples."""

    work: Work
    count: int  # type: ignore[assignment]
    #: On a whole batch, and on chunks.
    requirements: tuple[MemoryRequirement, MemoryRequirement]
    #: What the data set would take on the device, and what it takes there in any case.
    data_bytes: int
    fixed_bytes: int
    #: Whether batches of another size take turns with these.
    has_company: bool
    #: What needs the batch whole, in words.
    obstacle: str


class MemoryPlan(NamedTuple):
    """How a job is carried out."""

    #: None for the whole batch at once.
    layout: Layout | None = None
    streams: bool = False
    requirement: MemoryRequirement | None = None
    #: The bytes of the objective, and of the optimizer with the data.
    own: int = 0
    beside: int = 0
    #: If a whole batch is worked in groups of sequences.
    grouping: Grouping | None = None


class Budget:
    """Makes the plans of one model on one backend. Without a user's limit, it refuses nothing.

    Attributes
    ----------
    usable : int
        The bytes for arrays.
    """

    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend, self._model = backend, model
        self.is_given = backend.memory_limit is not None
        self.limit = backend.memory_limit or int(_DEFAULT_SHARE * backend.free_bytes())
        self.usable = self.limit - self.limit // _PARTS - backend.least_overhead()
        layers = zip(model.layers, model.shapes, strict=True)
        self.values_per_row = sum(layer.bulk * shape.units for layer, shape in layers)
        self._plans: RecentlyUsed[MemoryPlan] = RecentlyUsed(16)
        self._costs: RecentlyUsed[Costs] = RecentlyUsed(16)

    def is_ample(self, rows: int, data_bytes: int) -> bool:
        """Whether so many rows are so far within the free memory as to need no plan."""
        values = _MOST_ARRAYS * self.values_per_row * rows + _MOST_VECTORS * self._model.size
        return (
            not self.is_given and values * self._backend.dtype.itemsize + data_bytes < self.usable
        )

    def plan(self, job: Job) -> MemoryPlan:
        """The fastest way to do a job.

        Raises
        ------
        MemoryLimitError
        """
        if job.obstacle and not self.is_given:
            return MemoryPlan()
        return self._plans.get(job, lambda: self._whole(job) or self._in_chunks(job))

    def evaluation_costs(self, work: Work) -> Costs:
        """Those of a forward pass."""
        return self._costs.get(work, lambda: Costs(self._backend, self._model, work))

    def can_evaluate(self, work: Work, count: int, room: int) -> bool:
        """Whether a pass over `count` examples fits in `room`."""
        costs = self.evaluation_costs(work)
        return self._fits(lambda size: costs.of(size) + costs.passing(size), room, count)

    def evaluation_size(self, work: Work, count: int, most: int) -> int:
        """How many of `count` examples to evaluate at a time."""
        costs = self.evaluation_costs(work)

        def total(size: int) -> int:
            return sum(map(costs.of, Layout(size, 1).slot_sizes(count))) + costs.passing(size)

        room, least = self.limit // _PARTS, min(count, work.least_chunk)
        if most >= least and self._fits(total, room, most):
            return most
        return _chunk_size(total, room, count, most, least) or least

    def refusal(self, what: str, parts: dict[str, int], advice: str = "") -> MemoryLimitError:
        """The error for work whose parts take so many bytes."""
        needed = math.ceil(
            (sum(parts.values()) + self._backend.least_overhead()) * _PARTS / (_PARTS - 2)
        )
        listed = ", ".join(f"{in_words(size)} for {name}" for name, size in parts.items() if size)
        return MemoryLimitError(
            f"memory_limit is {in_words(self.limit)}, but {what} needs {needed:,} bytes "
            f"({in_words(needed)}), with {listed}{advice}",
            needed,
        )

    def _whole(self, job: Job) -> MemoryPlan | None:
        costs = self._training_costs(job, is_split=False)
        total = partial(_bytes_when_whole, costs)
        room = self._room(job, costs)
        if self._fits(total, room, job.count):
            own = total(job.count)
            stays = job.data_bytes + own * (1 + job.has_company) <= room
            beside = costs.reserve + job.fixed_bytes + job.data_bytes * stays
            return MemoryPlan(None, not stays, costs.requirement, own, beside)
        if job.obstacle:
            parts = self._parts(job, costs) | {"the batch": total(job.count)}
            advice = f". {job.obstacle} cannot be worked in chunks: lower minibatch_size"
            raise self.refusal(f"a batch of {job.count:,}", parts, advice)
        return None

    def _in_chunks(self, job: Job) -> MemoryPlan:
        costs, count = self._training_costs(job, is_split=True), job.count
        least = min(count, job.work.least_chunk)

        def total(size: int, slots: int) -> int:
            vectors = Chunked.VECTORS * (1 + bool(costs.requirement.curvature_batch))
            return _bytes_of(costs, count, Layout(size, slots)) + vectors * costs.vector

        room, smallest = self._room(job, costs), total(least, 1)
        if smallest > room:
            if not self.is_given:
                return MemoryPlan()
            parts = self._parts(job, costs) | {"a chunk": smallest}
            whole = self._training_costs(job, is_split=False)
            rest = sum(parts.values()) - sum(self._parts(job, whole).values())
            if self._fits(partial(_bytes_when_whole, whole), rest, count):  # in less than chunks
                parts = self._parts(job, whole) | {"the batch": _bytes_when_whole(whole, count)}
                least = count
            raise self.refusal(f"training on {examples(least)} at a time", parts)
        stays = 2 * max(job.data_bytes, smallest) <= room
        room -= job.data_bytes * stays
        if job.has_company and 4 * smallest <= room:
            room //= 2
        size = _chunk_size(lambda size: total(size, _SLOTS), room, count, count, least)
        layout = Layout(size, _SLOTS)
        if (_SLOTS - 1) * size < _WORTH_KEEPING * count:
            layout = Layout(_chunk_size(lambda size: total(size, 1), room, count, count, least), 1)
        beside = costs.reserve + job.fixed_bytes + job.data_bytes * stays
        return MemoryPlan(layout, not stays, costs.requirement, total(*layout), beside)

    def _fits(self, cost: Callable[[int], int], room: int, count: int) -> bool:
        if self._model.recordable:
            return count <= room and cost(count) <= room
        # A user's nonlinearity really runs, so it is not shown far more rows than fit.
        return _largest(cost, room, count) == count

    def _training_costs(self, job: Job, is_split: bool) -> TrainingCosts:
        key = job.work, job.requirements[is_split], is_split
        costs = self._costs.get(key, lambda: TrainingCosts(self._backend, self._model, *key))
        assert isinstance(costs, TrainingCosts)
        return costs

    def _parts(self, job: Job, costs: TrainingCosts) -> dict[str, int]:
        return {"the weights and the optimizer": costs.reserve, "the data": job.fixed_bytes}

    def _room(self, job: Job, costs: TrainingCosts) -> int:
        return self.usable - self.limit // _PARTS - sum(self._parts(job, costs).values())


def _bytes_when_whole(costs: TrainingCosts, count: int) -> int:
    return _bytes_of(costs, count, Layout(count, 1))


def _bytes_of(costs: TrainingCosts, count: int, layout: Layout) -> int:
    """Those of the buffers for a batch, and for its curvature batch."""
    sizes, part = layout.slot_sizes(count), min(count, costs.requirement.curvature_batch or 0)
    if costs.requirement.is_part:
        # A process's share varies: any chunk may be left over, and replays keep the last share.
        most = Layout(layout.size, layout.slots + 1)
        sizes += 2 * most.slot_sizes(min(part, most.size * most.slots))
    elif part < count:
        sizes += layout.slot_sizes(part)
    return sum(map(costs.of, sizes)) + costs.passing(layout.size)


def examples(count: int) -> str:
    """So many, for a message."""
    return "one example" if count == 1 else f"{count:,} examples"


def _largest(cost: Callable[[int], int], room: int, most: int) -> int:
    """Nearly the largest size up to `most` that fits; else 0. It tries none that is far beyond."""
    fits, guess = 0, 1
    while cost(guess) <= room:
        if guess == most:
            return most
        fits, guess = guess, min(4 * guess, most)
    while guess - fits > 1 + fits // 32:
        middle = (fits + guess) // 2
        fits, guess = (middle, guess) if cost(middle) <= room else (fits, middle)
    return fits


def _chunk_size(total: Callable[[int], int], room: int, count: int, most: int, least: int) -> int:
    """A large size of chunk that fits, and leaves few of `count` examples over; else 0."""

    def evenest(size: int) -> int:
        return min(range(size, size - size // 8 - 1, -1), key=lambda each: count % each)

    if total(least) > room:
        return 0
    return evenest(max(least, _largest(lambda size: total(evenest(max(least, size))), room, most)))
