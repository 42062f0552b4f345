import ctypes
import math

import pytest
from threadpoolctl import threadpool_limits

from hessianfree.backend import cpu_threads, cpu_tuning, cpu_ufuncs
from tests.conftest import need, tune


@pytest.fixture
def eager(monkeypatch):
    """Threads take even tiny arrays, and never pause."""
    tune(monkeypatch, cpu_tuning, "THREADS", block=8, start_up=0, longest_pause=-math.inf)
    tune(monkeypatch, cpu_tuning, "CONVOLUTION", least_threaded=0)
    monkeypatch.setattr(cpu_ufuncs.PATIENCE, "_pause_ends", 0)


@pytest.fixture
def real_threads(eager):
    """Two of OpenBLAS's. On a busy machine, each start of them takes milliseconds."""
    import scipy.linalg  # noqa: F401  (so that the limit holds for its BLAS too)

    with threadpool_limits(2):
        need(cpu_threads.thread_count() == 2, "NumPy's BLAS does not lend its threads")
        yield


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
def _in_turn(count, function, records, stride):
    for index in reversed(range(count)):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(records + index * stride)


@pytest.fixture
def threads(eager, monkeypatch):
    """Stand-ins for three, which work in turn."""
    monkeypatch.setattr(
        cpu_threads, "_starter", lambda: ctypes.cast(_in_turn, ctypes.c_void_p).value
    )
    monkeypatch.setattr(cpu_threads, "thread_count", lambda: 3)
