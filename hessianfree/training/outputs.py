"""What a run shows as it goes: its progress, the plot file and the weight file."""

import math
import os
import pickle
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from hessianfree.backend import Array
from hessianfree.optimizers.base import Optimizer, stepper_of
from hessianfree.support import validation
from hessianfree.support.files import atomic_write, require_folder
from hessianfree.training import progress
from hessianfree.training.history import History
from hessianfree.training.learner import Learner

_CURVES = "update norm", "W norm", "test error (log)"


class Outputs:
    """The outputs that ``run_epochs`` was asked for."""

    def __init__(
        self, print_period: int | None, plotting: bool, file_output: str | os.PathLike[str] | None
    ) -> None:
        self._period = print_period
        if print_period not in (None, math.inf):
            self._period = validation.whole_number("print_period", print_period, 1)
        self._plots: defaultdict[str, list[Any]] | None = defaultdict(list) if plotting else None
        self._prefix = "HF" if file_output is None else os.fspath(file_output)
        self._saves_weights = file_output is not None
        require_folder("file_output", f"{self._prefix}_")
        self._display: progress.Lines | None = None
        if print_period is not None:
            self._display = progress.Bar() if progress.is_watched() else progress.Lines()

    def advance(self, share: float) -> None:
        """Note how much of the run is done."""
        if self._display is not None:
            self._display.advance(share)

    def aside(self) -> AbstractContextManager[None]:
        """Keep out of the way of whatever a user prints inside."""
        return nullcontext() if self._display is None else self._display.aside()

    def reports(self, epoch: int) -> bool:
        """Whether this epoch is one to print."""
        return self._period is not None and epoch % self._period == 0

    def after_epoch(
        self, learner: Learner, optimizer: Optimizer, history: History, last_update: Array
    ) -> None:
        """Print and plot whatever is due."""
        epoch = len(history.seconds) - 1
        if self._display is not None:
            update = stepper_of(optimizer).summary().words
            self._display.report(history, update, self.reports(epoch))
        if self._plots is not None:
            norms = (
                learner.backend.inner(x, x) ** 0.5 for x in (last_update, learner.device_weights())
            )
            for name, value in zip(_CURVES, [*norms, history.test_error[-1]], strict=True):
                self._plots[name].append(value)
            self._plots.update(getattr(optimizer, "plots", {}))
            with atomic_write(f"{self._prefix}_plots.pkl") as file:
                pickle.dump(self._plots, file)

    def write_weights(self, weights: Callable[[], np.ndarray]) -> None:
        """Write ``weights()`` to the weight file, if there is one."""
        if self._saves_weights:
            with atomic_write(f"{self._prefix}_weights.npy") as file:
                np.save(file, weights())

    def after_run(self, history: History) -> None:
        """Say why the run stopped."""
        if self._display is not None:
            self._display.close(history)

    def state(self) -> dict[str, list[Any]]:
        """The curves that the plot file has beside the optimizer's."""
        return {name: self._plots[name] for name in _CURVES} if self._plots else {}

    def restore(self, state: dict[str, list[Any]]) -> None:
        """The inverse of `state`."""
        if self._plots is not None:
            self._plots.update(state)
