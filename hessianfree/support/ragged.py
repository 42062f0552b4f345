"""Sequences of different lengths, which take no more memory than their real steps."""

import copy
import math
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from hessianfree.support import validation
from hessianfree.support.stored import Stored

# Sequences are padded once and for all, unless that makes them so many times as large.
_MOST_PADDED = 2
_BLOCK_STEPS = 2**14


class Packed:
    """Sequences that lie one after another in a matrix."""

    def __init__(self, values: np.ndarray, lengths: np.ndarray) -> None:
        self._values, self.lengths, self._starts = values, lengths, np.cumsum(lengths) - lengths
        self.width, self.dtype = values.shape[1], values.dtype

    def real(self, indices: np.ndarray) -> np.ndarray:
        """The steps of some of them, one after another."""
        lengths = self.lengths[indices]
        shifts = np.repeat(self._starts[indices] + lengths - np.cumsum(lengths), lengths)
        return self._values.take(shifts + np.arange(len(shifts)), axis=0)

    def part(self, indices: np.ndarray) -> "Packed":
        """Some of them."""
        return Packed(self.real(indices), self.lengths[indices])

    def each(self) -> list[Any]:
        """A list of them, without a copy."""
        return np.split(self._values, self._starts[1:])


class Listed:
    """Like `Packed`, for sequences that are too many to copy, and so stay where they lie."""

    def __init__(self, sequences: Any, width: int, dtype: np.dtype, lengths: Any = None) -> None:
        self._sequences, self.width, self.dtype = sequences, width, dtype
        if lengths is None:
            lengths = [len(sequences[place]) for place in range(len(sequences))]
        self.lengths, self._places = np.asarray(lengths), np.arange(len(lengths))

    def real(self, indices: np.ndarray) -> np.ndarray:
        chosen = (self._sequences[place] for place in self._places[indices])
        read = (validation.real_array("a sequence", each, self.dtype) for each in chosen)
        return np.concatenate([each.reshape(-1, self.width) for each in read])

    def part(self, indices: np.ndarray) -> "Listed":
        some = copy.copy(self)
        some._places, some.lengths = self._places[indices], self.lengths[indices]
        return some

    def each(self) -> list[Any]:
        return [self._sequences[place] for place in self._places]


Sequences: TypeAlias = Packed | Listed


class _Padding:
    """Sequences as one array, in which each is padded to `steps` with `value` as it is read."""

    def __init__(self, sequences: Sequences, steps: int, value: float) -> None:
        self.sequences, self.value = sequences, value
        self.shape = len(sequences.lengths), steps, sequences.width

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        chosen, sequences = np.arange(self.shape[0])[rows], self.sequences
        is_real = np.arange(self.shape[1]) < sequences.lengths[chosen, None]
        if is_real.all():
            return sequences.real(chosen).reshape(-1, *self.shape[1:])
        out = np.full((len(chosen), *self.shape[1:]), self.value, sequences.dtype)
        out[is_real] = sequences.real(chosen)
        return out


class Ragged(Stored):
    """What `padded` gives in place of an array."""

    source: _Padding

    @property
    def sequences(self) -> Sequences:
        """Without their padding."""
        return self.source.sequences

    def part(self, indices: np.ndarray, steps: int) -> "np.ndarray | Ragged":
        """Some of the sequences, padded to so many steps."""
        return padded(self.sequences.part(indices), steps, self.source.value, self._most_bytes)

    def steps_of(self, row: int, steps: slice) -> np.ndarray:
        return self._each[row][steps]

    @cached_property
    def _each(self) -> list[Any]:
        return self.sequences.each()

    @cached_property
    def survey(self) -> np.ndarray:
        least, greatest = extremes = np.full((2, *self.shape[1:]), np.nan, self.dtype)
        sequences = self.sequences
        for length in np.unique(sequences.lengths):
            alike = np.flatnonzero(sequences.lengths == length)
            for chosen in np.array_split(
                alike, min(len(alike), 1 + len(alike) * length // _BLOCK_STEPS)
            ):
                block = sequences.real(chosen).reshape(len(chosen), length, -1)
                for pick, out in (np.fmin, least[:length]), (np.fmax, greatest[:length]):
                    pick(out, pick.reduce(block), out=out)
        return extremes


def sequences_in(array: Any, lengths: np.ndarray) -> Sequences:
    """The inverse of `padded`. Of any other `Stored`, all the steps are real."""
    if isinstance(array, Ragged):
        return array.sequences
    if isinstance(array, Stored):
        return Listed(array, array.shape[2], array.dtype)
    return Packed(np.asarray(array)[np.arange(array.shape[1]) < lengths[:, None]], lengths)


def padded(sequences: Sequences, steps: int, value: float, most_bytes: int) -> np.ndarray | Ragged:
    """The sequences, padded with `value`: an array, unless it would be large or mostly padding."""
    source = _Padding(sequences, steps, value)
    is_small = math.prod(source.shape) * sequences.dtype.itemsize <= most_bytes
    if is_small and steps <= _MOST_PADDED * sequences.lengths.mean():
        return source[:]
    return Ragged(source, sequences.dtype, most_bytes)
