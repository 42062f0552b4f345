"""The problems on which CG iterations are timed: tanh hidden layers, squared error."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

#: Iterations per timed solve, and the damping that they run with.
ITERATIONS, DAMPING = 50, 1e-3


class Workload(NamedTuple):
    """Layer widths, and the examples in the batch."""

    widths: tuple[int, ...]
    batch: int


WORKLOADS = {
    "autoencoder": Workload((784, 1000, 500, 250, 30, 250, 500, 1000, 784), 7500),
    "deep-narrow": Workload((784, 400, 200, 100, 50, 25, 6, 25, 50, 100, 200, 400, 784), 5000),
    "small": Workload((2, 64, 64, 1), 1024),
}


class Problem:
    """The numbers that every contestant gets. Vectors are laid out like ``FFNet.W``."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)
        self.widths, self.batch = workload
        matrices = list(pairwise(self.widths))
        self.shapes = [shape for m, n in matrices for shape in [(m, n), (n,)]]
        self.weights = np.concatenate(
            [rng.standard_normal(m * n + n, np.float32) / m**0.5 for m, n in matrices]
        )
        self.inputs = rng.random((self.batch, self.widths[0]), np.float32)
        self.vector = rng.standard_normal(self.weights.size, np.float32)
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes]).tolist()
