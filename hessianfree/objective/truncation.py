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


def unowned_steps(found: Sequence[Window]) -> list[int]:
    """The steps whose losses no derivative is taken of."""
    owned = {step for window in found for step in window.owned}
    return [step for step in range(found[-1].steps.stop) if step not in owned]


def warn_of_unreached_targets(has_target: np.ndarray, unowned: Sequence[int]) -> bool:
    """Warn, and return True, if one of the `unowned` steps has a target."""
    unreached = np.compress(has_target[unowned], unowned)
    if unreached.size:
        warnings.warn(
            f"the targets at {unreached.size} steps, from step {unreached[0]} on, lie in no window "
            "of the truncation (n, k), so nothing is learnt from them; make k at least n",
            stacklevel=2,
        )
    return bool(unreached.size)
