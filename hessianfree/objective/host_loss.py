"""Losses that run in NumPy on the host. Their derivatives go to the device as data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hessianfree.backend import Array
from hessianfree.loss_funcs import LossFunction
from hessianfree.loss_funcs.base import PerLayer
from hessianfree.loss_funcs.curvature import gauss_newton_d2_loss
from hessianfree.nn.model import Site
from hessianfree.nonlinearities import Nonlinearity
from hessianfree.objective.data import Dataset
from hessianfree.objective.forward import ForwardPass
from hessianfree.objective.terms import Derivatives


@dataclass(frozen=True, eq=False)
class HostTerm:
    """A `Term` that calls the methods of a `LossFunction`."""

    loss: LossFunction
    output_activation: Nonlinearity
    weight: float = 1.0

    def add_value(self, forward: ForwardPass, scale: float, total: Array) -> None:
        forward.batch.require_unweighted(self.loss)
        summed = summed_loss(self.loss, forward.outputs(), forward.batch.rows.examples)
        summed *= scale * self.weight
        forward.backend.upload(forward.backend.download(total) + summed, total)

    def add_gradients(self, forward: ForwardPass, scale: float, gradients: Derivatives) -> None:
        self._add(forward, scale, self.loss.d_loss, "d_loss", -np.inf, gradients)

    def add_curvatures(self, forward: ForwardPass, scale: float, curvatures: Derivatives) -> None:
        d2_loss = partial(gauss_newton_d2_loss, self.loss, self.output_activation)
        self._add(forward, scale, d2_loss, "d2_loss", 0, curvatures)  # or G would be indefinite

    def require_sum_over_examples(self, forward: ForwardPass) -> None:
        """Refuse the loss unless it is the same on a pass as on its two halves together."""
        outputs, examples = forward.outputs(), forward.batch.rows.examples
        if len(examples) < 2:
            return
        whole = summed_loss(self.loss, outputs, examples)
        halves = [
            summed_loss(self.loss, [x[half] for x in outputs], examples.rows(half).subset())
            for half in np.array_split(np.arange(len(examples)), 2)
        ]
        rounding = np.finfo(forward.backend.dtype).eps
        if abs(whole - sum(halves)) > rounding**0.6 * (sum(map(abs, halves)) + len(examples) / 100):
            raise ValueError(
                f"{type(self.loss).__name__} is not a sum over the examples, so it cannot be "
                "worked in chunks, and they do not fit in memory together: raise memory_limit, "
                "or use fewer examples"
            )

    def _add(
        self,
        forward: ForwardPass,
        scale: float,
        method: Any,
        name: str,
        least: float,
        sums: Derivatives,
    ) -> None:
        batch, origin = forward.batch, f"{type(self.loss).__name__}.{name}"
        batch.require_unweighted(self.loss)
        per_layer = loss_derivative(method, forward.outputs(), batch.rows.examples, origin)
        for layer, values in enumerate(per_layer):
            if values is not None:
                out = sums.at(Site(layer))
                rows = batch.extent.by_step(np.maximum(values, least), forward.model.shapes[layer])
                addend = forward.backend.to_device(rows)
                forward.backend.combine(1, out, scale * self.weight, addend, out)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, HostTerm) and other.loss is self.loss and other.weight == self.weight
        )


def summed_loss(loss: LossFunction, outputs: Sequence[np.ndarray], examples: Dataset) -> float:
    """The loss summed over the examples, without any padding."""
    return sum(
        np.asarray(loss.batch_loss(unpadded, targets), float).item() * len(unpadded[0])
        for _, unpadded, targets in _unpadded(outputs, examples)
    )


def loss_derivative(
    method: Callable[..., Any], outputs: Sequence[np.ndarray], examples: Dataset, origin: str
) -> PerLayer:
    """Call ``d_loss`` or the like, which errors name `origin`. Its result is 0 on any padding."""
    results: PerLayer = [None] * len(outputs)
    for place, unpadded, targets in _unpadded(outputs, examples):
        per_layer = method(unpadded, targets)
        if not isinstance(per_layer, list | tuple) or len(per_layer) != len(outputs):
            raise ValueError(
                f"{origin} must return a list with an array or None for each of the "
                f"{len(outputs)} layers; @output_loss makes one from the last layer's"
            )
        for layer, values in enumerate(per_layer):
            if values is None:
                continue
            result = results[layer]
            results[layer] = result = np.zeros_like(outputs[layer]) if result is None else result
            try:
                result[place] = values
            except ValueError:
                raise ValueError(
                    f"{origin} must return shape {unpadded[layer].shape} for layer {layer}, "
                    f"not {np.shape(values)}"
                ) from None
    return results


def _unpadded(
    outputs: Sequence[np.ndarray], examples: Dataset
) -> Iterator[tuple[Any, list[np.ndarray], Any]]:
    """For the sequences of each length: their place in the batch, their outputs and targets."""
    if examples.lengths is None:
        yield slice(None), list(outputs), examples.targets
        return
    for length in np.unique(examples.lengths):
        place = examples.lengths == length, slice(length)
        targets = None if examples.targets is None else examples.targets[place]
        yield place, [output[place] for output in outputs], targets
