"""The units in which damping measures each weight's step, so that its own units do not matter."""

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.problem import Problem

# The share of a sensitivity that is left a step later. Moré (1978) keeps all, and so is held back
# for good by a start at which the outputs were huge.
_MEMORY = 0.8
# The entries of a tensor this large are taken to be alike, so that none counts as small.
_ALIKE = 16
# A sensitivity is raised by at most this factor, or a weight near zero could never leave. A whole
# large tensor is seldom near zero, but often has units that are nearly dead.
_MOST_EXAGGERATION, _MOST_AMONG_ALIKE = 30, 1e4


def sensitivities(diagonal: Tensor, earlier: Tensor) -> Tensor:
    """How much each weight has lately moved the outputs, from the diagonal of G."""
    now = diagonal.clamp(min=0).sqrt().to(earlier.dtype)
    return torch.where(now > 0, torch.maximum(now, _MEMORY * earlier), earlier)


def units_for(sensitivity: Tensor, problem: Problem) -> Tensor:
    """Those of Marquardt, in which all weights move the outputs alike, but none too long.

    A weight that hardly matters would otherwise be sent far off, where it matters even less: a
    decay rate to infinity, or a unit into saturation. So a change by a weight's own size counts as
    at least what such a change typically does to the outputs.
    """
    sensitivity, sizes = sensitivity.double(), problem.weights.abs().double()
    typical_effect = (sensitivity * sizes).square().mean().sqrt()
    most = _MOST_EXAGGERATION * sensitivity
    lengths = [parameter.numel() for parameter in problem.parameters]
    for size, limit in zip(sizes.split(lengths), most.split(lengths), strict=True):
        if len(size) >= _ALIKE:
            size.clamp_(min=size.mean())
            limit.mul_(_MOST_AMONG_ALIKE / _MOST_EXAGGERATION)
    least = torch.where(sizes > 0, typical_effect / sizes, 0)
    R = tuning.STEP.alike
    if R:
        alike = torch.cat([torch.full((n,), n >= _ALIKE) for n in lengths])
        if alike.any():
            least = torch.where(alike, sensitivity[alike].square().mean().sqrt(), least)
            sensitivity = torch.where(alike, sensitivity / R, sensitivity)
    units = 1 / least.clamp(sensitivity, most)
    return units.to(problem.weights.dtype).nan_to_num(nan=1, posinf=1)
