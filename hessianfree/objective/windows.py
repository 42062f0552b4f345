"""Long records, cut into windows that overlap by a washout."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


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
