"""The optional primitives for a chain of dense layers, which ``nn/chain.py`` describes."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from hessianfree.backend.vectors import Array, Precision


class ChainLink(NamedTuple):
    """A layer of a chain. Its matrices all come from `Backend.matrix`."""

    #: Of its weights in a flat vector: a matrix by rows, then a bias.
    start: int
    #: The output of the layer before.
    source: Array
    #: Of its nonlinearity; None stands for ones.
    derivative: Array | None
    signal: Array


class Workspace(Protocol):
    """What a chain needs of an ``nn.scratch.Scratch``."""

    precision: Precision

    def matrix(self, rows: int, cols: int, precision: Precision | None = None) -> Array: ...

    def derived(
        self, key: Hashable, make: Callable[[], tuple[Array, Callable[[], None] | None]]
    ) -> Array: ...

    def load_before_jvp(self, load: Callable[[Array], None]) -> None: ...


class Chain(Protocol):
    """The passes between the signal below a chain, if there is one, and that of its last layer."""

    def jvp(self) -> None:
        """Write the last layer's tangent, for the vector that has been loaded."""

    def vjp(self, out: Array | None, increment: bool) -> None:
        """Write the cotangent below, or add to it, and the layers' part of `out`.

        Without `out`, each layer's signal gets the cotangent of its logits.
        """

    def round_trip(self, v: Array, curvature: Array, out: Array) -> None:
        """Load `v`; then `jvp`, a multiplication by `curvature`, and `vjp`."""


class ChainPrimitives:
    """Their oracle is the passes of the layers, one by one."""

    #: The most layers in a chain.
    longest_chain = 0

    def can_chain(self, source: tuple[int, int], units: int, precision: Precision) -> bool:
        """Whether a dense layer, whose source has this shape, is better off in a chain."""
        return False

    def chain(
        self, links: Sequence[ChainLink], weights: Array, below: Array | None, workspace: Workspace
    ) -> Chain:
        """Prepare the passes of layers whose weights follow one another."""
        raise NotImplementedError
