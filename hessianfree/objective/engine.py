"""One model on one backend, with the buffers and recordings that its work reuses."""

from collections.abc import Iterator

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.loss_funcs import LossFunction
from hessianfree.nn.model import Model
from hessianfree.objective.batch import BatchObjective
from hessianfree.objective.criterion import Criterion, read_loss
from hessianfree.objective.data import Batch, Dataset, Rows
from hessianfree.objective.forward import ForwardPass, HostForward
from hessianfree.support.cache import RecentlyUsed

#: Evaluation takes as many examples at a time as have this many activations between them.
CHUNK_VALUES = 2**24


class Engine:
    """Builds objectives, and evaluates whole data sets in bounded memory.

    Parameters
    ----------
    backend : Backend
    model : Model
    weights : array
        The device vector that objectives take the current weights from.
    replacement : callable, optional
        A user's forward sweep, which losses and their derivatives are to be computed from.
    """

    def __init__(
        self, backend: Backend, model: Model, weights: Array, replacement: HostForward | None
    ) -> None:
        self.backend = backend
        self.model = model
        self._weights = weights
        self._replacement = replacement
        # An epoch has a whole and a remaining batch; two data sets have three sizes of chunk.
        self._objectives: RecentlyUsed[BatchObjective] = RecentlyUsed(2)
        self._passes: RecentlyUsed[ForwardPass] = RecentlyUsed(4)

    def objective(self, rows: Rows, loss: LossFunction, weights_version: int) -> BatchObjective:
        """The objective on a batch. It is valid until the next call."""
        criterion = self._criterion(loss)
        key = len(rows), criterion.reads_logits
        objective = self._objectives.get(
            key,
            lambda: BatchObjective(
                self.backend, self.model, self._weights, *key, self._replacement
            ),
        )
        objective.move_to(rows, criterion, weights_version)
        return objective

    def loss(self, data: Dataset, loss: LossFunction, weights: Array) -> float:
        """The loss on a whole data set; infinite if anything overflows."""
        criterion = self._criterion(loss)
        total = self.backend.vector(1, np.float64)
        chunks = [Rows(data)] if criterion.needs_whole_batch else self.chunks(data)
        try:
            for rows in chunks:
                forward = self._run(rows, weights, False, criterion.reads_logits, self._replacement)
                criterion.add_value(forward, 1 / len(data), total)
                forward.batch.unload()
        except OverflowError:
            return np.inf
        return read_loss(self.backend.download(total))

    def sweep(self, data: Dataset, weights: Array, differentiate: bool) -> Iterator[ForwardPass]:
        """Run the model's own forward sweep, and yield it after each chunk."""
        for rows in self.chunks(data):
            # Only the chunk goes to the device, however large the data set is.
            forward = self._run(rows.detached(), weights, differentiate, False, None)
            forward.batch.unload()
            yield forward

    def unload(self) -> None:
        """Let go of every data set."""
        for objective in self._objectives.values():
            objective.unload()

    def chunks(self, data: Dataset) -> Iterator[Rows]:
        """Split a data set into the parts that are evaluated at a time."""
        size = max(1, CHUNK_VALUES // sum(layer.size for layer in self.model.layers))
        for start in range(0, len(data), size):
            yield Rows(data, np.arange(start, min(start + size, len(data))))

    def _criterion(self, loss: LossFunction) -> Criterion:
        return Criterion.of(loss, self.model, logits_known=self._replacement is None)

    def _run(
        self,
        rows: Rows,
        weights: Array,
        differentiate: bool,
        keep_logits: bool,
        replacement: HostForward | None,
    ) -> ForwardPass:
        backend, model = self.backend, self.model
        options = differentiate, keep_logits, replacement
        forward = self._passes.get(
            (len(rows), *options),
            lambda: ForwardPass(
                backend,
                model,
                Batch(backend, model, len(rows)),
                backend.vector(model.size),
                *options,
            ),
        )
        backend.copy(weights, forward.weights)
        forward.batch.load(rows)
        forward.run()
        return forward
