"""The launches of the primitives for mixed-scale dense layers."""

from typing import Any

from hessianfree.backend import Array
from hessianfree.backend.mixed_scale import Footprint
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import BLOCK, NO_LIMIT, PACK, Grid


class GpuMixedScale(GpuRuntime):
    """Grids and launches."""

    def collect(
        self,
        footprint: Footprint,
        mixes: Array,
        filters: Array,
        planes: Array,
        out: Array,
        gate: Array = None,
        rectify: bool = False,
    ) -> None:
        self._over_pixels(
            "collect", footprint, mixes, filters, planes, gate=gate, rectify=rectify, out=out
        )

    def spread(
        self,
        footprint: Footprint,
        cotangent: Array,
        mixes: Array,
        filters: Array,
        planes: Array,
        gate: Array,
    ) -> None:
        self._over_pixels(
            "spread", footprint, mixes, filters, planes, gate=gate, cotangent=cotangent
        )

    def sample_footprints(self, footprint: Footprint, planes: Array, step: int, out: Array) -> None:
        sizes = _sizes(footprint, planes)
        self._pointwise("sample_footprints", out, **sizes, planes=planes, step=step, out=out)

    def sample_gated(
        self, planes: Array, gates: Array, chosen: Array, step: int, out: Array
    ) -> None:
        self._pointwise(
            "sample_gated", out, planes=planes, gates=gates, chosen=chosen, step=step, out=out
        )

    def gather(self, vector: Array, places: Array, out: Array) -> None:
        self._pointwise("gather", out, vector=vector, places=places, out=out)

    def scatter(self, matrix: Array, places: Array, out: Array) -> None:
        self._pointwise("scatter", matrix, matrix=matrix, places=places, out=out)

    def clear_unless_positive(self, by: Array, out: Array) -> None:
        """``out[by <= 0] = 0``."""
        self._pointwise("clear_unless_positive", out, by=by, out=out)

    def _over_pixels(
        self,
        kernel: str,
        footprint: Footprint,
        mixes: Array,
        filters: Array,
        planes: Array,
        **more: Any,
    ) -> None:
        line = mixes.shape[1] // footprint.height
        # A thread for each pixel, in wide blocks, which find their filters' sides in the cache.
        grid = Grid.over_packs((footprint.height, PACK * line), NO_LIMIT, least_width=BLOCK)
        sizes = _sizes(footprint, mixes)
        self.launch(kernel, grid, **sizes, mixes=mixes, filters=filters, planes=planes, **more)


def _sizes(footprint: Footprint, planes: Array) -> dict[str, int]:
    if planes.shape[1] > NO_LIMIT:  # the kernels count them in 32 bits
        raise ValueError(f"a batch can have {NO_LIMIT:,} pixels, not {planes.shape[1]:,}")
    return footprint._asdict() | {"count": planes.shape[1] // (footprint.height * footprint.width)}
