"""Fully connected layers: plain, recurrent, and the input layer, which nothing feeds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.nn.affine import AffinePasses, affine
from hessianfree.nn.directions import Directed
from hessianfree.nn.layer import Fit, Wiring
from hessianfree.nn.parameters import Block
from hessianfree.nn.scratch import Scratch
from hessianfree.nn.shapes import Shape
from hessianfree.nn.staged import DrivePasses, Staged
from hessianfree.nn.state import State
from hessianfree.nonlinearities import Nonlinearity
from hessianfree.support import validation


class Dense(Staged):
    """A fully connected layer, ``activation(x @ W + b)``.

    It takes an image as one row, by channel, then row, then column. In an autoencoder, its targets
    may stay images.

    Parameters
    ----------
    size : int
        The number of units.
    activation : str or Nonlinearity
        Linear unless told otherwise. A name may be in any letter case.
    """

    def channels_read(self, source: Shape, block: Block) -> np.ndarray:
        return source.channels_when_flat

    def drive(self, backend: Backend, wiring: Wiring, state: State, rows: slice) -> Array | None:
        return affine(backend, wiring, state, rows)

    def linearize_drive(self, scratch: Scratch, wiring: Wiring, state: State) -> DrivePasses:
        return AffinePasses(scratch, wiring, state)


class Recurrent(Directed, Dense):
    """A layer that also takes its own previous output: ``activation(x @ W + b + h @ U)``.

    At step 0 a second bias takes the place of ``h @ U``.

    Parameters
    ----------
    size : int
        The number of units in each direction.
    activation : str or Nonlinearity
    bidirectional : bool
        Whether as many units again run from each sequence's end to its start. The nonlinearity
        must then be pointwise, and have no state.
    skip_input : bool
        Whether `x`, which must have `size` units, takes the place of ``x @ W``.
    """

    def __init__(
        self,
        size: int,
        activation: Nonlinearity | str = "tanh",
        bidirectional: bool = False,
        skip_input: bool = False,
    ) -> None:
        super().__init__(size, activation, bidirectional, skip_input)

    forward_one_way = Dense.forward
    linearize_one_way = Dense.linearize


class Input(Dense):
    """The first layer of every net: ``Input(features)`` or ``Input(channels, height, width)``.

    Parameters
    ----------
    size : int
        The number of features, or of channels.
    *more : int
        The height and the width.
    activation : str or Nonlinearity
        Applied to the inputs. It may also follow the sizes without its name.
    """

    image: tuple[int, ...] = ()

    def __init__(self, size: Any, *more: Any, activation: Any = "linear") -> None:
        axes = [*size, *more] if isinstance(size, tuple | list) else [size, *more]
        if more and activation == "linear" and isinstance(more[-1], Nonlinearity | str | type):
            activation = axes.pop()
        if len(axes) not in (1, 3):
            raise ValueError(
                f"Input takes (features) or (channels, height, width), not {tuple(axes)}"
            )
        size, *image = axes
        super().__init__(size, activation)
        self.image = tuple(validation.whole_number("the side of an image", n, 1) for n in image)

    def fit(self, sources: Sequence[Shape]) -> Fit:
        return Fit(Shape(self.size, self.image), [])

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | ({"size": [self.size, *self.image]} if self.image else {})

    def __repr__(self) -> str:
        return f"Input({', '.join(map(repr, [self.size, *self.image, self.activation]))})"
