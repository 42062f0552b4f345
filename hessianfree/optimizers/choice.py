"""Choosing a strategy and a preconditioner from the sizes of a problem."""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np

from hessianfree.backend import Backend
from hessianfree.objective import AnyObjective, Objective
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import preconditioners, tuning
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.preconditioners import Preconditioner, exact
from hessianfree.optimizers.strategies import LongSolves, NoisySteps, ShortSolves, Strategy

KINDS: dict[str, Callable[[Backend, int], Preconditioner[Objective]]] = {
    "diagonal": preconditioners.FisherDiagonal,
    "kronecker": preconditioners.Kronecker,
    "exact": preconditioners.Exact,
}


class Choice(NamedTuple):
    """How updates are solved for."""

    #: "diagonal", "kronecker", "exact", "whitening", "user" or None.
    preconditioner: str | None
    #: The most CG iterations.
    iterations: int
    #: The most examples that the curvature is measured on.
    curvature_batch: int

    @property
    def has_short_solves(self) -> bool:
        """Whether the preconditioner is so good that a few iterations are all that pay."""
        return self.preconditioner in ("kronecker", "exact")

    @property
    def is_whitened(self) -> bool:
        """Whether the steps follow whitened gradients, with no solve at all."""
        return self.preconditioner == "whitening"

    @property
    def inversion_period(self) -> int:
        """The most updates that one inversion of K-FAC's factors serves."""
        return tuning.CHOICE.inversion_period if self.iterations == 1 else 1


class Method(NamedTuple, Generic[AnyObjective]):
    """What carries out a choice. Both kinds of solve work with any preconditioner."""

    choice: Choice
    strategy: Callable[[ConjugateGradient, Any], Strategy]
    preconditioner: Callable[[AnyObjective], Preconditioner[AnyObjective] | None]
    #: While it stays the same, so do the two.
    key: Hashable = None


def method_for(
    options: Options, sizes: Sizes, dtype: np.dtype, updates: float
) -> Method[Objective]:
    """That for a net, after so many updates."""
    choice = _choose(options, sizes, dtype, updates)
    if choice.is_whitened:
        return Method(
            choice, partial(NoisySteps, blocks=sizes.blocks), lambda _: None, sizes.blocks
        )
    name, strategy = choice.preconditioner, ShortSolves if choice.has_short_solves else LongSolves
    build = partial(_preconditioner, name, options.operator)
    return Method(choice, strategy, build, (name, id(options.operator)))


def _preconditioner(
    name: str | None, operator: Any, objective: Objective
) -> Preconditioner[Objective] | None:
    shape = objective.backend, objective.weights.shape[0]
    if name == "user":
        return preconditioners.Supplied(*shape, operator)
    return KINDS[name](*shape) if name else None


def _choose(options: Options, sizes: Sizes, dtype: np.dtype, updates: float) -> Choice:
    """Settle whatever the user has left open."""
    name, iterations, tuned = options.preconditioner, options.iterations, tuning.CHOICE
    count = min(sizes.batch, options.curvature_batch or sizes.batch)
    if name == "auto" and not sizes.can.factor:
        name = None
    elif name == "auto" and count == sizes.batch and _suits_whitening(sizes, dtype):
        return Choice("whitening", 0, count)
    elif name == "auto":
        is_due = _suits_exact(sizes, count, dtype) and updates >= _lead_in(sizes, count)
        name = "exact" if is_due else "kronecker"

    if name == "exact":
        residuals = sizes.residuals * count
        exact.require_room(sizes.weights, max(residuals, sizes.weights * sizes.is_split), dtype)
        iterations = exact_iterations(dtype)
    elif name == "kronecker":
        iterations = _kronecker_iterations(sizes)
        sample, least_batch = tuned.recurrent_sample if sizes.remembers else tuned.sample
        may_sample = sizes.can.sample and not (options.curvature_batch or sizes.is_full_batch)
        if may_sample and count * sizes.worth >= least_batch:
            count = math.ceil(sample / sizes.worth)
    return Choice(name, min(iterations, options.iterations), count)


def exact_iterations(dtype: np.dtype) -> int:
    """How many CG iterations go with an exact factor."""
    return 1 if dtype == np.float64 else tuning.CHOICE.rounded_exact_iterations


def _kronecker_iterations(sizes: Sizes) -> int:
    tuned = tuning.CHOICE
    if sizes.remembers:
        return tuned.recurrent_iterations
    return tuned.full_batch_iterations if sizes.is_full_batch else tuned.minibatch_iterations


def _suits_whitening(sizes: Sizes, dtype: np.dtype) -> bool:
    is_noisy = sizes.examples >= tuning.CHOICE.least_batches * sizes.batch
    # It misses the dependence between steps. With images as targets, K-FAC does better.
    is_plain = not sizes.remembers and sizes.pixels == 1
    return is_noisy and is_plain and not _suits_exact(sizes, sizes.examples, dtype)


def _suits_exact(sizes: Sizes, count: int, dtype: np.dtype) -> bool:
    if sizes.drops or sizes.sharing > 1:  # it would fit one mask, or take a pass per pixel
        return False
    side, tuned = exact_side(sizes, count), tuning.CHOICE
    most_products = tuned.exact_products if dtype == np.float64 else tuned.rounded_exact_products
    is_rounded = side != sizes.weights and dtype != np.float64
    # An exact step fits its own examples as well as it can, so they must stand for all.
    is_enough = sizes.residuals * count * min(sizes.targets, 1) >= 4 * sizes.weights
    return (
        side <= (tuned.rounded_residual_side if is_rounded else tuned.exact_side)
        and (count == sizes.examples or is_enough)
        and factor_cost(sizes, count) <= most_products
    )


def _lead_in(sizes: Sizes, count: int) -> float:
    """How many updates of K-FAC come before exact ones."""
    tuned = tuning.CHOICE
    exact = factor_cost(sizes, count) + tuned.other_products
    ratio = exact / (_kronecker_iterations(sizes) + tuned.other_products)
    return tuned.lead_in * ratio if ratio > tuned.cheap_exact else 0


def exact_side(sizes: Sizes, count: int) -> int:
    """The rows of the Gram matrix of so many examples."""
    return sizes.weights if sizes.is_split else min(sizes.weights, sizes.residuals * count)


def factor_cost(sizes: Sizes, count: int) -> float:
    """That of forming and factoring the exact matrix, as `Gram` does, in products on the batch."""
    side, dense, tuned = exact_side(sizes, count), 0, tuning.CHOICE
    if side < sizes.weights and sizes.steps == 1:
        passes, dense = sizes.residuals / 2, 2 * sizes.units * side**2
    elif side < sizes.weights or sizes.residuals > 2 * side:
        passes = side
    else:  # summing a residual's row over the steps takes as long as its backward pass
        passes = sizes.residuals / (2 if sizes.steps == 1 else 1)
        dense = sizes.residuals * count * side**2
    per_step = tuned.value_cost * sizes.units * count + tuned.step_cost
    flops = sizes._replace(batch=count).product_flops
    product = flops + per_step * sizes.steps + tuned.product_cost
    return passes + tuned.factoring_cost * (dense + side**3) / product
