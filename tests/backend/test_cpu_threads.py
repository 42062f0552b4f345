"""Work on OpenBLAS's threads, against the same work on one."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hessianfree.backend import NumpyBackend, cpu_threads, cpu_tuning, cpu_ufuncs
from hessianfree.backend.cpu_ufuncs import Threaded
from tests.backend.test_cpu_blocks import trained
from tests.conftest import tune

EXPRESSIONS = {
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "a bias": lambda x: x + x[0],
    "a transpose": lambda x: x[:7, :7] - x[:7, :7].T,
    "steps": lambda x: np.maximum(x[::-2, 1::3], 0),
    "a mask": lambda x: x * (x > 0),
    "two dtypes": lambda x: x * np.float64(0.1),
    "three axes": lambda x: x.reshape(5, 7, -1)[:, 1:, 2:].swapaxes(0, 2) ** 2,
}


@pytest.fixture
def runs(threads, monkeypatch):
    """A list with an entry for each ufunc that the threads have worked on."""
    found, run = [], cpu_ufuncs._run
    monkeypatch.setattr(cpu_ufuncs, "_run", lambda *given: found.append(run(*given)))
    return found


def values(dtype=np.float32):
    return np.random.default_rng(0).standard_normal((35, 101)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_results_are_numpys_to_the_bit(f, dtype, runs):
    x = values(dtype)
    x[3, :3] = np.nan, np.inf, -np.inf
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(f(x.view(Threaded)), f(x), strict=True)
    assert runs


def test_results_in_place_may_overlap(runs):
    def change(x):
        x[1:] += x[:-1]
        x[:35, :35] *= x[:35, :35].T
        x[:9] = x[5:14] > 0
        x[20:] = x[19]
        return x

    np.testing.assert_array_equal(change(values().view(Threaded)), change(values()))
    assert len(runs) >= 4


def test_numpy_does_the_rest(runs):
    def rest(x):
        x[[3, 1]] = np.add(x[:2], 1, out=np.zeros((2, 101)), where=x[:2].view(np.int32) > 0)
        return [x.sum(), *np.vecdot(x, x), *np.modf(x)[0][1]]

    assert rest(values().view(Threaded)) == rest(values())
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        values().view(Threaded) / 0
    assert not runs


@pytest.mark.parametrize("kind", ["whitened", "solved"])
def test_training_is_the_same_while_the_threads_pause(kind, runs, monkeypatch):
    tune(monkeypatch, cpu_tuning, "THREADS", block=256)
    with_threads, count = trained(kind), len(runs)
    monkeypatch.setattr(cpu_ufuncs.PATIENCE, "_pause_ends", np.inf)
    np.testing.assert_array_equal(trained(kind), with_threads)
    assert len(runs) == count > 0


@pytest.mark.parametrize("order", "CF")
def test_a_symmetric_product_in_full(order, runs, monkeypatch):
    tune(monkeypatch, cpu_tuning, "THREADS", full_squares=3)
    a, out = values()[:, :60].round().copy(order), np.ones((35, 35), np.float32)
    NumpyBackend(np.float32).matmul(a, a.T, out, increment=True)
    np.testing.assert_array_equal(out, 1 + a @ a.T)
    assert runs


def test_threads_pause_when_no_time_is_short_enough(runs, monkeypatch):
    tune(monkeypatch, cpu_tuning, "THREADS", seconds_a_value=-1e3, pause=1, longest_pause=1e3)
    np.tanh(np.tanh(values().view(Threaded)))
    assert len(runs) == 1


def test_there_are_as_many_as_blas_has(real_threads):
    for count in 1, 2:
        with threadpool_limits(count):
            assert cpu_threads.thread_count() == count


def test_blas_has_its_threads_back_after_an_error(real_threads):
    assert cpu_threads.can_multiply()
    before = threadpool_info()
    with pytest.raises(KeyboardInterrupt), cpu_threads.multiplying():
        assert threadpool_info() != before
        raise KeyboardInterrupt
    assert threadpool_info() == before


def is_right(x):
    found = np.tanh(x.view(Threaded))
    assert isinstance(found, Threaded)  # which only the threads return
    np.testing.assert_array_equal(found, np.tanh(x))


def test_several_callers_at_once(real_threads):
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(is_right, [values() + shift for shift in range(9)]))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_threads_too(real_threads):
    is_right(values())
    child = multiprocessing.get_context("fork").Process(
        target=is_right, args=[values()], daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_a_short_program_does_not_wait_for_numba(threads, monkeypatch):
    tune(monkeypatch, cpu_tuning, "THREADS", start_up=2500)
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    patience = cpu_ufuncs._Patience()
    assert [patience.threads_for(size) for size in (1000, 1000, 1000, 9)] == [1, 1, 3, 1]
