"""The base class of losses, and their sums."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hessianfree.support.overrides import built_in, is_overridden

PerLayer: TypeAlias = list[np.ndarray | None]


@built_in
class LossFunction:
    """A function of the layers' outputs and the targets. Subclass it to write your own, in NumPy.

    Each of `loss`, `d_loss` and `d2_loss` takes the list of every layer's output and the targets,
    and returns a list with an array or None for each layer.

    It gets a whole batch or data set at once, NaN targets included. To be worked in chunks or in
    several processes, it must be a sum over the examples.
    """

    def loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        """The loss of each layer, with one example per entry of the first axis."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(activities, targets)")

    def d_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        """The derivative of the loss by each unit's output."""
        raise NotImplementedError(
            f"{type(self).__name__} has no d_loss, so it cannot be trained on"
        )

    def d2_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        """The second derivative of the loss by each unit's output."""
        raise NotImplementedError(
            f"{type(self).__name__} has no d2_loss, which Hessian-free training needs"
        )

    def batch_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> float:
        """The loss as one number: summed over everything, and divided by the number of examples."""
        layers = (np.atleast_1d(x) for x in self.loss(activities, targets) if x is not None)
        return sum((layer.sum(dtype=np.float64) / len(layer) for layer in layers), np.float64(0))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def output_loss(method: Callable[[Any, np.ndarray, np.ndarray], Any]) -> Callable[..., PerLayer]:
    """Decorate a method ``(self, output, targets)`` of a loss that concerns the last layer alone.

    Returns
    -------
    callable
        A method ``(self, activities, targets)`` that returns None for every other layer.
    """

    @functools.wraps(method)
    def per_layer(self: Any, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return [*[None] * (len(activities) - 1), method(self, activities[-1], targets)]

    return per_layer


@built_in
class LossSet(LossFunction):
    """The sum of several losses.

    Parameters
    ----------
    set : list of LossFunction
    """

    def __init__(self, set: Iterable[LossFunction]) -> None:
        self.set = [as_loss("each loss of a set", member) for member in set]
        if not self.set:
            raise ValueError("a set of losses must hold at least one loss")

    def loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return add_by_layer(member.loss(activities, targets) for member in self.set)

    def d_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return add_by_layer(member.d_loss(activities, targets) for member in self.set)

    def d2_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return add_by_layer(member.d2_loss(activities, targets) for member in self.set)

    def batch_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> float:
        if is_overridden(self, "loss"):
            return super().batch_loss(activities, targets)
        return sum(member.batch_loss(activities, targets) for member in self.set)

    def __repr__(self) -> str:
        return f"LossSet({self.set})"


def as_loss(name: str, spec: Any) -> LossFunction:
    """Return the loss that an instance, a class or a list of losses stands for."""
    if isinstance(spec, list | tuple):
        return LossSet(spec)
    if isinstance(spec, type) and issubclass(spec, LossFunction):
        return spec()
    if not isinstance(spec, LossFunction):
        raise TypeError(f"{name} must be a LossFunction or a list of them, not {spec!r}")
    return spec


def as_measure(name: str, spec: Any) -> LossFunction:
    """Like `as_loss`, for a loss that is only measured: any object with ``batch_loss`` will do."""
    if isinstance(spec, LossFunction | type) or not hasattr(spec, "batch_loss"):
        return as_loss(name, spec)
    measure = LossFunction()
    vars(measure)["batch_loss"] = spec.batch_loss
    return measure


def is_plain_loss(loss: LossFunction) -> bool:
    """Whether no user has replaced any of the maths of `loss`."""
    return not is_overridden(loss, "loss", "d_loss", "d2_loss", "batch_loss")


def members(loss: LossFunction) -> list[LossFunction]:
    """The single losses that `loss` is the sum of."""
    if isinstance(loss, LossSet) and is_plain_loss(loss):
        return [single for member in loss.set for single in members(member)]
    return [loss]


def add_by_layer(results: Iterable[PerLayer]) -> PerLayer:
    """Add the results of several losses, layer by layer."""
    totals: PerLayer = []
    for layer in zip(*results, strict=True):
        arrays = [np.asarray(array) for array in layer if array is not None]
        # One loss may be per unit and another per example: sum the finer down to the coarser.
        ndim = min((array.ndim for array in arrays), default=0)
        parts = [array.sum(axis=tuple(range(ndim, array.ndim))) for array in arrays]
        totals.append(functools.reduce(np.add, parts) if parts else None)
    return totals
