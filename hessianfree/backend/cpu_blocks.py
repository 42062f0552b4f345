"""NumPy's work on rows, in blocks whose temporary arrays stay in the cache.

The blocks take one thread. More gain nothing, because BLAS's own keep the other cores spinning
for longer than the gap between two products.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

_BLOCK = 1 << 16  # values

P = ParamSpec("P")
T = TypeVar("T")


def by_rows(work: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that treats each row on its own, and returns None or a sum over them.

    Arrays with fewer axes or rows than the largest, such as a bias, go to each block whole.
    """

    @wraps(work)
    def split(*arguments: Any, **options: Any) -> Any:
        for each in arguments:
            if type(each) is np.ndarray and each.size >= 2 * _BLOCK:
                results: list[Any] = list(_on_blocks(work, arguments, options))
                return None if results[0] is None else sum(results)
        return work(*arguments, **options)

    return split


def _on_blocks(work: Callable[..., T], arguments: Any, options: Any) -> Iterator[T]:
    arrays = (each for each in arguments if isinstance(each, np.ndarray))
    largest = max(arrays, key=lambda array: (array.ndim, array.size))
    height = max(1, _BLOCK * len(largest) // largest.size)

    def cut(value: Any, start: int) -> Any:
        has_rows = isinstance(value, np.ndarray) and value.ndim == largest.ndim
        return value[start : start + height] if has_rows and len(value) == len(largest) else value

    for start in range(0, len(largest), height):
        named = {name: cut(value, start) for name, value in options.items()}
        yield work(*[cut(value, start) for value in arguments], **named)
