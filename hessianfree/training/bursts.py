"""Whitened updates in a row, each as one replay, so that the host never holds up a GPU.

Between two checks of the loss, nothing that the device computes is looked at. So the host can work
out the rows, step sizes and shares of the averages for all those updates at once. The results are
those of single updates, bit for bit.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import islice, takewhile
from typing import Protocol

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.backend.tape import Tape
from hessianfree.objective.batch import BatchObjective
from hessianfree.optimizers.strategies import Routine
from hessianfree.support.cache import RecentlyUsed
from hessianfree.training.learner import Learner

# Larger batches take so long that the host keeps up with them anyway.
_MOST_UPDATES, _MOST_ROWS = 32, 2**18
_BATCH_SIZES = 2  # of an epoch


class Average(Protocol):
    """What follows the weights, in a half for the host and a half for the device."""

    shares: Array

    def advance(self) -> np.ndarray:
        """Count an update, and return its `shares`."""

    def follow(self, weights: Array) -> None:
        """Take in the weights, by primitives alone."""


class Bursts:
    """Repeats an update that has just been made, on the next batches of its size."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._players: RecentlyUsed[_Player] = RecentlyUsed(_BATCH_SIZES)

    def make(
        self,
        objective: BatchObjective,
        routine: Routine,
        average: Average,
        batches: Iterable[np.ndarray],
    ) -> int:
        """Return how many of the batches it has made updates on."""
        learner, backend = self._learner, objective.backend
        length = min(_MOST_UPDATES, _MOST_ROWS // objective.count)
        alike = takewhile(lambda rows: len(rows) == objective.count, batches)
        chosen = list(islice(alike, min(length, routine.updates)))
        if len(chosen) < 2:
            return 0
        key = objective.repeat_key(), routine.key, id(average.shares)
        player = self._players.get(key, lambda: _Player(objective, routine, average, length))
        learner.weights.for_writing(backend)
        records, variants = [], []
        for rows in chosen:
            learner.draws += learner.model.drops
            numbers, variant = routine.advance()
            records.append([*objective.naming(rows, learner.draws), *numbers, average.advance()])
            variants.append(variant)
        objective.forget_rows()
        player.tape.load(records)
        for variant in variants:
            player.play(variant)
        return len(chosen)

    def release(self) -> None:
        """Drop the replays, and with them the arrays that they keep alive."""
        self._players = RecentlyUsed(_BATCH_SIZES)


class _Player:
    """A tape, and a replay of a whole update for each variant of a routine."""

    def __init__(
        self, objective: BatchObjective, routine: Routine, average: Average, length: int
    ) -> None:
        self._backend: Backend = objective.backend
        outs = [*objective.names, *routine.inputs, average.shares]
        self.tape = Tape(self._backend, outs, length)
        self._work = partial(_update, self.tape, objective, routine, average)
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def play(self, variant: Hashable) -> None:
        if variant not in self._replays:
            self._replays[variant] = self._backend.record(partial(self._work, variant))
        self._replays[variant]()


def _update(
    tape: Tape, objective: BatchObjective, routine: Routine, average: Average, variant: Hashable
) -> None:
    weights = objective.weights
    tape.play()
    objective.repeat()
    routine.step(variant)
    objective.backend.combine(1, weights, 1, routine.update, weights)
    average.follow(weights)
