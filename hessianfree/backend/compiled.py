"""Loops that Numba compiles. It is imported here alone, and only when the first of them runs.

A loop is compiled once for each combination of its arguments' types, and kept on disk: beside its
source, or else in the user's cache folder. An array's type includes its layout and whether it is
writable, so hand over contiguous, writable ones.
"""

import inspect
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, as in BLAS, so that they vectorise. NaN and infinity keep their meaning,
# and a division by zero gives them.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}

_lock = threading.Lock()
_helpers: set[Callable[..., Any]] = set()
_unregistered: list[Callable[..., Any]] = []


def helper(function: Function) -> Function:
    """Let compiled loops, and other helpers, call a function. It stays a plain one for Python."""
    _helpers.add(function)
    _unregistered.append(function)
    return function


def compiled(function: Function) -> Function:
    """Compile a loop at its first call from Python. ``__wrapped__`` is the plain function."""
    loop = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal loop
        if loop is None:
            loop = _compile(function)
        return loop(*arguments)

    return call  # type: ignore[return-value]


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba.extending

    with _lock:
        while _unregistered:
            numba.extending.register_jitable(forceinline=True, **_OPTIONS)(_unregistered.pop())
    try:
        # Numba files a loop under its name, and would only notice a change to its own source.
        sources = (Path(file).read_bytes() for file in sorted(set(_files_of(function))))
        function.__qualname__ = f"{function.__name__}_{zlib.crc32(b''.join(sources)):x}"
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except (OSError, RuntimeError):  # there is no source, or no folder can be written to
        return numba.njit(function, nogil=True, **_OPTIONS)


def _files_of(function: Callable[..., Any]) -> Iterator[str]:
    """The source files of a function and of all the helpers that it calls."""
    yield function.__code__.co_filename
    names = function.__code__.co_names
    found = [function.__globals__.get(name) for name in names]
    found += [vars(each).get(name) for each in filter(inspect.ismodule, found) for name in names]
    for each in _helpers.intersection(filter(inspect.isfunction, found)) - {function}:
        yield from _files_of(each)
