"""The memory and scheduling half of the GPU backend."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.backend import Array, Backend, Precision
from hessianfree.backend.memory import Feeder
from hessianfree.cuda.backend.feeder import PinnedFeeder
from hessianfree.cuda.driver import bounded
from hessianfree.cuda.driver.array import BFLOAT16, DeviceArray
from hessianfree.cuda.driver.device import Stream, current_device
from hessianfree.cuda.driver.graphs import Replay
from hessianfree.cuda.driver.kernels import NO_LIMIT, ONE_BLOCK, Grid, Kernels, ceil_div
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.support.fair_lock import gpu_lock

# Tensor cores want sizes in multiples of 8, and run a little faster on wide rows that start on
# cache lines.
_SIZE_MULTIPLE = 8
_WIDE_ROW, _WIDE_ROW_MULTIPLE = 200, 64


class GpuRuntime(Backend):
    """Allocation, transfers, streams and graphs on the current device.

    Parameters
    ----------
    dtype : dtype
    stream : pycuda.driver.Stream, optional
        A caller's stream to launch on, instead of the device's main one.
    memory_limit : int, optional
        With it, the backend has `own_pool` and streams of its own.
    """

    runs_ahead = True

    def __init__(
        self, dtype: DTypeLike, stream: Any = None, memory_limit: int | None = None
    ) -> None:
        super().__init__(dtype)
        self.device = current_device()
        self.stream = self.device.stream_of(stream)
        self._sides = self.device.sides
        self._background: list[Stream] | None = None  # the device's
        self._branches: list[Stream] = []
        self.memory_limit = memory_limit
        self.own_pool: bounded.BoundedPool | None = None
        if memory_limit is not None:
            self.own_pool = bounded.BoundedPool(self.device, memory_limit)
            self.stream, *others = bounded.streams_within(self.device, self.own_pool)
            self._sides, self._background = others[: len(self._sides)], others[len(self._sides) :]

    def free_bytes(self) -> int:
        return cuda().driver.mem_get_info()[0] + self.device.pool.idle_bytes

    def cost(self, size: int) -> int:
        return bounded.driver_cost(size)

    def least_overhead(self) -> int:
        return self.cost(self.stream.partials_bytes) + bounded.LEAST_WORKSPACE

    def feeder(self) -> Feeder:
        return PinnedFeeder(self)

    def vector(self, size: int, dtype: DTypeLike | None = None) -> Array:
        return self._zeros((size,), np.dtype(dtype or self.dtype))

    def matrix(self, rows: int, cols: int, precision: Precision = Precision.FULL) -> Array:
        padded = _round_up(rows, _SIZE_MULTIPLE), _round_up(cols, _SIZE_MULTIPLE)
        stride = _round_up(cols, _WIDE_ROW_MULTIPLE) if cols > _WIDE_ROW else padded[1]
        memory = self._zeros((padded[0], stride), self._storage(precision))
        return DeviceArray(
            memory.pointer, (rows, cols), memory.dtype, stride, padded, False, memory.owner
        )

    def side_by_side(
        self, rows: int, widths: tuple[int, int], precision: Precision
    ) -> tuple[Array, Array, Array]:
        left, right = (_round_up(width, _SIZE_MULTIPLE) for width in widths)
        whole = self.matrix(rows, left + widths[1], precision)
        first, second = (
            replace(part, padded_shape=(whole.padded_shape[0], padded))
            for part, padded in [(whole[:, : widths[0]], left), (whole[:, left:], right)]
        )
        return whole, first, second

    def operand(self, source: Array, precision: Precision) -> Array:
        ready = (
            source.dtype == self._storage(precision)
            and not source.transposed
            and source.padded_shape[1] % _SIZE_MULTIPLE == 0
            and source.pointer % 16 == 0
        )
        if precision is Precision.FULL or ready:
            return source
        return self.matrix(source.shape[0], source.shape[1], precision)

    def to_device(self, values: np.ndarray) -> Array:
        array = self._empty(values.shape, values.dtype)
        self.upload(values, array)
        return array

    def upload(self, values: np.ndarray, out: Array) -> None:
        host = np.asarray(values, out.dtype, order="C")
        assert host.shape == out.shape
        if out.is_contiguous:
            self.device.uploader.send(host, out.pointer, self.stream.raw)
        else:
            self.copy(self.to_device(host), out)

    def download(self, array: Array) -> np.ndarray:
        if not array.is_contiguous:
            gathered = self._empty(array.shape, array.dtype)
            self.copy(array, gathered)
            array = gathered
        return _download(array, self.stream)

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        self.device.copier.wait_for(self.stream)
        return partial(_download, array, self.device.copier)

    def enter(self) -> None:
        self.device.enter()

    @contextmanager
    def lock(self) -> Iterator[None]:
        with gpu_lock.taken():
            self.enter()
            yield

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._replay(self.stream, work)

    def record_in_background(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._background == []:
            return self.record(work)
        trunk, *sides = self._background or self.device.background
        replay = self._replay(trunk, work)

        def start() -> None:
            usual = self.stream, self._sides
            trunk.wait_for(self.stream)
            self.device.in_background.append(replay)
            self.stream, self._sides = trunk, sides
            try:
                replay()
            finally:
                self.stream, self._sides = usual

        return start

    def await_background(self) -> None:
        if self.device.in_background:
            self.stream.wait_for(self.device.background[0])
            self.device.in_background.clear()

    @contextmanager
    def branch(self) -> Iterator[None]:
        if not self._sides:
            yield
            return
        trunk, side = self.stream, self._sides[len(self._branches) % len(self._sides)]
        side.wait_for(trunk)
        self._branches.append(side)
        self.stream = side
        try:
            yield
        finally:
            self.stream = trunk

    def join(self) -> None:
        branches, self._branches = self._branches, []
        for side in dict.fromkeys(branches):
            self.stream.wait_for(side)

    def launch(self, kernel: str, grid: Grid, /, **arguments: Any) -> None:
        """Launch a kernel of ``cuda_src`` on the current stream."""
        self.device.kernels.launch(kernel, grid, self.stream.raw, self.dtype, arguments)

    def _replay(self, stream: Stream, work: Callable[[], None]) -> Replay:
        clearing = partial(_clearing, self.device.kernels, stream.raw, self.dtype)
        return Replay(stream.raw, work, clearing)

    def _pointwise(self, kernel: str, over: Array, /, **arguments: Any) -> None:
        if over.size:
            self.launch(kernel, Grid.over_packs(over.shape, NO_LIMIT), **arguments)

    def _filling(self, over: Array) -> Grid:
        """A grid that just fills the device, and so leaves few partial sums."""
        return Grid.over_packs(over.shape, self.device.resident_blocks)

    def _partials(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        room = self.stream.partials
        partials = DeviceArray.contiguous(room.pointer, shape, dtype, room.owner)
        assert partials.size * dtype.itemsize <= room.size
        return partials

    def _sum(
        self, kernel: str, grid: Grid, scale: float, total: Array, increment: bool, **arguments: Any
    ) -> None:
        partials = self._partials((grid.block_count,), np.dtype(np.float64))
        self.launch(kernel, grid, partials=partials, **arguments)
        self.launch(
            "finish_sum",
            ONE_BLOCK,
            partials=partials,
            scale=scale,
            total=total,
            increment=increment,
        )

    def _storage(self, precision: Precision) -> np.dtype:
        return BFLOAT16 if precision is Precision.BF16 else self.dtype

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        # The pool reuses memory at once. That is safe as all its users are on the main stream,
        # or on a branch that is joined before they let go.
        shared = self.device.settled_pool()
        memory = (self.own_pool or shared).allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray.contiguous(int(memory), shape, dtype, memory)

    def _zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        array = self._empty(shape, dtype)
        self._clear(array)
        return array

    def _clear(self, contiguous: DeviceArray) -> None:
        count = contiguous.size * contiguous.dtype.itemsize
        cuda().driver.memset_d8_async(contiguous.pointer, 0, count, self.stream.raw)


def _clearing(
    kernels: Kernels, stream: Any, dtype: np.dtype, address: int, count: int
) -> Callable[[], None] | None:
    if address % dtype.itemsize or count % dtype.itemsize:
        return None
    kernels.load("fill", dtype)
    out = DeviceArray.contiguous(address, (count // dtype.itemsize,), dtype, None)
    grid = Grid.over_packs(out.shape, NO_LIMIT)
    return partial(kernels.launch, "fill", grid, stream, dtype, {"out": out, "value": 0})


def _download(contiguous: DeviceArray, stream: Stream) -> np.ndarray:
    host = np.empty(contiguous.shape, contiguous.dtype)
    cuda().driver.memcpy_dtoh_async(host, contiguous.pointer, stream.raw)
    stream.raw.synchronize()
    return host


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
