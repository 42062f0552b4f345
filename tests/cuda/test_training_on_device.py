"""Training stays on the device, replays follow what changes, and missing parts are reported."""

import gc
import os
import pickle
import re
import subprocess
import sys
import threading
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.backend import Precision
from hessianfree.cuda.backend import GpuBackend
from hessianfree.optimizers import tuning
from hessianfree.training.bursts import Bursts
from hessianfree.training.learner import Request
from tests.cases import CASES
from tests.conftest import SEARCH_PATH, tune
from tests.internals import backend_of, objective_of

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((24, 5)), RNG.random((24, 2))


def new_net(use_gpu=True, **options):
    return hf.FFNet([5, 9, 2], **{"layers": "tanh", "rng": 0, "use_gpu": use_gpu} | options)


def train(net, epochs=2, optimizer=None, **options):
    optimizer = optimizer or hf.opt.HessianFree(CG_iter=8, preconditioner=None)
    return net.run_epochs(X, Y, optimizer, epochs, print_period=None, **options)


def counted(machine, work):
    before = machine.counts.copy()
    work()
    return machine.counts - before


def counting_solver(machine):
    """A function that runs so many CG iterations, and returns what the machine counted."""
    net = new_net()
    net.optimizer = optimizer = hf.opt.HessianFree(init_damping=1e-4, CG_tol=0)
    net.cache_minibatch(X, Y)
    gradient = net.calc_grad()

    def solve(iters):
        return counted(machine, lambda: optimizer.conjugate_gradient(0 * gradient, gradient, iters))

    return solve


def test_a_cg_iteration_is_one_graph_launch_and_nothing_else(machine, monkeypatch):
    tune(monkeypatch, tuning, "SOLVER", seconds_queued=0)
    solve = counting_solver(machine)
    solve(40), solve(40)
    # No snapshot is due from iteration 30 to 36. Each look is at the iteration before.
    assert solve(36) - solve(32) == {
        "graph launches": 4,
        "synchronizations": 4,
        "downloaded bytes": 32,
    }


def test_results_do_not_depend_on_when_the_host_looks(gpu, monkeypatch):
    def trained(seconds):
        tune(monkeypatch, tuning, "SOLVER", seconds_queued=seconds)
        net = new_net()
        train(net, 3, hf.opt.HessianFree(CG_iter=40, preconditioner=None))
        assert net.optimizer.last_update.iterations < 30
        return net.W

    np.testing.assert_array_equal(trained(0), trained(1e6))


def test_quick_iterations_share_a_launch(machine, monkeypatch):
    tune(monkeypatch, tuning, "SOLVER", seconds_queued=1e6)
    solve = counting_solver(machine)
    solve(37), solve(37), solve(37)
    assert (solve(37) - solve(30))["graph launches"] == 1


def test_the_launches_of_one_iteration(machine):
    net = new_net()
    net.optimizer = optimizer = hf.opt.HessianFree()
    net.cache_minibatch(X, Y)
    gradient = net.calc_grad()
    first, second = (
        counted(machine, lambda: optimizer.conjugate_gradient(0 * gradient, gradient, 1))
        for _ in range(2)
    )
    assert first["captures"] == 0 and second["captures"] == 2
    assert second["matrix products"] == 0  # the net is one chain


