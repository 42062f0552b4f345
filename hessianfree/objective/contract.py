"""All that an optimizer knows of a problem."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from hessianfree.backend import Array, Backend, Precision


class Curvature(NamedTuple):
    """The undamped Gauss-Newton matrix, as an operator."""

    #: ``apply(v, out)`` writes the product. The same function serves while its arrays stay put.
    apply: Callable[[Array, Array], None]
    #: Whether `apply` calls nothing but primitives.
    recordable: bool = True


class Objective(Protocol):
    """The loss on one batch, near the current weights."""

    @property
    def backend(self) -> Backend:
        """The backend that all the vectors live on."""

    @property
    def weights(self) -> Array:
        """The current weights."""

    @property
    def product_flops(self) -> float:
        """About how much arithmetic one curvature product takes."""

    def value(self) -> float:
        """The loss at the current weights."""

    def value_at(self, weights: Array) -> float:
        """The loss at other weights; infinite if anything overflows."""

    def gradient(self) -> Array:
        """The gradient at the current weights, for reading only."""

    def curvature(self, precision: Precision) -> Curvature:
        """The curvature at the current weights."""
