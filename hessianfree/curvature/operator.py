"""The Gauss-Newton matrix as users get it. Importing this loads SciPy."""

from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import LinearOperator

from hessianfree.support import validation


class GaussNewtonOperator(LinearOperator):
    """``G + damping I`` for NumPy vectors, where G is zero at the weights that are not `free`.

    ``multiply(v, damping)`` is the product for all the weights.
    """

    def __init__(
        self,
        multiply: Callable[[np.ndarray, float], np.ndarray],
        free: np.ndarray,
        damping: float,
        dtype: DTypeLike,
    ) -> None:
        super().__init__(dtype, (free.size, free.size))
        self._multiply, self._free, self._damping = multiply, free, damping

    def _matvec(self, v: np.ndarray) -> np.ndarray:
        free, damping = self._free, self._damping
        v = validation.flat_vector("v", np.ravel(v), free.size, self.dtype)
        return np.where(free, self._multiply(np.where(free, v, 0), damping), damping * v)

    def _adjoint(self) -> Self:
        return self
