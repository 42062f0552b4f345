"""A forward pass bound to its buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.control.loop import ClosedLoop
from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.nn.activation import jacobian_of, store_jacobian, store_output
from hessianfree.nn.directions import one_way_states
from hessianfree.nn.gated import GRU
from hessianfree.nn.layer import Wiring
from hessianfree.nn.model import Model
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import ALL, State
from hessianfree.nonlinearities.stateful import batch_size_set
from hessianfree.objective.buffers import Batch
from hessianfree.objective.data import Dataset, Rollout, Rows
from hessianfree.objective.starts import SequenceState

#: A user's replacement for the pass: (inputs, weights, whether to differentiate).
HostForward: TypeAlias = Callable[[Any, np.ndarray, bool], Any]


class ForwardPass:
    """Runs a model on whatever `batch` and `weights` hold, and keeps every layer's state.

    The products between layers are in TF32 unless `precision` is full.
    """

    def __init__(
        self,
        backend: Backend,
        model: Model,
        batch: Batch,
        weights: Array,
        differentiate: bool = False,
        keep_logits: bool = False,
        replacement: HostForward | None = None,
        precision: Precision = Precision.FULL,
    ) -> None:
        self.backend = backend
        self.model = model
        self.batch = batch
        self.weights = weights
        self._replacement = replacement
        count = batch.extent.count
        if replacement is None:
            self.states = model.new_states(
                backend, batch.inputs, batch.examples, differentiate, keep_logits
            )
        else:
            _require_plain_layers(model)
            outputs = (backend.matrix(batch.extent.rows, shape.width) for shape in model.shapes)
            self.states = [State(output, output, count, differentiate) for output in outputs]
        net = model.controller if isinstance(model, ClosedLoop) else model
        self._of_net = list(zip(net.layers, self.states, strict=False))
        self._operands = Scratch(
            backend, Precision.TF32 if precision is Precision.BF16 else precision
        )
        self._wirings = [
            model.wiring(index, weights, self.states, {}, self._operands)
            for index in range(len(self.states))
        ]
        for layer, wiring, state in zip(model.layers, self._wirings, self.states, strict=True):
            layer.prepare(self._operands, wiring, state)
        if batch.starts:
            self._start_from_batch(differentiate)
        # Not a method, whose CUDA graph would hold the pass in a cycle of references.
        self._propagate = partial(_propagate, model, self._operands, self._wirings, self.states)
        #: Whether a pass calls nothing but primitives.
        self.is_recordable = model.recordable and replacement is None
        self._replay = backend.record(self._propagate) if self.is_recordable else self._propagate

    def run(self, rows: Rows | Rollout | None = None, start: SequenceState | None = None) -> None:
        """Fill `states`, for new `rows` or the batch's own. Overflow is left to show in the loss.

        After a rollout that has targets, the batch holds what the plant recorded.
        """
        plant = rows.data.plant if isinstance(rows, Rollout) else None
        if isinstance(rows, Rows):
            self.batch.load(rows)
        if self.batch.starts and start is not None:
            raise ValueError("the sequences have their initial state already, from WithState")
        if self.model.sequential and not self.batch.starts:
            self._start_from(start)
        sized = batch_size_set([plant, *self.model.activations], self.batch.extent.count)
        with sized, np.errstate(all="ignore"):
            if self._replacement is not None:
                self._run_on_host(self._replacement, plant or self.batch.rows.examples.inputs)
            elif plant is not None:
                plant.reset()
                self.batch.describe(np.arange(self.batch.extent.count))
                self._operands.refresh()
                self.model.roll_out(
                    self.backend, self._wirings, self.states, partial(self._feed, plant)
                )
            elif start is None:
                self._replay()
            else:
                self._propagate()
            if isinstance(rows, Rollout) and rows.data.check is not None:
                self._load_recording(rows, rows.data.check)

    def output(self, layer: int) -> np.ndarray:
        """A layer's output, on the host."""
        rows = self.backend.download(self.states[layer].output)
        return self.batch.extent.by_example(rows, self.model.shapes[layer])

    def outputs(self) -> list[np.ndarray]:
        """Every layer's output, on the host."""
        return [self.output(layer) for layer in range(len(self.states))]

    def derivatives(self) -> list[np.ndarray]:
        """The derivative of every layer's nonlinearity, on the host."""
        arrays = (jacobian_of(state).to_numpy(self.backend) for state in self.states)
        return list(map(self.batch.extent.by_example, arrays, self.model.shapes))

    def final_state(self, lengths: np.ndarray | None = None) -> SequenceState:
        """Where each sequence stands after its last step, on the host.

        The state of a nonlinearity is the one after any padding.
        """
        count = self.batch.extent.count

        def at_end(values: Array) -> np.ndarray:
            if lengths is None:
                return self.backend.download(values[-count:])
            return self.backend.download(values)[(lengths - 1) * count + np.arange(count)]

        activations, memories = [], []
        for layer, state in self._of_net:
            ways = one_way_states(state)
            activations.append(np.hstack([at_end(way.output) for way in ways]))
            if layer.keeps_memory:
                memories.append(np.hstack([at_end(way.work.memory) for way in ways]))
            else:
                on_host = state.rates is None
                memories.append(state.memory if on_host else self.backend.download(state.memory))
        return SequenceState(activations, memories)

    def _start_from(self, start: SequenceState | None) -> None:
        for index, (layer, state) in enumerate(self._of_net):
            output, memory = (None, None) if start is None else (x[index] for x in start)
            if layer.keeps_memory:
                width = sum(way.work.memory.shape[1] for way in one_way_states(state))
                memory = self._one_step(width, memory, f"the initial state of layer {index}")
            elif isinstance(layer, GRU) and memory is not None:
                raise ValueError(
                    f"layer {index}, {layer!r}, has no state but its output: give that in "
                    "init_activations, and None in init_state"
                )
            name, width = f"the initial activation of layer {index}", state.output.shape[1]
            state.initial_output = self._one_step(width, output, name) if layer.recurs else None
            state.initial_memory = memory

    def _start_from_batch(self, differentiate: bool) -> None:
        """For good, since the batch's arrays stay put."""
        if self._replacement is not None:
            raise ValueError("a net that replaces forward cannot take WithState")
        self.model.require_causal("initial states from WithState")
        for (kind, index, width), values in self.batch.starts.items():
            if index >= len(self.states):
                raise ValueError(f"the state has {kind}[{index}], but the net has no such layer")
            layer, state = self._of_net[index]
            if kind == "activations":
                like = state.output
                state.initial_output = values if layer.recurs else None
                if layer.recurs and differentiate:
                    state.earlier = self.backend.matrix(*like.shape)
            else:
                like = state.work.memory if layer.keeps_memory else state.rates and state.memory
                state.initial_memory = values
            if like is None:
                raise ValueError(
                    f"the state's memories[{index}] must be None: only an LSTM, a StateSpace and "
                    f"Continuous take one from WithState, not {layer!r}"
                )
            if like.shape[1] != width:
                raise ValueError(
                    f"the state's {kind}[{index}] must have {like.shape[1]} units, not {width}"
                )

    def _one_step(self, width: int, values: Any, name: str) -> Array | None:
        """A user's `values` for one step of a layer, on the device."""
        if values is None or isinstance(values, DeviceArray):
            return values
        out = self.backend.matrix(self.batch.extent.count, width)
        store_output(self.backend, out, values, name, broadcast=True)
        return out

    def _feed(self, plant: Any, step: int) -> None:
        last = self.states[-1]
        if not self.model.sequential:
            previous = None
        elif step == 0:
            previous = np.zeros((last.count, last.output.shape[1]), self.backend.dtype)
        else:
            previous = self.backend.download(last.output[last.rows_at(step - 1)])
        inputs = self.batch.inputs[last.rows_at(step)]
        store_output(
            self.backend, inputs, plant(previous), f"the input from {type(plant).__name__}"
        )

    def _load_recording(self, rollout: Rollout, check: Callable[[Any, Any], Dataset]) -> None:
        plant = rollout.data.plant
        # Copied, because the plant may reuse its arrays.
        inputs, targets = (None if x is None else np.array(x) for x in plant.get_vecs())
        expected = rollout.extent.shape(self.model.shapes[0])
        if inputs is None or inputs.shape != expected:
            raise ValueError(
                f"{type(plant).__name__}.get_vecs() must return inputs of shape {expected}, "
                f"not {np.shape(inputs)}"
            )
        if not np.isfinite(inputs.astype(self.backend.dtype)).all():
            raise OverflowError(f"the inputs from {type(plant).__name__} are not finite")
        self.batch.load(check(inputs, targets).rows())

    def _run_on_host(self, forward: HostForward, inputs: Any) -> None:
        differentiate, by_step = self.states[0].differentiate, self.batch.extent.by_step
        result = forward(inputs, self.backend.download(self.weights), differentiate)
        outputs, derivatives = result if differentiate else (result, None)
        for index, (layer, state) in enumerate(zip(self.model.layers, self.states, strict=True)):
            name = f"layer {index} of the result of forward"
            shape = self.model.shapes[index]
            store_output(self.backend, state.output, by_step(outputs[index], shape), name)
            if derivatives is not None:
                values, stateful = by_step(derivatives[index], shape), layer.activation.stateful
                origin = f"forward, for layer {index},"
                store_jacobian(self.backend, state, ALL, values, stateful, origin)


def _require_plain_layers(model: Model) -> None:
    for index, (layer, shape) in enumerate(zip(model.layers, model.shapes, strict=True)):
        if layer.keeps_work or shape.image:
            raise ValueError(
                f"the derivatives of layer {index}, {layer!r}, need the library's own pass, so "
                "the net cannot replace forward"
            )


def _propagate(
    model: Model, operands: Scratch, wirings: Sequence[Wiring], states: Sequence[State]
) -> None:
    operands.refresh()
    model.forward(operands.backend, wirings, states)
    for state in states:
        if state.initial_output is not None:
            state.note_earlier(operands.backend, state.initial_output)
