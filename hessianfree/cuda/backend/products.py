"""Matrix products on the GPU: which kernel takes which."""

from hessianfree.backend import Array, Precision
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver import blas
from hessianfree.cuda.driver.kernels import BLOCK, NO_LIMIT, PACK, Grid, ceil_div

# As in cuda_src/thin_products.cu.
ROW_LANES, IN_FLIGHT = 8, 4
# With fewer rows than this, a long row would leave most of the device idle.
_THIN_ROWS = 1024


class GpuProducts(GpuRuntime):
    """cuBLAS, unless there is none or the product is very thin."""

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        increment: bool = False,
        precision: Precision = Precision.FULL,
    ) -> None:
        cublas, is_empty = self.device.cublas, 0 in (*a.shape, *b.shape)
        if cublas is None or is_empty or not all(map(blas.can_describe, (a, b, out))):
            self.shared_dot(a, b, out, increment)
        elif precision is not Precision.FULL and _is_thin(a, b, out):
            self._thin_product(a, b, out, increment)
        else:
            cublas.use(self.stream.raw, self.stream.blas_workspace)
            cublas.gemm(a, b, out, increment, precision)

    def shared_dot(self, a: Array, b: Array, out: Array, increment: bool = False) -> None:
        """`matmul` with our own tiled kernel."""
        self.launch(
            "shared_dot",
            Grid.over_tiles(out.shape, side=128 if out.dtype.itemsize == 4 else 64, width=16),
            a=a.T if a.transposed else a,
            b=b.T if b.transposed else b,
            out=out,
            transpose_a=a.transposed,
            transpose_b=b.transposed,
            increment=increment,
        )

    def _thin_product(self, a: Array, b: Array, out: Array, increment: bool) -> None:
        if out.shape[1] <= PACK:
            kernel, rows = "few_columns", BLOCK // ROW_LANES
            grid = Grid((ceil_div(out.shape[0], rows * IN_FLIGHT), 1), (ROW_LANES, rows, 1))
        else:
            kernel, grid = "few_terms", Grid.over_packs(out.shape, NO_LIMIT, 2 * IN_FLIGHT)
        self.launch(kernel, grid, a=a, b_t=b.T, out=out, increment=increment)


def _is_thin(a: Array, b: Array, out: Array) -> bool:
    if min(b.shape) > PACK or a.shape[0] < _THIN_ROWS or a.transposed or not b.transposed:
        return False
    return out.dtype == a.dtype and all(x.has_whole_packs for x in (a, b.T, out))
