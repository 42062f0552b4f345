"""Truncated derivatives: which steps a target's derivative reaches back to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.objective.data import Dataset
from hessianfree.support import validation


class Window(NamedTuple):
    """Consecutive steps that derivatives flow through, and those whose losses they are of."""

    steps: range
    owned: range


class Truncation(NamedTuple):
    """Windows of `length` steps that end every `period` steps, and at the last."""

    period: int
    length: int

    @classmethod
    def parse(cls, value: Any) -> "Truncation | None":
        """Check the argument ``truncation``."""
        if value is None:
            return None
        if isinstance(value, str) or not hasattr(value, "__len__") or len(value) != 2:
            raise ValueError(
                "truncation must be a pair (n, k), for windows of k steps that end every n steps, "
                f"not {value!r}"
            )
        return cls(*(validation.whole_number(f"truncation[{i}]", value[i], 1) for i in range(2)))

    @property
    def skips_steps(self) -> bool:
        """Whether some steps lie in no window."""
        return self.length < self.period


def windows(steps: int, truncation: Truncation | None) -> list[Window]:
    """The windows of a sequence. A step belongs to the first that holds it, or to none."""
    period, length = truncation or (steps, steps)
    found = []
    for first_new in range(0, steps, period):
        stop = min(first_new + period, steps)
        start = max(stop - length, 0)
        found.append(Window(range(start, stop), range(max(start, first_new), stop)))
    return found


def require_targets_in_windows(data: Dataset, found: Sequence[Window]) -> None:
    """Refuse targets that no derivative would be taken of. Those not by step count at each."""
    is_unowned = np.ones(found[-1].steps.stop, bool)
    for window in found:
        is_unowned[window.owned.start : window.owned.stop] = False
    if not is_unowned.any() or data.is_blank:
        return
    if data.has_target is not None:  # a group of short sequences has only the first steps
        is_unowned &= data.has_target[: len(is_unowned)]
    if (lost := np.flatnonzero(is_unowned)).size:
        raise ValueError(
            f"the targets at {lost.size} steps, from step {lost[0]} on, lie in no window of the "
            "truncation (n, k), so nothing would be learnt from them: make k at least n, or give "
            "NaN targets at those steps"
        )
