"""Choosing a preconditioner, and how to use it, from the sizes of a problem."""

import math
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Backend
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import preconditioners
from hessianfree.optimizers.preconditioners import exact
from hessianfree.optimizers.preconditioners.supplied import as_function

NAMES = "auto", "diagonal", "kronecker", "exact"

_EXACT_SIDE = 4096
_EXACT_PRODUCTS = 500
_SWEEP_FLOPS = 1e6
_FF_MINI, _FF_FULL, _RNN = 1, 5, 15
_PERIOD = 10
_CURVATURE_ROWS = 1000
_EXACT32 = 4


class Choice(NamedTuple):
    """How the updates of an epoch are solved for."""

    #: One of `NAMES` but "auto"; "user" for a user's operator; or None.
    preconditioner: str | None
    #: The most CG iterations.
    iterations: int
    #: The examples that curvature products use.
    curvature_batch: int

    @property
    def steps_in_plane(self) -> bool:
        """Whether the preconditioner is so good that a few iterations are all that pay."""
        return self.preconditioner in ("kronecker", "exact")


def check_preconditioner(value: Any) -> None:
    """Refuse what is no value of the argument ``preconditioner``."""
    if isinstance(value, str):
        if value not in NAMES:
            raise ValueError(
                f"preconditioner must be None, {', '.join(map(repr, NAMES))} or an operator, "
                f"not {value!r}"
            )
    elif value is not None:
        as_function(value)


def choose(
    wanted: Any, most_iterations: int, curvature_batch: int | None, sizes: Sizes, dtype: np.dtype
) -> Choice:
    """Settle whatever the user has left open."""
    check_preconditioner(wanted)
    name = wanted if wanted is None or isinstance(wanted, str) else "user"
    curved = sizes._replace(batch=min(sizes.batch, curvature_batch or sizes.batch))
    if name == "auto":
        name = None if sizes.foreign else "exact" if _suits_exact(curved) else "kronecker"
    iterations, count = most_iterations, curved.batch
    if name == "exact":
        exact.require_room(curved, dtype)
        iterations = 1 if dtype == np.float64 else _EXACT32
    elif name == "kronecker":
        iterations = _RNN if sizes.remembers else _FF_FULL if sizes.is_full_batch else _FF_MINI
        if curvature_batch is None and sizes.remembers and not sizes.is_full_batch:
            count = min(count, _CURVATURE_ROWS)
    return Choice(name, min(iterations, most_iterations), count)


def build(
    choice: Choice, wanted: Any, backend: Backend, size: int
) -> preconditioners.Preconditioner | None:
    """The preconditioner that was chosen."""
    match choice.preconditioner:
        case "diagonal":
            return preconditioners.Diagonal(backend, size)
        case "kronecker":
            return preconditioners.Kronecker(backend, size, 1)
        case "exact":
            return preconditioners.Exact(backend, size)
        case "user":
            return preconditioners.Supplied(backend, size, wanted)
    return None


def inversion_period(choice: Choice) -> int:
    return math.ceil(_PERIOD / choice.iterations)


def _suits_exact(sizes: Sizes) -> bool:
    residuals = sizes.residuals * sizes.batch
    side = min(sizes.weights, residuals)
    # An exact step fits its own batch as well as it can, so that must stand for all the data.
    if side > _EXACT_SIDE or not (sizes.is_full_batch or residuals >= 4 * sizes.weights):
        return False
    product = sizes.product_flops + _SWEEP_FLOPS * sizes.steps
    if residuals >= sizes.weights:
        forming = sizes.residuals * product / 2 + residuals * side**2
    elif sizes.steps == 1:
        forming = sizes.residuals * product / 2 + 2 * sizes.units * side**2
    else:
        forming = residuals * product
    return forming + side**3 <= _EXACT_PRODUCTS * product
