"""Data sets and plants, and the rows of them that make a batch."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.foreign import Resident, surveyed
from hessianfree.nn.shapes import Shape
from hessianfree.nonlinearities import Plant
from hessianfree.objective.starts import Slot, WithState
from hessianfree.support.cache import RecentlyUsed
from hessianfree.support.ragged import Ragged
from hessianfree.support.stored import Selection, Stored

_SAMPLE, _SAMPLE_BLOCKS = 1024, 16
# Up to so many values a row, reading them all is quicker than shuffling the rows for a sample.
_NARROW = 16


class Extent(NamedTuple):
    """The size of a batch: its examples, and their steps if they are sequences."""

    count: int  # type: ignore[assignment]
    steps: int | None
    #: The initial states that come with them.
    slots: tuple[Slot, ...] = ()

    @property
    def rows(self) -> int:
        """The rows of a layer's matrices, unless it gives images."""
        return self.count * (self.steps or 1)

    def shape(self, layer: Shape) -> tuple[int, ...]:
        """The shape in which users see a layer's matrix."""
        return self.count, *([] if self.steps is None else [self.steps]), *layer.axes

    def by_example(self, rows: np.ndarray, layer: Shape) -> np.ndarray:
        """From the rows inside to the (batch, time, ...) or (batch, ..., y, x) of users."""
        if layer.image:
            by_pixel = rows.reshape(*layer.image, self.count, *rows.shape[1:])
            return np.ascontiguousarray(np.moveaxis(by_pixel, (0, 1), (-2, -1)))
        if self.steps is None:
            return rows
        return np.ascontiguousarray(
            rows.reshape(self.steps, self.count, *rows.shape[1:]).swapaxes(0, 1)
        )

    def by_step(self, examples: Any, layer: Shape) -> Any:
        """The inverse of `by_example`."""
        if layer.image:
            return np.ascontiguousarray(examples.transpose(2, 3, 0, 1)).reshape(-1, layer.width)
        if self.steps is None or np.shape(examples)[:2] != (self.count, self.steps):
            return examples
        return np.swapaxes(examples, 0, 1).reshape(self.rows, *np.shape(examples)[2:])


