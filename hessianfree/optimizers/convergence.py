"""How the host learns that a solve on a device has stopped."""

import time
from collections.abc import Callable

import numpy as np

from hessianfree.backend import Array, VectorBackend
from hessianfree.optimizers import tuning


class ConvergenceChecks:
    """Reads a flag some iterations late, so that the device never waits for the host.

    How many follows from their pace, which it remembers from solve to solve. No result depends on
    the clock, for iterations change nothing once a solve has stopped.
    """

    def __init__(self, backend: VectorBackend) -> None:
        self._backend = backend
        self._interval = 1
        self.restart(queues=False)

    def restart(self, queues: bool) -> None:
        """Start a solve. Unless its iterations can be queued, each is checked straight away."""
        self.queues = queues and self._backend.runs_ahead
        self._count, self._since = 0, 0.0
        self._pending: Callable[[], np.ndarray] | None = None

    def stretch(self, most: int) -> int:
        """How many iterations to queue at once: several only if each is over quickly."""
        return min(most, self._interval, tuning.SOLVER.longest_graph) if self.queues else 1

    def finds_set(self, flag: Array, count: int) -> bool:
        """Count some iterations, and return whether ``flag[0]`` is known not to be 0."""
        if not self.queues:
            return bool(self._backend.download(flag)[0])
        self._count += count
        if self._count < self._interval:
            return False
        is_set = self._pending is not None and bool(self._pending()[0])
        now = time.perf_counter()
        if self._pending and self._since:
            fitting = self._count * tuning.SOLVER.seconds_queued / (now - self._since)
            self._interval = min(1 + int(fitting), tuning.SOLVER.most_queued)
        self._count, self._since = 0, now if self._pending else 0.0
        self._pending = self._backend.download_later(flag)
        return is_set
