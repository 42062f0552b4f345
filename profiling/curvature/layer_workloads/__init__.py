"""Workloads that are built from layer objects.

Each module has a function ``problem()``, and in ``TINY`` its arguments for a quick trial.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from profiling.curvature.contestants import jax_solver

#: A net in JAX, of each block's matrix and bias in the order of ``W``; and its inputs.
JaxForm = tuple[Callable[[list[Any], Any], Any], np.ndarray]


class LayerProblem:
    """A net with its initial weights, squared error, and ways to write the same net in JAX."""

    def __init__(self, net: Any, inputs: np.ndarray, forms: Mapping[str, JaxForm]) -> None:
        self.batch, self.weights = len(inputs), net.W
        self.vector = np.random.default_rng(0).standard_normal(net.W.size, np.float32)
        parts = [part for key in net.offsets for part in net.get_weights(net.W, key)]
        self.shapes = [part.shape for part in parts]
        self.ends = np.cumsum([part.size for part in parts]).tolist()
        self.peers = {name: partial(_peer, *form) for name, form in forms.items()}
        self._net, self._inputs = net, inputs

    def cached_net(self, hf: Any, use_gpu: bool, dtype: Any = np.float32) -> Any:
        """The net, with its batch cached."""
        layers, weights = list(self._net._learner.model.layers), self.weights.astype(dtype)
        net = type(self._net)(layers, load_weights=weights, use_gpu=use_gpu, dtype=dtype)
        example = net.predict(self._inputs[:1])[0]
        net.cache_minibatch(self._inputs, np.zeros((self.batch, *example.shape), dtype))
        return net


def _peer(net: Any, x: np.ndarray, problem: LayerProblem, precision: str, use_gpu: bool) -> Any:
    return jax_solver(problem, net, x, precision, use_gpu)
