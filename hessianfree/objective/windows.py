"""Long records, cut into windows that overlap by a washout."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.objective.data import Dataset, Rows, Source
from hessianfree.support import validation
from hessianfree.support.ragged import Listed, padded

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


def inputs_in(windows: Iterable[Window], records: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A view of each window's steps."""
    return [records[window.record][window.start : window.stop] for window in windows]


def targets_in(windows: Sequence[Window], records: Sequence[np.ndarray]) -> list[np.ndarray]:
    """A copy of each window's steps, with NaN in its washout."""
    pieces = [x.astype(np.result_type(x, np.float32)) for x in inputs_in(windows, records)]
    for window, piece in zip(windows, pieces, strict=True):
        piece[: window.scored - window.start] = np.nan
    return pieces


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

    records = [_record(data, index) for index in range(len(data))]

    def cut(name: str, take: Any, value: float) -> Any:
        pieces = take(found, [getattr(record, name)[0] for record in records])
        listed = Listed(pieces, pieces[0].shape[1], pieces[0].dtype)
        return padded(listed, int(sizes.max()), value, most_bytes)

    inputs, targets = cut("inputs", inputs_in, 0), cut("targets", targets_in, np.nan)
    weights = None if data.weights is None else np.asarray(cut("weights", inputs_in, 0))
    result = Dataset(inputs, targets, sizes if np.ptp(sizes) else None, weights, data.starts)
    result.most_copied = data.most_copied
    return result


def _record(data: Dataset, index: int) -> Dataset:
    """One sequence on the host, without padding."""
    steps = None if data.lengths is None else int(data.lengths[index])
    return Rows(data, np.array([index]), steps).examples
