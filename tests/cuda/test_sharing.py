"""Sharing the GPU: with other libraries' arrays, other nets and threads, and when it is full."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver import libraries, memory
from hessianfree.cuda.driver.device import current_device
from hessianfree.optimizers.sgd import GradientDescent
from tests.conftest import EMULATED

X = np.random.default_rng(0).integers(0, 4, (24, 3)).astype(np.float32)
Y = X[:, 0] * X[:, 1]
QUIET = {"print_period": None}


def new_net(seed=0, width=4, use_gpu=True, **options):
    return hf.FFNet(
        [nn.Input(3), nn.Dense(width, "tanh"), nn.Dense(1)], rng=seed, use_gpu=use_gpu, **options
    )


class OnGpu:
    """A view of an array, such as ``base[::-1]``, with the same strides over a copy on the GPU."""

    def __init__(self, gpuarray, base, view=lambda array: array):
        self.memory, view = gpuarray.to_gpu(base.ravel().view(np.uint8)), view(base)
        address = int(self.memory.gpudata) + view.ctypes.data - base.ctypes.data
        self.__cuda_array_interface__ = view.__array_interface__ | {"data": (address, False)}


@pytest.mark.parametrize(
    "kind", ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_arrays_on_the_gpu_of_any_type_and_strides(kind, gpu):
    values = np.random.default_rng(0).standard_normal((5, 6, 7)) * 30
    values[0, 0] = [0, 1e-7, -3e-5, 100, 1, -1, 2]
    base = (abs(values) if kind[0] == "u" else values).astype(kind)
    net = hf.RNNet([3, 1], layers="linear", rng=0, use_gpu=True)
    for view in [lambda a: a[::-1, :, :6:2], lambda a: a.T[:, :4, :3]]:
        np.testing.assert_array_equal(
            net.forward(OnGpu(gpu, base, view))[0], view(base).astype("f4")
        )


@pytest.mark.parametrize("use_gpu", [True, False])
def test_arrays_on_the_gpu_train_like_numpys(use_gpu, gpu):
    def train(x, y):
        net = new_net(use_gpu=use_gpu)
        history = net.run_epochs(x, y, None, 2, 10, test=(x, y), checkpoint=f"{id(x)}.npz", **QUIET)
        net.cache_minibatch(x, y, [3, 1])
        return history.test_error, net.predict(x), net.calc_grad(), net.inputs, net.targets

    y = np.where(Y > 5, np.nan, Y)
    np.testing.assert_equal(train(OnGpu(gpu, X), OnGpu(gpu, y.astype(float))), train(X, y))


def test_arrays_on_the_gpu_make_no_trip_through_the_host(machine):
    data = np.random.default_rng(0).random((20_000, 30))
    x, y = (
        OnGpu(libraries.cuda().gpuarray, data),
        OnGpu(libraries.cuda().gpuarray, data, lambda a: a[:, 0]),
    )
    net = hf.FFNet([30, 1], loss_type=hf.loss_funcs.BinaryCrossEntropy(), use_gpu=True)
    before = machine.counts.copy()
    net.run_epochs(x, y, hf.opt.SGD(), 1, **QUIET)
    moved = machine.counts - before
    assert moved["downloaded bytes"] + moved["uploaded bytes"] < data.nbytes / 5


def test_bad_values_on_the_gpu_are_found(gpu):
    x, y, net = X.copy(), Y / 9, new_net()
    x[17, 2], y[[3, 20]] = np.nan, [np.nan, -np.inf]
    with pytest.raises(ValueError, match=r"inputs\[17, 2\] is nan"):
        net.run_epochs(OnGpu(gpu, x), Y)
    with pytest.raises(ValueError, match=r"targets\[20\] is -inf"):
        net.run_epochs(X, OnGpu(gpu, y))
    with pytest.raises(ValueError, match=r"shape \(rows, 3\), not \(3, 24\)"):
        net.predict(OnGpu(gpu, X, np.transpose))
    with pytest.raises(TypeError, match="real numbers"):
        net.predict(OnGpu(gpu, X.astype(complex)))
    with pytest.raises(ValueError, match="from 0 to 1"):
        hf.FFNet([3, 1], loss_type=hf.loss_funcs.BinaryCrossEntropy()).run_epochs(X, OnGpu(gpu, Y))


@pytest.mark.skipif(EMULATED, reason="PyTorch and CuPy need a real GPU")
@pytest.mark.parametrize("library", ["torch", "cupy", "pycuda"])
def test_other_libraries_arrays(library, gpu):
    module = pytest.importorskip(library)
    move = {"torch": lambda a: module.tensor(a).cuda(), "cupy": lambda a: module.array(a)}
    move = move.get(library, gpu.to_gpu)
    found, expected = new_net(), new_net()
    found.run_epochs(move(X.T.copy()).T, move(Y.astype(int)), None, 3, **QUIET)
    expected.run_epochs(X, Y, None, 3, **QUIET)
    np.testing.assert_array_equal(found.predict(move(X)), expected.predict(X))


def work(seed, use_gpu=True):
    net = new_net(seed, 4 + seed, use_gpu)
    optimizer = hf.opt.HessianFree(
        preconditioner=["kronecker", "exact", "diagonal"][seed], CG_iter=3
    )
    seen = []
    net.run_epochs(
        X, Y, optimizer, 3, 8, callback=lambda net, _: seen.append(net.predict(X)), **QUIET
    )
    return net.W, seen, net.gauss_newton(X, Y) @ net.W, net.best_W


def test_nets_on_several_threads_do_not_disturb_each_other(use_gpu):
    alone, interval = [work(seed, use_gpu) for seed in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as threads:
            together = list(threads.map(work, range(3), [use_gpu] * 3))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_equal(together, alone)


def test_nets_in_turn_do_not_disturb_each_other(use_gpu):
    def train(callback):
        net = new_net(use_gpu=use_gpu)
        optimizer = hf.opt.HessianFree(preconditioner="kronecker")
        net.run_epochs(X, Y, optimizer, 4, 8, callback=callback, **QUIET)
        return net.W

    np.testing.assert_array_equal(train(lambda *_: not work(0, use_gpu)), train(None))


def test_a_run_lets_another_thread_use_the_gpu_before_its_epoch_ends(gpu, monkeypatch):
    other, net, updates = new_net(1), new_net(), []
    thread = threading.Thread(target=lambda: updates.append(other.predict(X)))
    update = GradientDescent.step

    def noted(*arguments):
        if not updates:
            thread.start()
            thread.join(0.2)
        updates.append(None)
        return update(*arguments)

    monkeypatch.setattr(GradientDescent, "step", noted)
    net.run_epochs(X, Y, hf.opt.SGD(0.01), 1, 1, **QUIET)
    thread.join()
    assert updates[0] is None and updates[-1] is None and len(updates) == 25


def test_discarded_nets_leak_no_device_memory(gpu, monkeypatch):
    monkeypatch.setattr(memory, "_GROWTH_PER_COLLECTION", 2**17)
    hf.gpu.free_memory()
    pool = current_device().pool
    pool.reclaim()
    start, in_use = pool.active_bytes, []
    gc.disable()  # the library must not count on Python's own collections
    try:
        for _ in range(200):
            new_net().run_epochs(
                X[:4], Y[:4], hf.opt.HessianFree(1, preconditioner="kronecker"), 1, **QUIET
            )
            in_use.append(pool.active_bytes - start)
    finally:
        gc.enable()
    hf.gpu.free_memory()
    assert max(in_use) < 2**17 + 3 * in_use[0] < 100 * in_use[0] and pool.active_bytes <= start


@pytest.mark.parametrize("preconditioner", [None, "kronecker", "exact"])
def test_a_net_is_usable_after_any_allocation_has_failed(preconditioner, machine, monkeypatch):
    def train(net):
        return net.run_epochs(X, Y, None, 1, 12, **QUIET).train_error[-1]

    failures = 0
    for allowed in range(0, 10**4, 3):
        net = new_net()
        net.optimizer = hf.opt.HessianFree(2, preconditioner=preconditioner)
        start = net.error(None, X, Y)
        monkeypatch.setattr(machine, "most_allocations", machine.counts["allocations"] + allowed)
        try:
            train(net)
            break
        except MemoryError as error:
            failures += "MiB more were needed" in str(error) or pytest.fail(str(error))
        machine.most_allocations = float("inf")
        assert train(net) < start
    assert failures > 10


@pytest.mark.skipif(EMULATED, reason="the emulator's memory is the host's")
def test_a_batch_too_large_for_the_card(gpu):
    hf.gpu.free_memory()
    net = hf.FFNet([nn.Input(1), nn.Dense(50_000, "tanh"), nn.Dense(1)], rng=0, use_gpu=True)
    net.memory_limit = 2**50  # or else it would be worked in chunks
    x = np.linspace(-1, 1, 10**6)
    with pytest.raises(MemoryError, match=r"more were needed.*Lower minibatch_size") as caught:
        net.run_epochs(x, x, hf.opt.HessianFree(2, preconditioner=None), 1, None, **QUIET)
    assert isinstance(caught.value, libraries.cuda().driver.MemoryError)
    start = net.error(None, x[::1000], x[::1000])
    assert net.run_epochs(x[::1000], x[::1000], None, 2, **QUIET).train_error[-1] < start


def test_memory_may_be_freed_where_no_context_is_current(machine):
    blocks = [current_device().pool.allocate(1)]
    hf.gpu.free_memory()
    blocks.append(current_device().pool.allocate(1))
    thread = threading.Thread(target=blocks.clear)
    thread.start()
    thread.join()
    assert not blocks and not machine.counts["aborts"]
