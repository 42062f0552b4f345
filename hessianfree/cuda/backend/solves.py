"""The launches of ``cuda_src/cg.cu`` and ``plane.cu``."""

import numpy as np

from hessianfree.backend import Array, CGState, CGVectors
from hessianfree.backend.cg_state import RESIDUAL_FLOOR
from hessianfree.backend.plane_state import LEAST_SQUARED_SINE
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import ONE_BLOCK

SHORT_VECTOR_BYTES = 49152  # as in cuda_src/cg.cu


class GpuSolves(GpuRuntime):
    """The vector work of CG and of the plane search, whose scalars stay on the device."""

    def cg_begin(self, vectors: CGVectors, gradient: Array, state: Array) -> None:
        arguments = vectors._asdict() | {"gradient": gradient, "state": state}
        del arguments["direction"]
        model = state[CGState.MODEL :][:1]
        self._sum("cg_begin", self._filling(gradient), 0.5, model, False, **arguments)

    def cg_advance_and_conjugate(self, vectors: CGVectors, state: Array) -> None:
        if not self._cg_in_one_block(vectors, state, conjugates=True):
            super().cg_advance_and_conjugate(vectors, state)

    def cg_advance(self, vectors: CGVectors, state: Array) -> None:
        if self._cg_in_one_block(vectors, state, conjugates=False):
            return
        solution, residual, direction, product, free = vectors
        grid = self._filling(solution)
        partials = self._partials((2 * grid.block_count,), np.dtype(np.float64))
        curvatures, squares = partials[: grid.block_count], partials[grid.block_count :]
        shared = {"direction": direction, "product": product, "state": state}
        self.launch("cg_measure", grid, free=free, partials=curvatures, **shared)
        self.launch(
            "cg_step",
            grid,
            curvature_partials=curvatures,
            solution=solution,
            residual=residual,
            partials=squares,
            **shared,
        )
        self.launch(
            "cg_conclude",
            ONE_BLOCK,
            curvature_partials=curvatures,
            residual_partials=squares,
            residual_floor=RESIDUAL_FLOOR,
            state=state,
        )

    def cg_conjugate(self, preconditioned: Array, direction: Array, state: Array) -> None:
        self._pointwise(
            "cg_conjugate",
            direction,
            preconditioned=preconditioned,
            state=state,
            direction=direction,
        )

    def _cg_in_one_block(self, vectors: CGVectors, state: Array, conjugates: bool) -> bool:
        if vectors.solution.size * self.dtype.itemsize > SHORT_VECTOR_BYTES:
            return False
        scalars = {"residual_floor": RESIDUAL_FLOOR, "conjugates": conjugates, "state": state}
        self.launch("cg_short", ONE_BLOCK, **vectors._asdict(), **scalars)
        return True

    def plane_step(self, u: Array, v: Array, state: Array, out: Array) -> None:
        self._pointwise(
            "plane_step", out, u=u, v=v, least_squared_sine=LEAST_SQUARED_SINE, state=state, out=out
        )
