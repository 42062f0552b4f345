"""NumPy's work on rows, in blocks that fit the cache, and on as many threads as BLAS has.

NumPy itself takes one thread for all but products, which would leave the other cores idle for much
of an update. The blocks depend on the shapes alone, so results do not depend on the threads.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

_BLOCK = 1 << 16  # values; in smaller blocks the threads would mostly wait for the interpreter
_LEAST_BLOCKS = 2  # for each thread, because waking one costs about as much as a cheap block

P = ParamSpec("P")
T = TypeVar("T")


def by_rows(work: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that treats each row on its own, and returns None or a sum over them.

    Arrays with fewer axes or rows than the largest, such as a bias, go to each block whole.
    """

    @wraps(work)
    def split(*arguments: Any, **options: Any) -> Any:
        for each in arguments:
            if type(each) is np.ndarray and each.size >= _LEAST_BLOCKS * _BLOCK:
                results: list[Any] = _results(_blocks(work, arguments, options))
                return None if results[0] is None else sum(results)
        return work(*arguments, **options)

    return split


def thread_count() -> int:
    """That of BLAS now, so ``OMP_NUM_THREADS`` and threadpoolctl's limits hold for both."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def _blocks(work: Callable[..., T], arguments: Any, options: Any) -> list[partial[T]]:
    arrays = (each for each in arguments if isinstance(each, np.ndarray))
    largest = max(arrays, key=lambda array: (array.ndim, array.size))
    height = max(1, _BLOCK * len(largest) // largest.size)
    starts = range(0, len(largest), height)

    def cut(value: Any) -> list[Any]:
        has_rows = isinstance(value, np.ndarray) and value.ndim == largest.ndim
        if has_rows and len(value) == len(largest):
            return [value[start : start + height] for start in starts]
        return [value] * len(starts)

    calls = [partial(work, *each) for each in zip(*map(cut, arguments), strict=True)]
    for name, value in options.items():
        calls = [
            partial(call, **{name: each}) for call, each in zip(calls, cut(value), strict=True)
        ]
    return calls


def _results(calls: list[partial[T]]) -> list[T]:
    results: list[Any] = [None] * len(calls)
    queue = enumerate(calls)  # shared, so a thread that wakes late just takes fewer

    def work() -> None:
        for index, call in queue:
            results[index] = call()

    others = []
    with suppress(RuntimeError):  # the pool takes no more once the main thread has ended
        for _ in range(min(thread_count(), len(calls) // _LEAST_BLOCKS) - 1):
            others.append(_pool(os.getpid()).submit(copy_context().run, work))  # with `np.errstate`
    try:
        work()
    finally:  # none may write on after an error
        started, _ = wait(other for other in others if not other.cancel())
    for other in started:
        other.result()
    return results


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because a fork has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), "hessianfree")


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
