"""Truncated derivatives: which steps a target's derivative reaches back to."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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


def windows(steps: int, truncation: Truncation | None) -> list[Window]:
    """The windows of a sequence. A step belongs to the first that holds it, or to none."""
    period, length = truncation or (steps, steps)
    found = []
    for first_new in range(0, steps, period):
        stop = min(first_new + period, steps)
        start = max(stop - length, 0)
        found.append(Window(range(start, stop), range(max(start, first_new), stop)))
    return found


def warn_of_unreached_targets(targets: Any, found: Sequence[Window]) -> bool:
    """Warn, and return True, if a step that no window owns has a target."""
    steps = found[-1].steps.stop
    unowned = np.setdiff1d(range(steps), [step for window in found for step in window.owned])
    if np.ndim(targets) != 3 or targets.shape[1] != steps:
        return False
    unreached = unowned[~np.isnan(targets[:, unowned]).all(axis=(0, 2))]
    if unreached.size:
        warnings.warn(
            f"the targets at {unreached.size} steps, from step {unreached[0]} on, lie in no window "
            "of the truncation (n, k), so nothing is learnt from them; make k at least n",
            stacklevel=2,
        )
    return bool(unreached.size)
