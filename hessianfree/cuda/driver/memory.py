"""Device memory: the pool that nets allocate from, and what happens when it runs out."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from hessianfree.cuda.driver.libraries import cuda

# A new net has the garbage collected first if the memory in use has grown by this much since last.
_GROWTH_PER_COLLECTION = 2**26
_LEAST_BYTES = 8


class Pool:
    """Keeps freed memory for the next allocation, which is then quick and waits for nothing."""

    def __init__(self) -> None:
        self._pool = cuda().tools.DeviceMemoryPool()
        self._least_in_use = 0
        self._keep_a_block()

    @property
    def active_bytes(self) -> int:
        """The memory that is in use."""
        return self._pool.active_bytes

    @property
    def idle_bytes(self) -> int:
        """The memory that is kept for later."""
        return self._pool.managed_bytes - self._pool.active_bytes

    def allocate(self, size: int) -> Any:
        """Memory for work that is ordered with the main stream."""
        return self._checked(self._pool.allocate, max(size, _LEAST_BYTES))

    def allocate_alone(self, size: int) -> Any:
        """Memory from the driver, which waits for its users when it is freed."""
        return self._checked(cuda().driver.mem_alloc, size)

    def reclaim(self) -> None:
        """Take back the memory of discarded nets, if there may be much of it.

        A net and its optimizer refer to each other, so only a collection frees them, and Python
        does not know how much they hold.
        """
        if self.active_bytes > self._least_in_use + _GROWTH_PER_COLLECTION:
            gc.collect()
            self._least_in_use = self.active_bytes
        self._least_in_use = min(self._least_in_use, self.active_bytes)

    def release(self) -> None:
        """Give the driver all the memory that nothing uses."""
        gc.collect()
        self._pool.free_held()
        self._keep_a_block()

    def _keep_a_block(self) -> None:
        """Leave a free block in the pool that is too small for anyone to take.

        PyCUDA aborts if a block comes back to an empty pool where no context is current, as at
        exit or in another thread's collection.
        """
        with suppress(cuda().driver.MemoryError):
            self._pool.allocate(1)

    def _checked(self, allocate: Callable[[int], Any], size: int) -> Any:
        try:
            return allocate(size)
        except cuda().driver.MemoryError:
            self._keep_a_block()  # in search of room, the pool has emptied itself
            free, total = cuda().driver.mem_get_info()
            raise _out_of_memory()(
                f"the GPU is out of memory: {_mib(size)} more were needed beside the "
                f"{_mib(self.active_bytes)} that nets hold, and {_mib(free)} of "
                f"{_mib(total)} are free. Lower minibatch_size or give the net a memory_limit; "
                "then lower curvature_batch, the length of sequences or the width of layers"
            ) from None


@cache
def _out_of_memory() -> type[MemoryError]:
    """A `MemoryError` that is PyCUDA's too, so that a handler of either catches it."""
    return type("GPUMemoryError", (MemoryError, cuda().driver.MemoryError), {})


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
