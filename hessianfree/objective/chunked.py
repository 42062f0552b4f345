"""The objective on a batch that is too large to work on at once, or too uneven in its lengths."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.objective.batch import BatchObjective, Lent, Moment
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Extent, Rollout, Rows
from hessianfree.objective.grouping import Grouping
from hessianfree.objective.summed import Summed


class Layout(NamedTuple):
    """Chunks of `size` examples, and a shorter last one.

    The whole ones have `slots` sets of buffers. The first chunks keep theirs, the others take turns
    in the last set, and the shorter one has its own.
    """

    size: int
    slots: int

    def slot_sizes(self, count: int) -> list[int]:
        """The examples in each set of buffers, for a batch of `count`."""
        whole, rest = divmod(count, self.size)
        return [self.size] * min(self.slots, whole) + [rest] * (rest > 0)


class Chunked(Summed):
    """An `Objective` for batches of one size, as a sum over chunks.

    Attributes
    ----------
    rows : Rows or None
        The examples of the batch.
    """

    VECTORS = Summed.VECTORS + 1

    def __init__(
        self,
        backend: Backend,
        weights: Array,
        extent: Extent,
        layout: Layout,
        new_slot: Callable[[Extent, Lent], BatchObjective],
    ) -> None:
        super().__init__(backend, weights)
        self.count, self.layout = extent.count, layout
        self.rows: Rows | None = None
        self._new_slot = new_slot
        self._lent = Lent(gradient=self._addend, trial_weights=backend.vector(weights.shape[0]))
        self._slots = [
            new_slot(extent._replace(count=size), self._lent)
            for size in layout.slot_sizes(extent.count)
        ]
        self._held: dict[BatchObjective, tuple[int, Rows]] = {}
        self._graphs: dict[Callable[..., None], Callable[[], None]] = {}
        self._part: Chunked | None = None
        self._criterion, self._moment = Criterion(()), Moment(0, 0)

    def move_to(self, rows: Rows | Rollout, criterion: Criterion, moment: Moment) -> None:
        """Become the objective of these rows and this loss, at the weights as they are now."""
        assert isinstance(rows, Rows)
        if moment.scale is None:
            moment = moment._replace(scale=1 / self.count)
        has_moved = (rows, criterion, moment) != (self.rows, self._criterion, self._moment)
        if has_moved or criterion.calls_user_loss:  # which may change unseen
            self.forget()
        if rows is not self.rows:
            self._held.clear()
        self.rows, self._criterion, self._moment = rows, criterion, moment
        if has_moved and criterion.calls_user_loss:
            self._require_sum_over_examples()

    def unload(self) -> None:
        """Let go of the data set."""
        self.rows = None
        self._held.clear()
        for slot in self._slots:
            slot.unload()
        if self._part is not None:
            self._part.unload()

    def terms(self) -> Iterator[BatchObjective]:
        for slot, rows in self._chunks():
            slot.move_to(rows, self._criterion, self._moment)
            yield slot

    def part(self, count: int, seed: int, scale: float | None = None) -> "Chunked":
        """As for any `Objective`, or with another `scale` than 1 over the count."""
        if count >= self.count and scale is None:
            return self
        assert self.rows is not None
        rows = self.rows.sample(count, seed)
        if self._part is None or self._part.count != count:
            self._part = None  # first, so that the new one can have its memory
            self._part = self._of_extent(rows.extent)
        self._part.move_to(rows, self._criterion, self._moment._replace(scale=scale))
        return self._part

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        if weights is None and self._value is not None:
            super().write_value(out)
            return
        self._tried = self._tried if weights is None else weights
        self.backend.fill(out, 0)
        for slot in self.terms() if weights is None else self._loaded():
            slot.add_value(out, weights)

    def gradient(self) -> Array:
        def with_value(slot: BatchObjective) -> Array:  # which spares a pass over the data
            slot.add_value(self._total)
            return slot.gradient()

        if not self._has_gradient:
            self.backend.fill(self._total, 0)
            self._sum_vectors(with_value)  # type: ignore[arg-type]
            self._value, self._has_gradient = read_loss(self.backend.download(self._total)), True
        return self._gradient

    def outputs(self, weights: Array | None = None) -> list[np.ndarray]:
        """Every layer's output, on the host."""
        slots = self.terms() if weights is None else self._loaded()
        return self._joined([slot.outputs(weights) for slot in slots])

    def derivatives(self) -> list[np.ndarray]:
        """The derivative of every layer's nonlinearity, on the host."""
        return self._joined([slot.derivatives() for slot in self.terms()])

    # Products work between fixed vectors, so that one CUDA graph serves all the chunks of a slot.

    def _apply(self, precision: Precision, v: Array, out: Array) -> None:
        backend, factor, addend = self.backend, self._lent.trial_weights, self._addend
        backend.copy(v, factor)
        backend.fill(out, 0)
        for slot in self.terms():
            self._replay(slot.product(precision).apply, factor, addend)
            backend.combine(1, out, 1, addend, out)

    def _on_plane(self, precision: Precision, u: Array, v: Array, out: Array) -> None:
        backend, factors = self.backend, (self._lent.trial_weights, self._addend)
        for vector, factor in zip((u, v), factors, strict=True):
            backend.copy(vector, factor)
        backend.fill(self._scalars, 0)
        for slot in self.terms():
            self._replay(slot.product(precision).add_on_plane, *factors, self._scalars)
        backend.upload(backend.download(self._scalars), out)

    def _replay(self, work: Callable[..., None], *fixed: Array) -> None:
        if work not in self._graphs:
            self._graphs[work] = self.backend.record(partial(work, *fixed))
        self._graphs[work]()

    def _require_sum_over_examples(self) -> None:
        first, rows, self.rows = next(self.terms()), self.rows, None  # until the check has passed
        self._criterion.require_sum_over_examples(first.forward)
        self.rows = rows

    def _of_extent(self, extent: Extent) -> "Chunked":
        return Chunked(self.backend, self.weights, extent, self.layout, self._new_slot)

    def _loaded(self) -> Iterator[BatchObjective]:
        """Like `terms`, for work at other weights only."""
        for slot, rows in self._chunks():
            slot.load(rows, self._criterion, self._moment)
            yield slot

    def _chunks(self) -> Iterator[tuple[BatchObjective, Rows]]:
        assert self.rows is not None
        data, indices, (size, slots) = self.rows.data, self.rows.indices, self.layout
        for index, start in enumerate(range(0, self.count, size)):
            slot = self._slots[min(index, slots - 1) if start + size <= self.count else -1]
            if slot not in self._held or self._held[slot][0] != index:
                self._held[slot] = index, data.rows(indices[start : start + size])
            slot.place = (index,)
            yield slot, self._held[slot][1]

    def _joined(self, chunks: list[list[np.ndarray]]) -> list[np.ndarray]:
        return [np.concatenate(layer) for layer in zip(*chunks, strict=True)]


