"""All that an optimizer knows of a problem."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.taps import Tap
from hessianfree.objective.root import CurvatureRoot


class Curvature(NamedTuple):
    """The undamped Gauss-Newton matrix, as an operator."""

    #: ``apply(v, out)`` writes the product. The same function serves while its arrays stay put.
    apply: Callable[[Array, Array], None]
    #: Whether `apply` calls nothing but primitives.
    recordable: bool = True
    #: ``on_plane(u, v, out)`` writes the float64 uGu, uGv and vGv, for the price of one product.
    on_plane: Callable[[Array, Array, Array], None] | None = None


class Objective(Protocol):
    """The loss on one batch, near the current weights."""

    @property
    def backend(self) -> Backend:
        """The backend that all the vectors live on."""

    @property
    def weights(self) -> Array:
        """The current weights."""

    @property
    def count(self) -> int:
        """The number of examples."""

    def value(self) -> float:
        """The loss at the current weights."""

    def value_at(self, weights: Array) -> float:
        """The loss at other weights; infinite if anything overflows."""

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        """Put `value`, or `value_at`, in the float64 ``out[0]``, without waiting for it."""

    def gradient(self) -> Array:
        """The gradient at the current weights, for reading only."""

    def gradient_after_trial(self) -> Array | None:
        """The loss's slope at the weights last tried, pulled back through the current Jacobian.

        It takes the place of `gradient`'s result. None if the objective cannot split the two.
        """

    def sweep_slopes(self, visit: Callable[[list[Tap]], None]) -> None:
        """Visit the taps of the gradient's backward sweep, a window of steps at a time."""

    def curvature(self, precision: Precision) -> Curvature:
        """The curvature at the current weights."""

    def root(self, precision: Precision) -> CurvatureRoot:
        """The curvature as a product of factors, to build preconditioners from."""

    def part(self, count: int, seed: int) -> "Objective":
        """The objective on `count` of the examples, drawn at random; itself if it has no more."""

    def recording_key(self) -> Hashable | None:
        """What a recording of `write_value` and `gradient` freezes; None if there can be none."""
