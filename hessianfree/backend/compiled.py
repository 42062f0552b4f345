"""Loops that Numba compiles. It is imported here alone, and only when the first of them runs.

A loop is compiled once for each combination of its arguments' types, and kept on disk: beside its
source, or else in the user's cache folder. An array's type includes its layout and whether it is
writable, so hand over contiguous, writable ones. Numba only notices changes to a loop's own file,
so its helpers belong there too.
"""

import threading
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, as in BLAS, so that they vectorise. NaN and infinity keep their meaning,
# and a division by zero gives them.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}

_lock = threading.Lock()
_unregistered: list[Callable[..., Any]] = []


def helper(function: Function) -> Function:
    """Let compiled loops, and other helpers, call a function. It stays a plain one for Python."""
    _unregistered.append(function)
    return function


def compiled(function: Function) -> Function:
    """Compile a loop at its first call from Python. ``__wrapped__`` is the plain function."""
    loop = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal loop
        if loop is None:
            loop = _cached(_numba().njit, function, nogil=True)
        return loop(*arguments)

    return call  # type: ignore[return-value]


def _numba() -> Any:
    import numba.extending

    with _lock:
        while _unregistered:
            numba.extending.register_jitable(forceinline=True, **_OPTIONS)(_unregistered.pop())
    return numba


def _cached(compiler: Callable[..., Any], function: Callable[..., Any], **options: Any) -> Any:
    try:
        return compiler(cache=True, **options, **_OPTIONS)(function)
    except RuntimeError:  # no folder can be written to
        return compiler(**options, **_OPTIONS)(function)