class Dataset:
    """Examples on the host, with a copy on the device from their first use there, or streamed.

    Those that a user gave on the GPU stay there, until a user's code asks for them.

    Attributes
    ----------
    inputs : ndarray, Stored or Resident
    targets : ndarray, Stored, Resident or None
    lengths : ndarray or None
        For sequences of different lengths, which are padded with zero inputs and NaN targets.
    weights : ndarray or None
        A factor on the loss of each example and step, shaped like targets of one unit.
    starts : dict
        Any initial states, each with a row for every sequence.
    """

    #: Whether batches are brought to the device one by one, instead of all the examples at once.
    streams = False
    #: The most bytes of it that may be copied.
    most_copied: float = math.inf
    #: Whether it only stands for data, by its shapes.
    is_blank = False
    #: The inputs and targets before they were converted, if it was made from a user's.
    originals: tuple[Any, ...] = ()

    def __init__(
        self,
        inputs: Any,
        targets: Any,
        lengths: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        starts: dict[Slot, np.ndarray] | None = None,
    ) -> None:
        self.inputs = inputs
        self.targets: Any = targets
        self.lengths = lengths
        self.weights = weights
        self.starts = starts or {}
        self.steps = inputs.shape[1] if inputs.ndim == 3 else None
        self._uploads: dict[tuple[Backend, int], Array] = {}
        #: Another object, once a copy on a device has been given up. Replays freeze its address.
        self.placement = object()

    @classmethod
    def joined(cls, parts: Sequence["Dataset"]) -> "Dataset":
        """The inputs, targets, lengths and starts of data sets on the host, one after another."""
        inputs, targets = [part.inputs for part in parts], [part.targets for part in parts]
        whole = cls(np.concatenate(inputs), None if targets[0] is None else np.concatenate(targets))
        if any(part.lengths is not None for part in parts):
            lengths = (np.full(len(x), x.steps) if x.lengths is None else x.lengths for x in parts)
            whole.lengths = np.concatenate([*lengths])
        whole.starts = {s: np.concatenate([x.starts[s] for x in parts]) for s in parts[0].starts}
        return whole

    def __len__(self) -> int:
        return len(self.inputs)

    def rows(self, indices: np.ndarray | None = None) -> "Rows":
        """Some of the examples; by default, all."""
        return Rows(self, indices)

    @cached_property
    def has_target(self) -> np.ndarray | None:
        """Whether any example has a target, for each step; None unless targets come by step."""
        if np.ndim(self.targets) != 3 or self.targets.shape[1] != self.steps:
            return None
        if self.targets.dtype.kind != "f":
            return np.ones(self.targets.shape[1], bool)
        return ~np.isnan(surveyed(self.targets)).all(axis=(0, 2))

    @property
    def steps_with_targets(self) -> int:
        """At how many steps any example has a target."""
        return (self.steps or 1) if self.has_target is None else int(self.has_target.sum())

    @cached_property
    def targets_per_example(self) -> float:
        """At how many steps an example has a target, on average over a sample."""
        if np.ndim(self.targets) != (3 if self.steps else 2) or self.targets.dtype.kind != "f":
            return self.steps or 1
        is_narrow = self.targets.size <= _NARROW * len(self) and type(self.targets) is np.ndarray
        is_quick = is_narrow or isinstance(self.targets, Resident)
        if is_quick and not np.isnan(surveyed(self.targets)).any():
            return self.steps or 1
        chosen = np.random.default_rng(0).permutation(len(self))[:_SAMPLE]
        targets = self.targets
        count = min(_SAMPLE_BLOCKS, len(chosen)) if isinstance(targets, Stored) else 1
        read = targets.sequences.real if isinstance(targets, Ragged) else targets.__getitem__
        blocks = map(read, np.array_split(chosen, count))
        known = sum((~np.isnan(block).all(axis=-1)).sum() for block in blocks)
        return float(known / len(chosen))

    @property
    def arrays(self) -> list[Any]:
        """Those of the inputs, the targets and the weights that a device may read, each once."""
        targets = self.targets
        is_read = targets is not None and targets is not self.inputs
        is_read = is_read and targets.dtype == self.inputs.dtype
        return [self.inputs, *[targets] * is_read, *[self.weights] * (self.weights is not None)]

    def device_bytes(self, backend: Backend) -> tuple[int, int]:
        """What its copy on the device would take, and what the library holds there in any case."""
        to_upload = fixed = 0
        for array in self.arrays:
            size = backend.cost(array.size * array.dtype.itemsize)
            if isinstance(array, Resident) and not backend.is_host:
                fixed += size * array.is_copy
            elif not (backend.is_host and isinstance(_in_place(array), np.ndarray)):
                to_upload += size
        return to_upload, fixed

    def as_given(self) -> tuple[Any, Any]:
        """The inputs and targets in a form that a net's methods take."""
        inputs, targets = (_in_place(_on_host(x)) for x in (self.inputs, self.targets))
        return WithState.of(self.trimmed(inputs), self.starts), self.trimmed(targets)

    def trimmed(self, padded: Any) -> Any:
        """An array with an entry per example, or a list of sequences if they differ in length."""
        if self.lengths is None or padded is None:
            return padded
        if isinstance(padded, Ragged):
            return padded.sequences.each()
        return [padded[index][:length] for index, length in enumerate(self.lengths)]

    def on_device(self, backend: Backend, array: Any) -> Array:
        """The inputs or the targets, an example per row. An autoencoder's are uploaded once."""
        if isinstance(array, Resident) and isinstance(backend, GpuBackend):
            return array.by_example
        key = backend, id(array)
        if key not in self._uploads:
            self._uploads[key] = _uploaded(backend, _in_place(_on_host(array)))
        return self._uploads[key]

    def is_on(self, backend: Backend) -> bool:
        """Whether it has a copy on the device."""
        return (backend, id(self.inputs)) in self._uploads

    def leave(self, backend: Backend) -> None:
        """Give up the copy on the device."""
        self._uploads = {key: x for key, x in self._uploads.items() if key[0] is not backend}
        self.placement = object()


