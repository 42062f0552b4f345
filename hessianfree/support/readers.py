"""A few threads for one pass over a large array, since each reads only about 5 GB/s."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from hessianfree.support import host_memory

_MOST = 4  # more gained nothing


class Readers:
    """Threads that end with the ``with`` block. ``OMP_NUM_THREADS`` limits them."""

    def __init__(self) -> None:
        from concurrent.futures import ThreadPoolExecutor  # only large data needs it

        self._count = min(_MOST, host_memory.usable_cores())
        with suppress(KeyError, ValueError):
            self._count = max(1, min(self._count, int(os.environ["OMP_NUM_THREADS"])))
        self._pool = ThreadPoolExecutor(self._count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def map(self, work: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
        """The results of `work`, in any order. It must do no harm if it is repeated."""
        if self._count > 1:
            shares = [parts[first :: self._count] for first in range(self._count)]
            try:
                found = self._pool.map(lambda share: list(map(work, share)), shares)
                return [result for results in found for result in results]
            except RuntimeError:  # it takes no work once the main thread has ended
                self._pool.shutdown()
        return list(map(work, parts))
