"""Checking the optimizer's parameter groups, and settling what they leave open."""

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hessianfree.objective.sizes import Capabilities, Sizes
from hessianfree.optimizers.choice import Choice, exact_iterations
from hessianfree.optimizers.preconditioners import exact
from hessianfree.pytorch.backend import NUMPY_TYPES
from hessianfree.pytorch.linearization import STORED_VALUES, Linearization
from hessianfree.pytorch.problem import Problem
from hessianfree.support import validation

_NAMES = "auto", "exact", "diagonal", None
# Each row of the exact matrix takes a pass, so this many cost about as much as one long solve.
# More pay only in a precise fit, which float64 or bare residuals are taken to ask for.
_EXACT_SIDE, _PRECISE_EXACT_SIDE = 512, 2048
# The size of the data set that changing batches are taken to come from.
_MANY = 2**62


class Settings(NamedTuple):
    """What every parameter group holds."""

    CG_iter: int
    damping: float
    preconditioner: str | None
    CG_tol: float

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]]) -> Self:
        """The settings as they are now, checked."""
        first, *others = (cls(*(group[key] for key in cls._fields)).checked() for group in groups)
        for other in others:
            for name, one, another in zip(cls._fields, first, other, strict=True):
                if one != another:
                    raise ValueError(
                        f"one step moves all parameter groups, so they must have the same {name}, "
                        f"not {one!r} and {another!r}"
                    )
        return first

    def checked(self) -> Self:
        """The same settings as plain Python values, or an error that names the bad one."""
        if not isinstance(self.preconditioner, str | None) or self.preconditioner not in _NAMES:
            raise ValueError(
                'preconditioner must be "auto", "exact", "diagonal" or None, '
                f"not {self.preconditioner!r}"
            )
        return self._replace(
            CG_iter=validation.whole_number("CG_iter", self.CG_iter, 1),
            damping=validation.non_negative("damping", self.damping),
            CG_tol=validation.non_negative("CG_tol", self.CG_tol),
        )


def require_known_keys(group: dict[str, Any]) -> None:
    """Refuse another optimizer's numbers, such as "lr", which would do nothing. Labels may stay."""
    for key, value in group.items():
        if key not in Settings._fields and isinstance(value, Number):
            raise ValueError(
                f"HessianFree has no setting {key!r}, only {', '.join(Settings._fields)}"
            )


def trainable(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    """The parameters that are not frozen, each once."""
    found = list(dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad))
    if len(devices := {str(p.device) for p in found}) > 1:
        raise ValueError(
            f"the parameters must all be on one device, not on {' and '.join(sorted(devices))}"
        )
    for parameter in found:
        if parameter.dtype not in NUMPY_TYPES:
            raise TypeError(f"the parameters must be float32 or float64, not {parameter.dtype}")
    return found


def sizes_of(problem: Problem, linear: Linearization, last_loss: float | None) -> Sizes:
    """A loss that is not the one that the last step left shows that the batch has changed."""
    loss, tolerance = problem.start.loss.item(), torch.finfo(problem.start.loss.dtype).eps ** 0.5
    is_same = last_loss is None or math.isclose(loss, last_loss, rel_tol=tolerance)
    return Sizes(
        weights=linear.size,
        units=0,
        examples=problem.count if is_same else _MANY,
        batch=problem.count,
        steps=1,
        residuals=math.ceil(linear.residuals / problem.count),
        remembers=False,
        can=Capabilities.none(),
        has_kinks=problem.has_kinks,
    )


def choose(settings: Settings, sizes: Sizes, linear: Linearization) -> Choice:
    """The preconditioner, and how many iterations go with it."""
    name, iterations = settings.preconditioner, settings.CG_iter
    if name == "auto":
        name = "exact" if _suits_exact(linear, sizes.is_full_batch) else "diagonal"
    if name == "exact":
        exact.require_room(linear.size, linear.residuals, np.dtype(np.float64), "batch")
        iterations = exact_iterations(NUMPY_TYPES[linear.dtype])
    return Choice(name, min(iterations, settings.CG_iter), sizes.batch)


def _suits_exact(linear: Linearization, is_full_batch: bool) -> bool:
    is_precise = linear.dtype == torch.float64 or linear.is_sum_of_squares
    largest = _PRECISE_EXACT_SIDE if is_precise else _EXACT_SIDE
    if linear.size <= linear.residuals:
        return linear.size <= largest
    # With fewer residuals than weights an exact step fits them all, so they must be all there are.
    is_small = linear.residuals <= largest and linear.residuals * linear.size <= STORED_VALUES
    return is_small and is_full_batch
