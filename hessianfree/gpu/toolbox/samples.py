"""The samples of a `BatchRunner`, stacked on the host as they arrive."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hessianfree.cuda.foreign import is_foreign
from hessianfree.gpu.toolbox.parameters import C_TYPES

_PYTHON_NUMBERS = (bool, int, float, complex)


class Samples:
    """Copies of some tuples of arrays and numbers, which all have the shapes of the first."""

    def __init__(self) -> None:
        self.count = self._capacity = 0
        #: For each place in a sample: a list of Python's numbers, or an array with room to spare.
        self._columns: list[Any] = []
        self._shapes: list[tuple[int, ...] | None] = []

    def append(self, values: Sequence[Any], index: int | None = None) -> None:
        """Add a sample, or put it in place of the one at `index`. A bad sample changes nothing."""
        end = self.count
        if not end:
            self._columns, self._capacity = _columns_for(values), 1
            self._shapes = [None if type(c) is list else c.shape[1:] for c in self._columns]
        elif end == self._capacity:
            self._columns, self._capacity = list(map(_doubled, self._columns)), 2 * end
        columns, number = self._columns, end if index is None else index
        if len(values) != len(columns):
            raise ValueError(
                f"sample {number} has {len(values)} values, but the first has {len(columns)}"
            )
        for place, shape in enumerate(self._shapes):
            value, column = values[place], columns[place]
            if type(value) is np.ndarray:  # the usual cases have to be quick
                is_ready = value.shape == shape and value.dtype is column.dtype
            else:
                is_ready = shape is None and type(value) in _PYTHON_NUMBERS
            column[end] = value if is_ready else _fitted(number, place, value, column)
        if index is None:
            self.count = end + 1
        else:
            for column in columns:
                column[index] = column[end]

    def stacks(self) -> list[np.ndarray]:
        """For each place, all the samples' values. Python's numbers adapt to the arrays."""
        dtypes = [column.dtype for column in self._columns if type(column) is not list]
        stacks = [column[: self.count] for column in self._columns]
        for place, stack in enumerate(stacks):
            if type(stack) is list:
                dtype = np.result_type(*dtypes, *(kind(0) for kind in set(map(type, stack))))
                try:
                    stacks[place] = np.array(stack, dtype)
                except OverflowError as error:
                    raise OverflowError(f"value {place} of a sample: {error}") from None
        return stacks


def _columns_for(values: Sequence[Any]) -> list[Any]:
    if not values:
        raise ValueError("a sample needs an array or a number")
    columns: list[Any] = []
    for place, value in enumerate(values):
        if type(value) in _PYTHON_NUMBERS:
            columns.append([0])
        else:
            array = _as_array(0, place, value)
            columns.append(np.empty((1, *array.shape), array.dtype))
    return columns


def _doubled(column: Any) -> Any:
    if type(column) is list:
        return column * 2
    grown = np.empty((2 * len(column), *column.shape[1:]), column.dtype)
    grown[: len(column)] = column
    return grown


def _fitted(index: int, place: int, value: Any, column: Any) -> Any:
    """A value in the form that its column takes."""
    array, where = _as_array(index, place, value), f"value {place} of sample {index}"
    shape = () if type(column) is list else column.shape[1:]
    if array.shape != shape:
        raise ValueError(f"{where} has shape {array.shape}, but the first sample's has {shape}")
    if type(column) is list:
        return array.item()
    has_own_type = hasattr(value, "dtype")  # lists and Python's numbers adapt
    adapted = array.dtype if has_own_type else np.result_type(column, array.dtype.type(0).item())
    if not np.can_cast(adapted, column.dtype):
        raise TypeError(
            f"{where} has dtype {array.dtype}, but the first sample's has {column.dtype}"
        )
    try:
        return array if has_own_type else np.asarray(value, column.dtype)
    except OverflowError as error:
        raise OverflowError(f"{where}: {error}") from None


def _as_array(index: int, place: int, value: Any) -> np.ndarray:
    where = f"value {place} of sample {index}"
    if is_foreign(value):
        raise TypeError(
            f"{where} is on the GPU, but samples wait on the host: append a NumPy array, or pass "
            "an array that all samples share to the operation"
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{where} is not a rectangular array: {error}") from None
    dtype = np.dtype(array.dtype.type)  # in this machine's byte order
    if dtype not in C_TYPES:
        raise TypeError(f"{where} must hold numbers that kernels take, not {array.dtype}")
    return array.astype(dtype, copy=False)
