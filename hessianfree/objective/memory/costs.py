"""The memory that work takes, found by doing it on a backend that only counts."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Backend, Precision
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import Nonlinearity, Plant
from hessianfree.objective.batch import BatchObjective, Lent, Moment
from hessianfree.objective.buffers import Batch
from hessianfree.objective.criterion import Criterion
from hessianfree.objective.data import Dataset, Extent, PlantSource, Rows, Source
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.starts import Slot
from hessianfree.objective.summed import Summed
from hessianfree.objective.truncation import Truncation


class MemoryRequirement(NamedTuple):
    """What training holds beside an objective, and how it uses that."""

    #: How many vectors like the weights.
    vectors: int
    #: The class of the preconditioner, which has ``dry_run``.
    preconditioner: Any = None
    #: That of the curvature products.
    precision: Precision = Precision.FULL
    curvature_batch: int | None = None
    #: At most this many of one example's values have curvature.
    residuals: int = 0
    #: Whether the objective is a term of a sum over processes.
    is_part: bool = False

    def in_a_process(self, share: float) -> "MemoryRequirement":
        """That of a process which has this share of the examples."""
        part = self.curvature_batch and math.ceil(share * self.curvature_batch) + 2  # rounded twice
        vectors = self.vectors + Summed.VECTORS * (1 + bool(part))
        return self._replace(vectors=vectors, curvature_batch=part, is_part=True)


class DataForm(NamedTuple):
    """All that the buffers for some data depend on: an example's shapes, and what it comes with."""

    inputs: tuple[int, ...]
    #: None if the inputs are the targets too, or there are none.
    targets: tuple[int, ...] | None
    dtype: np.dtype
    steps: int | None
    is_padded: bool
    is_weighted: bool
    slots: tuple[Slot, ...] = ()

    @classmethod
    def of(cls, data: Source, model: Model, dtype: np.dtype) -> "DataForm":
        """The form of `data`, as a model takes it."""
        inputs, targets = (
            Extent(1, data.steps).shape(shape)[1:] for shape in (model.given, model.shapes[-1])
        )
        if isinstance(data, PlantSource):
            return cls(inputs, targets, dtype, data.steps, False, False)
        has_targets = data.targets is not None and data.targets is not data.inputs
        extras = data.lengths is not None, data.weights is not None, tuple(data.starts)
        return cls(inputs, targets if has_targets else None, dtype, data.steps, *extras)

    def blank(self, count: int) -> Rows:
        """So many examples, which take no memory, and stream."""

        def zeros(shape: tuple[int, ...]) -> np.ndarray:
            return np.broadcast_to(np.zeros((), self.dtype), (count, *shape))

        inputs = zeros(self.inputs)
        data = Dataset(
            inputs,
            inputs if self.targets is None else zeros(self.targets),
            np.broadcast_to(self.steps or 1, count) if self.is_padded else None,
            zeros((self.steps or 1, 1)) if self.is_weighted else None,
            {slot: zeros((slot.width,)) for slot in self.slots},
        )
        data.streams = data.is_blank = True
        return Rows(data, np.broadcast_to(0, count))


class Work(NamedTuple):
    """All that the buffers of a chunk depend on, but for the model and its size."""

    data: DataForm
    #: A criterion's `outline`.
    criterion: Criterion
    calls_user_loss: bool
    precision: Precision
    truncation: Truncation | None
    differentiate: bool

    @classmethod
    def of(
        cls,
        backend: Backend,
        model: Model,
        data: Source,
        criterion: Criterion,
        precision: Precision,
        truncation: Truncation | None = None,
        differentiate: bool = True,
    ) -> "Work":
        """That of a model on `data`."""
        form, outline = DataForm.of(data, model, backend.dtype), criterion.outline(model)
        return cls(form, outline, criterion.calls_user_loss, precision, truncation, differentiate)

    @property
    def least_chunk(self) -> int:
        """It takes two examples to see whether a user's loss is a sum over them."""
        return 2 if self.calls_user_loss else 1


class _PlantStandIn(Nonlinearity):
    """Takes as much memory as a plant's layer can, without disturbing the plant."""

    def activation(self, x: np.ndarray) -> np.ndarray:
        return x

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        return np.zeros((*x.shape, x.shape[1], *[3] * self.stateful), x.dtype)


