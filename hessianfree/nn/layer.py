"""The contract between a model and its layers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.nn.layer_io import LayerIO
from hessianfree.nn.parameters import Block, Form
from hessianfree.nn.scratch import Scratch, Signal
from hessianfree.nn.shapes import Shape
from hessianfree.nn.state import State
from hessianfree.nonlinearities import Linear, Nonlinearity, as_nonlinearity
from hessianfree.nonlinearities.base import is_plain
from hessianfree.support import validation


class Fit(NamedTuple):
    """What a layer makes of its sources: its output, and its blocks of weights."""

    shape: Shape
    #: For each source. The order is that in ``W``.
    links: Sequence[Sequence[Form]]
    #: Of its connection to itself, one step later.
    loops: Sequence[Form] = ()


class Link(NamedTuple):
    """A connection into a layer."""

    blocks: Sequence[Block]
    source: Array  # the output of the layer that it comes from
    shape: Shape  # of that
    signal: Signal | None  # that layer's tangent; None if the weights cannot change it
    matrix: Array = None  # of the first block, ready for the forward pass

    @property
    def block(self) -> Block:
        """The first block, and usually the only one."""
        return self.blocks[0]


class Wiring(NamedTuple):
    """A layer's place in a model."""

    weights: Array
    links: Sequence[Link]
    loops: Sequence[Block]  # of its connection to itself, one step later
    precision: Precision  # of the forward pass's products with other layers
    layer: int

    @property
    def loop(self) -> Block | None:
        """The first of `loops`, and usually the only one."""
        return self.loops[0] if self.loops else None


class Signals(NamedTuple):
    """Where a layer's own tangent goes and its cotangent comes from. None where nothing reads."""

    logits: Signal | None
    output: Signal | None


class Passes(Protocol):
    """The two derivative passes of one layer, at the point where it was linearized."""

    def jvp(self, v: Array) -> None:
        """Compute the layer's tangent from its sources' and from the weights' tangent `v`."""

    def vjp(self, out: Array | None) -> None:
        """Pass the layer's cotangent on to its sources, and to its blocks of `out` if given."""

    def layer_ios(self) -> list[LayerIO]:
        """The layer's weights as affine maps. Leaving some out makes preconditioners slower."""


class Layer(ABC):
    """A kind of layer. It holds configuration only, so one object can serve many nets.

    Parameters
    ----------
    size : int
        The number of units.
    activation : str or Nonlinearity
    """

    #: Whether the layer has weights from its own previous output.
    recurs = False
    #: Whether a step's output depends on later steps.
    looks_ahead = False
    #: Whether it takes images as they are. Otherwise it gets them flattened.
    takes_images = False
    #: Whether its jvp and vjp need more than the layers' outputs and nonlinearities' derivatives.
    keeps_work = False
    #: Whether it carries more than its output from step to step, in ``state.work.memory``.
    keeps_memory = False
    #: About how many values its forward pass holds for each that it gives.
    bulk = 1
    #: Whether it is random in training.
    drops = False
    #: Whether its first channels are those of its one source, in the same units.
    keeps_units = False
    #: For the library's layers, the attributes that are the constructor's arguments too.
    _arguments: tuple[str, ...] = ("size", "activation")

    def __init__(self, size: int, activation: Nonlinearity | str = "linear") -> None:
        self.size: Any = validation.whole_number("the size of a layer", size, 1)
        self.activation = as_nonlinearity(activation)

    @property
    def remembers(self) -> bool:
        """Whether a step's output depends on earlier steps."""
        return self.recurs or self.activation.stateful

    def with_activation(self, activation: Nonlinearity | str) -> Self:
        """A copy of the layer with another nonlinearity."""
        changed = copy.copy(self)
        changed.activation = as_nonlinearity(activation)
        return changed

    def arguments(self) -> dict[str, Any]:
        """The keywords that build one of the library's layers again."""
        return {name: getattr(self, name) for name in self._arguments}

    def fit(self, sources: Sequence[Shape]) -> Fit:
        """Plan for these sources, or raise a `ValueError` whose words follow the layer's name."""
        loops = [Form(self.size, self.size)] if self.recurs else []
        return Fit(Shape(self.size), [[Form(each.width, self.size)] for each in sources], loops)

    def require_no_activation(self) -> None:
        """In `fit`, refuse one from ``net.layers`` if the constructor, and so a file, has none."""
        if not is_plain(self.activation, Linear):
            raise ValueError(f"has no nonlinearity to choose, and cannot take {self.activation!r}")

    def channels_read(self, source: Shape, block: Block) -> np.ndarray | None:
        """The channel of `source` that each row of a block's matrix multiplies; None if unknown.

        Channels beyond the source's are the layer's own.
        """
        return None

    def adjust_initial(  # noqa: B027
        self, weights: np.ndarray, links: Sequence[Sequence[Block]], loops: Sequence[Block]
    ) -> None:
        """Change the initial weights of its blocks, which were drawn like a dense layer's."""

    def prepare(self, scratch: Scratch, wiring: Wiring, state: State) -> None:  # noqa: B027
        """Put in ``state.work`` whatever else `forward` needs. Each pass refreshes `scratch`."""

    @abstractmethod
    def forward(self, backend: Backend, wiring: Wiring, state: State, steps: range) -> None:
        """Fill some consecutive steps of `state`, whose earlier ones are filled."""

    @abstractmethod
    def linearize(self, scratch: Scratch, wiring: Wiring, state: State, signals: Signals) -> Passes:
        """Allocate the derivative passes, for whatever the weights and `state` will hold."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.size}, {self.activation!r})"
