"""msdnet's ``GPUImageData``, on the kernels of ``nn.MixedScaleDense``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Array
from hessianfree.backend.mixed_scale import CELLS, Footprint
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver.kernels import ceil_div
from hessianfree.support import validation
from hessianfree.support.fair_lock import gpu_lock


def get1dgridsize(n: int, threads: int = 1024) -> tuple[int, int]:
    """The launch that gives each of `n` elements a thread.

    Parameters
    ----------
    n : int
    threads : int
        Per block.

    Returns
    -------
    blocks, threads : int
    """
    threads = validation.whole_number("threads", threads, 1)
    return ceil_div(validation.whole_number("the size", n, 0), threads), threads


def get2dgridsize(
    shape: Sequence[int], threads: Sequence[int] = (8, 8)
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The launch that gives each element of a matrix a thread.

    Parameters
    ----------
    shape, threads : (int, int)

    Returns
    -------
    blocks, threads : (int, int)
    """
    if np.shape(shape) != (2,) or np.shape(threads) != (2,):
        raise ValueError(f"shape and threads must be pairs, not {shape!r} and {threads!r}")
    down, across = map(get1dgridsize, shape, threads)
    return (down[0], across[0]), (down[1], across[1])


class GPUImageData:
    """A stack of float32 channels on the GPU, at first zero, and the steps of a mixed-scale net.

    Arguments and results are arrays on the host. Channels are indexed and sliced as in a list.

    Parameters
    ----------
    shape : (int, int, int)
        The channels, the height and the width.
    dilations : sequence of int
        Of each layer of the net. All must be less than the height and the width.
    n_in : int
        The channels of the net's input.
    """

    @gpu_lock
    def __init__(self, shape: Sequence[int], dilations: Sequence[int], n_in: int) -> None:
        if np.shape(shape) != (3,):
            raise ValueError(f"shape must be (channels, height, width), not {shape!r}")
        self.shape = tuple(validation.whole_number("a size in shape", n, 1) for n in shape)
        self.dilations = [self._footprint(each).dilation for each in np.ravel(dilations).tolist()]
        self.n_in = validation.whole_number("n_in", n_in, 1)
        self._on_device = backend = GpuBackend(np.float32)
        pixels = self.shape[1] * self.shape[2]
        self._planes = backend.matrix(self.shape[0], pixels)
        self._mixes, self._spare = backend.matrix(CELLS, pixels), backend.matrix(1, pixels)
        self._forward_filters: dict[int, Array] = {}
        self._backward_filters: dict[int, Array] = {}

    # Contents

    @gpu_lock
    def setimages(self, ims: ArrayLike) -> None:
        """Overwrite the first channels with a stack of images, or the first with one image."""
        images = np.asarray(ims, np.float32)
        images = images[None] if images.ndim == 2 else images
        if images.shape[1:] != self.shape[1:] or len(images) > self.shape[0]:
            raise ValueError(f"ims of shape {np.shape(ims)} do not fit a stack of {self.shape}")
        planes = self._planes[: len(images)]
        self._backend.upload(images.reshape(planes.shape), planes)

    @gpu_lock
    def setscalars(self, values: ArrayLike, start: int = 0) -> None:
        """Make channel ``start + j`` the constant ``values[j]``."""
        first, numbers = self._index("start", start), np.ravel(values).tolist()
        if first + len(numbers) > self.shape[0]:
            raise ValueError(
                f"{len(numbers)} values from channel {start} on do not fit a stack of {self.shape}"
            )
        for index, value in enumerate(numbers, first):
            self.fill(value, index, index + 1)

    @gpu_lock
    def fill(self, value: float, start: int | None = None, end: int | None = None) -> None:
        """Set a range of channels, by default all, to one value."""
        self._backend.fill(self._planes[start:end], _scalar(value))

    @gpu_lock
    def get(self, start: int | None = None, end: int | None = None) -> np.ndarray:
        """Return a copy of a range of channels, by default all."""
        planes = self._planes[start:end]
        values = self._backend.download(planes) if planes.size else np.empty(0, np.float32)
        return values.reshape(-1, *self.shape[1:])

    copy = get

    # Pointwise

    @gpu_lock
    def add(self, value: float, i: int) -> None:
        """Add a number to channel `i`."""
        channel = self._channel("i", i)
        self._backend.fill(self._spare, _scalar(value))
        self._backend.combine(1, channel, 1, self._spare, channel)

    @gpu_lock
    def mult(self, value: float, i: int) -> None:
        """Multiply channel `i` by a number."""
        channel = self._channel("i", i)
        self._backend.fill(self._spare, _scalar(value))
        self._backend.multiply(channel, self._spare, channel)

    @gpu_lock
    def relu(self, i: int) -> None:
        """Zero channel `i` where it is negative."""
        self.relu2(i, self, i)

    @gpu_lock
    def relu2(self, i: int, other: "GPUImageData", j: int) -> None:
        """Zero channel `i` where channel `j` of `other` is 0 or less."""
        by = self._alike("other", other)._channel("j", j)
        self._backend.clear_unless_positive(by, self._channel("i", i))

    @gpu_lock
    def softmax(self) -> None:
        """Apply softmax across the channels of each pixel."""
        backend = self._backend
        by_pixel = backend.matrix(*self._planes.T.shape)
        backend.copy(self._planes.T, by_pixel)
        backend.softmax(by_pixel, by_pixel)
        backend.copy(by_pixel.T, self._planes)

    @gpu_lock
    def combine_all_all(self, other: "GPUImageData", w: ArrayLike) -> None:
        """Add ``w[l, k]`` times channel k of `other` to channel l, for all k and l."""
        backend, planes = self._backend, self._alike("other", other)._planes
        weights, wanted = np.asarray(w, np.float32), (self.shape[0], other.shape[0])
        if weights.shape != wanted:
            raise ValueError(f"w must have shape {wanted}, not {weights.shape}")
        if other is self:
            planes = backend.matrix(*planes.shape)
            backend.copy(self._planes, planes)
        backend.matmul(backend.to_device(weights), planes, self._planes, increment=True)

    # Correlations

    @gpu_lock
    def prepare_forw_conv(self, filters: Sequence[ArrayLike] | Mapping[int, ArrayLike]) -> None:
        """Keep for each layer its filters, of shape (earlier channels, 3, 3)."""
        self._forward_filters = self._uploaded(filters, turns=0)

    @gpu_lock
    def forw_conv(self, i: int, out: int, dilations: Any = None) -> None:
        """Add layer `i`'s correlations of all channels before `out` to channel `out`.

        `dilations` is the layer's own, or those of all layers; by default the stack's.
        """
        backend, out = self._backend, self._index("out", out)
        filters = _prepared(self._forward_filters, i, out, "prepare_forw_conv")
        footprint, channel = self._footprint_of(i, dilations), self._channel("out", out)
        backend.matmul(filters.T, self._planes[:out], self._mixes)
        backend.collect(footprint, self._mixes, filters[:0], self._planes[:0], self._spare)
        backend.combine(1, channel, 1, self._spare, channel)

    @gpu_lock
    def prepare_back_conv(self, filters: Sequence[ArrayLike] | Mapping[int, ArrayLike]) -> None:
        """Keep for each channel its later readers' filters, (readers, 3, 3), turned by 180°."""
        self._backward_filters = self._uploaded(filters, turns=2)

    @gpu_lock
    def back_conv(self, out: int, dilations: Any = None) -> None:
        """Add to channel `out` what all later ones send back, where channel j is layer j's delta.

        It is the exact transpose of `forw_conv`, at the edges too.
        """
        out = self._index("out", out)
        later = range(out + 1, self.shape[0])
        if not later:
            return
        filters = _prepared(self._backward_filters, out, len(later), "prepare_back_conv")
        footprints = [self._footprint_of(layer, dilations) for layer in later]
        for row, (layer, footprint) in enumerate(zip(later, footprints, strict=True)):
            self._spread(layer, footprint, filters[row : row + 1], self._planes[out : out + 1])

    # Sums

    def prepare_gradient(self) -> None:
        """Do nothing: `filtergradientfull` needs no tables."""

    @gpu_lock
    def filtergradientfull(self, ims: "GPUImageData") -> np.ndarray:
        """With layer j's delta in channel j, return the gradient of all filters that read `ims`.

        It is flat, by layer, source channel, row and column.
        """
        backend, planes = self._backend, self._alike("ims", ims)._planes
        reads = range(self.n_in, self.n_in + self.shape[0])
        if ims.shape[0] < reads[-1]:
            raise ValueError(f"ims must have at least {reads[-1]} channels, not {ims.shape[0]}")
        gradient, top = backend.matrix(sum(reads), CELLS), 0
        for layer, count in enumerate(reads):
            self._spread(layer, self._footprint_of(layer, None), gradient[:0], planes[:0])
            backend.matmul(planes[:count], self._mixes.T, gradient[top : top + count])
            top += count
        return backend.download(gradient).ravel()

    @gpu_lock
    def weightgradientall(self, delta: "GPUImageData") -> np.ndarray:
        """Return the inner product of each channel of `delta`, a row, with each of these."""
        return self._products_with(self._alike("delta", delta)._planes)

    @gpu_lock
    def sumall(self) -> np.ndarray:
        """Return the sum of each channel."""
        self._backend.fill(self._spare, 1)
        return self._products_with(self._spare)[0]

    @property
    def _backend(self) -> GpuBackend:
        self._on_device.enter()
        return self._on_device

    def _products_with(self, planes: Array) -> np.ndarray:
        products = self._backend.matrix(planes.shape[0], self.shape[0])
        self._backend.matmul(planes, self._planes.T, products)
        return self._backend.download(products)

    def _spread(self, layer: int, footprint: Footprint, filters: Array, planes: Array) -> None:
        delta = self._planes[layer : layer + 1]
        self._backend.spread(footprint, delta, self._mixes, filters, planes, gate=None)

    def _uploaded(self, filters: Any, turns: int) -> dict[int, Array]:
        uploaded = {}
        for key, given in filters.items() if isinstance(filters, Mapping) else enumerate(filters):
            values = np.asarray(given, np.float32)
            if values.shape[1:] != (3, 3):
                raise ValueError(
                    f"filters[{key}] must have shape (channels, 3, 3), not {values.shape}"
                )
            if values.size:
                turned = np.rot90(values, turns, (1, 2))
                uploaded[key] = self._backend.to_device(turned.reshape(-1, CELLS))
        return uploaded

    def _footprint_of(self, layer: int, dilations: Any) -> Footprint:
        dilations = self.dilations if dilations is None else np.asarray(dilations).tolist()
        if not isinstance(dilations, list):
            return self._footprint(dilations)
        if layer >= len(dilations):
            raise ValueError(f"layer {layer} has no dilation in {dilations}")
        return self._footprint(dilations[layer])

    def _footprint(self, dilation: Any) -> Footprint:
        _, height, width = self.shape
        if (dilation := validation.whole_number("a dilation", dilation, 1)) >= min(height, width):
            raise ValueError(
                f"a dilation of {dilation} must be less than both sides of {height}x{width} images"
            )
        return Footprint(height, width, dilation)

    def _index(self, name: str, index: int) -> int:
        count = self.shape[0]
        if isinstance(index, int | np.integer) and not -count <= index < count:
            raise IndexError(f"{name} must be one of the {count} channels, not {index}")
        return validation.whole_number(name, index, -count) % count

    def _channel(self, name: str, index: int) -> Array:
        return self._planes[self._index(name, index) :][:1]

    def _alike(self, name: str, other: Any) -> "GPUImageData":
        if not isinstance(other, GPUImageData):
            raise TypeError(f"{name} must be a GPUImageData, not {type(other).__name__}")
        if other.shape[1:] != self.shape[1:]:
            raise ValueError(
                f"{name} must have images of shape {self.shape[1:]}, not {other.shape[1:]}"
            )
        self._on_device.device.require_on_card(name, other._planes.pointer)
        return other


def _scalar(value: Any) -> float:
    if np.size(value) != 1:
        raise ValueError(f"value must be one number, not an array of shape {np.shape(value)}")
    return float(np.ravel(value)[0])


def _prepared(filters: dict[int, Array], key: int, count: int, method: str) -> Array:
    if key not in filters:
        raise ValueError(f"{method} has been given no filters[{key}]")
    if filters[key].shape[0] != count:
        raise ValueError(
            f"filters[{key}] of {method} must be for {count} channels, not {filters[key].shape[0]}"
        )
    return filters[key]
