"""Groups of sequences of about one length, so that few steps are spent on padding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hessianfree.backend import Backend
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import Plant
from hessianfree.objective.data import Dataset, Rows, Source


@dataclass(frozen=True)
class GroupTuning:
    """When sequences are grouped, and how finely. Padded steps count as multiples of real ones."""

    # Data is left in one piece up to this multiple, and this many activations more. A GPU works on
    # many sequences at once for nothing, and takes groups one after another.
    whole_on_cpu: tuple[float, int] = 1.5, 2**15
    whole_on_gpu: tuple[float, int] = 3, 2**22
    # Likewise for a group. Each costs about as much as that many activations.
    within_group: tuple[float, int] = 1.25, 2**14


GROUPS = GroupTuning()


class Grouping(NamedTuple):
    """The rule that groups the sequences of one data set."""

    #: The activations of a step.
    units: int
    #: A group's steps are a multiple of this, or all, so that a truncation keeps its windows.
    period: int = 1

    @classmethod
    def of(cls, backend: Backend, model: Model, data: Source, period: int = 1) -> Self | None:
        """None if the data is best left in one piece, or must be."""
        if not isinstance(data, Dataset) or data.lengths is None:
            return None
        units = sum(shape.units for shape in model.shapes)
        multiple, spare = GROUPS.whole_on_cpu if backend.is_host else GROUPS.whole_on_gpu
        is_wasteful = len(data) * (data.steps or 1) > multiple * data.lengths.sum() + spare / units
        has_plant = any(isinstance(each, Plant) for each in model.activations)
        return cls(units, period) if is_wasteful and not has_plant else None

    def groups(self, rows: Rows) -> Iterator[tuple[np.ndarray, Rows]]:
        """Each group's places among the rows, and its own rows. One length is never split."""
        lengths, (multiple, spare) = self._lengths(rows), GROUPS.within_group
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            steps = int(lengths[order[0]])
            wasted = np.cumsum(steps - multiple * lengths[order])
            too_short = lengths[order][wasted > spare / self.units].max(initial=0)
            places, order = np.split(order, [np.count_nonzero(lengths[order] > too_short)])
            yield places, Rows(rows.data, rows.indices[places], steps)

    def most_worth(self, data: Dataset, count: int) -> int:
        """How many of the longest sequence take as much memory as any `count` in groups."""
        real = np.sort(self._lengths(data.rows()))[-count:].sum()
        return math.ceil(GROUPS.within_group[0] * real / data.steps)

    def _lengths(self, rows: Rows) -> np.ndarray:
        assert rows.data.lengths is not None
        periods = -(-rows.data.lengths[rows.indices] // self.period)
        return np.minimum(periods * self.period, rows.data.steps or 1)
