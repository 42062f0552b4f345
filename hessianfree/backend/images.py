"""The part of the backend contract for convolution, pooling, normalisation and dropout.

An image is a matrix with a column per channel, whose rows go by line, then pixel, then example.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from hessianfree.support import validation

#: The kernels count pixels, and the settings of windows, in 32 bits.
MOST_PIXELS = 2**31 - 1


class Stencil(NamedTuple):
    """A window that slides over an image. Each field is a pair (down, across)."""

    image: tuple[int, ...]
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)

    @property
    def cells(self) -> int:
        """The pixels that a window reads."""
        return self.size[0] * self.size[1]

    @property
    def span(self) -> tuple[int, int]:
        """The pixels from a window's first cell to its last."""
        down, across = ((self.size[axis] - 1) * self.dilation[axis] + 1 for axis in range(2))
        return down, across

    @property
    def padded(self) -> tuple[int, int]:
        """The size of the image with its padding."""
        return self.image[0] + 2 * self.padding[0], self.image[1] + 2 * self.padding[1]

    @property
    def result(self) -> tuple[int, int]:
        """The number of windows."""
        down, across = ((self.padded[i] - self.span[i]) // self.stride[i] + 1 for i in range(2))
        return down, across

    def misfit(self) -> str | None:
        """Why there is no window, if there is none."""
        if min(self.result) > 0:
            return None
        return "the window spans {}x{} pixels, and the padded image has {}x{}".format(
            *self.span, *self.padded
        )

    def count_in(self, image: Any) -> int:
        """The number of examples in a matrix that holds the image."""
        return image.shape[0] // (self.image[0] * self.image[1])

    def split(self) -> tuple["Stencil", "Stencil"]:
        """Two windows, across and then down, which unfold in turn to the same patches."""
        settings = self.size, self.stride, self.padding, self.dilation
        neutral = list(zip(settings, (1, 1, 0, 1), strict=True))
        across = Stencil(self.image, *((same, pair[1]) for pair, same in neutral))
        return across, Stencil(across.result, *((pair[0], same) for pair, same in neutral))

    def lines_under(self, lines: range) -> range:
        """The lines of the image that some lines of windows reach over, padding included."""
        top = lines.start * self.stride[0] - self.padding[0]
        return range(top, top + (len(lines) - 1) * self.stride[0] + self.span[0])

    def without_padding(self, lines: range) -> range:
        """Those of some lines that the image has."""
        start, stop = (min(max(line, 0), self.image[0]) for line in (lines.start, lines.stop))
        return range(start, stop)


def _pair(name: str, value: Any, minimum: int) -> tuple[int, int]:
    """Return a number for each axis of an image, from one for both or a pair."""
    if not hasattr(value, "__len__") or isinstance(value, str) or getattr(value, "ndim", 1) == 0:
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be a number, or a pair (down, across), not {value!r}")
    down, across = (_length(name, each, minimum) for each in value)
    return down, across


def _length(name: str, value: Any, minimum: int) -> int:
    if validation.whole_number(name, value, minimum) > MOST_PIXELS:
        raise ValueError(f"{name} must be at most {MOST_PIXELS:,}, not {value!r}")
    return int(value)


def sliding(size: Any, stride: Any, padding: Any, dilation: Any = 1) -> tuple[tuple[int, int], ...]:
    """Check a user's settings of a `Stencil`."""
    return (
        _pair("the size of a filter or window", size, 1),
        _pair("stride", stride, 1),
        _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
    )


def pooling_window(size: Any, stride: Any, padding: Any) -> tuple[tuple[int, int], ...]:
    """The same for pooling, whose windows must each have a pixel, and by default just touch."""
    settings = sliding(size, size if stride is None else stride, padding)[:3]
    if any(edge >= side for side, _, edge in zip(*settings, strict=True)):
        raise ValueError(f"padding must be less than the window's size, {size!r}, not {padding!r}")
    return settings


class Response(NamedTuple):
    """The constants of local response normalisation."""

    n: int
    alpha: float
    beta: float
    k: float

    @classmethod
    def checked(cls, n: Any, alpha: Any, beta: Any, k: Any) -> Self:
        """Check a user's."""
        return cls(
            _length("n", n, 1),
            validation.non_negative("alpha", alpha),
            validation.non_negative("beta", beta),
            validation.positive("k", k),
        )

    @property
    def band(self) -> tuple[int, int]:
        """How many channels a sum takes before its own, and after."""
        return (self.n - 1) // 2, self.n // 2


def checked_probability(p: Any) -> float:
    """Check a user's probability of dropping a value."""
    if not 0 <= validation.number("the probability of Dropout", p) < 1:
        raise ValueError(f"the probability of Dropout must be at least 0 and below 1, not {p!r}")
    return float(p)


def mask_key(*numbers: int) -> int:
    """A key for `dropout_mask`."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0] >> 1)


class ImagePrimitives(ABC):
    """Moving values between pixels and between channels."""

    @abstractmethod
    def convolution(self, stencil: Stencil, image: Any, channels: int, precision: Any) -> Any:
        """Allocate a `Convolution` of `image`, to so many channels."""

    @abstractmethod
    def flatten(self, image: Any, out: Any) -> None:
        """Give each example one row, by channel and then pixel."""

    @abstractmethod
    def unflatten(self, flat: Any, out: Any, increment: bool = False) -> None:
        """The inverse of `flatten`."""

    @abstractmethod
    def take_images(self, flat: Any, indices: Any, out: Any) -> None:
        """`unflatten` some of the rows."""

    @abstractmethod
    def unfold(self, stencil: Stencil, x: Any, lines: range, out: Any) -> None:
        """Give each window on some lines a row, its patch, by cell and then channel."""

    @abstractmethod
    def sample_patches(self, stencil: Stencil, x: Any, step: int, out: Any) -> None:
        """Every `step`-th of the rows that `unfold` would give for all lines."""

    @abstractmethod
    def fold(self, stencil: Stencil, patches: Any, lines: range, out: Any, increment: bool) -> None:
        """The transpose of `unfold`: write the whole image `out`, or add to it."""

    @abstractmethod
    def max_pool(self, stencil: Stencil, x: Any, choices: Any, out: Any) -> None:
        """Take each window's largest value. Unless `choices` is None, it gets the winning cells."""

    @abstractmethod
    def pool(self, stencil: Stencil, x: Any, choices: Any, out: Any) -> None:
        """Take each window's value at its chosen cell; or, without `choices`, its mean."""

    @abstractmethod
    def unpool(self, stencil: Stencil, x: Any, choices: Any, out: Any, increment: bool) -> None:
        """The transpose of `pool`."""

    @abstractmethod
    def normalize(
        self, response: Response, x: Any, derivatives: Sequence[Any] | None, out: Any
    ) -> None:
        """Normalise each row. `out` is not `x`.

        `derivatives` get the `diagonal` and the `left` of the Jacobian's `band_product`, whose
        `right` is `x`.
        """

    @abstractmethod
    def band_product(
        self,
        band: tuple[int, ...],
        diagonal: Any,
        left: Any,
        right: Any,
        v: Any,
        out: Any,
        increment: bool = False,
    ) -> None:
        """``out = diagonal * v + left * (the sum of right * v over a band of columns)``, or ``+=``.

        `band` says how many columns it takes before its own, and after. `out` is not `v`.
        """

    @abstractmethod
    def dropout_mask(self, p: float, key: int, draw: Any, indices: Any, out: Any) -> None:
        """Fill `out` with 0, with probability `p`, or ``1 / (1 - p)``.

        An entry is a hash of `key`, ``draw[0]``, its example's entry in `indices` and its place in
        that example. So it is the same on every backend, and in every batch that has the example.
        """
