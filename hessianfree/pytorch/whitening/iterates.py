"""Keeping an average in a model's parameters, while noisy steps move weights that stay hidden.

Gradients are taken between the two, as in schedule-free learning (Defazio et al. 2024). That point
is near the average, so a step's loss and batch norm's statistics are about those of the average.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.flat import real

_NAMES = "latest", "average", "start"


class Iterates:
    """The `latest` weights and their `average`, each as a real tensor for every parameter.

    Attributes
    ----------
    start : list of Tensor
        The weights that `restart` goes back to. It may be cleared.
    """

    def __init__(self, parameters: Sequence[Tensor], pace: tuning.Pace) -> None:
        self._parameters, self._pace = parameters, pace
        self._edited: dict[int, Tensor] = {}
        self.latest, self.average, self.start = (
            [x.clone() for x in self._values()] for _ in _NAMES
        )

    @contextmanager
    def probed(self, updates: int, may_wait: bool) -> Iterator[None]:
        """Inside, the parameters are where a gradient is due. After, they are the average."""
        values, pace, half_life = self._values(), self._pace, tuning.WHITENED.lead_half_life
        lead = pace.last_lead + (pace.first_lead - pace.last_lead) / (1 + updates / half_life)
        self._adopt_edits(values, may_wait)
        try:
            torch._foreach_lerp_(self._free(values), self._free(self.latest), lead)
            torch.clear_autocast_cache()
            yield
        finally:
            torch._foreach_copy_(values, self.average)
            torch.clear_autocast_cache()

    def follow(self, moved: Sequence[int], updates: int, boxes: Sequence[Box] | None) -> None:
        """Take the latest weights of some parameters into the average, within their bounds."""
        recency = tuning.WHITENED.recency
        averages, latest = ([each[i] for i in moved] for each in (self.average, self.latest))
        torch._foreach_lerp_(averages, latest, recency / (recency + updates - 1))
        # A weight that is edited after every step would never get anywhere at the average's pace.
        for index in self._edited.keys() & moved:
            average = self.average[index]
            torch.where(self._edited[index], self.latest[index], average, out=average)
        for index in moved if boxes else ():
            for each in self.latest[index], self.average[index]:
                each.clamp_(*(side.to(each) for side in boxes[index]))  # type: ignore[index]
        torch.autograd.graph.increment_version([self._parameters[i] for i in moved])

    def restart(self) -> None:
        """Take back all steps."""
        for each in self.latest, self.average:
            torch._foreach_copy_(self._free(each), self._free(self.start))

    def state_dict(self) -> dict[str, Any]:
        """Copies of all three."""
        return {name: [x.clone() for x in getattr(self, name)] for name in _NAMES}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if [x.shape for x in state["latest"]] != [x.shape for x in self.latest]:
            raise ValueError("the optimizer's state has other shapes: is it from another model?")
        del self.start[len(state["start"]) :]
        for name in _NAMES:
            for own, stored in zip(getattr(self, name), state[name], strict=True):
                own.copy_(stored)

    def _values(self) -> list[Tensor]:
        return [real(parameter.data) for parameter in self._parameters]

    def _free(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of the parameters that are not frozen."""
        return [x for x, p in zip(tensors, self._parameters, strict=True) if p.requires_grad]

    def _adopt_edits(self, values: list[Tensor], may_wait: bool) -> None:
        """Start again from each weight that is not as the last step left it."""
        self._edited = {}
        for index, value in enumerate(values):
            latest, average = self.latest[index], self.average[index]
            if not (may_wait and torch.equal(value, average)):
                self._edited[index] = is_edited = value != average
                for hidden in latest, *self.start[index : index + 1]:
                    torch.where(is_edited, value, hidden, out=hidden)
                average.copy_(value)
