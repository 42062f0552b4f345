"""The units in which damping measures each weight's step, so that its own units do not matter."""

from itertools import compress

import torch
from torch import Tensor

from hessianfree.pytorch.calls.problem import WholeProblem
from hessianfree.pytorch.flat import length

# The share of a sensitivity that is left a step later. Moré (1978) keeps all, and so is held back
# for good by a start at which the outputs were huge.
_MEMORY = 0.8
# Outputs may fall faster still, until the least damping is too much. So only this multiple stays.
_MOST_REMEMBERED = 1e8
# The entries of a tensor this large are taken to be a layer's weights.
_ALIKE = 16
# A sensitivity is changed by at most this factor, or a weight near zero could never leave. In a
# layer it may be raised by more, for that often has units that are nearly dead.
_MOST_EXAGGERATION, _MOST_AMONG_ALIKE = 30, 1e4


def sensitivities(diagonal: Tensor, earlier: Tensor) -> Tensor:
    """How much each weight has lately moved the outputs, from the diagonal of G."""
    now = diagonal.clamp(min=0).sqrt().to(earlier.dtype)
    return torch.where(now > 0, (_MEMORY * earlier).clamp(now, _MOST_REMEMBERED * now), earlier)


def has_layers(problem: WholeProblem) -> bool:
    """Whether any parameter is taken for a layer's weights."""
    return any(_are_layers(problem))


def _are_layers(problem: WholeProblem) -> list[bool]:
    """The large parameters. A net that has none shows by its several matrices."""
    large = [p.numel() >= _ALIKE for p in problem.parameters]
    if any(large) or sum(p.ndim > 1 and p.numel() > 1 for p in problem.parameters) < 2:
        return large
    return [p.numel() > 1 for p in problem.parameters]


def units_for(sensitivity: Tensor, problem: WholeProblem) -> Tensor:
    """Those of Marquardt, in which all weights move the outputs alike, but none too long.

    A weight that hardly matters would otherwise be sent far off, where it matters even less: a
    decay rate to infinity, or a unit into saturation. So a change by a weight's own size counts as
    at least what such a change typically does to the outputs.

    The weights of a net's layers share one unit, unless they are far from the others. That keeps
    the net smooth between its points.
    """
    sensitivity, sizes = sensitivity.double(), problem.weights.abs().double()
    typical_effect = (sensitivity * sizes).norm() / len(sizes) ** 0.5
    wanted = (typical_effect / sizes).nan_to_num(nan=0, posinf=0)
    counted = wanted.clamp(sensitivity, _MOST_EXAGGERATION * sensitivity)
    if any(are_layers := _are_layers(problem)):
        lengths = [length(parameter) for parameter in problem.parameters]
        is_alike = torch.zeros_like(sizes, dtype=torch.bool)
        for part, is_layer in zip(is_alike.split(lengths), are_layers, strict=True):
            part.fill_(is_layer)
        shared = (sensitivity * is_alike).norm() / sum(compress(lengths, are_layers)) ** 0.5
        near = shared.clamp(sensitivity / _MOST_EXAGGERATION, _MOST_AMONG_ALIKE * sensitivity)
        counted = torch.where(is_alike, near, counted)
    return (1 / counted).to(problem.weights.dtype).nan_to_num(nan=1, posinf=1)
