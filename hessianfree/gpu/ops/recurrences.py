"""A stack of recurrent layers as a function, forward and backward. It builds a net's model."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.backend import Array, Precision
from hessianfree.gpu.ops.bridge import SEQUENCES, Bridge, bridged
from hessianfree.nn.blueprint import parse_conns
from hessianfree.nn.directions import one_way_states
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Model, Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.state import State
from hessianfree.objective.buffers import Batch
from hessianfree.objective.data import Extent
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.starts import SequenceState
from hessianfree.support import validation
from hessianfree.support.fair_lock import gpu_lock

_ROWS = 0, 1


@gpu_lock
def recurrent(
    layers: Any,
    x: Any,
    weights: Any,
    hidden: Sequence[Any] | None = None,
    cells: Sequence[Any] | None = None,
    out: Any = None,
    *,
    seed: int | None = None,
    stream: Any = None,
) -> tuple[Any, list[Any], list[Any]]:
    """Run sequences of one length through recurrent layers.

    Parameters
    ----------
    layers : nn.Layer, or a list of them
        Such as `nn.Recurrent`, `nn.LSTM` and `nn.GRU`, with `nn.Dropout` between.
    x : array on the GPU of shape (N, steps, features)
    weights : array on the GPU
        Laid out like the ``W`` of ``RNNet([nn.Input(features), *layers])``.
    hidden, cells : list, optional
        For each layer, None or the outputs, and an LSTM's cells, from before the first step.
    out : array on the GPU, optional
    seed : int, optional
        Chooses the masks of dropout. Without it, nothing is dropped.
    stream : stream, optional

    Returns
    -------
    y : GPUArray of shape (N, steps, units)
    hidden, cells : list
        The same after the last step, with None for a layer that has none.
    """
    with bridged(stream) as bridge:
        forward, shape = _forward_pass(bridge, layers, x, weights, hidden, cells, seed, False)
        pairs = list(zip(forward.model.layers, forward.states, strict=True))[1:]

        def last(state: State, of_cells: bool) -> Any:
            ways = [way.work.memory if of_cells else way.output for way in one_way_states(state)]
            joined = bridge.backend.matrix(state.count, state.output.shape[1])
            width = ways[0].shape[1]
            for index, way in enumerate(ways):
                bridge.backend.copy(
                    way[-state.count :], joined[:, index * width : (index + 1) * width]
                )
            return bridge.carried_out(joined, (shape[0], joined.shape[1]), _ROWS)

        return (
            bridge.carried_out(forward.states[-1].output, shape, SEQUENCES, out),
            [last(state, False) if layer.recurs else None for layer, state in pairs],
            [last(state, True) if isinstance(layer, nn.LSTM) else None for layer, state in pairs],
        )


@gpu_lock
def recurrent_backward(
    layers: Any,
    x: Any,
    weights: Any,
    grad: Any,
    hidden: Sequence[Any] | None = None,
    cells: Sequence[Any] | None = None,
    *,
    seed: int | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The gradients of `recurrent` for `x` and for `weights`, from `grad`, which is that for y.

    It gives no gradient for the initial states.
    """
    with bridged(stream) as bridge:
        forward, shape = _forward_pass(bridge, layers, x, weights, hidden, cells, seed, True)
        backend, model, grad = bridge.backend, forward.model, bridge.take("grad", grad, shape)
        for state in chain.from_iterable(map(one_way_states, forward.states)):
            if state.initial_output is not None:
                state.earlier = backend.matrix(*state.output.shape)
                state.note_earlier(backend, state.initial_output)
        scratch, top = Scratch(backend, Precision.FULL), Site(model.last)
        jacobian = Linearization(
            model, scratch, forward.weights, forward.states, [top], by_inputs=True
        )
        scratch.refresh()
        bridge.carried_in(grad, SEQUENCES, jacobian.signals[top])
        jacobian.vjp(gradient := backend.vector(model.size))
        return (
            bridge.carried_out(jacobian.of_inputs, (*shape[:2], model.shapes[0].width), SEQUENCES),
            bridge.carried_out(gradient, gradient.shape, (0,)),
        )


def _forward_pass(
    bridge: Bridge,
    layers: Any,
    x: Any,
    weights: Any,
    hidden: Any,
    cells: Any,
    seed: Any,
    differentiate: bool,
) -> tuple[ForwardPass, tuple[int, ...]]:
    """The forward pass, and the shape of its result."""
    layers = list(layers) if isinstance(layers, list | tuple) else [layers]
    if not layers or not all(
        isinstance(each, nn.Layer) and not isinstance(each, nn.Input) for each in layers
    ):
        raise TypeError(
            f"layers must be layer objects such as nn.LSTM(8), without an Input, not {layers!r}"
        )
    x = bridge.take("x", x, "(N, steps, features)")
    backend, (count, steps, features) = bridge.backend, x.shape
    model = Model(
        [nn.Input(features), *layers], parse_conns(None, len(layers) + 1), sequential=True
    )
    vector = bridge.carried_in(
        bridge.take("weights", weights, (model.size,)), (0,), backend.vector(model.size)
    )

    batch = Batch(backend, model, Extent(count or 1, steps), drops=seed is not None)
    bridge.carried_in(x, SEQUENCES, batch.inputs)
    batch.describe(np.arange(batch.extent.count))
    batch.redraw(validation.whole_number("seed", seed or 0, 0))

    def per_layer(name: str, values: Any, is_taken: list[bool]) -> list[Array]:
        values = [None] * len(layers) if values is None else values
        if not isinstance(values, list | tuple) or len(values) != len(layers):
            raise ValueError(
                f"{name} must be a list with an array or None for each of {len(layers)} layers"
            )
        states: list[Array] = [None] * len(model.layers)  # the first is the input's
        for index, value in enumerate(values):
            if value is None:
                continue
            label, shape = f"{name}[{index}]", (count, model.shapes[index + 1].width)
            if not is_taken[index]:
                raise ValueError(f"{label} must be None, since {layers[index]!r} has no such state")
            states[index + 1] = bridge.carried_in(bridge.take(label, value, shape), _ROWS)
        return states

    start = SequenceState(
        per_layer("hidden", hidden, [layer.recurs for layer in model.layers[1:]]),
        per_layer("cells", cells, [isinstance(layer, nn.LSTM) for layer in layers]),
    )
    forward = ForwardPass(backend, model, batch, vector, differentiate)
    forward.run(start=start)
    return forward, (count, steps, model.shapes[-1].width)
