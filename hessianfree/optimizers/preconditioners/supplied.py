"""A user's own preconditioner."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.backend import Array, VectorBackend
from hessianfree.objective import Objective
from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.support import validation


class Supplied(Preconditioner[Objective]):
    """An operator that works in NumPy, on the host."""

    def __init__(self, backend: VectorBackend, size: int, operator: Any) -> None:
        super().__init__(backend, size)
        shape = tuple(getattr(operator, "shape", (size, size)))
        if shape != (size, size):
            raise ValueError(
                f"preconditioner must have shape ({size}, {size}), a row for each weight, "
                f"not {shape}"
            )
        self.operator = operator
        self._multiply = as_function(operator)

    def fit(self, point: Point[Objective], shift: float) -> None:
        pass

    def apply(self, residual: Array, out: Array) -> None:
        backend, name = self.backend, "the result of the preconditioner"
        given = backend.download(residual)
        result = validation.flat_vector(
            name, self._multiply(given.copy()), self.size, backend.dtype
        )
        wide = given.astype(float)
        if 0 < wide @ wide < np.inf and not 0 < wide @ result < np.inf:
            warnings.warn(
                "the preconditioner must be positive definite and finite, and is not, so CG stops",
                RuntimeWarning,
                stacklevel=2,
            )
        backend.upload(result, out)

    def replay_key(self) -> None:
        return None


def as_function(operator: Any) -> Callable[[np.ndarray], Any]:
    """The product of a `LinearOperator`, a function or a matrix with a vector."""
    if hasattr(operator, "matvec"):
        return operator.matvec
    if callable(operator) and not isinstance(operator, type):
        return operator
    if len(getattr(operator, "shape", ())) == 2:
        return lambda vector: np.ravel(operator @ vector)
    raise TypeError(
        'preconditioner must be None, "auto", "diagonal", "kronecker", "exact", or a function, '
        f"LinearOperator or matrix that approximates the inverse, not {operator!r}"
    )
