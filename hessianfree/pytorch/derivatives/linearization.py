"""The Gauss-Newton matrix G = JᵀHJ of a problem, from autograd.

Every product takes a vector, or a matrix with a vector in each row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.problem import Evaluation, Problem, WholeProblem
from hessianfree.pytorch.derivatives.jacobian import Jacobian
from hessianfree.pytorch.derivatives.passes import Passes
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.flat import joined

# A column of J is only rounding if so many products with it cannot be repeated to this share.
_PROBES, _NOISE_SHARE = 4, 0.03
_SEEDS_APART = 1_000_003


class WholeLinearization(ABC):
    """What a step needs of it, whether the batch is in one piece or in parts.

    Attributes
    ----------
    residuals, size : int
        The rows and the columns of J, the Jacobian of the outputs by the weights.
    side : int
        That of the smallest Gram matrix that can be formed.
    is_sum_of_squares : bool
        Whether H, the loss's curvature in the outputs, is the identity.
    is_new : bool
        Whether the computation differs from the last step's in more than its numbers.
    has_factors : bool
        Whether a few passes give all of J.
    gradient, loss_gradient : Tensor
        The loss's, by the weights and by the outputs.
    """

    residuals: int
    side: int
    is_sum_of_squares: bool
    is_new: bool
    has_factors: bool
    gradient: Tensor
    loss_gradient: Tensor

    def __init__(self, problem: WholeProblem, place: int = 0) -> None:
        self._like = like = problem.weights
        self.size, self.dtype, self.device = len(like), like.dtype, like.device
        self._loss, self._place = problem.loss, place

    @property
    def may_be_stored(self) -> bool:
        """Whether there is room for all of J."""
        return self.residuals * self.size <= tuning.JACOBIAN.stored_values

    @abstractmethod
    def sum(self, read: "Callable[[Linearization], Tensor]") -> Tensor:
        """That of what `read` makes of each part."""

    @abstractmethod
    def any(self, test: "Callable[[Linearization], bool]") -> bool:
        """Whether a part passes a test."""

    @abstractmethod
    def vjp(self, u: Tensor) -> Tensor:
        """``Jᵀ u``."""

    @abstractmethod
    def product(self, v: Tensor) -> Tensor:
        """``G v``."""

    @abstractmethod
    def trial(self, weights: Tensor) -> tuple[float, Tensor | None]:
        """The loss at other weights, and its gradient by the outputs unless those are others."""

    def all_reduce(self, tensor: Tensor) -> None:  # noqa: B027
        """Add what other processes have summed in a contiguous tensor of their own."""

    def signs(self, count: int, seed: int, length: int | None = None) -> Tensor:
        """Rows of ±1, by default for the outputs. They leave the global generators alone."""
        shape, generator = (count, length or self.residuals), self._generator(seed)
        bits = torch.randint(2, shape, generator=generator, device=self.device, dtype=self.dtype)
        return 2 * bits - 1

    def noise(self, seed: int) -> Tensor:
        """Which weights move the outputs only by rounding, as a bias before a batch norm does.

        In unknown units a small derivative proves nothing. But rounding is not linear, so it shows
        in a second pass at another scale.
        """

        def pulled(part: Linearization) -> Tensor:
            u = self._like.new_empty(_PROBES, part.residuals)
            u.normal_(generator=part._generator(seed))
            return part.passes.vjp(torch.cat([u, math.pi * u]))

        once, again = self.sum(pulled).split(_PROBES)
        return (again / math.pi - once).abs().sum(0) > _NOISE_SHARE * once.abs().sum(0)

    def stands_out(self, change: Tensor) -> bool:
        """Whether a change of the weights moves some output by more than their rounding may."""
        errors = self._like.new_empty(_PROBES, self.size).normal_(generator=self._generator(0))
        errors *= tuning.STEP.roundings * torch.finfo(self.dtype).eps * self._like

        def in_part(part: Linearization) -> bool:
            moves = part.jacobian.jvp(torch.cat([change[None], errors])).abs()
            return bool((moves[0] > moves[1:].amax(0)).any())

        return self.any(in_part)

    def plain_gradient(self) -> Tensor:
        """Autograd's, in float64. Unlike `gradient`, it does not depend on the form that J has."""
        return self.sum(lambda part: part.passes.vjp(part.loss_gradient)).double()

    def fingerprint(self) -> list[float]:
        """Numbers that any change of the problem or of the weights all but surely changes."""
        gradient = self.plain_gradient()
        return [self._loss, gradient.sum().item(), gradient.norm().item()]

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed + _SEEDS_APART * self._place)


