"""The covariance of fitted parameters, from the inverse of the Gauss-Newton matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.problem import Problem
from hessianfree.pytorch.derivatives.linearization import Linearization
from hessianfree.pytorch.derivatives.root import Root
from hessianfree.pytorch.flat import length


def covariance(linear: Linearization, parameters: Sequence[Tensor], absolute_sigma: bool) -> Tensor:
    """That of all entries of `parameters`, of which the problem may use only some."""
    problem = linear.problem
    if (size := sum(map(length, parameters))) > (most := tuning.SOLVES.precise_side):
        raise ValueError(f"a covariance is of at most {most:,} parameters, not {size:,}")
    linear.require_gradient()
    linear.store()
    inverse, rank = _inverse(_triangular_root(problem, linear), linear.dtype)
    if not absolute_sigma:
        inverse = inverse.where(inverse.isinf(), inverse * _noise_variance(problem, linear, rank))
    used = set(problem.parameters)
    is_used = torch.cat([torch.full((length(p),), p in used) for p in parameters]).to(linear.device)
    whole = inverse.new_full((size, size), math.inf)
    return whole.masked_scatter_(is_used[:, None] & is_used, inverse)


def _triangular_root(problem: Problem, linear: Linearization) -> Tensor:
    """A square R with ``G = RᵀR``. Forming G itself would lose half of the digits."""
    root = Root.of(linear, may_be_dense=True)
    assert root is not None
    triangle = torch.zeros(linear.size, linear.size, dtype=torch.float64, device=linear.device)
    for _, rows in root.chunks():
        problem.require_finite(rows.sum(0), "curvature")
        triangle = torch.linalg.qr(torch.cat([triangle, rows]), mode="r").R
    return triangle


def _inverse(root: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """That of RᵀR, which is infinite for weights that the data leave open; and its rank."""
    scales = root.norm(dim=0)
    scales = scales.where(scales > 0, 1)
    _, values, vectors = torch.linalg.svd(root / scales)
    rounding = torch.finfo(dtype).eps * tuning.STEP.roundings
    is_known = values > rounding * values[0]
    factor = vectors[is_known] / values[is_known, None] / scales
    is_open = vectors[~is_known].square().sum(0) > rounding
    return (factor.T @ factor).masked_fill(is_open[:, None] | is_open, math.inf), len(factor)


def _noise_variance(problem: Problem, linear: Linearization, rank: int) -> float:
    """The weighted sum of squared residuals, per degree of freedom."""
    weights = linear.hessian_times(torch.ones_like(linear.loss_gradient)).double()
    counts = weights > 0
    squares = (linear.loss_gradient[counts].double().square() / weights[counts]).sum().item()
    if not linear.is_sum_of_squares and not math.isclose(squares, 2 * problem.loss, rel_tol=1e-3):
        raise ValueError(
            "the loss is not a sum of squares, so it tells no level of noise: if it is a negative "
            "log-likelihood, summed over the rows, pass absolute_sigma=True"
        )
    if (freedom := int(counts.sum()) - rank) < 1:
        raise ValueError(
            f"{int(counts.sum())} residuals tell no level of noise, for {rank} parameters fit them "
            "all: divide them by their known deviations, and pass absolute_sigma=True"
        )
    return squares / freedom
