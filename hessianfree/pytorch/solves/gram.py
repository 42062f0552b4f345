"""The Gram matrix that an exact solve factors, a sketch of it, and the diagonal of G."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from hessianfree.curvature.gram import has_fewer_weights
from hessianfree.curvature.inverse import DampedInverse, rounding_margin
from hessianfree.pytorch import tuning
from hessianfree.pytorch.backend import TorchBackend
from hessianfree.pytorch.derivatives.jacobian import Jacobian
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.passes import as_slice
from hessianfree.pytorch.derivatives.root import Root

# The diagonal is estimated from so many backward passes.
_SAMPLES = 8


class Factored(DampedInverse):
    """A matrix in float64, of which only the lower triangle counts, and its Cholesky factor.

    Attributes
    ----------
    diagonal : Tensor
        That of G, before any scaling.
    """

    roundings = 2
    diagonal: Tensor

    @abstractmethod
    def rescale(self, units: Tensor) -> None:
        """Stand for ``diag(units) G diag(units)``. It is called once."""

    def prepare(self, shift: float) -> None:
        """Factor it for steps with this damping."""
        self.damp(shift)

    def _factor(self, shift: float) -> None:
        margin = rounding_margin(np.dtype(np.float64), self.roundings)
        while margin < 1:
            self._cholesky = damped = self.matrix.clone()  # which frees the last factor
            damped.diagonal().mul_(1 + margin).add_(shift)
            self._cholesky, failure = torch.linalg.cholesky_ex(damped)
            if not failure:
                return
            margin *= 30
        self._cholesky = (self.matrix.diagonal().abs() + shift).sqrt().diag()

    def _solve(self, v: Tensor, out: Tensor) -> None:
        out.copy_(self._solved(v))

    def _solved(self, v: Tensor) -> Tensor:
        # cholesky_solve would copy the factor, and take several times as long.
        half = torch.linalg.solve_triangular(self._cholesky, v.double()[:, None], upper=False)
        return torch.linalg.solve_triangular(self._cholesky.T, half, upper=True)[:, 0]


class TorchGram(Factored):
    """RᵀR or RRᵀ, whichever is smaller. It is summed over chunks of R."""

    def __init__(self, linear: WholeLinearization) -> None:
        self._whole, self._may_refine = linear, False
        self._whitened: tuple[Tensor, Tensor, Tensor] | None = None
        self.backend = TorchBackend(torch.float64, linear.device)
        self.in_weight_space = has_fewer_weights(linear.size, linear.residuals)
        if self.in_weight_space or not isinstance(linear, Linearization):
            self.in_weight_space, self.matrix = True, linear.sum(_in_weight_space)
            self.diagonal = self.matrix.diagonal().clone()
            is_small = linear.size <= tuning.SOLVES.refined_side
            has_rows = linear.has_factors or linear.may_be_stored
            self._may_refine = linear.dtype == torch.float64 and is_small and has_rows
            return
        linear.store()
        self._linear, self._has_rows = linear, isinstance(linear.jacobian, Jacobian)
        if not self._has_rows:
            self.backend = TorchBackend(linear.dtype, linear.device)
        root = Root.of(linear, may_be_dense=True)
        assert root is not None
        self._root = root
        self.diagonal = sum(rows.square().sum(0) for _, rows in root.chunks())  # type: ignore[assignment]

    def rescale(self, units: Tensor) -> None:
        self._units = units = units.double()
        if self.in_weight_space:
            self.matrix.mul_(units).mul_(units[:, None])
            return
        if not self._has_rows:
            self.matrix = _filled(
                self._linear,
                self._root.height,
                lambda u: self._times_root(self._times_transpose(u, u)),
            )
            return
        self.matrix = _zeros(self._linear, self._root.height, self._root.height)
        # Forming a chunk again costs far less than its product with another.
        for count, (here, rows) in enumerate(self._root.chunks()):
            scaled, band = rows * units, self.matrix[as_slice(here)]
            _add_lower(band[:, as_slice(here)], scaled)
            scaled *= units
            for there, earlier in islice(self._root.chunks(), count):
                band[:, as_slice(there)].addmm_(scaled, earlier.T)

    def prepare(self, shift: float) -> None:
        if self._may_refine and shift < self._blur and self._refine(shift):
            return
        if self.in_weight_space or self._root.scales is not None:
            self._shift = shift
            self._factor(shift)
        else:
            self._shift = self.damp(shift)

    def newton_step(self, gradient: Tensor, loss_gradient: Tensor, step: Tensor) -> Tensor:
        """``-(G + shift I)⁻¹ gradient``, where that is ``Jᵀ loss_gradient + shift step``."""
        if self.in_weight_space:
            return -self._solved(gradient)
        if self._root.scales is None:
            self.apply(gradient, product := torch.empty_like(gradient))
            return product / -self._shift
        # Unlike Woodbury's identity, this keeps its digits however weak the damping.
        residuals = loss_gradient / self._root.scales - self._times_root(step)
        return -self._times_transpose(self._solved(residuals), step) - step

    @cached_property
    def _blur(self) -> float:
        """The shift below which the matrix's rounding matters."""
        margin = rounding_margin(np.dtype(np.float64), tuning.SOLVES.blurred_roundings)
        return margin * self.matrix.norm().item()

    def _refine(self, shift: float) -> bool:
        """Factor it again in the basis of a first factor, as in Cholesky QR2; say if that worked.

        Rounding in RᵀR hides what is below its last digit, but R itself has twice the range.
        """
        if self._whitened is None:
            if self._whole.any(lambda part: Root.of(part, may_be_dense=False) is None):
                self._may_refine = False
                return False
            self._factor(self._blur)
            first = self._cholesky
            whiten = partial(torch.linalg.solve_triangular, first, upper=False)
            gram = self._whole.sum(
                partial(_in_weight_space, basis=lambda rows: whiten(rows * self._units[:, None]))
            )
            identity = whiten(torch.ones_like(self._units).diag())
            self._whitened = first, gram, identity @ identity.T
        first, gram, identity = self._whitened
        second, failure = torch.linalg.cholesky_ex(gram.add(identity, alpha=shift))
        self._cholesky = first @ second
        return not failure

    def _times_root(self, v: Tensor) -> Tensor:
        return self._root.times(self._units * v)

    def _times_transpose(self, residuals: Tensor, spare: Tensor) -> Tensor:
        return self._units * self._root.transpose_times(residuals)