def many_batches(seed=0):
    """Examples, and a size of batch for which they get whitened steps."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((288, 5)).astype("f")
    return x, np.tanh(x[:, :2]), 24


def wide_net(use_gpu=True, **options):
    return hf.FFNet([5, 40, 40, 2], layers="tanh", rng=0, use_gpu=use_gpu, **options)


def test_a_whitened_update_is_one_graph(machine, monkeypatch):
    counts, make = [], Bursts.make

    def counting(*given):
        made = []
        counts.append(counted(machine, lambda: made.append(make(*given))))
        return made[0]

    monkeypatch.setattr(Bursts, "make", counting)
    x, y, batch = many_batches()
    history = wide_net().run_epochs(x, y, None, 2, batch, print_period=None)
    assert history.preconditioner == ["whitening"] * 2
    assert len(counts) == 2 and counts[1].keys() == {"graph launches", "uploaded bytes"}
    assert counts[1]["graph launches"] == 11


def test_whitened_updates_follow_a_changed_loss_and_other_data(gpu):
    def trained(use_gpu):
        sparsity = hf.loss_funcs.SparseL2(0.0)
        net = wide_net(use_gpu, loss_type=[hf.loss_funcs.SquaredError(), sparsity])

        def strengthen(*_):
            sparsity.weight += 0.5

        for seed in range(2):
            x, y, batch = many_batches(seed)
            history = net.run_epochs(x, y, None, 2, batch, print_period=None, callback=strengthen)
            assert history.preconditioner == ["whitening"] * 2
        return net.W

    np.testing.assert_allclose(trained(True), trained(False), atol=1e-3)


def test_a_replay_gathers_from_data_that_has_left_the_device_and_come_back(gpu):
    net, (x, y, batch) = wide_net(), many_batches()
    learner = net._learner
    data, gradients = learner.checked_data(x, y), []
    for has_left in (False, False, False, True):
        if has_left:
            learner.backend.fill(data.on_device(learner.backend, data.inputs), np.nan)
            data.leave(learner.backend)
        learner.cache(data.rows(np.arange(batch)), Request(with_gradient=True))
        gradients.append(net.calc_grad())
    np.testing.assert_array_equal(gradients[1:], gradients[:-1])
    assert np.isfinite(gradients).all()


def test_data_and_weights_cross_the_bus_once(machine):
    def traffic(epochs):
        net = hf.FFNet([300, 8, 300], use_gpu=True, rng=0)
        x = RNG.random((12, 300), np.float32)
        optimizer = hf.opt.HessianFree(CG_iter=2, preconditioner=None)
        counts = counted(
            machine, lambda: net.run_epochs(x, x, optimizer, epochs, 6, print_period=None)
        )
        return counts, x.nbytes, net.W.nbytes

    (short, data, weights), (long, _, _) = traffic(1), traffic(3)
    assert short["uploaded bytes"] < 1.1 * (data + weights)  # the data, and CG's zero start
    assert (long - short)["uploaded bytes"] < 0.1 * data
    assert (long - short)["downloaded bytes"] < 0.6 * weights


def test_a_pickled_optimizer_keeps_its_warm_start_on_the_device(machine):
    net = hf.FFNet([5, 300, 2], use_gpu=True, rng=0)
    train(net, 1, hf.opt.HessianFree(CG_iter=2, preconditioner=None))
    twin = pickle.loads(pickle.dumps(net))
    original, restored = (
        counted(machine, partial(train, each, 2, each.optimizer))["downloaded bytes"]
        for each in (net, twin)
    )
    assert restored == original


def test_replays_follow_changes(gpu):
    def run(use_gpu):
        sparsity = hf.loss_funcs.SparseL2(0.1)
        optimizer = hf.opt.HessianFree(CG_iter=6, preconditioner=None)
        losses = [
            hf.loss_funcs.SquaredError(),
            sparsity,
            hf.loss_funcs.StructuralDamping(1, None, optimizer),
        ]
        net = new_net(
            use_gpu, layers=["linear", hf.nl.ReLU(2), "tanh"], loss_type=losses, dtype=float
        )
        changes = [
            lambda: setattr(optimizer, "damping", 3.0),
            lambda: setattr(sparsity, "weight", 0.02),
            lambda: setattr(net.layers[1], "max", 0.5),
            lambda: setattr(net, "mask", [0, 1, 2]),
            lambda: net.mask.append(50),
            lambda: net.layers.__setitem__(2, hf.nl.Logistic()),
            lambda: net.W.__imul__(0.9),
            lambda: setattr(optimizer, "weight_decay", 0.01),
        ]
        train(net, 8, optimizer, minibatch_size=10, callback=lambda *_: changes.pop(0)() is True)
        train(net, 1, optimizer, minibatch_size=7)
        return net.W

    np.testing.assert_allclose(run(True), run(False), atol=1e-8)


def test_runs_repeat_bit_for_bit(gpu):
    first, second = new_net(), new_net()
    train(first, minibatch_size=10), train(second, minibatch_size=10)
    np.testing.assert_array_equal(first.W, second.W)


def test_a_failed_recording_leaves_the_stream_usable(gpu):
    backend = GpuBackend(np.float32)
    out, values = backend.vector(3), iter([1.0])

    def work():
        backend.fill(out, 7)
        with backend.branch():
            backend.fill(out, next(values))
        backend.join()

    replay = backend.record(work)
    replay()
    with pytest.raises(StopIteration):
        replay()
    backend.fill(out, 2)
    backend.join()
    assert backend.download(out).tolist() == [2, 2, 2]


def test_the_emulator_refuses_what_a_capture_may_not_do(machine):
    backend = GpuBackend(np.float32)
    out = backend.vector(3)
    for work in (lambda: backend.vector(3), lambda: backend.download(out)):
        replay = backend.record(work)
        replay()
        with pytest.raises(Exception, match="during a graph capture"):
            replay()


def test_a_discarded_net_frees_its_memory(machine):
    def in_use():
        train(new_net(), 1)
        gc.collect()
        return machine.bytes_in_use()

    assert in_use() == in_use()


def test_nets_work_from_another_thread(gpu):
    nets = [new_net()]

    def work():
        train(nets[0])
        nets.append(new_net())
        nets[1].predict(np.ones((1234, 5)))  # a size that the pool has yet to see
        train(nets[1])

    for target in (work, lambda: nets.append(hf.FFNet([777, 3], use_gpu=True))):
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()
    assert len(nets) == 3
    np.testing.assert_array_equal(nets[0].W, nets[1].W)


def test_an_interrupt_in_a_pass_leaves_the_net_usable(gpu, monkeypatch):
    monkeypatch.setattr(GpuBackend, "can_chain", lambda *_: False)  # so that it sums on a branch
    net = hf.FFNet([5, 2], rng=0, use_gpu=True)
    net.cache_minibatch(X, Y)
    expected = net.calc_G(net.W)
    net.calc_grad()
    net.cache_minibatch(X, Y)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GpuBackend, "sum_cols", Mock(side_effect=KeyboardInterrupt))
        net.calc_G(net.W)
    assert net.calc_grad().any()
    np.testing.assert_array_equal(net.calc_G(net.W), expected)


@pytest.mark.parametrize("name", ["skips", "rnn with recurrent logits", "rnn recurring everywhere"])
@pytest.mark.parametrize("level", [Precision.TF32, Precision.BF16])
def test_an_overflow_in_one_product_does_not_reach_the_next(name, level, small_products_count):
    net, inputs, targets = CASES[name].build(hf, use_gpu=True, dtype=np.float32)
    net.cache_minibatch(inputs, targets)
    backend, curvature = backend_of(net), objective_of(net).curvature(level)
    results, out = [], backend.vector(net.W.size)
    for v in (net.W, np.full_like(net.W, np.inf), net.W):
        curvature.apply(backend.to_device(v), out)
        results.append(backend.download(out))
    np.testing.assert_array_equal(results[2], results[0])


def test_windows_share_their_copies_of_the_weights(machine):
    def scratch_bytes(truncation):
        net = hf.RNNet([1, 64, 1], truncation=truncation, use_gpu=True, rng=0)
        net.cache_minibatch(np.ones((1, 32, 1)), np.ones((1, 32, 1)))
        gc.collect()
        before = machine.bytes_in_use()
        objective_of(net).curvature(Precision.TF32)
        return machine.bytes_in_use() - before

    assert scratch_bytes((2, 2)) < 2 * scratch_bytes(None)


def test_a_net_moves_between_devices(gpu):
    net = new_net()
    error = train(net).train_error[-1]
    net.use_GPU = False
    assert net.error(inputs=X, targets=Y) == pytest.approx(error, rel=1e-5)
    assert train(net, optimizer=net.optimizer).train_error[-1] < error


def test_GPU_calc_G_returns_what_it_is_given(gpu):
    net = new_net()
    net.cache_minibatch(X, Y)
    v = RNG.standard_normal(net.W.size, np.float32)
    expected, v_gpu = net.calc_G(v, 0.5), gpu.to_gpu(v)
    np.testing.assert_array_equal(net.GPU_calc_G(v, 0.5), expected)
    np.testing.assert_array_equal(net.GPU_calc_G(v_gpu, 0.5).get(), expected)
    assert net.GPU_calc_G(v_gpu, 0.5, out=v_gpu) is v_gpu
    np.testing.assert_array_equal(v_gpu.get(), expected)
    with pytest.raises(RuntimeError, match="use_gpu=True"):
        new_net(use_gpu=False).GPU_calc_G(v)


@pytest.fixture
def small_products_count(gpu, monkeypatch):
    if Precision.BF16 not in GpuBackend(np.float32).precisions():
        pytest.skip("this card has only full precision")
    tune(monkeypatch, tuning, "SOLVER", rounding_flops=0)


def test_auto_precision_starts_fast_and_ends_precise(small_products_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((24, 4)) * [1, 0.3, 0.1, 0.03] @ np.linalg.qr(rng.random((4, 4)))[0]
    net, used = hf.FFNet([4, 1], "linear", rng=0, use_gpu=True), []
    optimizer = hf.opt.HessianFree(CG_iter=8, init_damping=1e-5, preconditioner=None)
    history = net.run_epochs(
        *(x, x @ [3, -2, 5, 1], optimizer, 6),
        target_err=0,
        print_period=None,
        callback=lambda *_: used.append(optimizer.last_update.precision),
    )
    assert used[0] == "bf16" and used[-1] == "full"
    assert history.train_error[-1] < 1e-11


def test_precision_by_hand_and_in_float64(small_products_count):
    def solution(**options):
        net = new_net(W_init_params={"init_type": "sparse"})
        net.optimizer = hf.opt.HessianFree(**options)
        net.cache_minibatch(X, Y)
        return net.optimizer.conjugate_gradient(0 * net.W, net.calc_grad(), 3)[-1][1]

    full = solution(precision="full")
    np.testing.assert_array_equal(solution(), full)
    assert 1e-4 < np.abs(solution(precision="bf16") - full).max() / np.abs(full).max() < 0.05

    net = new_net(dtype=np.float64)
    train(net, 1, hf.opt.HessianFree(CG_iter=3, precision="bf16", preconditioner=None))
    assert net.optimizer.last_update.precision == "full"


def test_an_older_card_uses_full_precision(machine, fresh_device, monkeypatch):
    monkeypatch.setattr(machine, "capability", (7, 5))
    net = new_net()
    train(net, 1, hf.opt.HessianFree(CG_iter=3, precision="bf16", preconditioner=None))
    assert net.optimizer.last_update.precision == "full"


def test_without_cublas_it_warns_once_and_uses_shared_dot(fresh_device, monkeypatch):
    monkeypatch.setitem(sys.modules, "skcuda.cublas", None)
    net, reference = new_net(), new_net(use_gpu=False)
    with pytest.warns(RuntimeWarning, match="shared_dot") as caught:
        train(net), train(new_net())
    assert len(caught) == 1
    train(reference)
    np.testing.assert_allclose(net.W, reference.W, atol=1e-3)


@pytest.mark.parametrize(
    ("sabotage", "named"),
    [
        ("sys.modules['pycuda.driver'] = None", "PyCUDA.*pip install"),
        ("driver.Device = lambda _: exec('raise driver.Error(100)')", "visible NVIDIA GPU.*driver"),
        ("driver.init = bytes([0xFF]).decode", "visible NVIDIA GPU.*stub"),
        ("driver.machine.driver = 11, 8", r"newer driver .*CUDA 11\.8.*update"),
        ("os.environ.clear()", "nvcc.*CUDA Toolkit"),
    ],
    ids=["PyCUDA", "GPU", "stub driver", "old driver", "nvcc"],
)
def test_what_is_missing_is_named(sabotage, named):
    program = f"""
import os, sys
from tests.emulator import driver, install
install()
{sabotage}
import hessianfree as hf
hf.FFNet([1, 1]).run_epochs([1, 2], [0, 1], max_epochs=2)
print(hf.gpu_enabled)
hf.FFNet([1, 1], use_gpu=True)
"""
    environment = os.environ | {"PYTHONPATH": SEARCH_PATH}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert result.stdout.endswith("False\n") and result.stderr.count("Traceback") == 1
    assert re.search(f"(?s)GPUUnavailableError: .*{named}", result.stderr)


def test_info(gpu):
    info = hf.gpu.info()
    assert info["device"] and 0 <= info["free memory"] <= info["memory"]
    assert info["hessianfree"] == hf.__version__
    for name in ("driver", "cuBLAS"):
        assert 12 <= int(info[name].split(".")[0]) < 20
