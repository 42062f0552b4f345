"""NumPy's work on rows, in blocks whose temporary arrays stay in the threads' caches."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from hessianfree.backend import cpu_tuning
from hessianfree.backend.cpu_ufuncs import PATIENCE, Threaded

P = ParamSpec("P")


def by_rows(work: Callable[P, None]) -> Callable[P, None]:
    """Decorate a function that treats each row on its own.

    Arrays with fewer axes or rows than the largest, such as a bias, go to each block whole.
    """

    @wraps(work)
    def split(*arguments: Any, **options: Any) -> None:
        least = 2 * cpu_tuning.THREADS.block
        for each in arguments:
            if type(each) is np.ndarray and each.size >= least:
                return _on_blocks(work, arguments, options)
        return work(*arguments, **options)

    return split


def sum_by_rows(work: Callable[..., float], x: np.ndarray, *others: Any) -> float:
    """The same for a sum over the rows. The blocks go by the shapes alone, so that it repeats."""
    if x.size < 2 * cpu_tuning.THREADS.block:
        return work(x, *others)
    return sum(work(*[_cut(each, x, rows) for each in (x, *others)]) for rows in blocks(x))


def _on_blocks(work: Callable[..., None], arguments: Any, options: Any) -> None:
    arrays = (each for each in arguments if isinstance(each, np.ndarray))
    largest = max(arrays, key=lambda array: (array.ndim, array.size))
    threads = PATIENCE.threads_for(largest.size)
    kind = Threaded if threads > 1 else np.ndarray
    for rows in blocks(largest, threads):
        named = {name: _cut(value, largest, rows, kind) for name, value in options.items()}
        work(*[_cut(value, largest, rows, kind) for value in arguments], **named)


def _cut(value: Any, largest: np.ndarray, rows: slice, kind: type = np.ndarray) -> Any:
    has_rows = isinstance(value, np.ndarray) and value.ndim == largest.ndim
    return value[rows].view(kind) if has_rows and len(value) == len(largest) else value


def blocks(array: np.ndarray, scale: int = 1) -> list[slice]:
    """The rows of each block, of `scale` times the usual size."""
    height = max(1, scale * cpu_tuning.THREADS.block * len(array) // max(1, array.size))
    return [slice(start, start + height) for start in range(0, len(array), height)]
