"""Feeding replays the numbers that change from one to the next."""

from collections.abc import Sequence

import numpy as np

from hessianfree.backend.contract import Backend
from hessianfree.backend.vectors import Array


class Tape:
    """Values for some vectors of int64 or float64, for up to `length` replays in one upload."""

    def __init__(self, backend: Backend, outs: Sequence[Array], length: int) -> None:
        self._backend = backend
        sizes = [1 + length * out.shape[0] for out in outs]  # each track starts with its position
        self._host = np.ones(sum(sizes), np.int64)
        self._device = backend.vector(sum(sizes), np.int64)
        stops = np.cumsum(sizes).tolist()
        self._tracks = [
            (slice(stop - size, stop), out)
            for size, stop, out in zip(sizes, stops, outs, strict=True)
        ]

    def load(self, records: Sequence[Sequence[np.ndarray]]) -> None:
        """Rewind, and take values for each of the vectors in each replay to come."""
        for (track, out), values in zip(self._tracks, zip(*records, strict=True), strict=True):
            words = self._host[track][1 : 1 + len(values) * out.shape[0]]
            np.concatenate(values, out=words.view(out.dtype))
        self._backend.upload(self._host, self._device)

    def play(self) -> None:
        """Give the vectors their next values. It only calls primitives."""
        for track, out in self._tracks:
            with self._backend.branch():
                self._backend.read_next(self._device[track], out)
        self._backend.join()
