"""The inverse of the damped G, from a Cholesky factor of its Gram matrix.

In residual space that is RRᵀ, and Woodbury's identity gives the inverse:
``s (RᵀR + s I)⁻¹ = I - Rᵀ (RRᵀ + s I)⁻¹ R``.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import partial

import numpy as np

from hessianfree.backend import Array, Backend, MatrixBackend, VectorBackend
from hessianfree.curvature.gram import Gram


def rounding_margin(dtype: np.dtype, roundings: int) -> float:
    """The share of its diagonal to add to a matrix, so that rounding leaves it positive."""
    return roundings * float(np.finfo(dtype).eps)


class DampedInverse(ABC):
    """A multiple of ``(G + shift I)⁻¹``. CG does not mind the scale."""

    #: Rounding in a sum and in its factor moves each entry by so many roundings of the diagonal.
    roundings = 8

    backend: VectorBackend
    #: RᵀR in weight space, and otherwise RRᵀ.
    matrix: Array
    in_weight_space: bool

    def damp(self, shift: float) -> float:
        """Factor the matrix with this shift, or with the least that it can take; return which."""
        if not self.in_weight_space:
            # The subtraction in `apply` loses everything below the rounding of the largest term.
            norm = math.sqrt(self.backend.inner(self.matrix, self.matrix))
            shift = max(shift, rounding_margin(self.backend.dtype, self.roundings) * norm)
        self._factor(shift)
        return shift

    def apply(self, v: Array, out: Array) -> None:
        """Multiply a vector."""
        if self.in_weight_space:
            self._solve(v, out)
            return
        residuals = self._times_root(v)
        self._solve(residuals, residuals)
        self.backend.combine(1, v, -1, self._times_transpose(residuals, out), out)

    @abstractmethod
    def _factor(self, shift: float) -> None:
        """If rounding has made the damped matrix indefinite, take a positive one nearby."""

    @abstractmethod
    def _solve(self, v: Array, out: Array) -> None:
        """``out = (matrix + shift I)⁻¹ v``."""

    @abstractmethod
    def _times_root(self, v: Array) -> Array:
        """``R v``."""

    @abstractmethod
    def _times_transpose(self, residuals: Array, spare: Array) -> Array:
        """``Rᵀ residuals``, which may be written to `spare`."""


class GramInverse(DampedInverse):
    """That of a `Gram`."""

    backend: Backend

    def __init__(self, gram: Gram) -> None:
        self.backend, self.matrix, self._gram = gram.backend, None, gram
        self._numbers = self.backend.vector(2, np.float64)

    def follow_gram(self) -> None:
        """Get ready for the matrix that has just been formed."""
        backend, gram, side = self.backend, self._gram, self._gram.side
        if gram.matrix is self.matrix:
            return
        self.matrix, self.in_weight_space = gram.matrix, gram.in_weight_space
        damped, self._inverse_root = gram.spares
        self._column, self._spare = (backend.vector(side).reshape(side, 1) for _ in range(2))
        margin = rounding_margin(backend.dtype, self.roundings)
        arguments = gram.matrix, self._numbers, margin, damped, self._inverse_root
        self._replay = backend.record(partial(invert_damped, backend, *arguments))

    def replay_key(self) -> Hashable:
        """What a CUDA graph of `apply` freezes."""
        if self.in_weight_space:
            return self._replay
        return self._replay, self._gram.root, tuple(self._gram.residuals)

    def _factor(self, shift: float) -> None:
        self.backend.upload(np.array([1, shift], float), self._numbers)
        self._replay()

    def _solve(self, v: Array, out: Array) -> None:
        self.backend.matmul(self._inverse_root, v.reshape(*self._spare.shape), self._spare)
        self.backend.matmul(self._inverse_root.T, self._spare, out.reshape(*self._spare.shape))

    def _times_root(self, v: Array) -> Array:
        self._gram.root.apply(v, self._gram.residuals, self._column)
        return self._column

    def _times_transpose(self, residuals: Array, spare: Array) -> Array:
        self._gram.root.apply_transpose(residuals, self._gram.residuals, spare)
        return spare


def diagonal_blocks(stack: Array) -> list[tuple[slice, Array]]:
    """The squares that lie below one another in a matrix, each with its rows."""
    size, side = stack.shape
    spans = (slice(start, min(start + side, size)) for start in range(0, size, side))
    return [(span, stack[span, : span.stop - span.start]) for span in spans]


def invert_damped(
    backend: MatrixBackend, stack: Array, numbers: Array, margin: float, damped: Array, out: Array
) -> None:
    """Damp as `Backend.damp` does; for each diagonal block, write X with XᵀX its inverse."""
    backend.damp(stack, numbers, margin, damped)
    for (_, block), (_, root) in zip(diagonal_blocks(damped), diagonal_blocks(out), strict=True):
        backend.inverse_root(block, root)
