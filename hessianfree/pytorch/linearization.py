"""The Gauss-Newton matrix G = JᵀHJ of a problem, from autograd.

Every product takes a vector, or a matrix with a vector in each row.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from hessianfree.pytorch.flat import joined, pulled_back
from hessianfree.pytorch.problem import Problem

#: A Jacobian of at most so many entries may be stored.
STORED_VALUES = 2**25
# Passes run together until they allocate so many numbers. A CPU gains by staying in its cache.
_CHUNK_VALUES = {"cpu": 2**23, "cuda": 2**27}
# A column of J is only rounding if so many products with it cannot be repeated to this share.
_PROBES, _NOISE_SHARE = 4, 0.03


class Linearization:
    """J, of the outputs by the weights, and H, the loss's curvature in the outputs.

    Attributes
    ----------
    residuals, size : int
        The rows and the columns of J.
    is_sum_of_squares : bool
        Whether H is the identity, because no loss was given.
    gradient : Tensor
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, start = problem, problem.start
        self.dtype, self.device = problem.weights.dtype, problem.weights.device
        self._like = problem.weights
        with torch.enable_grad():
            self._outputs = joined([*start.outputs, *problem.direct], self._like)
        self.residuals, self.size = len(self._outputs), len(problem.weights)
        self.is_sum_of_squares = start.is_sum_of_squares
        self._loss_gradient = start.loss_gradient(
            problem.direct, self._like, not self.is_sum_of_squares
        )
        self._matrix: Tensor | None = None
        self._can_batch = True
        budget = _CHUNK_VALUES.get(self.device.type, _CHUNK_VALUES["cpu"])
        self._chunk = max(1, budget // (problem.pass_values + self.residuals + self.size))
        try:
            self.gradient = self.vjp(self._loss_gradient.detach())
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ValueError(
                "the graph of the outputs has been freed: compute them anew in the first callable, "
                "without backward(), and give torch.autograd.grad create_graph=True"
            ) from error

    def jvp(self, v: Tensor) -> Tensor:
        """``J v``."""
        if self._matrix is not None:
            return v.double() @ self._matrix.T
        cotangent, pulled = self._transposed
        return self._each(lambda row: pulled_back(pulled, [cotangent], row, self._like), v)

    def vjp(self, u: Tensor) -> Tensor:
        """``Jᵀ u``."""
        if self._matrix is not None:
            return u.double() @ self._matrix
        outputs, parameters = self._outputs, self._problem.parameters
        return self._each(lambda row: pulled_back(outputs, parameters, row, self._like), u)

    def hessian_times(self, u: Tensor) -> Tensor:
        """``H u``."""
        start, direct = self._problem.start, self._problem.direct
        if self.is_sum_of_squares:
            return u
        product = partial(start.hessian_times, self._loss_gradient, direct)
        return self._each(product, u).to(u.dtype)

    def product(self, v: Tensor) -> Tensor:
        """``G v``."""
        return self.vjp(self.hessian_times(self.jvp(v)))

    def store(self) -> Tensor | None:
        """Form J in float64 if it fits, by its shorter side. Products then need no passes."""
        if self._matrix is None and self.residuals * self.size <= STORED_VALUES:
            if self.size < self.residuals:
                self._matrix = torch.cat([self.jvp(v) for v in self.basis(self.size)]).double().T
            else:
                self._matrix = torch.cat([self.vjp(u) for u in self.basis(self.residuals)]).double()
        return self._matrix

    def basis(self, side: int) -> Iterator[Tensor]:
        """The rows of the identity, as many at a time as share a pass."""
        columns = torch.arange(side, device=self.device)
        for rows in columns.split(self._chunk):
            yield (rows[:, None] == columns).to(self.dtype)

    def signs(self, count: int, seed: int) -> Tensor:
        """Rows of ±1 for the outputs. They leave the global generators alone."""
        generator = torch.Generator(self.device).manual_seed(seed)
        shape = count, self.residuals
        bits = torch.randint(2, shape, generator=generator, device=self.device, dtype=self.dtype)
        return 2 * bits - 1

    def inert(self, seed: int) -> Tensor:
        """Which weights move no output, except by rounding, as a bias before a batch norm does.

        In unknown units a small derivative proves nothing. But rounding is not linear, so it shows
        in a second pass at another scale. This must come before `store`.
        """
        generator = torch.Generator(self.device).manual_seed(seed)
        u = self._like.new_empty(_PROBES, self.residuals).normal_(generator=generator)
        once, again = self.vjp(torch.cat([u, math.pi * u])).split(_PROBES)
        return (again / math.pi - once).abs().sum(0) >= _NOISE_SHARE * once.abs().sum(0)

    def require_linear(self) -> None:
        """Refuse a model whose backward pass is no product with a matrix."""
        u = self.signs(1, seed=0)[0]
        small, large = (self.vjp(scale * u) / scale for scale in (1 / 64, 64))
        if (small - large).abs().max() > _NOISE_SHARE * small.abs().max():
            raise ValueError(
                "the backward pass is not linear: remove hooks that clip or normalise gradients"
            )

    def require_adjoint(self) -> None:
        """Refuse a model in which autograd would silently leave out a part of `jvp`."""
        u = self.signs(1, seed=0)[0]
        v = self.vjp(u)
        v = v / v.abs().max()
        expected = torch.dot(v.double(), self.vjp(u).double())
        terms = self.jvp(v).double() * u
        tolerance = 0.05 * expected + torch.finfo(self.dtype).eps ** 0.5 * terms.abs().sum()
        if (terms.sum() - expected).abs() > tolerance:
            raise ValueError(
                "the outputs pass through an operation whose backward has no derivative itself; "
                "write a custom autograd.Function's backward in PyTorch's operations"
            )

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        """A cotangent u, and the graph of ``Jᵀ u``, whose backward pass is a product with J.

        Unlike forward mode, that needs no new call, and lets the call use autograd.
        """
        cotangent = torch.zeros_like(self._outputs, requires_grad=True)
        parameters = self._problem.parameters
        return cotangent, pulled_back(self._outputs, parameters, cotangent, self._like, True)

    def _each(self, product: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
        if vectors.ndim == 1:
            return product(vectors)
        if self._can_batch and min(len(vectors), self._chunk) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(product, chunk_size=self._chunk)(vectors)
            except RuntimeError:  # not every backward can be batched; any other fault will recur
                self._can_batch = False
        return torch.stack([product(vector) for vector in vectors])
