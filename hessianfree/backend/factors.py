"""The part of the backend contract that preconditioners are built with.

A *stack* is a matrix that holds the diagonal blocks of a larger one below one another. All are as
wide as the stack but the last, which may be smaller.
"""

from abc import ABC, abstractmethod
from typing import Any


class FactorPrimitives(ABC):
    """Sampling positive semi-definite matrices."""

    @abstractmethod
    def random_signs(self, seed: int, out: Any) -> None:
        """Fill a matrix with ±1. A seed of 32 bits gives the same signs on every backend."""

    @abstractmethod
    def weigh_rows(self, a: Any, by: Any) -> None:
        """Multiply each row of `a` by the norm of that row of `by`."""

    @abstractmethod
    def outer_rows(self, a: Any, b: Any, count: int, out: Any) -> None:
        """``out[i]`` is the flattened sum of ``outer(a[r], b[r])`` over r = i, i + count, ..."""


class InversePrimitives(ABC):
    """Damping and inverting them."""

    @abstractmethod
    def balance(self, left: Any, right: Any, numbers: Any, out: Any) -> None:
        """Share a shift between two stacks, for ``left ⊗ right / (weight · trace(right))``.

        The float64 `numbers` are the weight, the shift, and the least shift of a factor as a share
        of its mean eigenvalue. `out` gets the numbers that `damp` takes, for `left` and then for
        `right`: they bring both to one size, and add the square root of the shift to each.
        Stacks that have vanished or overflowed are cleared.
        """

    @abstractmethod
    def damp(self, stack: Any, numbers: Any, margin: float, out: Any) -> None:
        """``out = numbers[0] * (stack + margin * its diagonal) + numbers[1] * I``."""

    @abstractmethod
    def inverse_root(self, matrix: Any, out: Any) -> None:
        """Invert the Cholesky factor, so that ``out.T @ out`` is the inverse. Spoils `matrix`.

        `out` must be zero above its diagonal. If rounding has made the matrix indefinite, the
        result is that of a positive one nearby.
        """
