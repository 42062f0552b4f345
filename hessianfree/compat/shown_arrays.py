"""The cached batch's arrays as attributes of a net, which users may read, edit or replace."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hessianfree.loss_funcs import LossFunction
from hessianfree.loss_funcs.base import PerLayer

_FROM_WEIGHTS = "activations", "d_activations", "d2_loss"


class ShownArrays:
    """Host copies that users have asked for or set, and which of them they have changed.

    Attributes
    ----------
    edits : dict
        The arrays that differ from what the library computed, as of the last `new_edits`.
    """

    def __init__(self) -> None:
        self.edits: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        self._last_seen: dict[str, Any] = {}
        self._weights_version: int | None = None

    @property
    def is_empty(self) -> bool:
        """Whether users hold none of the arrays."""
        return not self._values

    def follow(self, weights_version: int) -> None:
        """Forget whatever came from other weights."""
        if weights_version != self._weights_version:
            self._weights_version = weights_version
            for table in (self.edits, self._values, self._last_seen):
                for name in _FROM_WEIGHTS:
                    table.pop(name, None)

    def get(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the same arrays every time."""
        if name not in self._values and (value := compute()) is not None:
            self._values[name], self._last_seen[name] = value, copy.deepcopy(value)
        return self._values.get(name)

    def set(self, name: str, value: Any) -> None:
        """Replace an attribute."""
        self._values[name] = value
        self._last_seen.pop(name, None)

    def new_edits(self) -> bool:
        """Whether anything has changed since the last call."""
        changed = [
            name
            for name, value in self._values.items()
            if name not in self._last_seen or not _same(value, self._last_seen[name])
        ]
        for name in changed:
            self.edits[name] = self._values[name]
            self._last_seen[name] = copy.deepcopy(self._values[name])
        return bool(changed)


class WithCurvature(LossFunction):
    """A loss whose ``d2_loss`` on the cached batch is given."""

    def __init__(self, loss: LossFunction, curvature: PerLayer) -> None:
        self._loss = loss
        self._curvature = curvature

    def batch_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> float:
        return self._loss.batch_loss(activities, targets)

    def d_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return self._loss.d_loss(activities, targets)

    def d2_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return self._curvature


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if a is None or b is None:
        return a is b
    return np.array_equal(a, b, equal_nan=True)
