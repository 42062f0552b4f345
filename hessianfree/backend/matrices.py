"""The part of the backend contract that whitening and K-FAC's inverses are written in."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from hessianfree.backend.factors import InversePrimitives
from hessianfree.backend.vectors import Array, Precision, VectorBackend
from hessianfree.backend.whitening import WhiteningPrimitives


class MatrixBackend(VectorBackend, InversePrimitives, WhiteningPrimitives):
    """Vectors and matrices, with no knowledge of layers. ``contract.py`` gives the rules."""

    @abstractmethod
    def matrix(self, rows: int, cols: int, precision: Precision = Precision.FULL) -> Array:
        """Allocate a matrix of zeros, laid out for products at `precision`."""

    @abstractmethod
    def to_device(self, values: np.ndarray) -> Array:
        """Return an array for reading only, which may share the memory of `values`."""

    def record_in_background(self, work: Callable[[], None]) -> Callable[[], None]:
        """Like `record`, but later work overlaps with a replay until `await_background`."""
        return work

    def await_background(self) -> None:
        """Make the work that follows wait for what runs in the background."""

    @abstractmethod
    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        increment: bool = False,
        precision: Precision = Precision.FULL,
    ) -> None:
        """``out = a @ b``, or ``+=``. `out` is neither input."""
