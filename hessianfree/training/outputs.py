"""What a run shows as it goes: printed reports, the plot file and the weight file."""

import math
import os
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from hessianfree.backend import Array
from hessianfree.optimizers.base import DeviceOptimizer, Optimizer
from hessianfree.support import validation
from hessianfree.support.files import atomic_write
from hessianfree.training.history import History
from hessianfree.training.learner import Learner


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
        folder = Path(f"{self._prefix}_").parent
        if not folder.is_dir():
            raise FileNotFoundError(f"file_output must be in a folder that exists, not in {folder}")

    def reports(self, epoch: int) -> bool:
        """Whether this epoch is one to print."""
        return self._period is not None and epoch % self._period == 0

    def after_epoch(
        self, learner: Learner, optimizer: Optimizer, history: History, last_update: Array
    ) -> None:
        """Print and write whatever is due."""
        epoch = len(history.seconds) - 1
        if self.reports(epoch):
            update = optimizer.describe_update() if isinstance(optimizer, DeviceOptimizer) else ""
            print("  ".join([f"epoch {epoch}", _errors(history), update]).rstrip())
        if self._plots is not None:
            norms = {"update norm": last_update, "W norm": learner.device_weights()}
            for name, vector in norms.items():
                self._plots[name].append(math.sqrt(learner.backend.inner(vector, vector)))
            self._plots["test error (log)"].append(history.test_error[-1])
            self._plots.update(getattr(optimizer, "plots", {}))
            with atomic_write(f"{self._prefix}_plots.pkl") as file:
                pickle.dump(self._plots, file)
        if self._saves_weights:
            with atomic_write(f"{self._prefix}_weights.npy") as file:
                np.save(file, learner.weights.host())

    def after_run(self, history: History) -> None:
        """Say why the run stopped."""
        if self._period is not None and history.seconds:
            epochs = len(history.seconds)
            print(f"stopped after {epochs} epochs ({history.stop_reason})  {_errors(history)}")


def _errors(history: History) -> str:
    train, test = history.train_error[-1], history.test_error[-1]
    tested = "" if test == train else f"  test error {test:.6g}"
    return f"{history.seconds[-1]:.1f} s  train error {train:.6g}{tested}"
