"""Choosing a preconditioner, and how to use it, from the sizes of a problem."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.backend import Backend
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import preconditioners
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.preconditioners import Preconditioner, exact
from hessianfree.optimizers.preconditioners.supplied import as_function
from hessianfree.optimizers.recipes import LongSolves, Recipe, ShortSolves
from hessianfree.support import validation

NAMES = "auto", "diagonal", "kronecker", "exact"

# "auto" takes the exact factor if it has at most this many rows and costs at most so many products.
# In float32, rounding ends a fit before the Kronecker factors have fallen far behind.
_EXACT_SIDE = 4096
_EXACT_PRODUCTS = {np.dtype(np.float32): 60, np.dtype(np.float64): 300}
# Residual space loses more to rounding, so float32 takes it only where it is tiny.
_ROUNDED_RESIDUAL_SIDE = 256
# Times, in operations of a large matrix product. A curvature product takes the first three beside
# its own: for each value of a layer, for each step, and once. The last is one of a factoring.
_VALUE_COST, _STEP_COST, _PRODUCT_COST, _FACTORING_COST = 200, 2e5, 4e6, 1.8
# An update takes about so many products beside those of its solve.
_OTHER_PRODUCTS = 7
# Far from a minimum, an exact step gains no more than one of K-FAC. So if it costs more than this
# many of those, "auto" first makes as many as would pay for so many exact ones.
_CHEAP_EXACT, _LEAD_IN = 2, 15
# These make up for rounding in a float32 factor.
_ROUNDED_EXACT_ITERATIONS = 4

# With Kronecker factors: fresh rows are worth more than a better solve for the old ones, except in
# a recurrence, whose dependence between steps the factors miss.
_MINIBATCH_ITERATIONS, _FULL_BATCH_ITERATIONS, _RECURRENT_ITERATIONS = 1, 5, 15
# So many examples measure the curvature well enough, in a batch that has at least so many.
_SAMPLE, _RECURRENT_SAMPLE = (2500, 7500), (1000, 2000)
# Updates of one iteration are so quick that an inversion serves this many.
_INVERSION_PERIOD = 20

KINDS: dict[str, Callable[[Backend, int], Preconditioner]] = {
    "diagonal": preconditioners.FisherDiagonal,
    "kronecker": preconditioners.Kronecker,
    "exact": preconditioners.Exact,
}


class Wishes(NamedTuple):
    """What a user has asked for."""

    #: One of `NAMES`; "user" for a user's operator; or None.
    name: str | None
    iterations: int
    curvature_batch: int | None

    @classmethod
    def of(cls, preconditioner: Any, iterations: Any, curvature_batch: Any) -> Self:
        """Check the arguments of `HessianFree`."""
        if isinstance(preconditioner, str):
            if preconditioner not in NAMES:
                raise ValueError(
                    f"preconditioner must be None, {', '.join(map(repr, NAMES))} or an operator, "
                    f"not {preconditioner!r}"
                )
        elif preconditioner is not None:
            as_function(preconditioner)
            preconditioner = "user"
        if curvature_batch is not None:
            curvature_batch = validation.whole_number("curvature_batch", curvature_batch, 1)
        return cls(
            preconditioner, validation.whole_number("CG_iter", iterations, 1), curvature_batch
        )


class Choice(NamedTuple):
    """How updates are solved for."""

    #: "diagonal", "kronecker", "exact", "user" or None.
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
    def inversion_period(self) -> int:
        """The most updates that one inversion of K-FAC's factors serves."""
        return _INVERSION_PERIOD if self.iterations == 1 else 1


def choose(wishes: Wishes, sizes: Sizes, dtype: np.dtype, updates: float = math.inf) -> Choice:
    """Settle whatever the user has left open, after so many updates; by default, in the end."""
    name, iterations = wishes.name, wishes.iterations
    count = min(sizes.batch, wishes.curvature_batch or sizes.batch)
    if name == "auto" and sizes.foreign:
        name = None  # our factors may not be those of the user's curvature
    elif name == "auto":
        is_due = _suits_exact(sizes, count, dtype) and updates >= _lead_in(sizes, count)
        name = "exact" if is_due else "kronecker"

    if name == "exact":
        residuals = sizes.residuals * count
        exact.require_room(sizes.weights, max(residuals, sizes.weights * sizes.is_split), dtype)
        iterations = exact_iterations(dtype)
    elif name == "kronecker":
        iterations = _kronecker_iterations(sizes)
        sample, least_batch = _RECURRENT_SAMPLE if sizes.remembers else _SAMPLE
        may_sample = not (wishes.curvature_batch or sizes.is_full_batch or sizes.foreign)
        if may_sample and count * sizes.worth >= least_batch:
            count = math.ceil(sample / sizes.worth)
    return Choice(name, min(iterations, wishes.iterations), count)


