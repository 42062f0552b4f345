"""Choosing a preconditioner, and how to use it, from the sizes of a problem."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import preconditioners
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.preconditioners import exact
from hessianfree.optimizers.preconditioners.supplied import as_function
from hessianfree.optimizers.recipes import LongSolves, Recipe, ShortSolves
from hessianfree.support import validation

NAMES = "auto", "diagonal", "kronecker", "exact"

_EXACT_SIDE = 4096
_EXACT_PRODUCTS = 500
_SWEEP_FLOPS = 1e6
_FF_MINI, _FF_FULL, _RNN = 1, 5, 15
_PERIOD = 10
_CURVATURE_ROWS = 1000
_FF_ROWS = 2500
_EXACT32 = 4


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
        iterations = validation.whole_number("CG_iter", iterations, 1)
        return cls(preconditioner, iterations, curvature_batch)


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


def choose(wishes: Wishes, sizes: Sizes, dtype: np.dtype) -> Choice:
    """Settle whatever the user has left open."""
    name, iterations = wishes.name, wishes.iterations
    count = min(sizes.batch, wishes.curvature_batch or sizes.batch)
    if name == "auto":
        name = None if sizes.foreign else "exact" if _suits_exact(sizes, count) else "kronecker"
    if name == "exact":
        exact.require_room(sizes.weights, sizes.residuals * count, dtype)
        iterations = 1 if dtype == np.float64 else _EXACT32
    elif name == "kronecker":
        iterations = _RNN if sizes.remembers else _FF_FULL if sizes.is_full_batch else _FF_MINI
        enough = _CURVATURE_ROWS if sizes.remembers else _FF_ROWS
        pays = count >= (2 if sizes.remembers else 3) * enough
        if wishes.curvature_batch is None and pays and not sizes.is_full_batch and not sizes.foreign:
            count = enough
    return Choice(name, min(iterations, wishes.iterations), count)


def recipe_for(
    choice: Choice, operator: Any, solver: ConjugateGradient, last: Recipe | None
) -> Recipe:
    """The recipe that carries out a choice: `last`, with all that it has learnt, if that does."""
    kind = _KINDS.get(choice.preconditioner)
    arguments = solver.backend, solver.size, *([operator] if choice.preconditioner == "user" else [])
    if last is None or last.solver is not solver or type(last.preconditioner) is not (kind or type(None)) or choice.preconditioner == "user" and last.preconditioner.operator is not operator:
        recipe = ShortSolves if choice.has_short_solves else LongSolves
        last = recipe(solver, kind and kind(*arguments))
    if isinstance(last.preconditioner, preconditioners.Kronecker):
        last.preconditioner.period = _PERIOD if choice.iterations == 1 else 1
    return last


_KINDS = {"diagonal": preconditioners.Diagonal, "kronecker": preconditioners.Kronecker, "exact": preconditioners.Exact, "user": preconditioners.Supplied}


def _suits_exact(sizes: Sizes, count: int) -> bool:
    residuals = sizes.residuals * count
    side = min(sizes.weights, residuals)
    # An exact step fits its own examples as well as it can, so they must stand for all.
    if side > _EXACT_SIDE or not (count == sizes.examples or residuals >= 4 * sizes.weights):
        return False
    product = sizes._replace(batch=count).product_flops + _SWEEP_FLOPS * sizes.steps
    if residuals >= sizes.weights:
        forming = sizes.residuals * product / 2 + residuals * side**2
    elif sizes.steps == 1:
        forming = sizes.residuals * product / 2 + 2 * sizes.units * side**2
    else:
        forming = residuals * product
    return forming + side**3 <= _EXACT_PRODUCTS * product
