"""The Gauss-Newton matrix G = JᵀHJ of a problem, from autograd.

Every product takes a vector, or a matrix with a vector in each row.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.flat import joined
from hessianfree.pytorch.jacobian import Jacobian
from hessianfree.pytorch.passes import Passes
from hessianfree.pytorch.planner import Planner
from hessianfree.pytorch.problem import Problem

# A column of J is only rounding if so many products with it cannot be repeated to this share.
_PROBES, _NOISE_SHARE = 4, 0.03


class Linearization:
    """J, of the outputs by the weights, and H, the loss's curvature in the outputs.

    Attributes
    ----------
    residuals, size : int
        The rows and the columns of J.
    shapes : list of torch.Size
        Those of the outputs.
    is_sum_of_squares : bool
        Whether H is the identity, because no loss was given.
    loss_gradient : Tensor
        By the outputs.
    passes : Passes
        J, by autograd alone.
    jacobian : Jacobian or Passes
        The quickest form of J that has been found.
    """

    def __init__(self, problem: Problem, planner: Planner) -> None:
        self._problem, self._planner, start = problem, planner, problem.start
        self._like = like = problem.weights
        self.dtype, self.device = like.dtype, like.device
        self.is_sum_of_squares = start.is_sum_of_squares
        outputs = [*start.outputs, *problem.direct]
        with torch.enable_grad():
            self._outputs = [joined([output], like) for output in outputs]
            whole = joined(self._outputs, like)
        self.shapes = [(*t.shape, 2) if t.is_complex() else tuple(t.shape) for t in outputs]
        self.residuals, self.size = len(whole), len(like)
        planner.follow(problem.graph, self._outputs, problem.parameters)
        self.passes = Passes(whole, problem.parameters, like, planner.together)
        self.jacobian: Jacobian | Passes = self.passes
        gradient = start.loss_gradient(problem.direct, like, differentiable=True)
        self.loss_gradient = gradient.detach()
        if not self.is_sum_of_squares:  # H is symmetric, so a vjp serves as its product
            self._hessian = Passes(
                gradient, [*start.leaves, *problem.direct], like, planner.together
            )

    @cached_property
    def has_factors(self) -> bool:
        """Whether a few passes give all of J. If so, products take none from now on."""
        problem = self._problem
        found = self._planner.jacobian(
            problem.graph, self._outputs, problem.parameters, self.passes
        )
        self.jacobian = found or self.passes
        return found is not None

    @cached_property
    def gradient(self) -> Tensor:
        """The loss's, by the weights."""
        gradient = self.jacobian.vjp(self.loss_gradient)
        self._problem.require_finite(gradient, "gradient")
        return gradient

    def adopt(self, jacobian: Jacobian) -> None:
        """Take one that has been found by the planner's routes elsewhere."""
        self.jacobian, self.has_factors = jacobian, True

    def store(self) -> None:
        """Find J in one way or another, unless that takes too much memory."""
        is_small = self.residuals * self.size <= tuning.JACOBIAN.stored_values
        if not self.has_factors and is_small and self.jacobian is self.passes:
            self.jacobian = Jacobian.of(self.passes.rows(range(self.residuals)))

    def hessian_times(self, u: Tensor) -> Tensor:
        """``H u``."""
        return u if self.is_sum_of_squares else self._hessian.vjp(u).to(u.dtype)

    def product(self, v: Tensor) -> Tensor:
        """``G v``."""
        return self.jacobian.vjp(self.hessian_times(self.jacobian.jvp(v)))

    def signs(self, count: int, seed: int) -> Tensor:
        """Rows of ±1 for the outputs. They leave the global generators alone."""
        generator = torch.Generator(self.device).manual_seed(seed)
        shape = count, self.residuals
        bits = torch.randint(2, shape, generator=generator, device=self.device, dtype=self.dtype)
        return 2 * bits - 1

    def noise(self, seed: int) -> Tensor:
        """Which weights move the outputs only by rounding, as a bias before a batch norm does.

        In unknown units a small derivative proves nothing. But rounding is not linear, so it shows
        in a second pass at another scale.
        """
        generator = torch.Generator(self.device).manual_seed(seed)
        u = self._like.new_empty(_PROBES, self.residuals).normal_(generator=generator)
        once, again = self.passes.vjp(torch.cat([u, math.pi * u])).split(_PROBES)
        return (again / math.pi - once).abs().sum(0) > _NOISE_SHARE * once.abs().sum(0)

    def fingerprint(self) -> list[float]:
        """Numbers that any change of the problem or of the weights all but surely changes."""
        gradient = self.passes.vjp(self.loss_gradient).double()
        return [self._problem.loss, gradient.sum().item(), gradient.norm().item()]

    def require_gradient(self) -> None:
        """Refuse a graph that has been freed, or whose gradient is not finite."""
        try:
            gradient = self.passes.vjp(self.loss_gradient)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ValueError(
                "the graph of the outputs has been freed: compute them anew in the first callable, "
                "without backward(), and give torch.autograd.grad create_graph=True"
            ) from error
        self._problem.require_finite(gradient, "gradient")

    def require_linear(self) -> None:
        """Refuse a model whose backward pass is no product with a matrix."""
        u = self.signs(1, seed=0)[0]
        small, large = (self.passes.vjp(scale * u) / scale for scale in (1 / 64, 64))
        if (small - large).abs().max() > _NOISE_SHARE * small.abs().max():
            raise ValueError(
                "the backward pass is not linear: remove hooks that clip or normalise gradients"
            )

    def require_adjoint(self) -> None:
        """Refuse a model in which autograd would silently leave out a part of a jvp."""
        u = self.signs(1, seed=0)[0]
        pulled = self.passes.vjp(u)
        v = pulled / pulled.abs().max()
        expected = torch.dot(v.double(), pulled.double())
        terms = self.passes.jvp(v).double() * u
        tolerance = 0.05 * expected + torch.finfo(self.dtype).eps ** 0.5 * terms.abs().sum()
        if (terms.sum() - expected).abs() > tolerance:
            raise ValueError(
                "the outputs pass through an operation whose backward has no derivative itself; "
                "write a custom autograd.Function's backward in PyTorch's operations"
            )
