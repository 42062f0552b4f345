"""The threads of NumPy's OpenBLAS, borrowed for compiled loops between two products.

They spin on their cores meanwhile, so they start within microseconds, and other threads would find
no core free. Python's would also queue for the GIL. There are as many as ``OMP_NUM_THREADS`` or
threadpoolctl allow. A BLAS that does not lend its threads leaves all but the products to one.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import product
from typing import Any

_NUMPY, _SCIPY = "numpy._core._multiarray_umath", "scipy.linalg.cython_blas"
_holding_scipy = threading.Lock()
if hasattr(os, "register_at_fork"):
    _release = _holding_scipy.release
    os.register_at_fork(
        before=_holding_scipy.acquire, after_in_parent=_release, after_in_child=_release
    )


def thread_count() -> int:
    """How many threads there are to borrow now."""
    return _openblas(_NUMPY, "get_num_threads")() if _starter() else 1


def pool() -> tuple[int, int]:
    """Those threads, for `on_threads`."""
    return _starter(), thread_count()


def can_multiply() -> bool:
    """Whether there are threads, and `multiplying` works."""
    return thread_count() > 1 and _openblas(_SCIPY, "set_num_threads") is not None


@contextmanager
def multiplying() -> Iterator[None]:
    """Let each thread call ``np.dot`` inside. Compiled, that is SciPy's BLAS, held to one here."""
    with _holding_scipy:
        count = _openblas(_SCIPY, "get_num_threads")()
        try:
            _openblas(_SCIPY, "set_num_threads")(1)
            yield
        finally:
            _openblas(_SCIPY, "set_num_threads")(count)


@cache
def _starter() -> int:
    """The address of the function that calls another on each thread; 0 if there is none."""
    kind = _openblas(_NUMPY, "get_parallel")
    has_own_threads = kind is not None and kind() == 1  # and not OpenMP's
    found = has_own_threads and _linked(_NUMPY, "gotoblas_pthread")
    return ctypes.cast(found or 0, ctypes.c_void_p).value or 0


@cache
def _openblas(module: str, name: str) -> Any:
    names = product(["scipy_openblas_", "openblas_"], [name], ["64_", ""])
    return next(filter(None, (_linked(module, "".join(parts)) for parts in names)), None)


def _linked(module: str, name: str) -> Any:
    """A function of the libraries that an extension module is linked to, if they show it."""
    return getattr(ctypes.PyDLL(import_module(module).__file__), name, None)
