"""Long records, cut into windows that overlap by a washout."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.objective.data import Dataset, Source
from hessianfree.support import validation
from hessianfree.support.ragged import Listed, padded
from hessianfree.support.stored import Stored

# The share of a window that its washout takes, unless that is given.
_WASHOUT_SHARE = 0.2


class Window(NamedTuple):
    """The steps of a record from `start` to `stop`. Those before `scored` are its washout."""

    record: int
    start: int
    scored: int
    stop: int


def cut_windows(lengths: Iterable[int], size: int, washout: int) -> list[Window]:
    """Cover records with windows of `size` steps, so that each step is scored in exactly one.

    A record's first window has no washout, and is shorter if the record is. Its last window ends
    with it, and so may have a longer one.
    """
    if not 0 <= washout < size:
        raise ValueError(f"a washout of {washout} steps leaves nothing of a window of {size}")
    windows = []
    for record, length in enumerate(map(int, lengths)):
        stops = [*range(size, length, size - washout), length]
        for scored, stop in zip([0, *stops], stops, strict=False):
            windows.append(Window(record, max(stop - size, 0), scored, stop))
    return windows


class Pieces:
    """The steps of each window, which are read only when they are asked for."""

    def __init__(self, records: Any, windows: Sequence[Window], hides_washout: bool) -> None:
        self._records = records if isinstance(records, Stored | list) else np.asarray(records)
        self._windows, self._hides_washout = windows, hides_washout

    def __getitem__(self, index: int) -> np.ndarray:
        records, (row, start, scored, stop) = self._records, self._windows[index]
        steps = slice(start, stop)
        piece = records.steps_of(row, steps) if isinstance(records, Stored) else records[row][steps]
        if self._hides_washout:
            piece = piece.astype(np.result_type(piece, np.float32))
            piece[: scored - start] = np.nan
        return piece.reshape(len(piece), -1)


def in_windows(data: Source, window: Any, washout: Any, most_bytes: int) -> Source:
    """Sequences as the arguments ``window`` and ``washout`` ask for them.

    Here a record's first window has a washout too, because its state is just as unknown.
    """
    if window is None and washout is None:
        return data
    if not isinstance(data, Dataset) or data.steps is None:
        raise ValueError("window and washout are for an RNNet's recorded sequences")
    targets = data.targets
    if np.ndim(targets) != 3 or targets.shape[1] != data.steps or targets.dtype.kind != "f":
        raise ValueError("window and washout need float targets of shape (sequences, steps, units)")
    lengths = np.full(len(data), data.steps) if data.lengths is None else data.lengths
    size = data.steps if window is None else validation.whole_number("window", window, 1)
    if washout is None:  # a short record has a shorter one, and leaves the others theirs
        washout, firsts = int(_WASHOUT_SHARE * size), _WASHOUT_SHARE * np.minimum(size, lengths)
    elif validation.whole_number("washout", washout, 0) < lengths.min():
        firsts = np.full(len(data), washout)
    else:
        raise ValueError(
            f"a washout of {washout} steps leaves nothing of sequence {lengths.argmin()}, "
            f"which has {lengths.min()}"
        )
    found = [
        each._replace(scored=max(each.scored, int(firsts[each.record])))
        for each in cut_windows(lengths, size, washout)
    ]
    if data.starts and len(found) > len(data):
        raise ValueError("WithState gives only a record's first window its state: leave window out")
    sizes = np.array([each.stop - each.start for each in found])

    def cut(array: Any, value: float) -> Any:
        pieces = Pieces(array, found, hides_washout=np.isnan(value))
        listed = Listed(pieces, array.shape[2], array.dtype, sizes)
        return padded(listed, int(sizes.max()), value, most_bytes)

    inputs, targets = cut(data.inputs, 0), cut(targets, np.nan)
    weights = None if data.weights is None else np.asarray(cut(data.weights, 0))
    result = Dataset(inputs, targets, sizes if np.ptp(sizes) else None, weights, data.starts)
    result.most_copied = data.most_copied
    return result