class Sketch(Factored):
    """The Gram matrix of SR, whose few rows are sums of R's with random signs. It preconditions."""

    in_weight_space = False

    def __init__(self, linear: WholeLinearization, seed: int) -> None:
        self.backend = TorchBackend(torch.float64, linear.device)
        tuned = tuning.SOLVES
        is_general = not linear.has_factors or (
            not linear.is_sum_of_squares
            and linear.any(lambda part: Root.of(part, may_be_dense=False) is None)
        )
        most = tuned.general_sketch_rows if is_general else tuned.sketch_rows
        height = min(most, linear.residuals, linear.size, tuned.sketch_values // linear.size or 1)
        if is_general:
            self._rows = linear.sum(partial(_sampled_rows, count=height, seed=seed))
            self._rows /= math.sqrt(height)
        else:
            self._rows = linear.sum(partial(_hashed_rows, height=height, seed=seed))
        self.diagonal = torch.linalg.vector_norm(self._rows, dim=0).square()
        is_one_piece = isinstance(linear, Linearization)
        self._is_whole = is_one_piece and not is_general and height == linear.residuals

    def rescale(self, units: Tensor) -> None:
        self._rows *= units
        self.matrix = self._rows.new_zeros(len(self._rows), len(self._rows))
        _add_lower(self.matrix, self._rows)

    def damp(self, shift: float) -> float:
        """The curvature that the sketch misses is about how far each row is from all the others."""
        shift = super().damp(shift)
        missed = self._cholesky.diagonal()[-tuning.SOLVES.last_pivots :].square().median().item()
        return shift if self._is_whole or missed < 3 * shift else super().damp(missed)

    def _times_root(self, v: Tensor) -> Tensor:
        return self._rows @ v.double()

    def _times_transpose(self, residuals: Tensor, spare: Tensor) -> Tensor:
        return residuals @ self._rows


def sampled_diagonal(linear: WholeLinearization, seed: int) -> Tensor:
    """The diagonal of G in float64: exactly if that is no dearer, and otherwise an estimate."""

    def of_part(part: Linearization) -> Tensor:
        if part.side <= 2 * _SAMPLES:
            return TorchGram(part).diagonal
        return _sampled_rows(part, _SAMPLES, seed).square().mean(0)

    return linear.sum(of_part)


def formed_by_products(linear: Linearization) -> Tensor:
    """G in float64, from a product for each weight."""
    return _filled(linear, linear.size, linear.product)


def _in_weight_space(
    linear: Linearization, basis: Callable[[Tensor], Tensor] = lambda columns: columns
) -> Tensor:
    """RᵀR. Where R's rows are at hand, `basis` may take them to another, as columns."""
    linear.store()
    root = Root.of(linear, may_be_dense=False) if isinstance(linear.jacobian, Jacobian) else None
    if root is None:
        return formed_by_products(linear)
    matrix = _zeros(linear, linear.size, linear.size)
    for _, rows in root.chunks():
        _add_lower(matrix, basis(rows.T))
    return matrix


def _filled(linear: Linearization, side: int, product: Callable[[Tensor], Tensor]) -> Tensor:
    matrix, done = _zeros(linear, side, side), 0
    for picks in linear.passes.basis(range(side), side):
        matrix[done : (done := done + len(picks))] = product(picks)
    return matrix


def _hashed_rows(linear: Linearization, height: int, seed: int) -> Tensor:
    """Row i of R goes to row i modulo the height, so no two sums of a launch collide."""
    linear.store()
    root = Root.of(linear, may_be_dense=False)
    assert root is not None
    sums, signs = _zeros(linear, height, linear.size), linear.signs(1, seed)[0].double()
    for here, rows in root.chunks():
        while here:
            first = here.start % height
            count = min(len(here), height - first)
            sums[first : first + count].addcmul_(rows[:count], signs[as_slice(here[:count]), None])
            here, rows = here[count:], rows[count:]
    return sums


def _sampled_rows(linear: Linearization, count: int, seed: int) -> Tensor:
    """Their covariance is G if H is diagonal, and otherwise has about H's diagonal in its place."""
    products = linear.hessian_times(linear.signs(count, seed))
    return linear.jacobian.vjp(products.sign() * products.abs().sqrt()).double()


def _zeros(linear: Linearization, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=linear.device)


def _add_lower(matrix: Tensor, rows: Tensor) -> None:
    """Add ``rows @ rows.T``, but leave out most of what is above the diagonal."""
    band = tuning.SOLVES.band(matrix.device.type)
    for start in range(0, len(rows), band):
        stop = start + band
        matrix[start:stop, :stop].addmm_(rows[start:stop], rows[:stop].T)
