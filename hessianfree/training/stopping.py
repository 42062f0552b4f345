"""The rules that end a run before its last epoch."""

from collections.abc import Sequence

import numpy as np

_OVERFITTING_GRACE = 11
_OVERFITTING_SPAN = 9
_STALL_SPAN = 20
_STALL_ROUNDINGS = 4


def is_overfitting(test_errors: Sequence[float]) -> bool:
    """From the twelfth epoch on, whether the test error is above that of nine epochs before."""
    if len(test_errors) <= _OVERFITTING_GRACE:
        return False
    return test_errors[-1] > test_errors[-1 - _OVERFITTING_SPAN]


def has_stalled(objectives: Sequence[float], dtype: np.dtype) -> bool:
    """Whether the training objective has moved by no more than rounding for many epochs."""
    if len(objectives) <= _STALL_SPAN:
        return False
    recent = objectives[-1 - _STALL_SPAN :]
    return max(recent) - min(recent) <= _STALL_ROUNDINGS * np.finfo(dtype).eps * abs(recent[-1])