class Costs:
    """The bytes of one kind of work, by the number of examples in it."""

    def __init__(self, backend: Backend, model: Model, work: Work) -> None:
        self._backend, self._work = backend, work
        self._model = model.with_activations(
            [_PlantStandIn(f.stateful) if isinstance(f, Plant) else f for f in model.activations]
        )
        self._known: dict[int, tuple[int, int]] = {}

    def of(self, count: int) -> int:
        """What the buffers for `count` examples hold."""
        return self._measured(count)[0]

    def passing(self, count: int) -> int:
        """What work on them takes for a moment."""
        backend, model, work = self._backend, self._model, self._work
        layers = zip(model.layers, model.shapes, strict=True)
        units = [layer.bulk * shape.units for layer, shape in layers]
        values = backend.temporaries * max(units)
        if backend.is_host and work.calls_user_loss:  # it gets copies, and gives as many arrays
            values += 3 * sum(units)
        size = backend.cost(values * count * (work.data.steps or 1) * backend.dtype.itemsize)
        # NumPy also makes one like the largest array, which may be of an image's patches.
        return size + (self._measured(count)[1] - self._measured(1)[1] if backend.is_host else 0)

    def _measured(self, count: int) -> tuple[int, int]:
        if count not in self._known:
            self._known[count] = self._measure(count)
        return self._known[count]

    def _measure(self, count: int) -> tuple[int, int]:
        """The bytes of all the buffers, and of the largest array."""
        dry, model, work = self._backend.dry(), self._model, self._work
        weights, rows = dry.vector(model.size), work.data.blank(count)
        before = dry.in_use
        options = work.differentiate, work.criterion.reads_logits, None, work.precision
        forward = ForwardPass(dry, model, Batch(dry, model, rows.extent), weights, *options)
        forward.run(rows)
        work.criterion.add_value(forward, 1, dry.vector(1, float))
        return dry.peak - before, dry.largest


class TrainingCosts(Costs):
    """The buffers are those of an objective, with all that an optimizer derives from it."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        work: Work,
        requirement: MemoryRequirement,
        is_split: bool,
    ) -> None:
        super().__init__(backend, model, work)
        self.requirement, self._is_split = requirement, is_split

    @cached_property
    def vector(self) -> int:
        """The bytes of a vector like the weights."""
        return self._backend.cost(self._model.size * self._backend.dtype.itemsize)

    @property
    def reserve(self) -> int:
        """What the optimizer holds, however many examples there are."""
        built, shared, largest = self._shared
        # A matrix with padding goes to other processes as a packed copy.
        packs = self.requirement.is_part and not self._backend.is_host
        passing = (self._backend.temporaries - 1 + packs) * max(largest, self.vector)
        return self.requirement.vectors * self.vector + built + shared + passing

    @cached_property
    def _shared(self) -> tuple[int, int, int]:
        """What precedes any objective, what a second does not add again, and the largest array."""
        dry = self._backend.dry()
        dry_run = self._dry_runner(dry)
        kept, marks = [], [dry.in_use]
        # A preconditioner may allocate as it is built. The weights are among the `vectors`.
        built = marks[0] - self.vector
        for _ in range(2):
            kept.append(dry_run(1))
            marks.append(dry.in_use)
        return built, max(0, 2 * marks[1] - marks[0] - marks[2]), dry.largest

    def _measure(self, count: int) -> tuple[int, int]:
        dry = self._backend.dry()
        dry_run = self._dry_runner(dry)
        before = dry.in_use
        dry_run(count)
        return dry.peak - before - self._shared[1], dry.largest

    def _dry_runner(self, dry: Backend) -> Callable[[int], object]:
        """A function that goes through an update, and returns what would stay allocated."""
        model, work, needs = self._model, self._work, self.requirement
        weights, scalars = dry.vector(model.size), dry.vector(3, float)
        lent = Lent(weights, weights) if self._is_split else None
        preconditioner = needs.preconditioner and needs.preconditioner(dry, model.size)
        options = work.criterion.reads_logits, work.truncation, work.precision, None

        def dry_run(count: int) -> object:
            rows = work.data.blank(count)
            objective = BatchObjective(dry, model, weights, rows.extent, *options, lent)
            objective.is_split = self._is_split or needs.is_part
            objective.move_to(rows, work.criterion, Moment(0, 0))
            objective.gradient()
            objective.write_value(scalars[:1], weights)
            for precision in dict.fromkeys([Precision.FULL, needs.precision]):
                objective.product(precision).apply(weights, weights)
            objective.product(needs.precision).on_plane(weights, weights, scalars)
            if preconditioner is None:
                return objective
            return objective, preconditioner.dry_run(objective, needs.precision, needs.residuals)

        return dry_run
