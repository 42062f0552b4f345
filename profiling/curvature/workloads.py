"""The problems on which CG iterations are timed: tanh hidden layers, squared error."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

#: Iterations per timed solve, and the damping that they run with.
ITERATIONS, DAMPING = 50, 1e-3


class Workload(NamedTuple):
    """Layer widths, the examples in the batch, and their steps if the one hidden layer recurs."""

    widths: tuple[int, ...]
    batch: int
    steps: int | None = None

    @property
    def operations(self) -> int:
        """Those of a product's matrix multiplications. The inputs have no tangent."""
        first, *later = (m * n for m, n in pairwise(self.widths))
        recurrent = self.widths[1] ** 2 if self.steps else 0
        return 2 * self.batch * (self.steps or 1) * (2 * first + 4 * (sum(later) + recurrent))


WORKLOADS = {
    "autoencoder": Workload((784, 1000, 500, 250, 30, 250, 500, 1000, 784), 7500),
    "deep-narrow": Workload((784, 400, 200, 100, 50, 25, 6, 25, 50, 100, 200, 400, 784), 5000),
    "small": Workload((2, 64, 64, 1), 1024),
    "rnn": Workload((2, 100, 1), 1000, 100),
    "rnn-wide": Workload((64, 512, 64), 256, 100),
}
#: Sizes that the kernels were not shaped for.
OTHER_WORKLOADS = {
    "tiny": Workload((3, 30, 5), 40),
    "classifier": Workload((784, 400, 100, 10), 1000),
    "odd": Workload((97, 333, 71, 13), 777),
    "small-many": Workload((2, 64, 64, 1), 10_240),
    "small-wide": Workload((20, 640, 640, 10), 1024),
    "deep-narrow-many": WORKLOADS["deep-narrow"]._replace(batch=50_000),
    "rnn-odd": Workload((3, 37, 5), 53, 31),
    "rnn-many": Workload((2, 100, 1), 10_000, 100),
    "rnn-wider": Workload((20, 1000, 10), 100, 50),
}


class Problem:
    """The numbers that every contestant gets. Vectors are laid out like ``FFNet.W``."""

    def __init__(self, workload: Workload) -> None:
        rng = np.random.default_rng(0)
        self.widths, self.batch, self.steps = workload
        matrices = list(pairwise(self.widths))
        if self.steps:
            matrices.append((self.widths[1], self.widths[1]))
        self.shapes = [shape for m, n in matrices for shape in [(m, n), (n,)]]
        self.weights = np.concatenate(
            [rng.standard_normal(m * n + n, np.float32) / m**0.5 for m, n in matrices]
        )
        examples = (self.batch, self.steps) if self.steps else (self.batch,)
        self.inputs = rng.random((*examples, self.widths[0]), np.float32)
        self.vector = rng.standard_normal(self.weights.size, np.float32)
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes]).tolist()

    def cached_net(self, hf: Any, use_gpu: bool, dtype: Any = np.float32) -> Any:
        """The net, with its batch cached, from the package `hf`: this version or 0.4.0."""
        net = (hf.RNNet if self.steps else hf.FFNet)(
            self.widths,
            layers=["Linear", *["Tanh"] * (len(self.widths) - 2), "Linear"],
            load_weights=self.weights.astype(dtype),
            use_GPU=use_gpu,
            dtype=dtype,
        )
        targets = np.zeros((*self.inputs.shape[:-1], self.widths[-1]), dtype)
        net.cache_minibatch(self.inputs.astype(dtype), targets)
        return net
