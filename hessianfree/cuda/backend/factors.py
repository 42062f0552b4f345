"""The launches of the primitives that preconditioners are built with."""

from hessianfree.backend import Array
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import ONE_BLOCK, PACK, WARP, Grid, ceil_div

# As in cuda_src/factors.cu.
ROOT_SIDE = 64


class GpuFactors(GpuRuntime):
    """Factors without cuSOLVER: they go into graphs, and need nothing but `matmul`."""

    def power(self, x: Array, shift: float, exponent: float, out: Array) -> None:
        self._pointwise("power", out, x=x, shift=shift, exponent=exponent, out=out)

    def random_signs(self, seed: int, out: Array) -> None:
        self._pointwise("random_signs", out, seed=seed, out=out)

    def weigh_rows(self, a: Array, by: Array) -> None:
        warp_wide = Grid.over_whole_rows((a.shape[0], PACK * WARP), self.device.resident_blocks)
        self.launch("weigh_rows", warp_wide, a=a, by=by)

    def outer_rows(self, a: Array, b: Array, count: int, out: Array) -> None:
        self._pointwise("outer_rows", out, a=a, b=b, count=count, out=out)

    def balance(self, left: Array, right: Array, numbers: Array, out: Array) -> None:
        self.launch("balance", ONE_BLOCK, left=left, right=right, numbers=numbers, out=out)

    def damp(self, stack: Array, numbers: Array, margin: float, out: Array) -> None:
        self._pointwise("damp", out, squares=stack, numbers=numbers, margin=margin, out=out)

    def inverse_root(self, matrix: Array, out: Array) -> None:
        side = matrix.shape[0]
        if side <= ROOT_SIDE:
            self.launch("inverse_root", ONE_BLOCK, matrix=matrix, out=out)
            return
        # The factor is [[L, 0], [C, M]], and its inverse [[L⁻¹, 0], [-M⁻¹ C L⁻¹, M⁻¹]].
        half = ROOT_SIDE * ceil_div(side, 2 * ROOT_SIDE)
        head, tail = slice(half), slice(half, side)
        coupling, negated, spare = out[tail, head], matrix[tail, head], matrix[head, tail]
        self.inverse_root(matrix[head, head], out[head, head])
        self.matmul(matrix[tail, head], out[head, head].T, coupling)
        self.combine(-1, coupling, 0, coupling, negated)
        self.matmul(negated, coupling.T, matrix[tail, tail], increment=True)
        self.inverse_root(matrix[tail, tail], out[tail, tail])
        self.matmul(out[head, head].T, negated.T, spare)
        self.matmul(out[tail, tail], spare.T, out[tail, head])
