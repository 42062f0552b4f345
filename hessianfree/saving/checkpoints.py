"""The file that a run is saved to as it goes: that of its net, with the run's state added."""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hessianfree.saving import nets
from hessianfree.support import archive, files
from hessianfree.training.fingerprints import checksum
from hessianfree.training.identity import checked_fingerprints

#: Saving waits until the run has worked this many times as long as a save takes.
WORK_PER_SAVE = 100
# For the first save: a guess at the time that it takes for each weight.
_SECONDS_PER_WEIGHT = 1e-7


class CheckpointFile:
    """The `Checkpoint` of a net's run. Making it refuses a wrong file, before anything changes."""

    def __init__(self, net: Any, optimizer: Any, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        files.require_folder("checkpoint", path)
        self._net, self._optimizer, self._path = net, optimizer, Path(path).absolute()
        self._outline = self._outline_of(nets.describe(net)[0])
        self._stored = self._read() if self._path.exists() else None
        self._saved_weights: int | None = None  # their checksum
        files.remove_drafts(self._path)
        self._wait_after(_SECONDS_PER_WEIGHT * net._learner.model.size)

    def origin(self) -> tuple[str, list[Any]] | None:
        if self._stored is None:
            return None
        with nets.refusing_damage(self._path):
            first, latest = map(checked_fingerprints, self._stored["run"]["data"])
        return str(self._path), [first, latest]

    def resume(self, restore: Callable[[dict[str, Any]], None]) -> None:
        content, self._stored = self._stored, None
        if content is not None:
            with nets.refusing_damage(self._path):
                learner = self._net._learner  # arrays may stand for the tables that it ran on
                names = zip(learner.format.names, content["columns"], strict=True)
                learner.format = learner.format.with_names(*(own or old for own, old in names))
                restore(content["run"])
            self._saved_weights = checksum(content["weights"])

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def save(self, content: Callable[[], tuple[np.ndarray, dict[str, Any]]], is_last: bool) -> None:
        started = time.perf_counter()
        net, (weights, state) = nets.describe(self._net)[0], content()
        outlines = [self._outline, self._outline_of(net)]
        self._write(net | {"weights": weights, "outlines": outlines, "run": state}, is_last)
        self._wait_after(time.perf_counter() - started)

    def amend(self, weights: np.ndarray) -> None:
        if self._saved_weights not in (None, checksum(weights)):
            self._write(nets.read(self._path) | {"weights": weights}, is_last=True)

    def _write(self, content: dict[str, Any], is_last: bool) -> None:
        try:
            archive.write(self._path, content)
        except OSError as error:
            problem = f"the checkpoint {self._path} could not be written, and is as it was"
            if is_last:
                error.add_note(f"{problem}; the net has the trained weights")
                raise
            warnings.warn(f"{problem}; training goes on ({error})", RuntimeWarning, stacklevel=2)
        else:
            self._saved_weights = checksum(content["weights"])

    def _read(self) -> dict[str, Any]:
        content = nets.read(self._path)
        if "run" not in content:
            raise ValueError(
                f"{self._path} holds a net and no run, and a checkpoint would replace it: open it "
                "with hf.load, and name another file as checkpoint"
            )
        with nets.refusing_damage(self._path):
            # A callback may have changed the net, so it may be as it was at the start, or as now.
            first, latest = content["outlines"]
            differences = [key for key, words in self._outline.items() if words != first[key]]
        if differences and self._outline != latest:
            key = differences[0]
            raise ValueError(
                f"{self._path} is the checkpoint of another run: its {key} is {first[key]}, and "
                f"this one's is {self._outline[key]}. Name another file, or remove that one"
            )
        self._outline = first
        return content

    def _outline_of(self, content: dict[str, Any]) -> dict[str, str]:
        rng = getattr(self._net.rng, "bit_generator", self._net.rng)
        kinds = {"optimizer": type(self._optimizer).__name__, "rng": type(rng).__name__}
        return nets.outline(content) | kinds

    def _wait_after(self, seconds: float) -> None:
        self._due = time.perf_counter() + WORK_PER_SAVE * seconds
