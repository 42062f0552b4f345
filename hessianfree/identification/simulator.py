"""A state-space layer on fixed inputs, from any initial states: its outputs and derivatives."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from hessianfree import nn
from hessianfree.backend import Array, Backend, Precision
from hessianfree.backend.compiled import compiled
from hessianfree.identification.system import System
from hessianfree.nn.layer import Signals
from hessianfree.nn.model import Model
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.state import Examples
from hessianfree.nn.state_space import StateSpacePasses

# The Jacobian is handed out about so many values at a time, which stay in the cache.
_CHUNK_VALUES = 2**18


class Simulator:
    """Runs the layer's passes on a device. Arrays are (steps, windows, columns), on the host.

    Derivatives are those at the last `run`.
    """

    def __init__(self, backend: Backend, system: System, inputs: np.ndarray) -> None:
        self._backend, self._inputs, self._system = backend, inputs, system
        steps, count, width = inputs.shape
        self._shape, self._layer = (steps, count, -1), system.layer
        self._model = model = Model([nn.Input(width), self._layer], {0: [1], 1: []}, True)
        given, self._weights = backend.matrix(steps * count, width), backend.vector(model.size)
        backend.upload(inputs.reshape(-1, width), given)
        examples = Examples(backend.vector(count, np.int64))
        states = model.new_states(backend, given, examples, True, False)
        self._state, self._wiring = states[1], model.wiring(1, self._weights, states, {})
        self._state.initial_memory = backend.matrix(count, system.order)
        self._layer.prepare(Scratch(backend, Precision.FULL), self._wiring, self._state)
        self._forward = backend.record(
            partial(self._layer.forward, backend, self._wiring, self._state, range(steps))
        )

    def run(self, system: System, first: np.ndarray) -> np.ndarray:
        """The outputs from these initial states."""
        self._system = system
        self._backend.upload(system.weights(), self._weights)
        self._backend.upload(first, self._state.initial_memory)
        with np.errstate(all="ignore"):
            self._forward()
        return self._on_host(self._state.output)

    def states(self) -> np.ndarray:
        """Those before each step."""
        return self._on_host(self._state.work.before)

    def pull_back(self, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients by the system's `vector`, and by the initial states."""
        backend, (passes, signal, vector) = self._backend, self._linearized
        backend.upload(cotangent.reshape(signal.shape), signal)
        passes.vjp(vector)
        backend.join()
        return self._system.vector_in(backend.download(vector)), backend.download(passes.first)

    def by_first(self) -> np.ndarray:
        """The derivatives of the outputs by their window's initial state, along a last axis."""
        vector = np.zeros(self._model.size)
        return np.stack([self._jvp(vector, axis) for axis in np.eye(self._system.order)], -1)

    def jacobians(self, factors: np.ndarray) -> Iterator[np.ndarray]:
        """That of each window's outputs times `factors`, for some windows at a time.

        The columns are the system's `vector`, and then the window's initial state.
        """
        system, (steps, count, outputs) = self._system, factors.shape
        if not self._backend.is_host:
            yield self.jacobians_by_columns(factors)
            return
        work, columns = self._state.work, len(system.vector) + system.order
        forward = self._inputs.reshape(steps * count, -1), work.before, work.values, work.slopes
        matrices = system.matrix[-system.order :].copy(), system.from_hidden.T.copy()
        chunk = np.empty(
            (min(count, _CHUNK_VALUES // (steps * outputs * columns) + 1), steps * outputs, columns)
        )
        for first in range(0, count, len(chunk)):
            out = chunk[: count - first]
            _sensitivities(*matrices, *forward, factors, first, out)
            yield out

    def jacobians_by_columns(self, factors: np.ndarray) -> np.ndarray:
        """All of `jacobians`, from a jvp for each column. It is the oracle of the compiled loop."""
        system = self._system
        axes = (system.with_vector(axis).weights() for axis in np.eye(len(system.vector)))
        columns = np.stack([self._jvp(axis, np.zeros(system.order)) for axis in axes], -1)
        columns = np.concatenate([columns, self.by_first()], -1) * factors[..., None]
        return columns.swapaxes(0, 1).reshape(factors.shape[1], -1, columns.shape[-1])

    @cached_property
    def _linearized(self) -> tuple[StateSpacePasses, Array, Array]:
        """The passes, their signal of the outputs, and a vector like the weights."""
        backend = self._backend
        signal = Signal(backend.matrix(*self._state.output.shape))
        scratch = Scratch(backend, Precision.FULL)
        passes = self._layer.linearize(scratch, self._wiring, self._state, Signals(None, signal))
        return passes, signal.array, backend.vector(self._model.size)

    @cached_property
    def _replay_jvp(self) -> Array:
        passes, _, vector = self._linearized
        return self._backend.record(partial(passes.jvp_from_first, vector))

    def _jvp(self, weights: np.ndarray, first: np.ndarray) -> np.ndarray:
        passes, signal, vector = self._linearized
        self._backend.upload(weights, vector)
        self._backend.upload(np.broadcast_to(first, passes.first.shape), passes.first)
        self._replay_jvp()
        return self._on_host(signal)

    def _on_host(self, rows: Array) -> np.ndarray:
        return self._backend.download(rows).reshape(self._shape)


@compiled
def _sensitivities(
    from_state: Array,
    to_results: Array,
    inputs: Array,
    states: Array,
    values: Array,
    slopes: Array,
    factors: Array,
    first: int,
    out: Array,
) -> None:
    """The tangents of all the columns in one pass. A step's weights each touch few results."""
    (order, width), (results, hidden) = from_state.shape, to_results.shape
    steps, count, outputs = factors.shape
    columns, sources = out.shape[2], np.ones(inputs.shape[1] + 1 + order)
    now, later, by_row = np.empty((order, columns)), np.empty((order, columns)), np.empty(width)
    for window in range(len(out)):
        now[:] = 0
        for i in range(order):
            now[i, columns - order + i] = 1
        for step in range(steps):
            row = step * count + first + window
            for i in range(inputs.shape[1]):
                sources[i] = inputs[row, i]
            for i in range(order):
                sources[len(sources) - order + i] = states[row, i]
            for j in range(results):
                is_state = j < order
                tangent = later[j] if is_state else out[window, step * outputs + j - order]
                factor = 1.0 if is_state else factors[step, first + window, j - order]
                for k in range(results):
                    by_row[k] = factor * (k == j)
                for k in range(hidden):
                    by_row[results + k] = factor * slopes[row, k] * to_results[j, k]
                for i in range(len(sources)):
                    for k in range(width):
                        tangent[i * width + k] = sources[i] * by_row[k]
                rest = tangent[len(sources) * width :]
                rest[:] = 0
                for k in range(hidden):
                    rest[k * results + j] = factor * values[row, results + k]
                for i in range(order):
                    by_state = 0.0
                    for k in range(width):
                        by_state += from_state[i, k] * by_row[k]
                    for k in range(columns):
                        tangent[k] += by_state * now[i, k]
            now, later = later, now
