"""The launches of ``cuda_src/chain.cu``."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from hessianfree.backend import Array, Chain, ChainLink, Precision
from hessianfree.backend.chains import Workspace
from hessianfree.cuda.backend.runtime import GpuRuntime
from hessianfree.cuda.driver.kernels import BLOCK, NARROW, PACK, Grid, ceil_div

# As in cuda_src/chain.cu and tensor_cores.cuh.
CHAIN_TILE, MOST_LINKS, CHUNK, SUM_PACKS = 16, 16, 16, 8

# Each tile reads all of a layer's weights, writes as much for its gradient, and has a fixed cost
# like that of so many weights. With more traffic than this, cuBLAS's larger tiles win; without
# tensor cores, much sooner.
_TILE_OVERHEAD = 1024
_MOST_TRAFFIC = 2**22


class GpuChains(GpuRuntime):
    """One launch for a pass through several narrow layers."""

    longest_chain = MOST_LINKS

    def can_chain(self, source: tuple[int, int], units: int, precision: Precision) -> bool:
        rows, inputs = source
        traffic = ceil_div(rows, CHAIN_TILE) * (inputs * units + _TILE_OVERHEAD)
        most = _MOST_TRAFFIC // (8 if precision is Precision.FULL else 1)
        return max(inputs, units) <= NARROW and traffic <= most

    def chain(
        self, links: Sequence[ChainLink], weights: Array, below: Array | None, workspace: Workspace
    ) -> Chain:
        return _Chain(self, links, weights, below, workspace)


class _Chain:
    def __init__(
        self,
        backend: GpuChains,
        links: Sequence[ChainLink],
        weights: Array,
        below: Array | None,
        workspace: Workspace,
    ) -> None:
        self._backend, self._below, self._top = backend, below, links[-1].signal
        self._is_reduced = workspace.precision is not Precision.FULL
        rows, units = self._top.shape
        self._span = slice(
            links[0].start, links[-1].start + (links[-1].source.shape[1] + 1) * units
        )
        *places, self._packed_size = accumulate(map(_packed_size, links), initial=0)

        # The table only has the addresses of these.
        self._links, self._ones = links, workspace.derived("ones", self._new_ones)
        table = [self._table_row(*each) for each in zip(links, places, strict=True)]
        self._table = backend.to_device(np.array(table, np.int64))

        key = "chain", self._span.start, self._span.stop
        self._weights = workspace.derived(key, partial(self._new_packed_weights, weights))
        self._v = workspace.derived((*key, "v"), lambda: (backend.vector(self._packed_size), None))
        workspace.load_before_jvp(self._load)
        tiles = ceil_div(rows, CHAIN_TILE)
        self._partials = workspace.matrix(tiles, self._packed_size, Precision.FULL)

    def jvp(self) -> None:
        self._launch_pass(v=self._v, goes_down=False)

    def vjp(self, out: Array | None, increment: bool) -> None:
        self._launch_pass(increment=increment, partials=None if out is None else self._partials)
        if out is not None:
            with self._backend.branch():
                self._sum_tiles(out)

    def round_trip(self, v: Array, curvature: Array, out: Array) -> None:
        self._load(v)
        self._launch_pass(v=self._v, curvature=curvature, partials=self._partials)
        self._sum_tiles(out)

    def _launch_pass(self, goes_down: bool = True, increment: bool = False, **given: Any) -> None:
        result = self._below if goes_down else self._top
        self._backend.launch(
            "chain_tf32" if self._is_reduced else "chain",
            Grid((self._partials.shape[0], 1), (BLOCK, 1, 1)),
            table=self._table,
            weights=self._weights,
            below=self._below,
            top=self._top,
            result=result and result.padded,
            goes_down=goes_down,
            increment=increment,
            **dict.fromkeys(["v", "curvature", "partials"]) | given,
        )

    def _sum_tiles(self, out: Array) -> None:
        links = self._links
        packs = max((x.source.shape[1] + 1) * ceil_div(x.signal.shape[1], PACK) for x in links)
        grid = Grid((ceil_div(packs, SUM_PACKS), len(links)), (SUM_PACKS, BLOCK // SUM_PACKS, 1))
        self._backend.launch(
            "chain_sum", grid, table=self._table, partials=self._partials, out=out[self._span]
        )

    def _load(self, v: Array) -> None:
        self._pack(v, self._v, transposed=False)

    def _pack(self, vector: Array, out: Array, transposed: bool) -> None:
        self._backend.launch(
            "chain_pack",
            Grid((NARROW // CHUNK, len(self._links)), (BLOCK, 1, 1)),
            table=self._table,
            vector=vector[self._span],
            transposed=transposed,
            rounds=self._is_reduced,
            out=out,
        )

    def _new_packed_weights(self, weights: Array) -> tuple[Array, Callable[[], None]]:
        both = self._backend.vector(2 * self._packed_size).reshape(2, self._packed_size)

        def refresh() -> None:
            self._pack(weights, both[:1], transposed=False)
            self._pack(weights, both[1:], transposed=True)

        return both, refresh

    def _new_ones(self) -> tuple[Array, None]:
        return self._backend.to_device(np.ones(NARROW, self._backend.dtype)), None

    def _table_row(self, link: ChainLink, place: int) -> list[int]:
        """The fields of a ``Link``."""
        ones = self._ones.pointer, *link.signal.shape, 0
        derivative = ones if link.derivative is None else _view(link.derivative)
        start = link.start - self._span.start
        return [start, place, *_view(link.source), *derivative, *_view(link.signal)]


def _view(matrix: Array) -> tuple[int, ...]:
    assert matrix.has_whole_packs and matrix.shape[0] * matrix.stride < 2**31
    return matrix.pointer, *matrix.shape, matrix.stride


def _packed_size(link: ChainLink) -> int:
    inputs, units = (CHUNK * ceil_div(x.shape[1], CHUNK) for x in (link.source, link.signal))
    return (inputs + 1) * units
