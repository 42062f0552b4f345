"""Checked data sets, and the device buffers that batches of them are gathered into."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.model import Model
from hessianfree.support import validation


class Dataset:
    """Examples on the host, with a copy on the device from their first use there.

    Attributes
    ----------
    inputs : ndarray
    targets : ndarray or None
    """

    def __init__(self, inputs: np.ndarray, targets: np.ndarray | None) -> None:
        self.inputs = inputs
        self.targets = targets
        self._uploads: dict[tuple[Backend, int], Array] = {}

    def __len__(self) -> int:
        return len(self.inputs)

    def on_device(self, backend: Backend, array: np.ndarray) -> Array:
        """The inputs or the targets, an example per row. An autoencoder's are uploaded once."""
        key = backend, id(array)
        if key not in self._uploads:
            self._uploads[key] = backend.to_device(array.reshape(len(array), -1))
        return self._uploads[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.inputs, self.targets)


class Rows:
    """Some of the examples of a data set; by default, all."""

    def __init__(self, data: Dataset, indices: np.ndarray | None = None) -> None:
        self.data = data
        self.indices = np.arange(len(data)) if indices is None else indices
        self._selection = slice(None) if indices is None else indices

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def inputs(self) -> np.ndarray:
        return self.data.inputs[self._selection]

    @cached_property
    def targets(self) -> Any:
        return None if self.data.targets is None else self.data.targets[self._selection]

    def detached(self) -> "Rows":
        """The same examples, without a hold on the rest of the data or on its device copy."""
        return Rows(Dataset(self.inputs, self.targets))


class Batch:
    """Fixed device buffers for a number of examples, so that recorded work can read any batch."""

    def __init__(self, backend: Backend, model: Model, count: int) -> None:
        self.inputs = backend.matrix(count, model.layers[0].size)
        self.rows: Rows
        self._backend = backend
        self._output_size = model.layers[-1].size
        self._indices = backend.vector(count, np.int64)
        self._targets: Array = None
        self._has_targets = False

    def load(self, rows: Rows) -> None:
        """Gather the examples, on the device."""
        self.rows = rows
        self._has_targets = False
        self._backend.upload(rows.indices, self._indices)
        self._gather(rows.data.inputs, self.inputs)

    def unload(self) -> None:
        """Let go of the data set."""
        vars(self).pop("rows", None)

    @property
    def targets(self) -> Array:
        """Gathered at first use: only the built-in losses need them on the device."""
        assert self.rows.data.targets is not None
        if self.rows.data.targets is self.rows.data.inputs:
            return self.inputs
        if self._targets is None:
            self._targets = self._backend.matrix(self.inputs.shape[0], self._output_size)
        if not self._has_targets:
            self._gather(self.rows.data.targets, self._targets)
            self._has_targets = True
        return self._targets

    def _gather(self, source: np.ndarray, out: Array) -> None:
        self._backend.take_rows(self.rows.data.on_device(self._backend, source), self._indices, out)


class DataFormat(NamedTuple):
    """What a net expects of its data."""

    input_size: int
    output_size: int
    dtype: np.dtype

    def inputs(self, name: str, values: Any) -> np.ndarray:
        """Return checked inputs. A vector is a column for a net with one input, else one row."""
        array = validation.real_array(name, values, self.dtype)
        given = array.shape
        if array.ndim == 1:
            array = array[:, None] if self.input_size == 1 else array[None]
        if array.size == 0:
            raise ValueError(f"{name} must have at least one row, not shape {given}")
        if array.ndim != 2 or array.shape[1] != self.input_size:
            raise ValueError(f"{name} must have shape (rows, {self.input_size}), not {given}")
        validation.require_finite(name, array.reshape(given))
        return array

    def dataset(self, inputs: Any, targets: Any, any_targets: bool, prefix: str = "") -> Dataset:
        """Return checked examples.

        With `any_targets`, only a user's loss reads the targets, and they may have any form.
        """
        checked = self.inputs(f"{prefix}inputs", inputs)
        if targets is inputs and self.input_size == self.output_size:
            return Dataset(checked, checked)
        if targets is None and any_targets:
            return Dataset(checked, None)
        name = f"{prefix}targets"
        array = validation.real_array(name, targets, self.dtype)
        given, expected = array.shape, (*checked.shape[:-1], self.output_size)
        if given == expected or given in (_without(expected, -1), _without(expected, 0)):
            validation.require_finite(name, array, allow_nan=True)
            return Dataset(checked, array.reshape(expected))
        if given[:1] != expected[:1]:
            raise ValueError(
                f"{name} must have as many rows as {prefix}inputs, {len(checked)}, "
                f"not shape {given}"
            )
        if any_targets:
            return Dataset(checked, np.asarray(targets))
        hint = "; give class labels one-hot" if given == expected[:-1] else ""
        raise ValueError(f"{name} must have shape {expected}, not {given}{hint}")


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...] | None:
    """`shape` without an axis of length 1, which users may leave out."""
    return tuple(np.delete(shape, axis).tolist()) if shape[axis] == 1 else None
