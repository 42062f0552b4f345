"""Streaming rows to the GPU, while it works on the earlier ones."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree.cuda.driver.libraries import cuda, pinned_empty
from hessianfree.support.stored import read_rows


class PinnedFeeder:
    """Reads rows into pinned memory, and copies them on a stream of their own.

    Two sets of buffers alternate. The host does not wait for the work that it has queued, so it
    fills and sends one set while the device still computes from the other.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._sets: deque[_Buffers] = deque(maxlen=2)

    @contextmanager
    def fed(self, arrays: Sequence[Any], indices: np.ndarray) -> Iterator[list[Any]]:
        stream, copier = self._backend.stream, self._backend.device.copier
        buffers = self._next([((len(indices), math.prod(x.shape[1:])), x.dtype) for x in arrays])
        buffers.used.synchronize()
        try:
            for array, pinned, out in zip(arrays, buffers.pinned, buffers.on_device, strict=True):
                read_rows(array, indices, pinned)
                cuda().driver.memcpy_htod_async(out.pointer, pinned, copier.raw)
        except BaseException:
            copier.raw.synchronize()  # the buffers may be freed next
            raise
        stream.wait_for(copier)
        try:
            yield buffers.on_device
        finally:
            buffers.used.record(stream.raw)

    def _next(self, forms: list[tuple[tuple[int, int], np.dtype]]) -> "_Buffers":
        if self._sets and self._sets[0].forms != forms:
            self._backend.stream.raw.synchronize()
            self._sets.clear()
        is_complete = len(self._sets) == self._sets.maxlen
        self._sets.append(self._sets[0] if is_complete else _Buffers(self._backend, forms))
        return self._sets[-1]


class _Buffers:
    def __init__(self, backend: Any, forms: list[tuple[tuple[int, int], np.dtype]]) -> None:
        driver = cuda().driver
        self.forms = forms
        self.pinned = [pinned_empty(shape, dtype) for shape, dtype in forms]
        self.on_device = [
            backend.vector(math.prod(shape), dtype).reshape(*shape) for shape, dtype in forms
        ]
        #: After the last work that touches them.
        self.used = driver.Event(driver.event_flags.DISABLE_TIMING)
        self.used.record(backend.stream.raw)
