"""Records in standard units, and their windows."""

from typing import NamedTuple, Self

import numpy as np

from hessianfree.objective.windows import Pieces, cut_windows


class Windows(NamedTuple):
    """Pieces of records, as (steps, windows, columns). Short ones are padded."""

    inputs: np.ndarray
    #: Zeros where they are not `known`.
    targets: np.ndarray
    known: np.ndarray

    @classmethod
    def of(cls, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Self:
        """From pieces with NaN for a missing target."""

        def stacked(pieces: list[np.ndarray], padding: float) -> np.ndarray:
            out = np.full((max(map(len, pieces)), len(pieces), pieces[0].shape[1]), padding)
            for index, piece in enumerate(pieces):
                out[: len(piece), index] = piece
            return out

        padded = stacked(targets, np.nan)
        return cls(stacked(inputs, 0.0), np.nan_to_num(padded), ~np.isnan(padded))

    def errors_of(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs less their targets, and zeros where there are none."""
        return np.where(self.known, outputs - self.targets, 0)

    def head(self, steps: int) -> Self:
        """The first steps of each."""
        return type(self)(*(each[:steps] for each in self))


class Records(NamedTuple):
    """A matrix of (steps, columns) for each record. Only outputs have NaN."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    @property
    def steps(self) -> int:
        """Of all the records."""
        return sum(map(len, self.inputs))

    def delayed(self, delays: np.ndarray) -> Self:
        """With each input so many steps later, less the first steps, where one is unknown."""
        most = delays.max()
        kept = [(u, y) for u, y in zip(*self, strict=True) if len(u) > most]
        return type(self)([delay(u, delays)[most:] for u, _ in kept], [y[most:] for _, y in kept])

    def pieces(self, size: int) -> Self:
        """Cut into records of up to so many steps. None is without measurements."""
        lengths = np.array([len(u) for u in self.inputs])
        while (np.ceil(lengths / size) * min(size, lengths.max())).sum() > 2 * lengths.sum():
            size //= 2  # short records would be mostly padding
        size = -(-lengths.max() // -(-lengths.max() // size))  # an even split of the longest
        cuts = cut_windows(lengths, int(size), 0)
        inputs = Pieces(self.inputs, cuts, hides_washout=False)
        outputs = Pieces(self.outputs, cuts, hides_washout=True)
        pairs = ((inputs[index], outputs[index]) for index in range(len(cuts)))
        kept = [(u, y) for u, y in pairs if not np.isnan(y).all()]
        return type(self)([u for u, _ in kept], [y for _, y in kept])

    def sample(self, steps: int, size: int) -> Self:
        """Pieces of that size with about so many steps, from the calmest to the wildest."""
        if self.steps <= steps:
            return self
        inputs, outputs = pieces = self.pieces(size)
        ranks = np.argsort([-np.nanmax(abs(y)) for y in outputs])
        count = int(np.ceil(len(ranks) * min(steps / pieces.steps, 1)))
        chosen = ranks[np.linspace(0, len(ranks) - 1, count).round().astype(int)]
        return type(self)([inputs[i] for i in chosen], [outputs[i] for i in chosen])

    def windows(self, size: int) -> Windows:
        """The `pieces`, side by side."""
        return Windows.of(*self.pieces(size))


def delay(inputs: np.ndarray, delays: np.ndarray) -> np.ndarray:
    """Each column so many steps later. Before the record it is taken to have its first value."""
    return np.take_along_axis(inputs, np.maximum(np.arange(len(inputs))[:, None] - delays, 0), 0)


def interpolated(values: np.ndarray) -> np.ndarray:
    """With straight lines across each column's NaN, and zeros in a column of nothing else."""
    steps, filled = np.arange(len(values)), np.zeros_like(values)
    for column, out in zip(values.T, filled.T, strict=True):
        if (known := ~np.isnan(column)).any():
            out[:] = np.interp(steps, steps[known], column[known])
    return filled
