"""Checking a user's inputs and targets, and bringing them into one form."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.control import StepPlant
from hessianfree.control.loop import Dynamics
from hessianfree.cuda.foreign import Resident, is_foreign, surveyed
from hessianfree.loss_funcs import BinaryCrossEntropy, LossFunction
from hessianfree.loss_funcs.pairing import check_targets, member
from hessianfree.nonlinearities import Plant
from hessianfree.objective import large
from hessianfree.objective.columns import Columns, Names, require_same_row_order
from hessianfree.objective.criterion import accepts_any_targets
from hessianfree.objective.data import Dataset, PlantSource, Source
from hessianfree.objective.episodes import Episodes, StepSource
from hessianfree.objective.starts import WithState, without_state
from hessianfree.support import validation
from hessianfree.support.ragged import Listed, Packed, Sequences, padded
from hessianfree.support.stored import Stack, Stored, is_readable_by_rows

# Data is copied only up to so many bytes, and up to this share of a memory limit.
_MOST_COPIED, _COPIED_SHARE = 2**28, 32


class Weighted(NamedTuple):
    """Takes the place of targets, with a factor on the loss of each example."""

    targets: Any
    weights: Any


class DataFormat(NamedTuple):
    """What a net expects of its data."""

    input_size: int
    output_size: int
    dtype: np.dtype
    sequential: bool
    #: The height and width of images, whose sizes above are then their channels.
    input_image: tuple[int, ...] = ()
    output_image: tuple[int, ...] = ()
    memory_limit: int | None = None
    #: Of the columns of the tables that the net was trained on.
    input_names: Names | None = None
    target_names: Names | None = None

    @property
    def names(self) -> tuple[Names | None, Names | None]:
        """Those of the input columns and of the target columns."""
        return self.input_names, self.target_names

    @property
    def input_columns(self) -> Columns:
        """What a table of inputs must have."""
        return Columns("input", math.prod([self.input_size, *self.input_image]), self.input_names)

    @property
    def target_columns(self) -> Columns:
        """What a table of targets must have."""
        size = math.prod([self.output_size, *self.output_image])
        return Columns("target", size, self.target_names)

    def with_names(self, inputs: Any, targets: Any) -> "DataFormat":
        """The format with these names of columns, or None for none."""
        return self._replace(
            input_names=self.input_columns.checked(inputs),
            target_names=self.target_columns.checked(targets),
        )

    def named_after(self, inputs: Any, targets: Any) -> "DataFormat":
        """The format after training on these data."""
        return self.with_names(
            self.input_columns.names_after(without_state(inputs)),
            self.target_columns.names_after(targets),
        )

    def matched(self, inputs: Any, targets: Any, prefix: str = "") -> tuple[Any, Any]:
        """Return the data with the columns of any tables in the net's order."""
        if isinstance(inputs, WithState):
            sequences, targets = self.matched(inputs.inputs, targets, prefix)
            return WithState(sequences, inputs.state), targets
        require_same_row_order(prefix, inputs, targets, self.input_columns)
        return (
            self.input_columns.matched(f"{prefix}inputs", inputs),
            self.target_columns.matched(f"{prefix}targets", targets),
        )

    @property
    def most_copied(self) -> int:
        """The bytes beyond which data is read where it lies."""
        return min(_MOST_COPIED, (self.memory_limit or 2**62) // _COPIED_SHARE)

    def for_training(
        self, inputs: Any, targets: Any, loss: LossFunction, measure: LossFunction | None = None
    ) -> Source:
        """Return examples that are checked for `loss`, and for `measure` too if there is one."""
        if isinstance(inputs, Plant | StepPlant) and targets is not None:
            raise ValueError("targets must be None with a plant, which makes its own")
        data = self.labelled(
            inputs, targets, all(map(accepts_any_targets, [loss, measure or loss]))
        )
        if isinstance(data, Dataset) and member(loss, BinaryCrossEntropy):  # or spare the survey
            check_targets(loss, large.with_same_range(surveyed(data.targets)))
        return data

    def for_testing(self, test: Any, loss: LossFunction, measure: LossFunction | None) -> Source:
        """Return the argument ``test``, checked for `measure`, or else for `loss`."""
        if not isinstance(test, list | tuple):
            raise TypeError(f"test must be a pair (inputs, targets), not {type(test).__name__}")
        if len(test) != 2:
            raise TypeError(f"test must be a pair (inputs, targets), not {len(test)} items")
        if isinstance(test[0], Plant | StepPlant) and test[1] is not None:
            raise ValueError("test targets must be None with a plant, which makes its own")
        any_targets = accepts_any_targets(measure or loss)
        data = self.labelled(test[0], test[1], any_targets, prefix="test ")
        labels = isinstance(test[1], np.ndarray) and test[1].dtype.kind in "biu"
        if measure and any_targets and labels and isinstance(data, Dataset):
            data.targets = test[1].reshape(data.targets.shape)  # a user's measure may need integers
        return data

    def unlabelled(self, name: str, inputs: Any) -> Source:
        """Return checked inputs, without targets."""
        if isinstance(inputs, WithState):
            return self._started(self.unlabelled(name, inputs.inputs), inputs)
        if isinstance(inputs, Plant):
            return self._plant(inputs, check=None)
        if isinstance(inputs, StepPlant):
            return Episodes.of(inputs, self._dynamics(inputs), self.dtype, has_targets=False)
        checked, lengths = self._inputs(name, self.input_columns.matched(name, inputs))
        return Dataset(checked, None, lengths)

    def labelled(self, inputs: Any, targets: Any, any_targets: bool, prefix: str = "") -> Source:
        """Return checked examples.

        With `any_targets`, only a user's loss reads the targets, and they may have any form.
        """
        if isinstance(inputs, WithState):
            return self._started(self.labelled(inputs.inputs, targets, any_targets, prefix), inputs)
        if isinstance(inputs, StepPlant):
            return StepSource(inputs, self._dynamics(inputs), self.dtype)
        if isinstance(inputs, Plant):
            origin = f"{type(inputs).__name__}.get_vecs(): "
            return self._plant(
                inputs, partial(self._dataset, any_targets=any_targets, prefix=origin)
            )
        values = targets.targets if isinstance(targets, Weighted) else targets
        originals = self.matched(inputs, values, prefix)
        data = self._dataset(*originals, any_targets, prefix)
        data.originals = originals
        if self.memory_limit or any(isinstance(array, Stored) for array in data.arrays):
            data.most_copied = self.most_copied
        if not isinstance(targets, Weighted):
            return data
        weights = validation.non_negative_each("sample_weight", targets.weights)
        if np.shape(weights) != (len(data),):
            raise ValueError(
                f"sample_weight must have shape ({len(data)},), not {np.shape(weights)}"
            )
        by_step = np.repeat(weights.astype(self.dtype), data.steps or 1)
        data.weights = by_step.reshape(*data.inputs.shape[: 1 + self.sequential], 1)
        return data

    def array(self, name: str, values: Any) -> Any:
        """Return `values` in the net's dtype: a NumPy array, or a `Resident` if on the GPU."""
        if is_foreign(values):
            return Resident.of(name, values, self.dtype, self.memory_limit)
        if isinstance(values, list | tuple) and values and is_foreign(values[0]):
            values = [np.asarray(self.array(name, each)) for each in values]
        if isinstance(values, Resident):
            return values
        return validation.real_array(name, values, self.dtype)

    def _started(self, data: Source, given: WithState) -> Dataset:
        if not self.sequential or type(data) is not Dataset or data.starts:
            raise ValueError("WithState gives an RNNet's recorded sequences one initial state each")
        data.starts = given.starts(len(data), self.dtype)
        return data

    def _data_array(self, name: str, values: Any) -> Any:
        """Like `array`, or a `Stored` if it is too large to copy."""
        if isinstance(values, Stored):
            return values
        is_readable = not is_foreign(values) and not isinstance(values, Resident)
        source = Stack.of(values) if self.sequential else values
        if is_readable and is_readable_by_rows(source) and self._is_large(source.shape):
            return Stored(source, self.dtype, self.most_copied)
        return self.array(name, values)

    def _is_large(self, shape: Sequence[int]) -> bool:
        return math.prod(shape) * self.dtype.itemsize > self.most_copied

    def _padded(self, sequences: Sequences, value: float) -> Any:
        return padded(sequences, int(sequences.lengths.max()), value, self.most_copied)

    def _dataset(self, inputs: Any, targets: Any, any_targets: bool, prefix: str) -> Dataset:
        checked, lengths = self._inputs(f"{prefix}inputs", inputs)
        name = f"{prefix}targets"
        if targets is None and any_targets:
            return Dataset(checked, None, lengths)
        if lengths is not None:
            return Dataset(checked, self._padded_targets(name, targets, lengths), lengths)
        output = self.output_size, *self.output_image
        if targets is inputs and output == (self.input_size, *self.input_image):
            return Dataset(checked, checked)
        if self.sequential and _is_ragged(targets):  # raises, naming the odd sequence
            self._padded_targets(name, targets, np.full(len(checked), checked.shape[1]))
        array = self._data_array(name, targets)
        given, expected = array.shape, (*checked.shape[: 1 + self.sequential], *output)
        flattens = self.input_image and expected == (len(checked), math.prod(checked.shape[1:]))
        if self._fits(given, expected) or (flattens and self._fits(given, checked.shape)):
            _require_finite(name, array, allow_nan=True)
            return Dataset(checked, array.reshape(expected))
        if given[:1] != expected[:1]:
            raise ValueError(
                f"{name} must have as many rows as {prefix}inputs, {len(checked)}, "
                f"not shape {given}"
            )
        if any_targets and isinstance(array, Stored):
            return Dataset(checked, Stored(targets, targets.dtype, self.most_copied))
        if any_targets:
            return Dataset(checked, np.asarray(array if isinstance(array, Resident) else targets))
        labels = (*expected[: 1 + self.sequential], *self.output_image)
        hint = "; give class labels one-hot" if given == labels else ""
        hint = hint or _channels_hint(given, output)
        if self.sequential and not hint:
            hint = "; give NaN at the steps that have no target"
        raise ValueError(f"{name} must have shape {expected}, not {given}{hint}")

    def _inputs(self, name: str, values: Any) -> tuple[np.ndarray, np.ndarray | None]:
        if self.sequential and _is_ragged(values):
            sequences = self._sequences(name, values, self.input_size, allow_nan=False)
            return self._padded(sequences, 0), sequences.lengths
        array = self._data_array(name, values)
        given = array.shape
        if self.input_image:
            return self._images(name, array), None
        is_list_of_arrays = isinstance(values, list) and all(hasattr(x, "ndim") for x in values)
        if array.ndim == 2 and self.sequential and self.input_size == 1 and is_list_of_arrays:
            array = array.reshape((*given, 1))  # as it would be if the lengths differed
        if array.ndim == 1 and not self.sequential:
            array = array.reshape((*given, 1) if self.input_size == 1 else (1, *given))
        axes = "sequences, steps" if self.sequential else "rows"
        if array.size == 0:
            unit = "sequence of one step" if self.sequential else "row"
            raise ValueError(f"{name} must have at least one {unit}, not shape {given}")
        if array.ndim != 2 + self.sequential or array.shape[-1] != self.input_size:
            raise ValueError(f"{name} must have shape ({axes}, {self.input_size}), not {given}")
        _require_finite(name, array.reshape(given))
        return array, None

    def _images(self, name: str, array: Any) -> Any:
        given, image = array.shape, (self.input_size, *self.input_image)
        count = array.size // math.prod(image)
        if not count or not self._fits(given, (count, *image)):
            expected, hint = ", ".join(map(str, image)), _channels_hint(given, image)
            raise ValueError(f"{name} must have shape (images, {expected}), not {given}{hint}")
        _require_finite(name, array)
        return array.reshape((count, *image))

    def _fits(self, given: tuple[int, ...], expected: tuple[int, ...]) -> bool:
        """Whether `given` is `expected`, or lacks an axis of length 1, or has images as rows."""
        if len(expected) < 4:
            return given in (expected, _without(expected, -1), _without(expected, 0))
        rows, grey = (expected[0], math.prod(expected[1:])), _without(expected, 1) or expected
        return any(given in (form, _without(form, 0)) for form in (expected, rows, grey))

    def _sequences(self, name: str, values: Any, size: int, allow_nan: bool) -> Sequences:
        if (packed := self._packed_at_once(values, size, allow_nan)) is not None:
            return packed
        sequences = []
        for index, sequence in enumerate(values):
            label = f"{name}[{index}]"
            array = self._data_array(label, sequence)
            array = array if isinstance(array, Stored) else np.asarray(array)
            _require_finite(label, array, allow_nan)
            if array.ndim == 1 and size == 1:
                array = array.reshape((len(array), 1))
            if array.ndim != 2 or array.shape[1] != size or not len(array):
                raise ValueError(f"{label} must have shape (steps, {size}), not {array.shape}")
            # The converted ones together would be a copy of all the data.
            sequences.append(sequence if isinstance(sequence, np.ndarray) else array)
        listed = Listed(sequences, size, self.dtype)
        if self._is_large((listed.lengths.sum(), size)):
            return listed
        return Packed(listed.real(np.arange(len(sequences))), listed.lengths)

    def _packed_at_once(self, values: Any, size: int, allow_nan: bool) -> Packed | None:
        """A shortcut for plain arrays with nothing wrong: many short ones take long to check."""
        if set(map(type, values)) != {np.ndarray}:
            return None
        try:
            lengths = np.fromiter(map(len, values), int)
            if not lengths.all() or self._is_large((lengths.sum(), size)):
                return None
            whole = validation.real_array("", np.concatenate(values), self.dtype)
            validation.require_finite("", whole, allow_nan)
        except (TypeError, ValueError):  # the long way names the sequence
            return None
        is_matrix = whole.shape[1:] == (size,) or (whole.ndim == size == 1)
        return Packed(whole.reshape(-1, size), lengths) if is_matrix else None

    def _padded_targets(self, name: str, targets: Any, lengths: np.ndarray) -> np.ndarray:
        if not hasattr(targets, "__len__") or len(targets) != len(lengths):
            raise ValueError(f"{name} must be a list of {len(lengths)} sequences, like the inputs")
        sequences = self._sequences(name, targets, self.output_size, allow_nan=True)
        for index in np.flatnonzero(sequences.lengths != lengths):
            raise ValueError(
                f"{name}[{index}] must have {lengths[index]} steps, like its inputs, "
                f"not {sequences.lengths[index]}"
            )
        return self._padded(sequences, np.nan)

    def _dynamics(self, plant: StepPlant) -> Dynamics:
        if self.input_image or self.output_image:
            raise ValueError("a plant can neither give images nor take them")
        return plant._dynamics(self.input_size, self.output_size)

    def _plant(self, plant: Plant, check: Callable[..., Dataset] | None) -> PlantSource:
        name = type(plant).__name__
        if self.input_image:
            raise ValueError(f"{name} is a plant, which cannot give images")
        shape = list(getattr(plant, "shape", []))
        if len(shape) < 1 + self.sequential or min(shape[: 1 + self.sequential]) < 1:
            raise ValueError(f"{name}.shape must be [batch, steps, features], not {shape}")
        return PlantSource(plant, self.sequential, check)


def take_rows(inputs: Any, targets: Any, minibatch: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """Select among data as it was given, since checking it first would read all of it."""
    if minibatch is None or isinstance(inputs, Plant | StepPlant):
        return inputs, targets
    if isinstance(inputs, WithState):
        rows, starts = chosen_rows(len(inputs), minibatch), inputs.starts(len(inputs), dtype)
        sequences, targets = take_rows(inputs.inputs, targets, minibatch, dtype)
        return WithState.of(sequences, {slot: x[rows] for slot, x in starts.items()}), targets
    inputs, targets = (
        Resident.of("the data", x, dtype) if is_foreign(x) else x for x in (inputs, targets)
    )
    if targets is not None and len(targets) != len(inputs):
        raise ValueError(
            f"targets must have as many rows as inputs, {len(inputs)}, not {len(targets)}"
        )
    rows = chosen_rows(len(inputs), minibatch)

    def take(values: Any) -> Any:
        if isinstance(values, Resident):
            return values[rows]
        if is_readable_by_rows(values) and not isinstance(values, np.ndarray):
            return Stored(values, values.dtype, 0)[rows]
        is_list = isinstance(values, list | tuple)
        return [values[row] for row in rows] if is_list else np.asanyarray(values)[rows]

    return take(inputs), None if targets is None else take(targets)


def chosen_rows(count: int, minibatch: Any) -> np.ndarray:
    """The indices that `minibatch` stands for."""
    try:
        return np.atleast_1d(np.arange(count)[slice(None) if minibatch is None else minibatch])
    except IndexError as error:
        raise IndexError(f"minibatch must select among {count} rows: {error}") from None


def _require_finite(name: str, array: Any, allow_nan: bool = False) -> None:
    if large.is_surely_finite(array.in_place if isinstance(array, Stored) else array):
        return
    if isinstance(array, Stored) and array.has_long_rows:
        for row, start, block in array.stretches():
            validation.require_finite(f"{name}[{row}]", block, allow_nan, first_row=start)
    elif isinstance(array, Stored):
        for rows, block in array.blocks():
            validation.require_finite(name, block, allow_nan, first_row=rows.start)
    elif not isinstance(array, Resident):
        validation.require_finite(name, array, allow_nan)
    elif (np.isinf(array.survey) if allow_nan else ~np.isfinite(array.survey)).any():
        validation.require_finite(name, np.asarray(array), allow_nan)  # to find the position


def _is_ragged(values: Any) -> bool:
    """Whether `values` is a list of sequences that differ in length."""
    is_list = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object)
    return is_list and len({len(x) if hasattr(x, "__len__") else None for x in values}) > 1


def _channels_hint(given: tuple[int, ...], image: tuple[int, ...]) -> str:
    are_last = len(image) == 3 and given[1:] == (*image[1:], image[0])
    return "; put channels first, with transpose(0, 3, 1, 2)" if are_last else ""


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...] | None:
    """`shape` without an axis of length 1, which users may leave out."""
    return tuple(np.delete(shape, axis).tolist()) if shape[axis] == 1 else None
