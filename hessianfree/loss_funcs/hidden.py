"""Losses on the hidden layers, which need no targets."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hessianfree.backend import Penalty
from hessianfree.loss_funcs import penalties
from hessianfree.loss_funcs.base import LossFunction, LossSet, PerLayer, members
from hessianfree.support import validation
from hessianfree.support.overrides import built_in


class LayerLoss(LossFunction):
    """A weighted loss on some layers: by default, all but the first and the last."""

    def __init__(self, weight: float, layers: Sequence[int] | None = None) -> None:
        self.weight = validation.non_negative_each("weight", weight)
        self.layers: Any = slice(1, -1) if layers is None else layers

    def chosen_layers(self, n_layers: int) -> list[int]:
        """The indices of the layers that the loss applies to, in a net of `n_layers`."""
        chosen = list(self.layers) if isinstance(self.layers, tuple | set) else self.layers
        try:
            return np.unique(np.arange(n_layers)[chosen]).tolist()
        except IndexError:
            raise ValueError(
                f"layers={self.layers!r} of {type(self).__name__} must be indices of the net's "
                f"{n_layers} layers"
            ) from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, 'weight', '')})"

    def _on_layers(
        self, activities: Sequence[np.ndarray], function: Callable[[np.ndarray], np.ndarray]
    ) -> PerLayer:
        chosen = self.chosen_layers(len(activities))
        return [function(x) if index in chosen else None for index, x in enumerate(activities)]


@built_in
class SparsityLoss(LayerLoss):
    """A penalty on each unit's distance from a fixed `target`."""

    _penalty: Penalty

    def __init__(
        self, weight: float, layers: Sequence[int] | None = None, target: float = 0.0
    ) -> None:
        super().__init__(weight, layers)
        self.target = target

    def loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return self._weighted(self._penalty.value, activities)

    def d_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return self._weighted(self._penalty.derivative, activities)

    def d2_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        if self._penalty is penalties.ABSOLUTE:
            return [None] * len(activities)
        return self._weighted(self._penalty.curvature, activities)

    def _weighted(self, function: Callable[..., Any], activities: Sequence[np.ndarray]) -> PerLayer:
        return self._on_layers(activities, lambda x: self.weight * function(x, self.target))


class SparseL1(SparsityLoss):
    """``weight * |output - target|`` on each unit of some layers.

    Parameters
    ----------
    weight : float
    layers : list of int, optional
        By default, the hidden layers.
    target : float
    """

    _penalty = penalties.ABSOLUTE


class SparseL2(SparsityLoss):
    """``weight / 2 * (output - target)²`` on each unit of some layers.

    Parameters
    ----------
    weight : float
    layers : list of int, optional
        By default, the hidden layers.
    target : float
    """

    _penalty = penalties.SQUARED


@built_in
class StructuralDamping(LayerLoss):
    """Discourages steps that change some layers' outputs much (Martens and Sutskever 2011).

    It adds curvature, and nothing to the loss or the gradient.

    Parameters
    ----------
    weight : float
    layers : list of int, optional
        By default, the hidden layers.
    optimizer : HessianFree, optional
        If given, `weight` is multiplied by its current damping.
    """

    def __init__(
        self, weight: float, layers: Sequence[int] | None = None, optimizer: Any = None
    ) -> None:
        super().__init__(weight, layers)
        self.opt = optimizer

    def current_weight(self) -> Any:
        """The curvature that is added to each unit now."""
        return self.weight * getattr(self.opt, "damping", 1)

    def loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return [None] * len(activities)

    def d_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return [None] * len(activities)

    def d2_loss(self, activities: Sequence[np.ndarray], targets: np.ndarray) -> PerLayer:
        return self._on_layers(activities, lambda x: self.current_weight() * np.ones_like(x))


def untied(loss: LossFunction) -> LossFunction:
    """The loss with any structural damping fixed at its current weight."""
    singles = [copy.copy(x) if isinstance(x, StructuralDamping) else x for x in members(loss)]
    for single in singles:
        if isinstance(single, StructuralDamping):
            single.weight, single.opt = single.current_weight(), None
    return singles[0] if len(singles) == 1 else LossSet(singles)
