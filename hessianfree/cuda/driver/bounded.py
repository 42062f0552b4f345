"""The memory and the streams of a net that has a limit."""

import gc
import weakref
from collections import defaultdict, deque
from typing import Any

from hessianfree.backend.memory import MemoryLimitError, in_words
from hessianfree.cuda.driver.device import LIGHT_WORKSPACE, Device, Stream
from hessianfree.cuda.driver.kernels import ceil_div

# The driver hands out whole pages, which it divides among small allocations.
_PAGE, _ALIGNMENT = 2**21, 512
#: cuBLAS's documentation promises that half of this is enough for every product to run.
LEAST_WORKSPACE = 2**15
_STREAMS_SHARE = 32


def driver_cost(size: int) -> int:
    """How much of the device's free memory an allocation takes."""
    if size > _PAGE // 2:
        return ceil_div(size, _PAGE) * _PAGE
    to_a_page = _PAGE // (ceil_div(max(size, 1), _ALIGNMENT) * _ALIGNMENT)
    return _PAGE // to_a_page // _ALIGNMENT * _ALIGNMENT


class BoundedPool:
    """A pool that never has more than `limit` from the driver, its idle blocks included.

    Attributes
    ----------
    taken, peak : int
        What it has from the driver now, and the most that it has had.
    """

    def __init__(self, device: Device, limit: int) -> None:
        self.limit = limit
        self.taken = self.peak = 0
        self._device = device
        self._memory: dict[int, Any] = {}  # by address
        self._idle: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by cost
        # Blocks come back in any thread, and at any point of the methods below.
        self._returned: deque[tuple[int, int]] = deque()
        device.bounded_pools.add(self)

    def allocate(self, size: int) -> "_Block":
        """Memory for work that is ordered with the main stream."""
        self._sort_returned()
        cost = driver_cost(size)
        if self._idle[cost]:
            return _Block(self, cost, self._memory[self._idle[cost].pop()])
        return self.fresh(size)

    def fresh(self, size: int) -> "_Block":
        """Memory that no queued work uses."""
        cost = driver_cost(size)
        if self.taken + cost > self.limit:
            self.release()
        if self.taken + cost > self.limit:
            gc.collect()
            self.release()
        # The weights come first, and are let in: a plan then says all that is needed.
        if self.taken and self.taken + cost > self.limit:
            raise MemoryLimitError(
                f"memory_limit is {in_words(self.limit)}, and {in_words(cost)} more were needed "
                f"beside the {in_words(self.taken)} that the net holds: raise it"
            )
        try:
            memory = self._device.pool.allocate_alone(cost)
        except MemoryError:  # the device is full, and the pools may be holding some of it idle
            self._device.pool.release()
            self.release()
            memory = self._device.pool.allocate_alone(cost)
        self._memory[int(memory)] = memory
        self.taken += cost
        self.peak = max(self.peak, self.taken)
        return _Block(self, cost, memory)

    def release(self) -> None:
        """Give the driver the idle blocks."""
        self._sort_returned()
        self._device.context.synchronize()
        for cost, addresses in self._idle.items():
            while addresses:
                del self._memory[addresses.pop()]
                self.taken -= cost

    def _sort_returned(self) -> None:
        while self._returned:
            cost, address = self._returned.pop()
            self._idle[cost].append(address)


class _Block:
    def __init__(self, pool: BoundedPool, cost: int, memory: Any) -> None:
        self._pool, self._cost, self._memory = weakref.ref(pool), cost, memory

    def __int__(self) -> int:
        return int(self._memory)

    def __del__(self) -> None:
        if pool := self._pool():
            pool._returned.append((self._cost, int(self)))


def streams_within(device: Device, pool: BoundedPool) -> list[Stream]:
    """Twins of the main, side and background streams: as many as a share of the limit holds.

    They have the device's raw streams, and scratch memory from `pool`.
    """
    usual = [device.main, *device.sides, *device.background]
    share, partials = pool.limit // _STREAMS_SHARE, driver_cost(device.main.partials_bytes)
    sizes = [stream.workspace_bytes for stream in usual]
    if sum(sizes) + len(sizes) * partials > share:
        only = max(LEAST_WORKSPACE, min(LIGHT_WORKSPACE, 2 ** share.bit_length() // 2))
        sizes = [LIGHT_WORKSPACE] * (share // (LIGHT_WORKSPACE + partials)) or [only]
    pairs = zip(usual, sizes, strict=False)
    return [Stream(device, stream.raw, size, pool.fresh) for stream, size in pairs]
