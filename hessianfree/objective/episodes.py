"""The examples of a closed loop. They are plain data, of a model that holds the plant."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from hessianfree.control import StepPlant
from hessianfree.control.loop import Dynamics
from hessianfree.loss_funcs import LossFunction, LossSet, SparseL2
from hessianfree.loss_funcs.base import members
from hessianfree.objective.data import Dataset, PlantSource, Rows, Source


class Episodes(Dataset):
    """The inputs and targets of a `ClosedLoop` with these dynamics. No user holds their arrays."""

    def __init__(self, inputs: Any, targets: Any, dynamics: Dynamics, effort: Any = 0) -> None:
        super().__init__(inputs, targets)
        self.dynamics = dynamics
        #: The cost of the commands, which are the last layer but one.
        self.effort = SparseL2(effort, layers=[-2]) if np.any(effort) else None

    @classmethod
    def of(
        cls,
        plant: StepPlant,
        dynamics: Dynamics,
        dtype: np.dtype,
        seed: tuple[int, ...] = (0,),
        steps: int | None = None,
        has_targets: bool = True,
    ) -> Self:
        """Those of a plant as it is set now, or their first `steps`. `seed` is for any draws."""
        inputs = plant._inputs(np.random.default_rng(seed))[:, :steps].astype(dtype)
        targets = plant._targets(*inputs.shape[:2]).astype(dtype) if has_targets else None
        return cls(inputs, targets, dynamics, plant._effort())

    def rows(self, indices: np.ndarray | None = None) -> Rows:
        return _OwnRows(self, indices)


class _OwnRows(Rows):
    def detached(self) -> Rows:
        return self


class StepSource(PlantSource):
    """The episodes of a `StepPlant`, which a callback may change."""

    plant: Any
    _horizon: int | None = None

    def __init__(self, plant: Any, dynamics: Dynamics, dtype: np.dtype) -> None:
        super().__init__(plant, sequential=True, check=None)
        self.dynamics, self._dtype = dynamics, dtype
        self._settings: list[Any] = []

    @property
    def scored(self) -> Episodes:
        """Those that errors are measured on. If they are drawn, no update sees them."""
        settings = [self.plant._checksum(), self.plant._draws, self._horizon]
        if settings != self._settings:
            self._scored = self._episodes((0,))
            self._settings = settings
        return self._scored

    @property
    def steps(self) -> int | None:
        return self.scored.steps

    def __len__(self) -> int:
        return len(self.scored)

    @property
    def is_drawn(self) -> bool:
        """Whether each batch is new."""
        return bool(self.plant._draws)

    def batch(self, indices: np.ndarray, *seed: int) -> Rows:
        """Some of the episodes. Their order is fixed, so that rounding cannot raise a loss."""
        if not self.is_drawn:
            return self.scored.rows(np.sort(indices))
        drawn = self._episodes(seed)
        if len(drawn) != len(self):
            raise ValueError(
                f"starts must draw as many rows each time, not {len(self)} and then {len(drawn)}"
            )
        return drawn.rows(np.sort(indices))

    @contextmanager
    def shortened(self, steps: int) -> Iterator[None]:
        """Have only the first steps inside."""
        try:
            self._horizon = steps
            yield
        finally:
            self._horizon = None

    def _episodes(self, seed: tuple[int, ...]) -> Episodes:
        return Episodes.of(self.plant, self.dynamics, self._dtype, seed, self._horizon)


def at_hand(data: Source) -> Source:
    """The examples that stand for a `StepPlant`; any other data itself."""
    return data.scored if isinstance(data, StepSource) else data


def with_effort(loss: LossFunction, data: Source) -> LossFunction:
    """The loss, and whatever the plant of `data` charges for commands."""
    data = at_hand(data)
    effort = data.effort if isinstance(data, Episodes) else None
    return loss if effort is None else LossSet([*members(loss), effort])
