"""Checking autograd's gradient against finite differences of the loss."""

import math
import warnings

import torch

from hessianfree.pytorch.calls.problem import WholeProblem
from hessianfree.pytorch.derivatives.linearization import WholeLinearization

# Rounding, jumps and higher derivatives all change with the length of a difference. So a slope is
# real if several lengths agree on it to this share.
_LENGTHS, _AGREEMENT = (1, 1 / 2, 1 / 4), 0.02


def warn_of_hidden_slope(problem: WholeProblem, linear: WholeLinearization) -> None:
    """Warn if a smooth loss has a slope that the gradient lacks. The user may have meant it."""
    weights, rounding = problem.weights, torch.finfo(linear.dtype).eps
    move = rounding**0.25 * weights * linear.signs(1, seed=0, length=linear.size)[0]
    terms = linear.plain_gradient() * move.double()
    # They may cancel, and leave only a rounding that is the same at every length.
    expected, size = terms.sum().item(), terms.abs().sum().item()
    surpluses: list[float] = []
    for length in _LENGTHS:
        ahead, behind = (linear.trial(weights + share * move)[0] for share in (length, -length))
        surpluses.append(surplus := (ahead - behind) / (2 * length) - expected)
        is_clear = abs(surplus) > rounding**0.5 * max(abs(ahead), size)
        if not (is_clear and math.isclose(surplus, surpluses[0], rel_tol=_AGREEMENT)):
            return
    warnings.warn(
        "the steps have halted, and the loss depends on the parameters in a way that autograd "
        "cannot see: give every torch.autograd.grad create_graph=True, and compute detached "
        "weights and targets before the step, outside the callable",
        RuntimeWarning,
        stacklevel=7,
    )
