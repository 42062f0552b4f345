"""Convolution on tensor cores, without storing the patches."""

import math
from typing import Any

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.backend.images import Stencil
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import BLOCK, NO_LIMIT, PACK, WARP, Grid, ceil_div

# As in cuda_src/image_convolve.cu.
NARROW_TILES, WIDE_TILES, ROW_GROUPS = 2, 4, 4

#: With more channels on both sides, cuBLAS's speed makes up for storing the patches.
MOST_CHANNELS = 64
# A filter's gradient is shared among this many warps per multiprocessor, of so many rows or more.
_WARPS_EACH, _LEAST_LENGTH = 16, 64


def stencil_arguments(stencil: Stencil) -> dict[str, int]:
    """The arguments from which a kernel makes its ``Stencil``."""
    pairs = stencil._asdict() | {"result": stencil.result}
    return {name: down << 32 | across for name, (down, across) in pairs.items()}


class ImplicitConvolution:
    """A `Convolution` whose kernels gather their operands from the image.

    What a product needs is allocated at its first use, which is never in a CUDA graph.
    """

    def __init__(
        self,
        backend: GpuRuntime,
        stencil: Stencil,
        image: Array,
        channels: int,
        precision: Precision,
    ) -> None:
        self._backend, self._stencil, self._image = backend, stencil, image
        count, depth = stencil.count_in(image), image.shape[1]
        # An image of very few channels is mostly padding, so its windows' cells across go there.
        self._across = None
        if depth < PACK and stencil.size[1] > 1:
            self._across, stencil = stencil.split()
            rows = math.prod(stencil.image) * count
            self._source = backend.matrix(rows, self._across.cells * depth, precision)
        else:
            self._source = backend.operand(image, precision)
        self._forward = _Gathering(backend, stencil, self._source, channels, transposed=False)
        self._backward: _Gathering | None = None

    @staticmethod
    def suits(stencil: Stencil, image: Array, channels: int) -> bool:
        """Whether it is the faster kind, and its 32-bit indices are enough."""
        fewer, more = sorted([image.shape[1], channels])
        pixels = math.prod(stencil.padded)
        widest = max(more, PACK * stencil.size[1]) + 64  # with any padding
        most_packs = pixels * max(stencil.count_in(image), stencil.cells) * widest // PACK
        return fewer <= MOST_CHANNELS and most_packs < 2**31

    def refresh(self) -> None:
        if self._across is not None:
            self._backend.unfold(
                self._across, self._image, range(self._across.image[0]), self._source
            )
        elif self._source is not self._image:
            self._backend.copy(self._image, self._source)

    def apply(self, filters: Array, out: Array, increment: bool = False) -> None:
        self._forward.multiply("convolve", self._source, filters, out, increment=increment)

    def rectify(
        self, filters: Array, bias: Array, most: float, out: Array, derivative: Array
    ) -> None:
        """`apply`, and then a ReLU as in ``activate``."""
        assert derivative is None or derivative.stride == out.stride
        further = {"bias": bias, "most": most, "derivative": derivative}
        self._forward.multiply("rectify", self._source, filters, out, **further)

    def gradient(self, cotangent: Array, out: Array) -> None:
        self._forward.correlate(self._source, cotangent, out)

    def transpose(self, cotangent: Array, filters: Array, increment: bool = False) -> None:
        self._backward = self._backward or _Gathering(
            self._backend, self._stencil, cotangent, self._image.shape[1], transposed=True
        )
        self._backward.multiply("convolve", cotangent, filters, self._image, increment=increment)


class _Gathering:
    """Products with the patches of images that are laid out like `x`, and have `channels` after."""

    def __init__(
        self, backend: GpuRuntime, stencil: Stencil, x: Array, channels: int, transposed: bool
    ) -> None:
        self._backend, self._cells, self._transposed = backend, stencil.cells, transposed
        before, after = map(math.prod, (stencil.image, stencil.result)[:: -1 if transposed else 1])
        self._count, packs = x.shape[0] // before, ceil_div(x.shape[1], PACK)
        chunks, tiles = ceil_div(stencil.cells * packs, 4), ceil_div(channels, 8)
        self._kind = "narrow" if tiles <= NARROW_TILES else "wide"
        self._channel_ways = ceil_div(tiles, WIDE_TILES)
        self._gradient_ways = ceil_div(stencil.cells * packs + 1, 8) * self._channel_ways
        self._arranged = backend.vector(chunks * tiles * WARP * PACK)
        self._partials: Array = None
        self._table = backend.vector(after * 4 * chunks, np.int32).reshape(after, 4 * chunks)
        backend.launch(
            "locate_packs",
            Grid.over_packs(self._table.shape, NO_LIMIT),
            **stencil_arguments(stencil),
            transposed=transposed,
            packs=packs,
            pixel_packs=self._count * x.stride // PACK,
            table=self._table,
        )

    def multiply(self, kernel: str, x: Array, filters: Array, out: Array, **further: Any) -> None:
        self._backend.launch(
            "arrange_filters",
            Grid.over_packs(self._arranged.shape, NO_LIMIT),
            filters=filters,
            cells=self._cells,
            transposed=self._transposed,
            out=self._arranged,
        )
        warps = ceil_div(out.shape[0], 8 * ROW_GROUPS) * self._channel_ways
        self._launch(kernel, warps, x=x, arranged=self._arranged, out=out, **further)

    def correlate(self, x: Array, cotangent: Array, out: Array) -> None:
        backend, rows, stride = self._backend, cotangent.shape[0], 4 * ROW_GROUPS
        wanted = max(_WARPS_EACH * backend.device.multiprocessors // self._gradient_ways, 1)
        length = max(stride * ceil_div(rows, stride * wanted), _LEAST_LENGTH)
        pieces = ceil_div(rows, length)
        if self._partials is None:
            self._partials = backend.matrix(pieces, out.size)
        arrays = {"x": x, "cotangent": cotangent, "partials": self._partials}
        self._launch(
            "correlate", pieces * self._gradient_ways, cells=self._cells, length=length, **arrays
        )
        backend.sum_cols(self._partials, out.reshape(out.size))

    def _launch(self, kernel: str, warps: int, **arguments: Any) -> None:
        grid = Grid((ceil_div(warps, BLOCK // WARP), 1), (BLOCK, 1, 1))
        self._backend.launch(
            f"{kernel}_{self._kind}", grid, table=self._table, count=self._count, **arguments
        )
