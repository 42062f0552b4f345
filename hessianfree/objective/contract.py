"""All that an optimizer knows of a problem."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from hessianfree.backend import Array, Backend, Precision, VectorBackend
from hessianfree.nn.layer_io import LayerIO
from hessianfree.objective.derivatives import Derive
from hessianfree.objective.transform import Transform


class Curvature(NamedTuple):
    """The undamped Gauss-Newton matrix, as an operator."""

    #: ``apply(v, out)`` writes the product. The same function serves while its arrays stay put.
    apply: Callable[[Array, Array], None]
    #: Whether `apply` calls nothing but primitives.
    recordable: bool = True
    #: ``on_plane(u, v, out)`` writes the float64 uGu, uGv and vGv, for the price of one product.
    on_plane: Callable[[Array, Array, Array], None] | None = None
    #: Clears what a product that overflowed has left behind, which would spoil later ones.
    recover: Callable[[], None] | None = None


class Piece(NamedTuple):
    """Examples that are in memory together, for ``curvature/`` to build on.

    Their loss has been divided by the count of the whole batch.
    """

    #: Tells it from the batch's other pieces, in any process. The first's is all zeros.
    place: tuple[int, ...]
    #: Its share of the curvature, at some precision.
    curvature: Callable[[Precision], Curvature]
    #: Visits the layer IOs of the gradient's backward pass, a window of steps at a time.
    backward_gradient: Callable[[Callable[[list[LayerIO]], None]], None]
    #: Hands out the Jacobian by ``W``, and the loss's curvature.
    derive: Derive
    #: From the objective's weights to ``W``, if they are others.
    transform: Transform | None = None


class VectorObjective(Protocol):
    """The loss on one batch, near the current weights. It is all that a strategy needs."""

    @property
    def backend(self) -> VectorBackend:
        """The backend that all the vectors live on."""

    @property
    def weights(self) -> Array:
        """The current weights."""

    @property
    def count(self) -> int:
        """The number of examples, in all processes."""

    def value(self) -> float:
        """The loss at the current weights."""

    def value_at(self, weights: Array) -> float:
        """The loss at other weights; infinite if anything overflows."""

    def write_value(self, out: Array, weights: Array | None = None) -> None:
        """Put `value`, or `value_at`, in the float64 ``out[0]``, without waiting for it."""

    def gradient(self) -> Array:
        """The gradient at the current weights, for reading only."""

    def gradient_after_trial(self) -> Array | None:
        """The loss's gradient at the weights last tried, pulled back through the current Jacobian.

        It takes the place of `gradient`'s result. None if the objective cannot split the two.
        """

    def curvature(self, precision: Precision) -> Curvature:
        """The curvature at the current weights."""

    def replay_key(self) -> Hashable | None:
        """What a replay of `write_value` and `gradient` freezes; None if there can be none."""


class Objective(VectorObjective, Protocol):
    """That of a net, whose examples and layers can be looked into."""

    @property
    def backend(self) -> Backend:
        """One that has matrices too."""

    @property
    def is_split(self) -> bool:
        """Whether there may be more than one piece."""

    def pieces(self) -> Iterator[Piece]:
        """The parts of the batch that this process has. Each lasts until the next."""

    def all_reduce(self, array: Array) -> None:
        """Replace what this process has summed over its pieces with the sum over all processes."""

    def part(self, count: int, seed: int) -> "Objective":
        """The objective on `count` of the examples, drawn at random; itself if it has no more."""


AnyObjective = TypeVar("AnyObjective", bound=VectorObjective)
