"""Keeping an average in a model's parameters, while noisy steps move weights that stay hidden.

Gradients are taken between the two, as in schedule-free learning (Defazio et al. 2024). That point
is near the average, so a step's loss and batch norm's statistics are about those of the average.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.flat import Packed, real


class Iterates:
    """The `latest` weights and their `average`.

    Attributes
    ----------
    latest, average : Packed
    start : Packed or None
        The weights that `restart` goes back to. It may be cleared.
    """

    def __init__(self, parameters: Sequence[Tensor], pace: tuning.Pace) -> None:
        self._parameters, self._pace = parameters, pace
        self._is_mixed = len({parameter.dtype.to_real() for parameter in parameters}) > 1
        self._is_edited: Tensor | None = None
        self.latest, self.average, self._point, start = (Packed(parameters) for _ in range(4))
        self.start: Packed | None = start
        for each in self.latest, self.average, start:
            torch._foreach_copy_(each.parts, self._values())

    @contextmanager
    def probed(self, free: Collection[int], updates: int, may_wait: bool) -> Iterator[None]:
        """Inside, the `free` parameters are where a gradient is due. After, all are the average."""
        values, pace, half_life = self._values(), self._pace, tuning.WHITENED.lead_half_life
        lead = pace.last_lead + (pace.first_lead - pace.last_lead) / (1 + updates / half_life)
        torch._foreach_copy_(self._point.parts, values)
        self._adopt_edits(self._point.vector, may_wait)
        try:
            torch._foreach_lerp_(self._point.covering(free), self.latest.covering(free), lead)
            torch._foreach_copy_(values, self._point.parts)
            torch.clear_autocast_cache()
            yield
        finally:
            torch._foreach_copy_(values, self.average.parts)
            if self._is_mixed:  # or their rounding would pass for an edit
                torch._foreach_copy_(self.average.parts, values)
            torch.clear_autocast_cache()

    def follow(self, moved: Collection[int], updates: int, box: Box | None) -> None:
        """Take the latest weights of some parameters into the average, within their bounds."""
        recency, latest, average = tuning.WHITENED.recency, self.latest, self.average
        share = recency / (recency + updates - 1)
        torch._foreach_lerp_(average.covering(moved), latest.covering(moved), share)
        # A weight that is edited after every step would never get anywhere at the average's pace.
        if self._is_edited is not None:
            torch.where(self._is_edited, latest.vector, average.vector, out=average.vector)
        if box:
            latest.vector.clamp_(*box)
            average.vector.clamp_(*box)
        torch.autograd.graph.increment_version([self._parameters[i] for i in moved])

    def restart(self, free: Collection[int]) -> None:
        """Take back all steps of some parameters."""
        assert self.start is not None
        for each in self.latest, self.average:
            torch._foreach_copy_(each.covering(free), self.start.covering(free))

    def state_dict(self) -> dict[str, Any]:
        """Copies of all three."""
        return {"start": []} | {
            name: [part.clone() for part in each.parts] for name, each in self._named().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if [x.shape for x in state["latest"]] != [x.shape for x in self.latest.parts]:
            raise ValueError("the optimizer's state has other shapes: is it from another model?")
        if not state["start"]:
            self.start = None
        for name, each in self._named().items():
            for own, stored in zip(each.parts, state[name], strict=True):
                own.copy_(stored)

    def _named(self) -> dict[str, Packed]:
        named = {"latest": self.latest, "average": self.average, "start": self.start}
        return {name: each for name, each in named.items() if each}

    def _values(self) -> list[Tensor]:
        return [real(parameter.data) for parameter in self._parameters]

    def _adopt_edits(self, values: Tensor, may_wait: bool) -> None:
        """Start again from each weight that is not as the last step left it."""
        self._is_edited = None
        if not (may_wait and torch.equal(values, self.average.vector)):
            self._is_edited = values != self.average.vector
            for hidden in filter(None, (self.latest, self.start)):
                torch.where(self._is_edited, values, hidden.vector, out=hidden.vector)
            self.average.vector.copy_(values)
