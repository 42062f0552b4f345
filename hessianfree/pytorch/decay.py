"""Weight decay, which a parameter group may ask for: a number, or "auto"."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hessianfree.optimizers.decay import DecayState
from hessianfree.pytorch import tuning
from hessianfree.pytorch.layout import real
from hessianfree.pytorch.problem import Callables, call_loss, half_sum_of_squares
from hessianfree.pytorch.split import Split
from hessianfree.pytorch.state import note, numbers_of
from hessianfree.support import validation
from hessianfree.training.gap import Reading, follow_gap


class Decay:
    """That of one step.

    Attributes
    ----------
    automatic : list of Tensor
        The parameters whose strength is chosen here. They share one.
    state : DecayState
        A working copy, which is stored by `keep`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._asked = {
            parameter: asked
            for group in optimizer.param_groups
            if (asked := checked_decay(group))
            for parameter in group["params"]
            if parameter.requires_grad
        }
        self.automatic = [parameter for parameter, asked in self._asked.items() if asked == "auto"]
        self.state = DecayState(**numbers_of(optimizer).get("decay", {}))

    def strengths(self) -> dict[Tensor, float]:
        """Those that are not 0. Each adds ``strength / 2 * |parameter|²`` to the loss."""
        found = {p: self.state.strength if x == "auto" else x for p, x in self._asked.items()}
        return {parameter: float(strength) for parameter, strength in found.items() if strength}

    def penalty(self) -> float:
        """What that comes to now."""
        return sum(s / 2 * _squared_norm([p]) for p, s in self.strengths().items())

    def squared_norm(self) -> float:
        """That of the `automatic` parameters."""
        return _squared_norm(self.automatic)

    def added_to(self, parts: Sequence[Callables]) -> list[Callables]:
        """The parts of a batch, the first of which has the penalty too."""
        (forward, loss), *others = parts
        if not (strengths := self.strengths()):
            return list(parts)

        def residuals() -> list[Tensor]:
            return [math.sqrt(strength) * p.reshape(1, -1) for p, strength in strengths.items()]

        if loss is None:
            return [(lambda: _with_residuals(forward(), residuals()), None), *others]
        return [(forward, _with_penalty(loss, residuals)), *others]

    def follow_steps(self, loss: float, own_gain: float, rows: int) -> None:
        """Take in the mean loss of some whitened steps, after so many rows in all.

        `own_gain` is the mean of what each does to its own batch's loss, to first order. As far as
        that is more than any fit shows, it stands for the gap between new rows and trained ones.
        """
        numbers, tuned = numbers_of(self._optimizer), tuning.WHITENED
        *_, are_labels = numbers.get("observations", [False])
        gap = max(own_gain - tuned.usual_gain * abs(loss), tuned.gap_memory * numbers.get("gap", 0))
        note(self._optimizer, gap=gap * are_labels)
        if squared_norm := self.squared_norm():
            per_row = sum(parameter.numel() for parameter in self.automatic) / rows
            self.state.chance = [1, 0.0]  # both losses are of the same rows
            reading = Reading(loss, loss + gap, 1, per_row, squared_norm, are_labels, 0)
            follow_gap(self.state, reading)
            self.state.shown = self.state.strength
            self.keep()

    def keep(self) -> None:
        """Store the state."""
        note(self._optimizer, decay=vars(self.state).copy())


def checked_decay(group: dict[str, Any]) -> float | str:
    """A group's ``weight_decay``, or an error."""
    if not isinstance(asked := group.get("weight_decay", 0), str):
        return validation.non_negative("weight_decay", asked)
    if asked != "auto":
        raise ValueError(f'weight_decay must be a number or "auto", not {asked!r}')
    return asked


def _squared_norm(parameters: Sequence[Tensor]) -> float:
    return float(sum(real(p.detach()).double().square().sum() for p in parameters))


def _with_penalty(
    loss: Callable[..., Tensor], residuals: Callable[[], list[Tensor]]
) -> Callable[[Any], Tensor]:
    return lambda outputs: call_loss(loss, outputs) + half_sum_of_squares(residuals())


def _with_residuals(found: Any, residuals: list[Tensor]) -> Any:
    """What a `Closure` has returned, with further squares."""
    if not isinstance(found, Split):
        return found, residuals
    penalty = half_sum_of_squares(residuals)
    if not found.is_sum_of_squares:
        return found._replace(loss=found.loss + penalty)
    return found._replace(outputs=[*found.outputs, *residuals], loss=found.loss + penalty.detach())
