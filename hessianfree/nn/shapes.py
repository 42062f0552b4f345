"""The shape of a layer's output, and how it lies in a matrix.

An image has a row for each pixel and example, and a column for each channel. The rows of one pixel
are consecutive, like those of one step of a sequence. So nonlinearities and losses need not know of
images, and a softmax is over the channels.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend.images import MOST_PIXELS, Stencil


class Shape(NamedTuple):
    """What a layer gives for one example and step."""

    #: The units, or an image's channels.
    width: int
    #: The height and width of an image; empty for plain units.
    image: tuple[int, ...] = ()

    @property
    def pixels(self) -> int:
        """The rows per example and step."""
        return math.prod(self.image)

    @property
    def units(self) -> int:
        """The number of values."""
        return self.width * self.pixels

    @property
    def axes(self) -> tuple[int, ...]:
        """The shape as users see it."""
        return self.width, *self.image

    @property
    def channels_when_flat(self) -> np.ndarray:
        """The channel of each value, as a layer of plain units takes them."""
        return np.repeat(np.arange(self.width), self.pixels)

    def __str__(self) -> str:
        return "x".join(map(str, self.axes))


def slid(stencil: Stencil, source: Shape) -> tuple[int, int]:
    """The size of the image that a window makes of a layer's source."""
    if not source.image:
        raise ValueError(
            f"needs an image, and its source has {source} plain units. An FFNet gets images from "
            "nn.Input(channels, height, width)"
        )
    if misfit := stencil.misfit():
        raise ValueError(f"does not fit its source of {source}: {misfit}")
    if math.prod(stencil.padded) > MOST_PIXELS:
        raise ValueError(f"would have over {MOST_PIXELS:,} pixels in its padded source of {source}")
    return stencil.result


def shown(size: tuple[int, int] | None = None, **options: tuple[Any, Any]) -> str:
    """For a ``repr``: a pair as it would be typed, or the options that differ from a default."""
    if size is not None:
        return str(size[0] if size[0] == size[1] else size)
    changed = ((name, a) for name, (a, b) in options.items() if a not in (b, (b, b)))
    return "".join(f", {name}={shown(value)}" for name, value in changed)
