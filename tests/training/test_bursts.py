"""Whitened updates in a row, each as one replay."""

import gc
import weakref

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import NumpyBackend
from hessianfree.backend.tape import Tape
from hessianfree.cuda.backend import GpuBackend
from hessianfree.curvature import whitening
from hessianfree.optimizers import tuning as step_tuning
from hessianfree.training import bursts, tuning
from hessianfree.training.feed import Feed
from tests.conftest import tune

ROWS, BATCH = 170, 12
CASES = {
    "plain": {},
    "dropout": {"middle": [nn.Dropout(0.2)]},
    "other units": {"units": 300},
    "a given decay": {"units": 300, "optimizer": {"weight_decay": 0.01}},
    "frozen weights": {"frozen": slice(5, 30)},
    "bfloat16": {"optimizer": {"precision": "bf16"}},
}


@pytest.fixture(autouse=True)
def _everything_happens_soon(monkeypatch):
    soon = whitening.WhiteningSettings(ramp=4, period=3, halvings=(7, 20))
    monkeypatch.setattr(whitening, "WhiteningSettings", lambda: soon)
    tune(monkeypatch, step_tuning, "NOISY", check_period=9)
    tune(monkeypatch, step_tuning, "CHOICE", exact_products=0, rounded_exact_products=0)


def trained(middle=(), units=1, optimizer=(), frozen=None, epochs=2, **options):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, 3))
    layers = [nn.Input(3), nn.Dense(9, "tanh"), *middle, nn.Dense(2)]
    net = hf.FFNet(layers, rng=0, use_gpu=True)
    if frozen:
        net.mask = np.zeros(len(net.W), bool)
        net.mask[frozen] = True
    data = units * (x + 2 * (units > 1)), units * np.sin(x[:, :2])
    optimizer = hf.opt.HessianFree(**dict(optimizer))
    history = net.run_epochs(*data, optimizer, epochs, BATCH, print_period=None, **options)
    assert set(history.preconditioner) == {"whitening"}
    return net, history


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_they_equal_single_updates_bit_for_bit(case, gpu, monkeypatch):
    made, make = [], bursts.Bursts.make
    monkeypatch.setattr(bursts.Bursts, "make", lambda *x: made.append(make(*x)) or made[-1])
    quick, history = trained(**case)
    assert sum(made) >= 20
    monkeypatch.setattr(bursts.Bursts, "make", lambda *_: 0)
    single, expected = trained(**case)
    np.testing.assert_array_equal(quick.W, single.W)
    assert history.train_error == expected.train_error
    np.testing.assert_equal(*(net.optimizer._stepper.state_dict() for net in (quick, single)))
    assert quick._learner.draws == single._learner.draws


def test_a_checkpoint_goes_on_exactly_from_between_two(gpu, monkeypatch):
    whole, _ = trained()
    looks = iter([False, True])
    with monkeypatch.context() as patch:
        patch.setattr(hf.training.loop.Run, "_is_out_of_time", lambda _: next(looks, True))
        _, history = trained(checkpoint="run.npz")
    assert history.stop_reason == "max_time"
    np.testing.assert_array_equal(trained(checkpoint="run.npz")[0].W, whole.W)


def test_the_last_batch_stays_cached(gpu, monkeypatch):
    monkeypatch.setitem(globals(), "ROWS", 14 * BATCH)
    quick, _ = trained(epochs=1)
    monkeypatch.setattr(bursts.Bursts, "make", lambda *_: 0)
    np.testing.assert_array_equal(quick.inputs, trained(epochs=1)[0].inputs)


@pytest.mark.parametrize(("name", "value"), [("use_gpu", False), ("memory_limit", 10**6)])
def test_their_memory_is_freed_once_they_stop(name, value, gpu):
    strategies, alive = [], []

    def callback(net, _):
        strategies.append(weakref.ref(net.optimizer._stepper._strategy))
        gc.collect()
        alive.append(strategies[0]() is not None)
        setattr(net, name, value)

    trained(callback=callback)
    assert alive == [True, False]


@pytest.mark.parametrize("width", [1, 3, 2051])
def test_a_tape_plays_its_records_in_turn(width, use_gpu):
    backend = (GpuBackend if use_gpu else NumpyBackend)(np.float32)
    outs = backend.vector(width, np.int64), backend.vector(2, np.float64)
    tape, rng = Tape(backend, outs, 3), np.random.default_rng(0)
    play = backend.record(tape.play)
    for count in (3, 2):
        records = [(rng.integers(2**40, size=width), rng.random(2)) for _ in range(count)]
        tape.load(records)
        for record in records:
            play()
            np.testing.assert_equal(tuple(map(backend.download, outs)), record)


def test_a_hurried_shuffle_deals_each_row_once_and_mixes_sorted_rows(monkeypatch):
    tune(monkeypatch, tuning, "LOOP", shuffled_pieces=64)
    learner = hf.FFNet([1, 1], rng=0)._learner
    feed = Feed(learner, learner.checked_data(np.zeros((5003, 1)), np.zeros((5003, 1))))
    feed.hold_out(np.arange(3))
    first, second = (feed.deal(lambda rows: [rows // 10] * 10, True) for _ in range(2))
    for batches in first, second:
        np.testing.assert_array_equal(np.sort(np.concatenate(batches)), np.arange(3, 5003))
        assert np.abs(np.mean(batches, axis=1) - 2500).max() < 300  # 4.6 deviations
    assert max(np.isin(batch, first[0]).mean() for batch in second) < 0.35
