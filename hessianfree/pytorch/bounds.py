"""Lower and upper bounds on the weights, and the least of a quadratic model between them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.flat import joined, real


class Box(NamedTuple):
    """The least and the most that each entry of a vector may be."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(
        cls, groups: Sequence[dict[str, Any]], parameters: Sequence[Tensor], weights: Tensor
    ) -> "Box | None":
        """That of some parameters, which must be within it. None if they have no bounds."""
        if all(group.get("bounds") is None for group in groups):
            return None
        bounds = {p: group.get("bounds") for group in groups for p in group["params"]}
        sides = zip(*(_sides(bounds[p], p) for p in parameters), strict=True)
        box = cls(*(joined(side, weights) for side in sides))
        if (is_outside := box.clip(weights) != weights).any():
            value, low, high = (x[is_outside][0].item() for x in (weights, *box))
            raise ValueError(
                f"a parameter is {value:g}, which is outside its bounds of {low:g} and {high:g}: "
                "start between them"
            )
        return box

    def clip(self, x: Tensor) -> Tensor:
        """The nearest vector inside."""
        return x.clamp(self.low, self.high)

    def blocks(self, x: Tensor, direction: Tensor) -> Tensor:
        """Which entries are on a bound that a move would cross."""
        return (x <= self.low) & (direction < 0) | (x >= self.high) & (direction > 0)

    def within(self, other: "Box | None") -> "Box":
        """Its intersection with another."""
        return Box(self.low.maximum(other.low), self.high.minimum(other.high)) if other else self

    def for_steps(self, weights: Tensor, units: Tensor) -> "Box":
        """That of steps from these weights, in these units."""
        low, high = ((side - weights) / units for side in self)
        return Box(low.where(units > 0, -math.inf), high.where(units > 0, math.inf))


def checked_bounds(group: dict[str, Any]) -> tuple[Any, Any] | None:
    """A group's bounds as numbers or lists, which any ``state_dict`` can hold."""
    if (bounds := group.get("bounds")) is None:
        return None
    try:
        low, high = (side.tolist() for side in _as_tensors(bounds, torch.float64))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"bounds must be (low, high), each a number, an array or None, not {bounds!r}"
        ) from error
    for parameter in group["params"]:
        _sides((low, high), parameter)
    return low, high


def least_in_box(
    box: Box,
    gradient: Tensor,
    unbounded: Tensor,
    product: Callable[[Tensor], Tensor],
    solve: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """A step in a box that lowers a quadratic model, and the entries that it leaves free.

    It goes towards the `unbounded` minimum, holds the entries that meet a bound, and solves for the
    others again. `product` is that with the model's matrix. `solve` takes a gradient and the free
    entries, and gives the Newton step of those.
    """
    step, goal = torch.zeros_like(gradient), unbounded
    free = torch.ones_like(step, dtype=torch.bool)
    for _ in range(tuning.STEP.bound_rounds):
        if not (is_beyond := (clipped := box.clip(goal)) != goal).any():
            return goal, free
        # Clipping holds many entries at once, but only the way to the first bound surely descends.
        shares = ((clipped - step) / (goal - step)).where(is_beyond, 1)
        first = shares.min()
        stopped = clipped.where(shares == first, box.clip(step.lerp(goal, first)))
        tried = [(each, gradient + product(each)) for each in (clipped, stopped)]
        step, slope = min(tried, key=lambda pair: (pair[0] @ (gradient + pair[1])).item())
        free &= ~box.blocks(step, goal - step)
        goal = step + solve(slope, free)
    return step, free


def _as_tensors(bounds: tuple[Any, Any], dtype: torch.dtype) -> list[Tensor]:
    """A side that is None is infinite."""
    return [
        torch.as_tensor(missing if side is None else side, dtype=dtype)
        for side, missing in zip(bounds, (-math.inf, math.inf), strict=True)
    ]


def _sides(bounds: tuple[Any, Any] | None, parameter: Tensor) -> tuple[Tensor, Tensor]:
    """Both bounds, with an entry for each real number of a parameter."""
    if parameter.is_complex():
        if bounds is not None:
            raise ValueError("a complex parameter cannot have bounds")
        parameter = real(parameter.detach())
    low, high = _as_tensors(bounds or (None, None), parameter.dtype)
    try:
        sides = [side.to(parameter.device).expand(parameter.shape) for side in (low, high)]
    except RuntimeError:
        raise ValueError(
            f"bounds of shapes {tuple(low.shape)} and {tuple(high.shape)} do not fit a parameter "
            f"of shape {tuple(parameter.shape)}: give each parameter a group with its own"
        ) from None
    if not (low <= high).all():
        raise ValueError("each lower bound must be at most its upper bound, and neither NaN")
    return sides[0], sides[1]
