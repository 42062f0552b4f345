"""The Gauss-Newton matrix as users get it. Importing this loads SciPy."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import LinearOperator

from hessianfree.curvature.spectrum import Spectrum
from hessianfree.objective import Objective
from hessianfree.support import validation


class GaussNewtonOperator(LinearOperator):
    """``G + damping I`` for NumPy vectors, where G is zero at the weights that are not `free`.

    ``multiply(v, damping)`` is the product for all the weights, and `lend` lends G's objective.
    """

    def __init__(
        self,
        multiply: Callable[[np.ndarray, float], np.ndarray],
        lend: Callable[[], AbstractContextManager[Objective]],
        free: np.ndarray,
        damping: float,
        dtype: DTypeLike,
    ) -> None:
        super().__init__(dtype, (free.size, free.size))
        self._multiply, self._lend, self._free, self._damping = multiply, lend, free, damping

    def spectrum(self, most_weights: int) -> Spectrum | None:
        """That of the undamped G, exactly; None if the rows need chunks and G has more weights."""
        with self._lend() as objective:
            if objective.is_split and self._free.size > most_weights:
                return None
            free = objective.backend.to_device(self._free.astype(self.dtype))
            return Spectrum.exact(objective, None if self._free.all() else free)

    def _matvec(self, v: np.ndarray) -> np.ndarray:
        free, damping = self._free, self._damping
        v = validation.flat_vector("v", np.ravel(v), free.size, self.dtype)
        return np.where(free, self._multiply(np.where(free, v, 0), damping), damping * v)

    def _adjoint(self) -> Self:
        return self
