"""Runs that are broken off, by every means, and taken up again."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.optimizers import SGD, HessianFree
from hessianfree.optimizers.gauss_newton import GaussNewtonStepper
from hessianfree.saving import checkpoints
from hessianfree.training import tuning
from tests.conftest import SEARCH_PATH, tune

ROOT = Path(__file__).parents[2]
X = np.random.default_rng(0).uniform(-1, 1, (900, 2))
Y = np.sin(3 * X[:, 0]) * X[:, 1] + 0.1 * np.random.default_rng(1).standard_normal(900)


class Momentum(hf.opt.Optimizer):
    def compute_update(self, printing=False):
        self.velocity = 0.9 * getattr(self, "velocity", 0) - 0.05 * self.net.calc_grad()
        return self.velocity


SETUPS = {
    "exact": (HessianFree, None),
    "plain": (lambda: HessianFree(8, preconditioner=None), 200),
    "diagonal": (lambda: HessianFree(8, preconditioner="diagonal"), 100),
    "kronecker": (lambda: HessianFree(preconditioner="kronecker"), 290),
    "averaged": (lambda: HessianFree(preconditioner="kronecker"), "auto"),
    "descent": (lambda: SGD(0.1), 300),
    "user's own": (Momentum, 300),
}


@pytest.fixture(autouse=True)
def _auto_batches_that_grow_soon(monkeypatch):
    tune(monkeypatch, tuning, "LOOP", first_rows=150)
    tune(monkeypatch, tuning, "LOOP", doubling=25)


def train(setup="kronecker", epochs=10, seed=0, width=6, use_gpu=False, **options):
    new_optimizer, minibatch_size = SETUPS[setup]
    net = hf.FFNet([nn.Input(2), nn.Dense(width, "tanh"), nn.Dense(1)], rng=seed, use_gpu=use_gpu)
    options = {
        "optimizer": new_optimizer(),
        "print_period": None,
        "checkpoint": "run.npz",
    } | options
    return net, net.run_epochs(X, Y, max_epochs=epochs, minibatch_size=minibatch_size, **options)


def assert_same(found, expected):
    np.testing.assert_array_equal(found[0].W, expected[0].W)
    np.testing.assert_array_equal(found[0].best_W, expected[0].best_W)
    assert replace(found[1], seconds=[]) == replace(expected[1], seconds=[])
    assert found[1].seconds == sorted(found[1].seconds) and found[0].epoch == expected[0].epoch
    assert getattr(found[0].optimizer, "plots", 0) == getattr(expected[0].optimizer, "plots", 0)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_resumed_run_is_the_unbroken_one(setup):
    for epochs in (3, 7):
        train(setup, epochs, seed=epochs - 3)
    assert_same(train(setup, seed=9), train(setup, checkpoint=None))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_that_stops_after_every_update_is_the_unbroken_one(setup):
    for _ in range(16):
        train(setup, 18, max_time=0)
    assert_same(train(setup, 18), train(setup, 18, checkpoint=None))


def test_a_run_goes_on_on_the_other_device(gpu):
    train("averaged", 2)
    train("averaged", 3, use_gpu=True)
    np.testing.assert_allclose(
        train("averaged", 4)[0].W, train("averaged", 4, checkpoint=None)[0].W, atol=2e-3
    )


def test_a_resumed_run_on_the_gpu_is_the_unbroken_one(gpu):
    train("averaged", 2, use_gpu=True)
    assert_same(
        train("averaged", 4, use_gpu=True), train("averaged", 4, use_gpu=True, checkpoint=None)
    )


def test_a_finished_run_stays_finished_and_opens_as_a_net():
    first = train("exact", 50, target_err=0.01)
    assert first[1].stop_reason == "target_err"
    assert_same(train("exact", 50, seed=1, target_err=0.01), first)
    np.testing.assert_array_equal(hf.load("run.npz").W, first[0].W)


def test_settings_from_a_callback_carry_over_and_new_ones_win():
    def slow_down(net, history):
        net.optimizer.l_rate *= 0.5

    train("descent", 3, callback=slow_down)
    assert train("descent", 4, callback=slow_down)[0].optimizer.l_rate == 0.1 / 16
    assert train("descent", 5, optimizer=SGD(0.03))[0].optimizer.l_rate == 0.03
    assert train("descent", 6, callback=slow_down)[0].optimizer.l_rate == 0.05
    assert train("descent", 7, callback=slow_down)[0].optimizer.l_rate == 0.025


def test_a_callback_sees_each_epoch_once_however_the_run_is_cut():
    seen = []
    for _ in range(9):
        train("descent", max_time=0, callback=lambda net, _: seen.append(net.epoch))
    assert seen == [0, 1, 2]


def test_a_refusal_leaves_the_net_alone():
    train(epochs=1)
    net, _ = train(epochs=1, width=3, checkpoint=None)
    optimizer, best = net.optimizer, net.best_error
    with pytest.raises(ValueError, match="another run"):
        net.run_epochs(X, Y, SGD(), checkpoint="run.npz")
    assert net.optimizer is optimizer and net.best_error == best


def test_a_mask_from_a_callback_carries_over():
    def prune(net, history):
        if net.epoch == 1:
            net.W[:5], net.mask = 0, np.arange(5)

    for epochs in (3, 5):
        train(epochs=epochs, callback=prune)
    assert_same(train(callback=prune), train(callback=prune, checkpoint=None))
    assert not hf.load("run.npz").W[:5].any()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"width": 7}, r"Dense\(6, Tanh\(\)\).*Dense\(7"),
        ({"optimizer": SGD()}, "optimizer is HessianFree"),
    ],
)
def test_the_checkpoint_of_another_net_is_refused_and_kept(options, words):
    train(epochs=1)
    before = Path("run.npz").read_bytes()
    with pytest.raises(ValueError, match=f"another run.*{words}"):
        train(**options)
    assert Path("run.npz").read_bytes() == before


def test_other_files_are_not_replaced():
    hf.FFNet([1, 1]).save("net.npz")
    Path("notes").write_text("notes")
    for path, words in [("net.npz", "no run"), ("notes", "not a whole file")]:
        with pytest.raises(ValueError, match=words):
            train(checkpoint=path)
    with pytest.raises(FileNotFoundError, match="checkpoint must be in a folder"):
        train(checkpoint="absent/run.npz")


def test_a_version_1_checkpoint_goes_on():
    shutil.copy(ROOT / "tests" / "data" / "checkpoint-version-1.npz", "run.npz")
    stored = hf.load("run.npz").W
    net, history = train("averaged", 3, seed=1)
    np.testing.assert_array_equal(net.W, stored)
    longer = train("averaged", 6)[1]
    assert (
        longer.train_error[:3] == history.train_error
        and longer.train_error[5] < longer.train_error[2]
    )


@pytest.fixture
def ctrl_c_is_heard():
    """A shell's background jobs start with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("at_update", [1, 4, 6])