class Rows:
    """Some of the examples of a data set; by default, all.

    Padded sequences may be cut to so many `steps`, if none of them has more.
    """

    def __init__(
        self, data: Dataset, indices: np.ndarray | None = None, steps: int | None = None
    ) -> None:
        self.data = data
        self.indices = np.arange(len(data)) if indices is None else indices
        self.extent = Extent(len(self.indices), steps or data.steps, tuple(data.starts))
        self.is_cut = steps is not None

    @cached_property
    def examples(self) -> Dataset:
        """A copy of these examples on the host."""
        return self._mapped(lambda array: np.asarray(self.taken(array)), shares=False)

    def subset(self) -> Dataset:
        """These examples as a data set: a copy, unless they are too many to copy."""
        if not self._are_many or isinstance(self.data.inputs, Ragged):
            return self._mapped(self.taken)
        most, uncut = int(self.data.most_copied), Rows(self.data, self.indices)
        return uncut._mapped(lambda x: Stored(Selection(x, self.indices), x.dtype, most))

    def sample(self, count: int, seed: int) -> "Rows":
        """So many of them, drawn at random."""
        chosen = np.random.default_rng(seed).choice(len(self.indices), count, replace=False)
        return Rows(self.data, self.indices[chosen])

    def detached(self) -> "Rows":
        """The same batch, out of reach of edits of the data set unless it is too large to copy."""
        if not self._are_many:
            return self.subset().rows()
        data = self.data
        same = Dataset(data.inputs, data.targets, data.lengths, data.weights, data.starts)
        same.most_copied = data.most_copied
        return same.rows(self.indices)

    @property
    def _are_many(self) -> bool:
        size = sum(array.size * array.dtype.itemsize for array in self.data.arrays)
        return size / len(self.data) * len(self.indices) > self.data.most_copied

    def taken(self, array: Any) -> Any:
        """Their part of one of the data set's arrays."""
        if isinstance(array, Ragged):
            return array.part(self.indices, self.extent.steps or 1)
        return array[self.indices, : self.extent.steps] if self.is_cut else array[self.indices]

    def _mapped(self, take: Callable[[Any], Any], shares: bool = True) -> Dataset:
        """With `shares`, an autoencoder's inputs stay its targets."""
        data = self.data
        inputs = targets = take(data.inputs)
        if not (shares and data.targets is data.inputs):
            targets = None if data.targets is None else take(data.targets)
        lengths = None if data.lengths is None else data.lengths[self.indices]
        weights = None if data.weights is None else self.taken(data.weights)
        starts = {slot: values[self.indices] for slot, values in data.starts.items()}
        return Dataset(inputs, targets, lengths, weights, starts)


def _on_host(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, Resident) else array


def _in_place(array: Any) -> Any:
    """A NumPy array, if that takes no copy."""
    whole = array.in_place if isinstance(array, Stored) else None
    return array if whole is None else whole


def _uploaded(backend: Backend, array: np.ndarray | Stored) -> Array:
    if isinstance(array, np.ndarray):
        return backend.to_device(array.reshape(len(array), -1))
    out = backend.vector(array.size).reshape(len(array), array.size // len(array))
    for rows, block in array.blocks():
        backend.upload(block.reshape(len(block), -1), out[rows])
    return out


class PlantSource:
    """Examples that a plant makes afresh, with the net, each time they are used.

    `check` turns the result of its ``get_vecs`` into a data set; without it, that is not called.
    """

    def __init__(
        self, plant: Plant, sequential: bool, check: Callable[[Any, Any], Dataset] | None
    ) -> None:
        self.plant = plant
        self.check = check
        self._sequential = sequential
        #: What trying the plant out has shown.
        self.findings: RecentlyUsed[Any] = RecentlyUsed(1)

    @property
    def steps(self) -> int | None:
        """The length of a rollout now: a curriculum may change it."""
        return int(self.plant.shape[1]) if self._sequential else None

    def __len__(self) -> int:
        return int(self.plant.shape[0])

    def rows(self, indices: np.ndarray | None = None) -> "Rollout":
        """A rollout of as many examples."""
        return Rollout(self, np.arange(len(self)) if indices is None else indices)

    def as_given(self) -> tuple[Any, Any]:
        """The inputs and targets in a form that a net's methods take."""
        return self.plant, None


class Rollout:
    """A batch that a plant has yet to make."""

    def __init__(self, data: PlantSource, indices: np.ndarray) -> None:
        self.data = data
        self.indices = indices
        self.extent = Extent(len(indices), data.steps)


Source: TypeAlias = Dataset | PlantSource