class Grouped(Chunked):
    """Its chunks are groups of sequences of about one length, each with buffers of its own."""

    def __init__(
        self,
        backend: Backend,
        weights: Array,
        extent: Extent,
        grouping: Grouping,
        new_slot: Callable[[Extent, Lent], BatchObjective],
    ) -> None:
        # There are no slots until the rows are known.
        super().__init__(backend, weights, extent, Layout(extent.count, 0), new_slot)
        self._grouping, self._steps = grouping, extent.steps or 1
        self._places: list[np.ndarray] = []

    def _require_sum_over_examples(self) -> None:
        """A user's loss gets the sequences of one length at a time in any case."""

    def _of_extent(self, extent: Extent) -> "Grouped":
        return Grouped(self.backend, self.weights, extent, self._grouping, self._new_slot)

    def _chunks(self) -> Iterator[tuple[BatchObjective, Rows]]:
        if not self._held:
            self._regroup()
        return ((slot, rows) for slot, (_, rows) in list(self._held.items()))

    def _regroup(self) -> None:
        assert self.rows is not None
        self._places, groups = map(list, zip(*self._grouping.groups(self.rows), strict=True))
        extents = [rows.extent for rows in groups]
        if extents != [slot.forward.batch.extent for slot in self._slots]:
            self._slots, self._graphs = [], {}  # first, so that the new ones can have their memory
            self._slots = [self._new_slot(extent, self._lent) for extent in extents]
        for index, (slot, rows) in enumerate(zip(self._slots, groups, strict=True)):
            slot.place, self._held[slot] = (index,), (index, rows)

    def _joined(self, chunks: list[list[np.ndarray]]) -> list[np.ndarray]:
        """In the order of the rows, padded with zeros."""
        layers = [np.zeros((self.count, self._steps, *x.shape[2:]), x.dtype) for x in chunks[0]]
        for places, chunk in zip(self._places, chunks, strict=True):
            for whole, values in zip(layers, chunk, strict=True):
                whole[places, : values.shape[1]] = values
        return layers
