"""Steps with the true Hessian, for a loss that has no Gauss-Newton split."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hessianfree.optimizers import step_control
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.preconditioners import Preconditioner
from hessianfree.optimizers.strategies import Outcome, Strategy, Task, UpdateReport
from hessianfree.pytorch import tuning
from hessianfree.pytorch.derivatives.linearization import WholeLinearization
from hessianfree.pytorch.solves.gram import formed_by_products
from hessianfree.pytorch.solves.objective import TorchObjective


class Spectrum(NamedTuple):
    """Eigenvalues, and eigenvectors as combinations of the rows of a basis, or of the identity."""

    values: Tensor
    vectors: Tensor
    basis: Tensor | None = None

    def along(self, v: Tensor) -> Tensor:
        """A vector's share along each eigenvector."""
        return (v if self.basis is None else self.basis @ v.to(self.basis)).double() @ self.vectors

    def vector(self, shares: Tensor) -> Tensor:
        """The inverse of `along`."""
        v = self.vectors @ shares
        return v if self.basis is None else (v.to(self.basis) @ self.basis).double()


class Hessian:
    """That of a problem whose loss reads all parameters directly.

    Attributes
    ----------
    diagonal : Tensor
        It stands for that of G in the choice of units. It gives the rows like norms, as Ruiz (2001)
        does, for the Hessian's own diagonal may be zero or negative.
    """

    def __init__(self, linear: WholeLinearization, is_dense: bool, seed: int) -> None:
        self._linear, self._seed, self._matrix = linear, seed, None
        if is_dense:
            self._matrix = linear.sum(formed_by_products)
        self._units = self.diagonal = linear.gradient.new_ones(linear.size, dtype=torch.float64)

    def equilibrate(self) -> Tensor:
        """Find `diagonal`."""
        tuned = tuning.NEWTON
        for _ in range(tuned.sampled_rounds if self._matrix is None else tuned.dense_rounds):
            units = torch.where(self.diagonal > 0, self.diagonal.rsqrt(), 0)
            if self._matrix is None:
                signs = self._linear.signs(tuned.probes, self._seed, len(units))
                rows = self._linear.product(units * signs)
                norms = torch.linalg.vector_norm(rows.double(), dim=0) / tuned.probes**0.5
            else:
                norms = torch.linalg.vector_norm(self._matrix * units, dim=1)
            self.diagonal = self.diagonal.sqrt() * norms
        return self.diagonal

    def rescale(self, units: Tensor) -> None:
        """Stand for ``diag(units) H diag(units)``."""
        self._units = units

    def spectrum(self, start: Tensor | None, task: Task) -> Spectrum:
        """All of it, or what Lanczos finds from a gradient; without one, from a random vector."""
        units = self._units
        if self._matrix is not None:
            return Spectrum(*torch.linalg.eigh(self._matrix * units * units[:, None]))
        damping = task.damping if start is not None and task.options.tolerance else None
        most = min(task.iterations, len(units), max(2, tuning.NEWTON.basis_values // len(units)))
        if start is None:
            most = min(most, tuning.NEWTON.search_iterations)
            generator = torch.Generator(units.device).manual_seed(self._seed)
            start = torch.empty_like(units).normal_(generator=generator) * (units > 0)
        return _lanczos(lambda v: units * self._linear.product(units * v), start, most, damping)


class SaddleFreeNewton(Strategy):
    """Divides by the size of each eigenvalue (Dauphin et al. 2014), and so always goes down.

    Where the curvature is negative it then goes on for as long as the loss falls, which also leaves
    a saddle that has no gradient at all.
    """

    damping_floor = 0.0

    def __init__(
        self,
        solver: ConjugateGradient,
        preconditioner: Preconditioner[Any] | None,
        hessian: Hessian,
    ) -> None:
        super().__init__(solver, preconditioner)
        self._hessian = hessian

    def update(self, task: Task) -> Outcome:
        objective, dtype, tuned = task.objective, self.backend.dtype, tuning.STEP
        assert isinstance(objective, TorchObjective)
        before, gradient = objective.value(), objective.gradient()
        damping = step_control.bounded(task.damping, dtype)
        spectrum = self._hessian.spectrum(gradient, task)
        slopes, sizes = spectrum.along(gradient), spectrum.values.abs()
        for _ in range(tuning.NEWTON.tries):
            shares = -task.share * slopes / (sizes + damping)
            expected = (slopes @ shares + sizes @ shares.square() / 2).item()
            after = objective.value_at(step := spectrum.vector(shares))
            ratio = step_control.reduction_ratio(before, after, expected, dtype)
            curvature = (sizes @ shares.square() / shares.square().sum()).item()
            is_negligible = -expected <= np.finfo(dtype).eps ** 0.75 * abs(before)
            fall = tuned.timid_fall if ratio > tuned.close_ratio else tuned.close_fall
            schedule = step_control.Schedule(tuned.rise, fall, tuned.reach)
            facts = curvature, dtype, objective.relative_loss
            damping = schedule.adapt(damping, 1.0 if is_negligible else ratio, *facts)
            if after <= before or is_negligible:
                break
        if not after <= before:
            step, shares, after = 0 * step, 0 * shares, before

        iterations = 1 if spectrum.basis is None else len(sizes)
        if task.sizes.is_full_batch:  # otherwise noise does that, and the best step would fit it
            # A symmetry may hide negative curvature from the gradient, and so from Lanczos.
            is_due = is_negligible or not (task.point.number + 1) % tuning.NEWTON.search_period
            if is_due and spectrum.basis is not None:
                spectrum = self._hessian.spectrum(None, task)
                shares, iterations = 0 * spectrum.values, iterations + len(spectrum.values)
            step, after = _escaped(objective, spectrum, shares, step, after)
        objective.is_at_minimum = after == before and is_negligible and curvature > damping
        task.last_solution.copy_(step)
        report = UpdateReport(after, task.share, iterations, 0, task.point.precision)
        return Outcome(task.last_solution, damping, report, ratio)


def _escaped(
    objective: TorchObjective, spectrum: Spectrum, shares: Tensor, step: Tensor, loss: float
) -> tuple[Tensor, float]:
    """A step and its loss, after it has gone on along the directions of negative curvature."""
    values, rounding = spectrum.values, torch.finfo(objective.weights.dtype).eps ** 0.5
    is_negative = values < -rounding * values.abs().max()
    if not is_negative.any():
        return step, loss
    least = (rounding * (abs(loss) or 1) / values.abs()).sqrt()  # whose gain the loss can show
    more = spectrum.vector(shares.abs().maximum(least).copysign(shares).where(is_negative, 0))
    for _ in range(tuning.NEWTON.doublings):
        if not (found := objective.value_at(step + more)) < loss:
            break
        step, loss, more = step + more, found, 2 * more
    return step, loss


def _lanczos(
    product: Callable[[Tensor], Tensor], start: Tensor, most: int, damping: float | None
) -> Spectrum:
    """With a damping, it stops once the damped system for `start` has been solved well enough."""
    basis, matrix = start.new_zeros(most, len(start)), np.zeros((most + 1, most + 1))
    v, length = start, start.double().norm().item()
    for count in range(1, most + 1):
        basis[count - 1] = v / (length or 1)
        v, known = product(basis[count - 1]).to(start), basis[:count]
        for _ in range(2):  # once would leave rounding, and eigenvalues would come twice
            v = v - (overlaps := known @ v) @ known
            matrix[count - 1, count - 1] += overlaps[-1].item()
        matrix[count, count - 1] = length = v.double().norm().item()
        if not math.isfinite(length):
            raise ValueError("the curvature is not finite, although the loss is")
        is_spent = length <= torch.finfo(v.dtype).eps ** 0.75 * abs(matrix[:count, :count]).max()
        if is_spent or count == most or count % tuning.NEWTON.check_period == 0:
            values, vectors = np.linalg.eigh(matrix[:count, :count])
            last = damping and vectors[-1] @ (vectors[0] / (abs(values) + damping))
            if is_spent or (last and length * abs(last) < tuning.NEWTON.residual):
                break
    tensor = partial(torch.as_tensor, device=start.device)
    return Spectrum(tensor(values), tensor(vectors), known)