class Linearization(WholeLinearization):
    """That of a batch in one piece, or of one part. Each `place` draws its own random numbers.

    Attributes
    ----------
    problem : Problem
    shapes : list of torch.Size
        Those of the outputs.
    passes : Passes
        J, by autograd alone.
    jacobian : Jacobian or Passes
        The quickest form of J that has been found.
    """

    def __init__(self, problem: Problem, planner: Planner, place: int = 0) -> None:
        super().__init__(problem, place)
        self.problem, self._planner, start, like = problem, planner, problem.start, problem.weights
        self.is_sum_of_squares = start.is_sum_of_squares
        outputs = [*start.outputs, *problem.direct]
        with torch.enable_grad():
            self._outputs = [joined([output], like) for output in outputs]
            whole = joined(self._outputs, like)
        self.shapes = [(*t.shape, 2) if t.is_complex() else tuple(t.shape) for t in outputs]
        self.residuals, self.side = len(whole), min(len(whole), self.size)
        planner.follow(problem.graph, self._outputs, problem.parameters)
        self.is_new = planner.is_new
        self.passes = Passes(whole, problem.parameters, like, planner.together)
        self.jacobian: Jacobian | Passes = self.passes
        gradient = start.loss_gradient(problem.direct, like, differentiable=True)
        self.loss_gradient = gradient.detach()
        if not self.is_sum_of_squares:  # H is symmetric, so a vjp serves as its product
            self._hessian = Passes(
                gradient, [*start.leaves, *problem.direct], like, planner.together
            )

    @cached_property
    def has_factors(self) -> bool:  # type: ignore[override]
        """If so, products take no pass from now on."""
        problem = self.problem
        found = self._planner.jacobian(
            problem.graph, self._outputs, problem.parameters, self.passes
        )
        self.jacobian = found or self.passes
        return found is not None

    @cached_property
    def gradient(self) -> Tensor:  # type: ignore[override]
        gradient = self.jacobian.vjp(self.loss_gradient)
        self.problem.require_finite(gradient, "gradient")
        return gradient

    def adopt(self, jacobian: Jacobian) -> None:
        """Take one that has been found by the planner's routes elsewhere."""
        self.jacobian, self.has_factors = jacobian, True

    def store(self) -> None:
        """Find J in one way or another, unless that takes too much memory."""
        if not self.has_factors and self.may_be_stored and self.jacobian is self.passes:
            self.jacobian = Jacobian.of(self.passes.rows(range(self.residuals)))

    def hessian_times(self, u: Tensor) -> Tensor:
        """``H u``."""
        return u if self.is_sum_of_squares else self._hessian.vjp(u).to(u.dtype)

    def sum(self, read: "Callable[[Linearization], Tensor]") -> Tensor:
        return read(self)

    def any(self, test: "Callable[[Linearization], bool]") -> bool:
        return test(self)

    def vjp(self, u: Tensor) -> Tensor:
        return self.jacobian.vjp(u)

    def product(self, v: Tensor) -> Tensor:
        return self.jacobian.vjp(self.hessian_times(self.jacobian.jvp(v)))

    def trial(self, weights: Tensor) -> tuple[float, Tensor | None]:
        read = self.trial_reader()
        return self.problem.evaluate(weights, lambda trial: (trial.loss.item(), read(trial)))

    def trial_reader(self) -> Callable[[Evaluation], Tensor | None]:
        """What gives the gradient of a `trial`. It keeps no graph alive."""
        shapes, direct, like = self.problem.start.shapes, self.problem.direct, self._like

        def read(trial: Evaluation) -> Tensor | None:
            is_alike = trial.outputs and trial.shapes == shapes  # a mask may select others there
            return trial.loss_gradient(direct, like, False) if is_alike else None

        return read

    def require_gradient(self) -> Tensor:
        """Return autograd's. Refuse a graph that has been freed, or one that is not finite."""
        try:
            gradient = self.passes.vjp(self.loss_gradient)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ValueError(
                "the graph of the outputs has been freed: compute them anew in the first callable, "
                "without backward(), and give torch.autograd.grad create_graph=True"
            ) from error
        self.problem.require_finite(gradient, "gradient")
        return gradient

    def require_sound(self) -> Tensor:
        """Return the gradient, after checks that take a few passes more."""
        gradient = self.require_gradient()
        self.problem.require_repeatable()
        self._require_linear()
        self._require_adjoint()
        return gradient

    def _require_linear(self) -> None:
        """Refuse a model whose backward pass is no product with a matrix."""
        u = self.signs(1, seed=0)[0]
        small, large = (self.passes.vjp(scale * u) / scale for scale in (1 / 64, 64))
        if (small - large).abs().max() > _NOISE_SHARE * small.abs().max():
            raise ValueError(
                "the backward pass is not linear: remove hooks that clip or normalise gradients"
            )

    def _require_adjoint(self) -> None:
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
