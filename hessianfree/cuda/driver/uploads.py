"""Copying arrays from pageable memory to the card."""

from contextlib import suppress
from typing import Any

import numpy as np

from hessianfree.cuda.driver.libraries import cuda, pinned_empty
from hessianfree.support.readers import Readers

# In bytes: the least array that repays pinning, each of two buffers, and a thread's share of one.
_LEAST, _BUFFER, _PIECE = 2**27, 2**23, 2**21


class Uploader:
    """The driver copies pageable memory with one thread, which is far slower than the bus.

    So for a large array, several threads fill one pinned buffer while the other one is sent.
    """

    def __init__(self) -> None:
        self._buffers: list[np.ndarray] = []

    def send(self, host: np.ndarray, address: int, stream: Any) -> None:
        """Copy a contiguous array in the stream's order. It has been read when this returns."""
        if host.nbytes >= _LEAST and not self._buffers:
            with suppress(MemoryError):
                self._buffers = [pinned_empty(_BUFFER, np.uint8) for _ in range(2)]
        if host.nbytes < _LEAST or not self._buffers:
            cuda().driver.memcpy_htod_async(address, host, stream)
            return
        whole = host.reshape(-1).view(np.uint8)
        try:
            with Readers() as readers:
                for index, start in enumerate(range(0, whole.size, _BUFFER)):
                    pinned = _filled(self._buffers[index % 2], whole[start:][:_BUFFER], readers)
                    stream.synchronize()  # the other buffer is filled next
                    cuda().driver.memcpy_htod_async(address + start, pinned, stream)
        finally:
            stream.synchronize()

    def release(self) -> None:
        """Give back the pinned memory."""
        self._buffers = []


def _filled(buffer: np.ndarray, source: np.ndarray, readers: Readers) -> np.ndarray:
    out = buffer[: source.size]
    pieces = [slice(start, start + _PIECE) for start in range(0, source.size, _PIECE)]
    readers.map(lambda piece: np.copyto(out[piece], source[piece]), pieces)
    return out
