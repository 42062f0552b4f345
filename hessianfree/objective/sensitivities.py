"""The derivatives of a model's outputs by its inputs: a backward pass for each output."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.nn.layer import Signals
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.objective.data import Dataset
from hessianfree.objective.evaluation import Evaluator
from hessianfree.objective.forward import ForwardPass

# The derivatives and the signals take up to so many times the memory of a plain forward pass.
_BULK = 4


def input_jacobian(evaluator: Evaluator, data: Dataset, weights: Array, is_limited: bool) -> Any:
    """For each example, an array with the axes of its outputs and then those of its inputs."""
    size = next(evaluator.chunks(data)).extent.count
    if is_limited or size < len(data):
        size = math.ceil(size / _BULK)
    parts = (
        data.rows(np.arange(start, min(start + size, len(data)))).subset()
        for start in range(0, len(data), size)
    )
    passes = (each for part in parts for each in evaluator.forward_passes(part, weights, True))
    results: list[np.ndarray] = []
    for forward in passes:
        results.extend(_of_pass(forward))
    if data.lengths is not None:
        results = [each[:n, :, :n] for each, n in zip(results, data.lengths, strict=True)]
    if not all(np.isfinite(each).all() for each in results):
        raise OverflowError("the derivatives are not finite; the weights are too large")
    return np.stack(results) if data.lengths is None else results


def _of_pass(forward: ForwardPass) -> np.ndarray:
    backend, model, extent = forward.backend, forward.model, forward.batch.extent
    inputs, outputs = (extent.shape(model.shapes[index]) for index in (0, -1))
    result = np.zeros((*outputs, *inputs[1:]), backend.dtype)
    if Site(0) not in model.between_weights_and([Site(model.last)], by_inputs=True):
        return result
    of_outputs, of_inputs, pull_back = _backward_pass(forward)
    # For each place and unit, where the user finds that output.
    numbers = np.arange(math.prod(outputs[1:])).reshape(1, *outputs[1:])
    columns = extent._replace(count=1).by_step(numbers, model.shapes[-1])
    flat = result.reshape(extent.count, -1, *inputs[1:])
    for (place, unit), column in np.ndenumerate(columns):
        backend.fill(of_outputs, 0)
        rows = slice(place * extent.count, (place + 1) * extent.count)
        backend.fill(of_outputs[rows, unit : unit + 1], 1)
        with np.errstate(all="ignore"):
            pull_back()
        flat[:, column] = extent.by_example(backend.download(of_inputs), model.shapes[0])
    return result


def _backward_pass(forward: ForwardPass) -> tuple[Array, Array, Callable[[], None]]:
    """The cotangents of the outputs and of the inputs, and the work that leads between them."""
    model, states, weights = forward.model, forward.states, forward.weights
    scratch, output = Scratch(forward.backend, Precision.FULL), Site(model.last)
    later = Linearization(model, scratch, weights, states, [output], by_inputs=True)
    # That ends at the first layer's output. The layer's own pass goes on to its logits, in place.
    signal, wiring = Signal(later.of_inputs), model.wiring(0, weights, states, {})
    signal.claim()
    first = model.layers[0].linearize(scratch, wiring, states[0], Signals(None, signal))
    scratch.refresh()

    def pull_back() -> None:
        later.vjp(None)
        first.vjp(None)

    return later.signals[output], later.of_inputs, pull_back
