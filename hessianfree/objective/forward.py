"""A forward sweep bound to its buffers."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.activation import store_jacobian, store_output
from hessianfree.nn.model import Model
from hessianfree.objective.data import Batch

#: A user's replacement for the sweep, with the signature of ``FFNet.forward``.
HostForward: TypeAlias = Callable[[np.ndarray, np.ndarray, bool], Any]


class ForwardPass:
    """Runs a model on whatever `batch` and `weights` hold, and keeps every layer's state."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        batch: Batch,
        weights: Array,
        differentiate: bool = False,
        keep_logits: bool = False,
        replacement: HostForward | None = None,
    ) -> None:
        self.backend = backend
        self.batch = batch
        self.weights = weights
        self.states = model.new_states(backend, batch.inputs, differentiate, keep_logits)
        self._replacement = replacement
        if replacement is not None:
            self.states[0].output = backend.matrix(*batch.inputs.shape)
        sweep = partial(model.forward, backend, weights, self.states)
        self._sweep = backend.record(sweep) if model.recordable else sweep

    def run(self) -> None:
        """Fill `states`. Overflow is left to show in the loss."""
        with np.errstate(all="ignore"):
            if self._replacement is None:
                self._sweep()
            else:
                self._run_on_host(self._replacement)

    def output(self, layer: int) -> np.ndarray:
        """A layer's output, on the host."""
        return self.backend.download(self.states[layer].output)

    def outputs(self) -> list[np.ndarray]:
        """Every layer's output, on the host."""
        return [self.output(layer) for layer in range(len(self.states))]

    def derivatives(self) -> list[np.ndarray]:
        """The derivative of every layer's nonlinearity, on the host."""
        return [state.jacobian.to_numpy(self.backend) for state in self.states if state.jacobian]

    def _run_on_host(self, forward: HostForward) -> None:
        differentiate = self.states[0].differentiate
        result = forward(self.batch.rows.inputs, self.backend.download(self.weights), differentiate)
        outputs, derivatives = result if differentiate else (result, None)
        for layer, state in enumerate(self.states):
            origin = f"forward, for layer {layer},"
            store_output(self.backend, state, outputs[layer], origin)
            if derivatives is not None:
                store_jacobian(self.backend, state, derivatives[layer], origin)
