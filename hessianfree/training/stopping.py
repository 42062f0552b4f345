"""The rules that end a run before its last epoch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hessianfree.support import validation
from hessianfree.training import tuning


class Limits:
    """The arguments of ``run_epochs`` that end a run, checked.

    Attributes
    ----------
    is_timed : bool
        Whether there is a `max_time`, in this process or in another of the run.
    has_own_rule : bool
        Whether the user has said, by a test or a patience, how to tell that the run is done.
    """

    def __init__(
        self,
        max_epochs: Any,
        target_err: Any,
        max_time: Any,
        patience: Any,
        has_test: bool,
        is_timed: bool,
    ) -> None:
        self.is_timed, self.has_own_rule = is_timed, has_test or patience is not None
        self.max_epochs: float = math.inf if is_timed else tuning.LOOP.epochs
        if max_epochs is not None:
            self.max_epochs = validation.whole_number("max_epochs", max_epochs, 0)
        self.max_time = math.inf if max_time is None else validation.number("max_time", max_time)
        if self.max_time < 0:
            raise ValueError(f"max_time must be at least 0 seconds, not {max_time!r}")
        self._target: float | None = None  # for "auto"
        if target_err is None:
            self._target = -math.inf
        elif not (isinstance(target_err, str) and target_err == "auto"):
            self._target = validation.number("target_err", target_err)
        self._watches_overfitting = has_test and patience is None
        self._patience = None
        if patience not in (None, math.inf):
            self._patience = validation.whole_number("patience", patience, 1)
        self._seen = self._best = 0

    def rules(self) -> dict[str, Any]:
        """Those arguments that do not depend on a clock."""
        return {
            "max_epochs": self.max_epochs,
            "target_err": "auto" if self._target is None else self._target,
            "patience": self._patience,
        }

    def share_done(self, epochs: float, seconds: float) -> float:
        """How near the nearer of `max_epochs` and `max_time` is, from 0 to 1."""
        return min(1, max(epochs / self.max_epochs, seconds / max(self.max_time, 1e-9)))

    def reason(
        self,
        test_errors: Sequence[float],
        objectives: Sequence[float],
        dtype: np.dtype,
        auto_target: Callable[[], float | None],
        has_converged: bool,
        called_off: bool,
        out_of_time: bool,
        is_searching: bool = False,
    ) -> str | None:
        """Why to stop after the last of these epochs, if at all.

        While the decay `is_searching`, only the rules that the user has given count.
        """
        for epoch in range(self._seen, len(test_errors)):
            self._best = epoch if test_errors[epoch] < test_errors[self._best] else self._best
        self._seen = len(test_errors)
        reasons = {
            "target_err": self._is_on_target(test_errors, auto_target),
            "callback": called_off,
            "patience": self._seen - 1 - self._best >= (self._patience or math.inf),
            "overfitting": self._watches_overfitting and is_overfitting(test_errors),
            "stalled": has_stalled(objectives, dtype),
            "converged": has_converged,
            "max_time": out_of_time,
        }
        if is_searching:
            reasons |= {"overfitting": False, "stalled": False}
            reasons["target_err"] &= self._target is not None
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _is_on_target(self, errors: Sequence[float], auto: Callable[[], float | None]) -> bool:
        if (target := auto() if self._target is None else self._target) is None:
            return 0 <= errors[-1] <= tuning.LOOP.target_share * errors[0] < math.inf
        return errors[-1] < target


def is_overfitting(test_errors: Sequence[float]) -> bool:
    """From the twelfth epoch on, whether the test error is above that of nine epochs before."""
    if len(test_errors) <= tuning.LOOP.overfitting_grace:
        return False
    return test_errors[-1] > test_errors[-1 - tuning.LOOP.overfitting_span]


def has_stalled(objectives: Sequence[float], dtype: np.dtype) -> bool:
    """Whether the training objective has moved by no more than rounding for many epochs."""
    if len(objectives) <= tuning.LOOP.stall_span:
        return False
    recent = objectives[-1 - tuning.LOOP.stall_span :]
    rounding = tuning.LOOP.stall_roundings * np.finfo(dtype).eps
    return max(recent) - min(recent) <= rounding * abs(recent[-1])
