"""The Gram matrix from autograd; and the diagonal of G, by which weights are scaled."""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from hessianfree.curvature.gram import has_fewer_weights
from hessianfree.curvature.inverse import DampedInverse, rounding_margin
from hessianfree.pytorch.backend import TorchBackend
from hessianfree.pytorch.linearization import Linearization

# The diagonal is estimated from so many backward passes.
_SAMPLES = 8


class TorchGram(DampedInverse):
    """The matrix that an exact solve factors, in float64. With H = BBᵀ, R is BᵀJ.

    Attributes
    ----------
    diagonal : Tensor
        That of G, before any scaling.
    """

    roundings = 2

    def __init__(self, linear: Linearization) -> None:
        self.backend = TorchBackend(linear.dtype, linear.device)
        self.in_weight_space = has_fewer_weights(linear.size, linear.residuals)
        self._linear, self._jacobian = linear, linear.store()
        if not self.in_weight_space:
            self._root = _root_of_curvature(linear)
            self.diagonal = reduce(torch.add, (rows.square().sum(0) for rows in self._rows()))
            return
        if self._jacobian is not None:
            self.matrix = linear.hessian_times(self._jacobian.T) @ self._jacobian
        else:
            self.matrix = torch.cat([linear.product(v) for v in linear.basis(linear.size)]).double()
        self.diagonal = self.matrix.diagonal().clone()

    def rescale(self, units: Tensor) -> None:
        """Stand for ``diag(units) G diag(units)``. It is called once."""
        self._units = units
        if self.in_weight_space:
            self.matrix.mul_(units).mul_(units[:, None])
        else:
            self.matrix = torch.cat([self._times_root(rows * units) for rows in self._rows()])

    def _rows(self) -> Iterator[Tensor]:
        """Those of the unscaled R. They are computed again if they cannot be stored."""
        if self._jacobian is not None:
            yield self._root.T @ self._jacobian
            return
        for picks in self._linear.basis(self._linear.residuals):
            yield self._linear.vjp(picks.double() @ self._root.T).double()

    def _factor(self, shift: float) -> None:
        margin = rounding_margin(np.dtype(np.float64), self.roundings)
        while margin < 1:
            damped = self.matrix.clone()
            damped.diagonal().mul_(1 + margin).add_(shift)
            self._cholesky, failure = torch.linalg.cholesky_ex(damped)
            if not failure:
                return
            margin *= 30
        self._cholesky = (self.matrix.diagonal().abs() + shift).sqrt().diag()

    def _solve(self, v: Tensor, out: Tensor) -> None:
        out.copy_(torch.cholesky_solve(v.double()[:, None], self._cholesky)[:, 0])

    def _times_root(self, v: Tensor) -> Tensor:
        return self._linear.jvp(self._units * v).double() @ self._root

    def _times_transpose(self, residuals: Tensor, spare: Tensor) -> Tensor:
        return self._units * self._linear.vjp(self._root @ residuals)


def sampled_diagonal(linear: Linearization, seed: int) -> Tensor:
    """The diagonal of G in float64: exactly if that is no dearer, and otherwise an estimate."""
    if min(linear.size, linear.residuals) <= 2 * _SAMPLES:
        return TorchGram(linear).diagonal
    products = linear.hessian_times(linear.signs(_SAMPLES, seed))
    # The covariance of these is H if that is diagonal, and otherwise has about its diagonal.
    return linear.vjp(products.sign() * products.abs().sqrt()).double().square().mean(0)


def _root_of_curvature(linear: Linearization) -> Tensor:
    columns = [linear.hessian_times(u) for u in linear.basis(linear.residuals)]
    curvature = torch.cat(columns).double()
    diagonal = curvature.diagonal()
    if not curvature.isfinite().all() or curvature.count_nonzero() == diagonal.count_nonzero():
        return diagonal.clamp(min=0).sqrt().diag()
    values, vectors = torch.linalg.eigh(curvature)
    return vectors * values.clamp(min=0).sqrt()