def exact_iterations(dtype: np.dtype) -> int:
    """How many CG iterations go with an exact factor."""
    return 1 if dtype == np.float64 else _ROUNDED_EXACT_ITERATIONS


def recipe_for(
    choice: Choice, setting: Any, solver: ConjugateGradient, last: Recipe | None
) -> Recipe:
    """The recipe that carries out a choice: `last`, with all that it has learnt, if that does.

    `setting` is the optimizer's ``preconditioner``.
    """
    name, recipe = choice.preconditioner, last
    if (
        recipe is None
        or recipe.solver is not solver
        or not _is(recipe.preconditioner, name, setting)
    ):
        shape = solver.backend, solver.size
        if name is None:
            recipe = LongSolves(solver, None)
        elif name == "user":
            recipe = LongSolves(solver, preconditioners.Supplied(*shape, setting))
        else:
            kind = ShortSolves if choice.has_short_solves else LongSolves
            recipe = kind(solver, KINDS[name](*shape))
    return recipe


def _is(preconditioner: Preconditioner | None, name: str | None, setting: Any) -> bool:
    if isinstance(preconditioner, preconditioners.Supplied):
        return preconditioner.operator is setting
    return name is None if preconditioner is None else type(preconditioner) is KINDS.get(name or "")


def _kronecker_iterations(sizes: Sizes) -> int:
    if sizes.remembers:
        return _RECURRENT_ITERATIONS
    return _FULL_BATCH_ITERATIONS if sizes.is_full_batch else _MINIBATCH_ITERATIONS


def _suits_exact(sizes: Sizes, count: int, dtype: np.dtype) -> bool:
    if sizes.drops or sizes.sharing > 1:  # it would fit one mask, or take a sweep per pixel
        return False
    side = _exact_side(sizes, count)
    is_rounded = side != sizes.weights and dtype != np.float64
    # An exact step fits its own examples as well as it can, so they must stand for all.
    is_enough = sizes.residuals * count * min(sizes.targets, 1) >= 4 * sizes.weights
    return (
        side <= (_ROUNDED_RESIDUAL_SIDE if is_rounded else _EXACT_SIDE)
        and (count == sizes.examples or is_enough)
        and _factor_cost(sizes, count) <= _EXACT_PRODUCTS[dtype]
    )


def _lead_in(sizes: Sizes, count: int) -> float:
    """How many updates of K-FAC come before exact ones."""
    exact = _factor_cost(sizes, count) + _OTHER_PRODUCTS
    ratio = exact / (_kronecker_iterations(sizes) + _OTHER_PRODUCTS)
    return _LEAD_IN * ratio if ratio > _CHEAP_EXACT else 0


def _exact_side(sizes: Sizes, count: int) -> int:
    return sizes.weights if sizes.is_split else min(sizes.weights, sizes.residuals * count)


def _factor_cost(sizes: Sizes, count: int) -> float:
    """That of forming and factoring the exact matrix, as `Gram` does, in products on the batch."""
    side, dense = _exact_side(sizes, count), 0
    if side < sizes.weights and sizes.steps == 1:
        passes, dense = sizes.residuals / 2, 2 * sizes.units * side**2
    elif side < sizes.weights or sizes.residuals > 2 * side:
        passes = side
    else:  # summing a residual's row over the steps takes as long as its backward pass
        passes = sizes.residuals / (2 if sizes.steps == 1 else 1)
        dense = sizes.residuals * count * side**2
    per_step = _VALUE_COST * sizes.units * count + _STEP_COST
    product = sizes._replace(batch=count).product_flops + per_step * sizes.steps + _PRODUCT_COST
    return passes + _FACTORING_COST * (dense + side**3) / product
