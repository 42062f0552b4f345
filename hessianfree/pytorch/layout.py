"""The layers among some parameters, as the blocks of one vector that ``curvature/`` works on."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from hessianfree.nn.parameters import Block
from hessianfree.pytorch import tuning
from hessianfree.pytorch.flat import real


class Layer(NamedTuple):
    """A matrix, and which parameters are its weight and its bias."""

    block: Block
    weight: int
    bias: int | None


class Layout:
    """It goes by shapes alone. A bias that is wrongly guessed only makes a factor less apt.

    Attributes
    ----------
    layers : list of Layer
        Their blocks come first in the vector, and all other parameters after them.
    covered, size : int
        The entries of the blocks, and of the vector.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._shapes = [real(parameter.detach()).shape for parameter in parameters]
        self.layers: list[Layer] = []
        self.covered, self.size = 0, sum(map(math.prod, self._shapes))
        for index, weight in enumerate(parameters):
            if weight.ndim < 2 or weight.numel() < 2 or weight.is_complex():
                continue
            bias = index + 1 if _has_bias(weight, parameters[index + 1 :]) else None
            units = len(weight) if bias or weight.ndim == 2 else len(weight.squeeze())
            if units > tuning.LAYERS.most_units:
                continue
            block = Block(self.covered, weight.numel() // units, units, int(bias is not None))
            self.layers.append(Layer(block, index, bias))
            self.covered = block.stop

    def views(self, vector: Tensor) -> list[Tensor]:
        """The parts of such a vector, with the order and the real shapes of the parameters."""
        parts = {}
        for block, weight, bias in self.layers:
            parts[weight] = block.matrix(vector).T
            if bias is not None:
                parts[bias] = block.bias(vector)
        others = [index for index in range(len(self._shapes)) if index not in parts]
        rest = vector[self.covered :].split([self._shapes[index].numel() for index in others])
        parts |= dict(zip(others, rest, strict=True))
        return [parts[index].view(shape) for index, shape in enumerate(self._shapes)]

    def order(self, device: torch.device) -> Tensor:
        """Where each entry of such a vector is when the parameters are just joined."""
        order, places = (torch.arange(self.size, device=device) for _ in range(2))
        parts = places.split([shape.numel() for shape in self._shapes])
        for view, part in zip(self.views(order), parts, strict=True):
            view.copy_(part.view_as(view))
        return order


def _has_bias(weight: Tensor, later: Sequence[Tensor]) -> bool:
    """A normalisation after a layer has two vectors of that length too."""
    alike = takewhile(lambda p: p.shape == weight.shape[:1] and not p.is_complex(), later)
    return len(list(alike)) % 2 == 1
