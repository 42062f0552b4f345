"""Work in blocks of rows and on several threads, against the same work on whole arrays."""

import multiprocessing
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import cpu_threads
from hessianfree.backend.cpu_threads import by_rows
from tests.demos.test_demos import python

ROWS = np.ones((8, 2**16), np.float32)


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setattr(cpu_threads, "thread_count", lambda: 2)


@by_rows
def total(x, bias=0):
    return (x + bias).sum(dtype=float)


@pytest.mark.parametrize("shape", [(300_001,), (701, 701), (1, 2**18), (3, 2**17), (5, 3, 2**15)])
def test_every_row_is_taken_once_and_a_bias_whole(shape, threads):
    x = np.random.default_rng(0).integers(9, size=shape)
    for bias in x, x[0], x[:1], x[..., :1], 2:
        assert total(x, bias) == total(x, bias=bias) == total(bias, x) == (x + bias).sum()


def trained(kind):
    rng = np.random.default_rng(0)
    x, y = rng.random((260, 30)), rng.dirichlet(np.ones(9), 260)
    y[::7] = np.nan
    last, loss, options, batch = {
        "whitened": ("logistic", hf.loss_funcs.BinaryCrossEntropy(), {}, 20),
        "solved": ("softmax", hf.loss_funcs.CrossEntropy(), {"preconditioner": "kronecker"}, None),
    }[kind]
    layers = [nn.Input(30), nn.Dense(40, "relu"), nn.Dense(30, "tanh"), nn.Dense(9, last)]
    net = hf.FFNet(layers, loss_type=loss, rng=0, dtype=np.float64)
    history = net.run_epochs(x, y, hf.opt.HessianFree(**options), 2, batch, print_period=None)
    assert (history.preconditioner[-1] == "whitening") == (kind == "whitened")
    return net.W


@pytest.mark.parametrize("kind", ["whitened", "solved"])
def test_blocks_change_only_rounding_and_threads_nothing(kind, monkeypatch):
    whole = trained(kind)
    monkeypatch.setattr(cpu_threads, "_BLOCK", 64)
    np.testing.assert_allclose(in_blocks := trained(kind), whole, atol=1e-9)
    monkeypatch.setattr(cpu_threads, "thread_count", lambda: 3)
    np.testing.assert_array_equal(trained(kind), in_blocks)


def test_another_thread_has_the_callers_errstate_and_its_error_is_raised(threads):
    has_begun, caller = threading.Event(), threading.current_thread()

    @by_rows
    def divide(x):
        if threading.current_thread() is caller:
            assert has_begun.wait(60)
        else:
            has_begun.set()
            x / 0

    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        divide(ROWS)


def test_the_threads_are_those_of_blas():
    with threadpool_limits(1):
        assert cpu_threads.thread_count() == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_works_too(threads):
    assert total(ROWS) == ROWS.size
    child = multiprocessing.get_context("fork").Process(target=total, args=[ROWS], daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_thread_goes_on_after_the_main_one():
    program = """
import threading, numpy as np
from hessianfree.backend import cpu_threads
cpu_threads.thread_count = lambda: 2
def late():
    threading.main_thread().join()
    print(cpu_threads.by_rows(np.sum)(np.ones(2**19, int)))
threading.Thread(target=late).start()
"""
    assert python("-c", program).stdout == f"{2**19}\n"
