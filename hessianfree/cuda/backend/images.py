"""The launches of the primitives for images."""

from collections.abc import Sequence
from typing import Any

from hessianfree.backend import Activation, Array, Precision
from hessianfree.backend.convolution import Convolution, TiledConvolution
from hessianfree.backend.images import Response, Stencil
from hessianfree.cuda.backend.convolution import ImplicitConvolution, stencil_arguments
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.array import with_padding
from hessianfree.cuda.driver.kernels import BLOCK, PACK, Grid, ceil_div

# As in cuda_src/image_stencil.cuh.
EXAMPLES_EACH = 4


class GpuImages(GpuRuntime):
    """Grids and launches."""

    def convolution(
        self, stencil: Stencil, image: Array, channels: int, precision: Precision
    ) -> Convolution:
        if precision is Precision.FULL or not ImplicitConvolution.suits(stencil, image, channels):
            return TiledConvolution(self, stencil, image, channels, precision)
        return ImplicitConvolution(self, stencil, image, channels, precision)

    def convolve_and_activate(
        self, source: Any, filters: Array, f: Activation, bias: Array, out: Array, derivative: Array
    ) -> None:
        if isinstance(source, ImplicitConvolution) and f.name == "RELU" and not f.source:
            source.rectify(filters, bias, f.constants[0], out, derivative)
        else:
            super().convolve_and_activate(source, filters, f, bias, out, derivative)

    def flatten(self, image: Array, out: Array) -> None:
        self._pointwise("flatten", out, image=image, out=out)

    def unflatten(self, flat: Array, out: Array, increment: bool = False) -> None:
        self._pointwise("unflatten", out, flat=flat, indices=None, out=out, increment=increment)

    def take_images(self, flat: Array, indices: Array, out: Array) -> None:
        self._pointwise("unflatten", out, flat=flat, indices=indices, out=out, increment=False)

    def unfold(self, stencil: Stencil, x: Array, lines: range, out: Array) -> None:
        kernel = "unfold" if x.dtype == out.dtype else "unfold_converted"
        first = lines.start * stencil.result[1]
        self._slide(kernel, stencil, stencil.count_in(x), first=first, x=x, out=out)

    def sample_patches(self, stencil: Stencil, x: Array, step: int, out: Array) -> None:
        where = stencil_arguments(stencil) | {"count": stencil.count_in(x), "step": step}
        self._pointwise("sample_patches", out, **where, x=x, out=out)

    def fold(
        self, stencil: Stencil, patches: Array, lines: range, out: Array, increment: bool
    ) -> None:
        count, width = stencil.count_in(out), stencil.image[1]
        reached = stencil.without_padding(stencil.lines_under(lines))
        written = reached if increment else range(stencil.image[0])
        self._slide(
            "fold",
            stencil,
            count,
            first=lines.start * stencil.result[1],
            patches=patches,
            first_pixel=written.start * width,
            out=out[written.start * width * count : written.stop * width * count],
            increment=increment,
        )

    def max_pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        self._slide("max_pool", stencil, stencil.count_in(x), x=x, choices=choices, out=out)

    def pool(self, stencil: Stencil, x: Array, choices: Array, out: Array) -> None:
        x, choices, out = with_padding(x, choices, out)
        self._slide("pool", stencil, stencil.count_in(x), x=x, choices=choices, out=out)

    def unpool(
        self, stencil: Stencil, x: Array, choices: Array, out: Array, increment: bool
    ) -> None:
        count, (x, choices, out) = stencil.count_in(out), with_padding(x, choices, out)
        self._slide("unpool", stencil, count, x=x, choices=choices, out=out, increment=increment)

    def normalize(
        self, response: Response, x: Array, derivatives: Sequence[Array] | None, out: Array
    ) -> None:
        (before, after), (gains, pulls) = response.band, derivatives or (None, None)
        self._pointwise(
            "normalize",
            out,
            before=before,
            after=after,
            weight=response.alpha / response.n,
            exponent=response.beta,
            floor=response.k,
            x=x,
            gains=gains,
            pulls=pulls,
            out=out,
        )

    def band_product(
        self,
        band: tuple[int, ...],
        diagonal: Array,
        left: Array,
        right: Array,
        v: Array,
        out: Array,
        increment: bool = False,
    ) -> None:
        matrix = {
            "before": band[0],
            "after": band[1],
            "diagonal": diagonal,
            "left": left,
            "right": right,
        }
        self._pointwise("band_product", out, **matrix, v=v, out=out, increment=increment)

    def dropout_mask(self, p: float, key: int, draw: Array, indices: Array, out: Array) -> None:
        self._pointwise("dropout_mask", out, p=p, key=key, draw=draw, indices=indices, out=out)

    def _slide(
        self, kernel: str, stencil: Stencil, count: int, out: Array, **arguments: Any
    ) -> None:
        """Launch a kernel that uses ``for_each_place`` on `out`."""
        places = out.shape[0] // count * ceil_div(count, EXAMPLES_EACH)
        if blocks := ceil_div(places * ceil_div(out.shape[1], PACK), BLOCK):
            grid = Grid((blocks, 1), (BLOCK, 1, 1))
            self.launch(
                kernel, grid, **stencil_arguments(stencil), count=count, out=out, **arguments
            )