def test_ctrl_c_leaves_a_checkpoint_and_its_weights(at_update, ctrl_c_is_heard, monkeypatch):
    nets, update = [], GaussNewtonStepper.step

    def interrupted(self, *arguments):
        nets.append(self._readout.net)
        if len(nets) == at_update:
            signal.raise_signal(signal.SIGINT)
        return update(self, *arguments)

    monkeypatch.setattr(GaussNewtonStepper, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and len(nets) == at_update
    np.testing.assert_array_equal(hf.load("run.npz").W, nets[0].W)
    assert_same(train(), train(checkpoint=None))


def test_ctrl_c_in_a_callback_leaves_a_checkpoint():
    def interrupt(net, history):
        if len(history.seconds) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callback=interrupt)
    assert hf.load("run.npz").W.size and len(train(epochs=0)[1].seconds) == 3


@contextmanager
def disk_full_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_the_last_good_files(monkeypatch):
    monkeypatch.setattr(checkpoints, "WORK_PER_SAVE", 0)
    net, _ = train(epochs=2, file_output="out", plotting=True)
    net.save("net.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with disk_full_beyond(100):
        with pytest.warns(RuntimeWarning, match="training goes on"), pytest.raises(OSError):
            train(epochs=3)
        for write in [{"file_output": "out"}, {"file_output": "out", "plotting": True}]:
            with pytest.raises(OSError):
                train(epochs=1, checkpoint=None, **write)
        with pytest.raises(OSError):
            net.save("net.npz")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def is_writing():
    return any(Path().glob(".run.npz.*"))


def kill_at_random_moments():
    """Run in a process of its own, which has no threads and so may fork."""
    checkpoints.WORK_PER_SAVE, torn = 0, 0
    for kill, delay in enumerate(np.random.default_rng(0).uniform(0.005, 0.06, 50)):
        if not (child := os.fork()):
            train(epochs=10**6, file_output="out")
            os._exit(1)
        while not Path("out_weights.npy").exists():
            time.sleep(0.01)
        time.sleep(delay)
        # On some disks renaming takes nearly all the time, so every other kill waits for a write.
        for wanted in (False, True) if kill % 2 else ():
            while is_writing() != wanted:
                pass
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert hf.load("run.npz").W.shape == np.load("out_weights.npy").shape
        torn += is_writing()
    assert torn, "no kill came during a write"


def test_fifty_kills_and_a_new_process_change_nothing():
    program = "from tests.saving import test_checkpoints; test_checkpoints.kill_at_random_moments()"
    env = os.environ | {"PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], env=env, check=True, timeout=120)
    epochs = len(train(epochs=0)[1].seconds) + 2
    assert_same(train(epochs=epochs), train(epochs=epochs, checkpoint=None))
    assert not is_writing()
