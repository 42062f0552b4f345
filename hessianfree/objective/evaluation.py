"""Forward passes over whole data sets, a chunk at a time: their losses and their outputs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.loss_funcs import LossFunction
from hessianfree.nn.model import Model
from hessianfree.objective.buffers import Batch
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Dataset, Extent, PlantSource, Rollout, Rows, Source
from hessianfree.objective.forward import ForwardPass, HostForward
from hessianfree.objective.grouping import Grouping
from hessianfree.objective.memory.costs import Work
from hessianfree.objective.memory.holdings import Holdings
from hessianfree.objective.results import in_order, joined
from hessianfree.objective.starts import SequenceState

#: A chunk has at most as many examples as have this many activations between them.
CHUNK_VALUES = 2**26

#: Reads some results, and only then waits for the device, so the host can queue more work first.
Queued: TypeAlias = Callable[[], list[float]]


class Evaluator:
    """Evaluates a model at any weights. Losses come from a user's `replacement`, if any."""

    def __init__(
        self, backend: Backend, model: Model, replacement: HostForward | None, holdings: Holdings
    ) -> None:
        self._backend, self._model = backend, model
        self._replacement = replacement
        self._holdings = holdings

    def queue_losses(
        self,
        data: Source,
        losses: Sequence[LossFunction],
        weights: Array,
        precision: Precision = Precision.FULL,
    ) -> Queued:
        """Each loss on a whole data set, from one pass; infinite if anything overflows."""
        if groups := self._groups(data):
            parts = [self._losses(rows.subset(), losses, weights, precision) for rows in groups]
            counts = [rows.extent.count for rows in groups]
            return lambda: np.average([read() for read in parts], 0, counts).tolist()
        return self._losses(data, losses, weights, precision)

    def by_groups(self, data: Source, compute: Callable[[Any], Any]) -> Any:
        """``compute(data)``, which gives lists of sequences, at the cost of their real steps."""
        if groups := self._groups(data):
            order = np.argsort(np.concatenate([rows.indices for rows in groups]))
            return in_order([compute(rows.subset()) for rows in groups], order)
        return compute(data)

    def predictions(self, data: Source, weights: Array) -> Any:
        """The last layer's output, in the form that the inputs had."""

        def of(part: Source) -> Any:
            chunks = [each.output(-1) for each in self.forward_passes(part, weights)]
            return joined(part, chunks, self._model.last)

        return self.by_groups(data, of)

    def _groups(self, data: Source) -> list[Rows]:
        """Of sequences of about one length; none if the data is to stay in one piece."""
        grouping = None if self._replacement else Grouping.of(self._backend, self._model, data)
        if grouping is None or not isinstance(data, Dataset):
            return []
        return [rows for _, rows in grouping.groups(data.rows())]

    def _losses(
        self, data: Source, losses: Sequence[LossFunction], weights: Array, precision: Precision
    ) -> Queued:
        criteria = [Criterion.of(loss, self._model, self._replacement is None) for loss in losses]
        joint = Criterion(tuple(term for criterion in criteria for term in criterion.terms))
        passes = self._passes_over(data, weights, joint, precision, False, self._replacement)
        totals = None
        try:
            for forward, rows in passes:
                forward.run(rows)
                if totals is None:
                    totals = self._backend.vector(len(losses), np.float64)
                    if rows.extent.count < len(data):
                        joint.require_sum_over_examples(forward)
                for index, criterion in enumerate(criteria):
                    criterion.add_value(forward, 1 / len(data), totals[index : index + 1])
                forward.batch.unload()
        except OverflowError:
            return lambda: [np.inf] * len(losses)
        return lambda: [read_loss(total) for total in self._backend.download(totals)]

    def forward_passes(
        self,
        data: Source,
        weights: Array,
        differentiate: bool = False,
        start: SequenceState | None = None,
        whole: bool = False,
    ) -> Iterator[ForwardPass]:
        """Run the model's own forward pass, and yield it after each chunk."""
        options = Precision.FULL, differentiate, None, whole or start is not None
        is_away = isinstance(data, Dataset) and data.device_bytes(self._backend)[0] > 0
        for forward, rows in self._passes_over(data, weights, Criterion(()), *options):
            # Only the chunk goes to the device, however large the data set is.
            if isinstance(rows, Rows) and is_away and not rows.data.streams:
                rows = rows.examples.rows()
            forward.run(rows, start)
            forward.batch.unload()
            yield forward

    def chunks(self, data: Source) -> Iterator[Rows | Rollout]:
        """Split a data set into the parts that are evaluated at a time."""
        return _split(data, self._chunk_size(data, Criterion(()))[0])

    @cached_property
    def _weights(self) -> Array:
        """Those that all its passes read."""
        return self._backend.vector(self._model.size)

    def _passes_over(
        self,
        data: Source,
        weights: Array,
        criterion: Criterion,
        precision: Precision,
        differentiate: bool,
        replacement: HostForward | None,
        whole: bool = False,
    ) -> Iterator[tuple[ForwardPass, Rows | Rollout]]:
        """Each chunk of a data set, with a pass of its size that has these weights."""
        backend, model, holdings = self._backend, self._model, self._holdings
        whole = whole or replacement is not None
        size, work = self._chunk_size(data, criterion, precision, differentiate, whole)
        options = differentiate, criterion.reads_logits, replacement, precision
        if work is not None:
            holdings.make_room_for_passes(work, options, size, len(data))
        if isinstance(data, Dataset):
            holdings.stream_if_large(data)

        def build(extent: Extent) -> ForwardPass:
            batch = Batch(backend, model, extent)
            return ForwardPass(backend, model, batch, self._weights, *options)

        for index, rows in enumerate(_split(data, size)):
            forward = holdings.forward_pass(rows.extent, work, options, partial(build, rows.extent))
            if index == 0 or criterion.calls_user_loss:  # which may run the net at other weights
                backend.copy(weights, self._weights)
            yield forward, rows

    def _chunk_size(
        self,
        data: Source,
        criterion: Criterion,
        precision: Precision = Precision.FULL,
        differentiate: bool = False,
        whole: bool = False,
    ) -> tuple[int, Work | None]:
        """How many examples to take at a time, and the work if that needed a plan."""
        budget, count, steps = self._holdings.budget, len(data), data.steps or 1
        whole = whole or isinstance(data, PlantSource)
        usual = min(count, max(1, CHUNK_VALUES // (steps * budget.values_per_row)))
        # A user's loss need not be a sum over the examples, so it gets all if there is room.
        wanted = count if whole or criterion.calls_user_loss else usual
        if budget.is_ample(wanted * steps, 0) or (whole and not budget.is_given):
            return wanted, None
        work = Work.of(self._backend, self._model, data, criterion, precision, None, differentiate)
        if whole or (
            work.calls_user_loss and budget.can_evaluate(work, count, self._holdings.room)
        ):
            return count, work
        return budget.evaluation_size(work, count, usual), work


def _split(data: Source, size: int) -> Iterator[Rows | Rollout]:
    for start in range(0, len(data), size):
        yield data.rows(np.arange(start, min(start + size, len(data))))
