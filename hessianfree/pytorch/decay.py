"""Weight decay, which a parameter group may ask for: a number, or "auto"."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hessianfree.optimizers.decay import DecayState
from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.backward import scalar
from hessianfree.pytorch.calls.graph import Graph
from hessianfree.pytorch.calls.problem import Callables, call_loss, half_sum_of_squares
from hessianfree.pytorch.calls.split import Split
from hessianfree.pytorch.flat import length, real
from hessianfree.pytorch.ranks import Ranks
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

    def strengths(self, ranks: int) -> dict[Tensor, float]:
        """Those that are not 0. Each adds ``strength / 2 * |parameter|²`` to a rank's loss.

        A number is meant for each rank's loss, as in PyTorch. The automatic one is for their sum.
        """
        share = self.state.strength / ranks
        found = {p: share if asked == "auto" else asked for p, asked in self._asked.items()}
        return {parameter: float(strength) for parameter, strength in found.items() if strength}

    def squared_norm(self) -> float:
        """That of the `automatic` parameters."""
        return float(sum(map(_squared_norm, self.automatic)))

    def follow_steps(self, loss: float, own_gain: float, rows: int) -> None:
        """Take in the mean loss of some whitened steps, after so many rows in all.

        `own_gain` is the mean of what each does to its own batch's loss, to first order. As far as
        that is more than any fit shows, it stands for the gap between new rows and trained ones.
        """
        numbers, tuned = numbers_of(self._optimizer), tuning.WHITENED
        examples, labels, are_labels = numbers.get("observations", [1, 0, False])
        gap = max(own_gain - tuned.usual_gain * abs(loss), tuned.gap_memory * numbers.get("gap", 0))
        if are_labels:
            gap = max(gap, tuned.separated_loss * labels / examples - abs(loss))
        note(self._optimizer, gap=gap * are_labels)
        if squared_norm := self.squared_norm():
            per_row = sum(map(length, self.automatic)) / rows
            self.state.chance = [1, 0.0]  # both losses are of the same rows
            reading = Reading(loss, loss + gap, 1, per_row, squared_norm, are_labels, 0)
            follow_gap(self.state, reading)
            self.state.shown = self.state.strength
            self.keep()

    def keep(self) -> None:
        """Store the state."""
        note(self._optimizer, decay=vars(self.state).copy())


class Penalty:
    """A decay as a term of one step's loss, for the parameters that the user's own loss reads."""

    def __init__(self, decay: Decay, ranks: Ranks) -> None:
        self._decay, self._ranks = decay, ranks
        self.is_zero = not decay.strengths(1)
        self._used: set[int] = set()

    def added_to(self, parts: Sequence[Callables]) -> list[Callables]:
        """The parts of a batch. The last has it, for by then all have shown what they read."""
        if self.is_zero:
            return list(parts)
        *others, (forward, loss) = (
            (self._noted(forward), None if loss is None else self._noted(partial(call_loss, loss)))
            for forward, loss in parts
        )
        if loss is None:
            return [*others, (lambda: _with_residuals(forward(), self._residuals()), None)]
        return [*others, (forward, lambda outputs: _with_squares(loss(outputs), self._residuals()))]

    def value(self) -> float:
        """What it comes to now, over all ranks."""
        if self.is_zero:
            return 0.0
        own = sum(strength / 2 * _squared_norm(p) for p, strength in self._strengths())
        return self._ranks.totals(float(own))[0]

    def _strengths(self) -> list[tuple[Tensor, float]]:
        strengths = self._decay.strengths(self._ranks.size)
        return [(p, strength) for p, strength in strengths.items() if id(p) in self._used]

    def _residuals(self) -> list[Tensor]:
        return [math.sqrt(strength) * p.reshape(1, -1) for p, strength in self._strengths()]

    def _noted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The same function, whose first result shows what it reads."""
        is_first = True

        def call(*arguments: Any) -> Any:
            nonlocal is_first
            result = function(*arguments)
            if is_first:
                tensors = (x for x in tree_leaves(result) if isinstance(x, Tensor))
                self._used.update(Graph(x for x in tensors if x.requires_grad).leaves)
            is_first = False
            return result

        return call


def checked_decay(group: dict[str, Any]) -> float | str:
    """A group's ``weight_decay``, or an error."""
    if not isinstance(asked := group.get("weight_decay", 0), str):
        return validation.non_negative("weight_decay", asked)
    if asked != "auto":
        raise ValueError(f'weight_decay must be a number or "auto", not {asked!r}')
    return asked


def _squared_norm(parameter: Tensor) -> Tensor:
    return real(parameter.detach()).double().square().sum()


def _with_squares(loss: Any, residuals: list[Tensor]) -> Tensor:
    return scalar(loss) + half_sum_of_squares(residuals) if residuals else loss


def _with_residuals(found: Any, residuals: list[Tensor]) -> Any:
    """What a `Closure` has returned, with further squares."""
    if not isinstance(found, Split):
        return found, residuals
    loss = _with_squares(found.loss, residuals)
    if not found.is_sum_of_squares:
        return found._replace(loss=loss)
    return found._replace(outputs=[*found.outputs, *residuals], loss=loss.detach())
