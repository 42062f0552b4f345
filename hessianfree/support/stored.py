"""Arrays that are too large to copy, and so are read where they lie, some rows at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.support.validation import is_masked

# Blocks this small stay in the cache while they are converted and checked.
_BLOCK_BYTES = 2**22


def is_readable_by_rows(values: Any) -> bool:
    """Whether `values` is a NumPy array, a memory map, an HDF5 data set or the like, of numbers."""
    dtype = getattr(values, "dtype", None)
    is_labelled = hasattr(values, "iloc") or is_masked(values) or isinstance(values, np.matrix)
    return (
        isinstance(dtype, np.dtype)
        and dtype.kind in "biuf"
        and bool(getattr(values, "shape", None))
        and hasattr(values, "__getitem__")
        and not is_labelled
    )


class Stored:
    """Shows `source` in `dtype`, with as much of NumPy's interface as data needs.

    It reads `source` by slices and by increasing indices, which is all that h5py allows. Going
    through all of it takes about `most_bytes` at a time.
    """

    def __init__(
        self, source: Any, dtype: np.dtype, most_bytes: int, shape: Sequence[int] | None = None
    ) -> None:
        self.source, self.dtype = source, dtype
        self.shape = tuple(source.shape if shape is None else shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._most_bytes = most_bytes

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def in_place(self) -> np.ndarray | None:
        """All of it, if that takes no copy."""
        source = self.source
        if isinstance(source, np.ndarray) and source.dtype == self.dtype:
            return np.asarray(source).reshape(self.shape) if source.flags.c_contiguous else None
        return None

    def reshape(self, shape: tuple[int, ...]) -> Any:
        """The same values in another shape. If the rows differ, it was one example, and is read."""
        if shape[0] != len(self):
            return np.asarray(self).reshape(shape)
        return Stored(self.source, self.dtype, self._most_bytes, shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = None if copy else self.in_place
        return np.asarray(self[:] if whole is None else whole, dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.array(rows)
        if indices.dtype == bool:
            indices = np.flatnonzero(indices)
        out = np.empty((indices.size, *self.shape[1:]), self.dtype)
        self.read(np.where(indices < 0, indices + len(self), indices).ravel(), out)
        return out.reshape(indices.shape + self.shape[1:])[(*[slice(None)] * indices.ndim, *rest)]

    def read(self, indices: np.ndarray, out: np.ndarray) -> None:
        """Put some rows in a C-ordered array."""
        if not len(indices):
            return
        if (np.diff(indices) == 1).all():
            values = self.source[int(indices[0]) : int(indices[-1]) + 1]
        elif isinstance(self.source, np.ndarray):
            values = self.source[indices]
        else:
            increasing, order = np.unique(indices, return_inverse=True)
            values = np.asarray(self.source[increasing])[order]
        with np.errstate(over="ignore"):  # `require_finite` reports the position
            out.reshape(np.shape(values))[...] = values

    def steps_of(self, row: int, steps: slice) -> np.ndarray:
        """Some steps of a sequence, as they are stored. No others are read."""
        source = self.source
        if isinstance(source, Stack):
            return source.arrays[row][steps]
        return source[row, steps] if source.shape[:2] == self.shape[:2] else source[steps]

    @property
    def has_long_rows(self) -> bool:
        """Whether they are sequences, of which even one is more than a block."""
        return self.ndim == 3 and self._in_a_block(self.size // len(self)) == 0

    def stretches(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """All the sequences, a few steps at a time, with their row and their first step."""
        count = max(1, self._in_a_block(self.shape[2]))
        for row, start in itertools.product(range(len(self)), range(0, self.shape[1], count)):
            with np.errstate(over="ignore"):
                block = np.asarray(self.steps_of(row, slice(start, start + count)), self.dtype)
            yield row, start, block

    def _in_a_block(self, values: int) -> int:
        """How many rows of so many values fit, as they are stored and converted."""
        return min(self._most_bytes, _BLOCK_BYTES) // (16 * values)

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """All the rows, a few at a time."""
        step = max(1, self._in_a_block(self.size // len(self)))
        whole = self.in_place
        for start in range(0, len(self), step):
            rows = slice(start, min(start + step, len(self)))
            yield rows, (self if whole is None else whole)[rows]

    @cached_property
    def survey(self) -> np.ndarray:
        """Two made-up examples, with the least and the greatest number in each place."""
        least, greatest = extremes = np.full((2, 1, *self.shape[1:]), np.nan, self.dtype)
        for _, block in self.blocks():
            np.fmin(least, np.fmin.reduce(block), out=least)
            np.fmax(greatest, np.fmax.reduce(block), out=greatest)
        return extremes[:, 0]


class Selection:
    """Some rows of an array, which are fetched as they are read."""

    def __init__(self, array: np.ndarray | Stored, indices: np.ndarray) -> None:
        self.shape, self.dtype = (len(indices), *array.shape[1:]), array.dtype
        self._array, self._indices = array, indices

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self._array[self._indices[rows]]


class Stack:
    """Arrays of one shape as the rows of one, without a copy."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = list(arrays)
        self.shape, self.dtype = (len(arrays), *arrays[0].shape), arrays[0].dtype

    @classmethod
    def of(cls, values: Any) -> Any:
        """That of a list of such arrays; anything else itself."""
        is_list = isinstance(values, list | tuple) and all(map(is_readable_by_rows, values))
        return cls(values) if is_list and len({x.shape for x in values}) == 1 else values

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.stack([self.arrays[row] for row in np.arange(self.shape[0])[rows]])


def read_rows(array: np.ndarray | Stored, indices: np.ndarray, out: np.ndarray) -> None:
    """Put some rows of either kind of array in a C-ordered one."""
    stored = array if isinstance(array, Stored) else Stored(array, array.dtype, _BLOCK_BYTES)
    stored.read(indices, out)
