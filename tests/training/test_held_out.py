"""The rows that a run holds out, the weights that it falls back on, and its end by itself."""

import copy
import inspect
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.training import held_out, regularisation, tuning
from hessianfree.training.feed import Feed

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (400, 3))
CLEAN = np.sin(2 * X[:, :1]) + X[:, 1:2] * X[:, 2:]
NOISY = CLEAN + 0.4 * RNG.standard_normal(CLEAN.shape)
HELD = held_out.spread_rows(400, 40)
OTHERS = np.delete(np.arange(400), HELD)


@pytest.fixture
def small(monkeypatch):
    """400 rows count as many, 60 updates as a long wait, and a gain of 3% as none."""
    quick = replace(tuning.CONVERGENCE, least_updates=60, least_gain=0.03)
    monkeypatch.setattr(tuning, "HELD_OUT", replace(tuning.HELD_OUT, least=40, most_share=0.15))
    monkeypatch.setattr(tuning, "CONVERGENCE", quick)
    monkeypatch.setattr(tuning, "LOOP", replace(tuning.LOOP, first_rows=120))


@pytest.fixture
def overfits(small, monkeypatch):
    monkeypatch.setattr(regularisation, "follow_gap", lambda *_: None)


def new_net(width=24, outputs=(1, "linear"), **options):
    layers = [nn.Input(3), nn.Dense(width, "tanh"), nn.Dense(width, "tanh"), nn.Dense(*outputs)]
    net = hf.FFNet(layers, **{"rng": 0, "dtype": "f8"} | options)
    net.optimizer = hf.opt.HessianFree(weight_decay="auto", preconditioner="kronecker")
    return net


def run(net, epochs=None, x=X, y=NOISY, **options):
    options = {"minibatch_size": 120, "print_period": None} | options
    return net.run_epochs(x, y, max_epochs=epochs, **options)


def half_squared(net, rows, y=NOISY):
    return np.nansum((net.predict(X[rows]) - y[rows]) ** 2) / 2 / len(rows)


# The defaults


@pytest.mark.parametrize(("rows", "batch"), [(3000, 3000), (10_000, 2500)])
def test_batches_are_automatic(rows, batch):
    assert inspect.signature(hf.RNNet.run_epochs).parameters["minibatch_size"].default == "auto"
    x = np.linspace(-1, 1, rows)
    history = hf.FFNet([1, 2, 1], rng=0).run_epochs(x, x**2, max_epochs=1, print_period=None)
    assert history.minibatch_size == [pytest.approx(batch, rel=0.4)]
    assert (history.minibatch_size == [rows]) == (rows == batch)


def test_a_time_limit_lifts_the_limit_on_epochs(capsys):
    def epochs(**limit):
        options = {"target_err": None, "callback": lambda _, history: len(history.seconds) == 120}
        history = hf.FFNet([3, 1], rng=0).run_epochs(
            X, X[:, 0] > 0, hf.opt.SGD(), **options | limit
        )
        return len(history.seconds)

    assert (epochs(), epochs(max_time=99), epochs(max_time=99, max_epochs=7)) == (100, 120, 7)


def test_the_schedule_goes_on_across_calls_and_files(small, monkeypatch):
    monkeypatch.setattr(tuning, "LOOP", replace(tuning.LOOP, first_rows=50, doubling=20))
    whole, net = run(new_net(4), 6, minibatch_size="auto").minibatch_size, new_net(4)
    first = run(net, 3, minibatch_size="auto").minibatch_size
    net.save("net.npz")
    assert whole[-1] > whole[0]
    for later in (hf.load("net.npz"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net):
        assert first + run(later, 3, minibatch_size="auto").minibatch_size == whole


def test_a_checkpoint_on_all_rows_goes_on_with_all(small):
    net, expected = new_net(4), new_net(4)
    run(new_net(4), 2, minibatch_size=None, checkpoint="run.npz")
    assert run(net, 4, minibatch_size="auto", checkpoint="run.npz").minibatch_size == [400] * 4
    run(expected, 4, minibatch_size=None)
    np.testing.assert_array_equal(net.W, expected.W)


# The rows


@pytest.mark.parametrize("rows", [3600, 60_000, 2**16, 10**6])
def test_the_rows_are_spread_over_sorted_and_periodic_data(rows):
    chosen = held_out.spread_rows(rows, count := max(250, min(rows // 32, 8000)))
    assert len(set(chosen)) == count and chosen.min() >= 0 and chosen.max() < rows
    np.testing.assert_allclose(np.bincount(chosen * 10 // rows), count / 10, atol=3)
    for period in (2, 4, 10):
        np.testing.assert_allclose(np.bincount(chosen % period), count / period, rtol=0.3)


@pytest.mark.parametrize("size", ["auto", 120, 100])
def test_they_are_in_no_batch_of_any_call(small, monkeypatch, size):
    batches, select, net = [], Feed.select, new_net(4)
    monkeypatch.setattr(Feed, "select", lambda *given: (batches.append(given[1]), select(*given)))
    for _ in range(2):
        batches.clear()
        run(net, 1, minibatch_size=size)
        np.testing.assert_array_equal(np.sort(np.concatenate(batches)), OTHERS)
        assert list(map(len, batches)) == ([100, 100, 100, 60] if size == 100 else [120] * 3)


@pytest.mark.parametrize("limit", [None, 150_000])
def test_their_loss_and_that_of_the_others_steer_the_decay(small, monkeypatch, use_gpu, limit):
    heard, y = [], np.where(np.arange(400)[:, None] % 20, NOISY, np.nan)
    monkeypatch.setattr(tuning, "HELD_OUT", replace(tuning.HELD_OUT, least=38))
    monkeypatch.setattr(regularisation.Regulariser, "after_epoch", lambda _, *x: heard.append(x))
    np.save("x.npy", X)
    net = new_net(4, use_gpu=use_gpu, memory_limit=limit and limit * (100 if use_gpu else 1))
    history = run(net, 2, np.load("x.npy", mmap_mode="r"), y, restore_best=False)
    expected = half_squared(net, OTHERS, y), half_squared(net, HELD, y)
    assert heard[-1] == pytest.approx(expected)
    assert history.held_out_error == [loss for _, loss in heard]
    assert history.train_error[-1] == pytest.approx(half_squared(net, range(400), y))


def test_sequences_of_different_lengths_are_held_out_whole(small):
    x = [X[index : index + 2 + index % 3, :1] for index in np.arange(400) % 390]
    y = [each.cumsum(0) / 2 for each in x]
    net = hf.RNNet([nn.Input(1), nn.Recurrent(3), nn.Dense(1)], rng=0, dtype="f8")
    history = run(net, 1, x, y, optimizer=new_net().optimizer)
    expected = net.error(net.W, [x[i] for i in HELD], [y[i] for i in HELD])
    assert history.held_out_error == [pytest.approx(expected)]


@pytest.mark.parametrize(
    "options",
    [
        {"minibatch_size": None},
        {"x": X[:200], "y": NOISY[:200]},
        {"y": np.where(np.arange(400)[:, None] % 4, np.nan, NOISY)},
        {"optimizer": hf.opt.HessianFree(weight_decay=0, preconditioner="kronecker")},
        {"optimizer": hf.opt.HessianFree(weight_decay="auto")},
        {"optimizer": hf.opt.SGD(0.1)},
    ],
    ids=["full batch", "few rows", "few targets", "given decay", "exact", "SGD"],
)
def test_other_runs_train_on_all_rows(small, options):
    assert run(new_net(2), 2, **copy.deepcopy(options)).held_out_error == [None, None]


# The weights


def test_a_run_that_overfits_ends_with_its_best_weights_and_goes_on_from_its_latest(overfits):
    net, unbroken = new_net(), new_net()
    history = run(net, 90, patience=math.inf, file_output="run", checkpoint="run.npz")
    errors = history.held_out_error
    assert errors[-1] > 1.1 * min(errors) and history.restored_epoch == np.argmin(errors)
    assert half_squared(net, HELD) == pytest.approx(min(errors))
    for stored in (np.load("run_weights.npy"), hf.load("run.npz").W):
        np.testing.assert_array_equal(stored, net.W)

    best, later = net.W.copy(), run(net, 2)
    assert later.held_out_error == run(unbroken, 92, patience=math.inf).held_out_error[90:]
    assert later.restored_epoch == -1
    np.testing.assert_array_equal(net.W, best)


def test_it_keeps_the_latest_if_told_to_or_if_the_rows_may_have_been_learnt(overfits):
    assert run(new_net(), 90, restore_best=False).restored_epoch is None
    net = new_net()
    run(net, 20, minibatch_size=None, optimizer=hf.opt.HessianFree(weight_decay=0))
    history = run(net, 30, optimizer=new_net().optimizer)
    assert history.held_out_error[-1] > 1.1 * history.held_out_error[0]
    assert history.restored_epoch is None


def test_it_does_not_undo_what_a_callback_did(overfits):
    def prune(net, history):
        if len(history.seconds) == 5:
            net.W[:72], net.mask = 0, np.arange(72)

    net = new_net()
    run(net, 8, callback=prune)
    assert not net.W[:72].any()


@pytest.mark.parametrize("kind", ["softmax", "log_softmax"])
def test_a_classifier_is_judged_by_its_probabilities(overfits, monkeypatch, kind):
    monkeypatch.setattr(tuning, "HELD_OUT", replace(tuning.HELD_OUT, doubt=0))
    losses, y, errors = hf.loss_funcs, np.eye(2)[(NOISY[:, 0] > 0) * 1], []
    is_log = kind == "log_softmax"
    loss = losses.NegativeLogLikelihood() if is_log else losses.CrossEntropy()
    net = new_net(outputs=(2, hf.nl.LogSoftmax() if is_log else kind), loss_type=loss)

    def score(net, _):
        outputs = net.predict(X[HELD])
        errors.append(np.square((np.exp(outputs) if is_log else outputs) - y[HELD]).sum())

    history = run(net, 40, y=y, callback=score, patience=math.inf)
    assert history.restored_epoch == np.argmin(errors) != np.argmin(history.held_out_error)


# The end


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": hf.opt.HessianFree(weight_decay=2e-3, preconditioner="kronecker")},
        {"optimizer": hf.opt.HessianFree(weight_decay=2e-3, preconditioner="exact")},
        {"minibatch_size": None, "optimizer": hf.opt.HessianFree(weight_decay=1e-4)},
    ],
    ids=["held out", "objective", "exact", "full batch"],
)
def test_a_noisy_run_ends_by_itself_and_resumes_exactly(small, options):
    def train(epochs, **more):
        net = new_net(6)
        return net, run(net, epochs, max_time=30, **copy.deepcopy(options), **more)

    net, history = train(None)
    assert history.stop_reason == "converged"
    assert half_squared(net, range(400), CLEAN) < 0.2 * np.var(NOISY - CLEAN)
    train(len(history.seconds) - 9, checkpoint="run.npz")
    run(new_net(6), max_time=0, checkpoint="run.npz", **copy.deepcopy(options))
    for _ in range(2):  # a run that has ended stays so
        resumed, again = train(None, checkpoint="run.npz")
        assert vars(again) | {"seconds": 0} == vars(history) | {"seconds": 0}
        np.testing.assert_array_equal(resumed.W, net.W)


def test_a_fit_without_noise_goes_on(small):
    history = run(new_net(8), 120, y=CLEAN, target_err=0)
    assert (
        history.stop_reason == "max_epochs"
        and history.held_out_error[-1] < history.held_out_error[60]
    )


def test_a_plateau_is_not_the_end(overfits):
    parity = np.sign(np.sin(40 * X).prod(1))
    assert run(new_net(2), 120, y=parity).stop_reason == "max_epochs"


def test_a_patience_replaces_the_rule(small):
    epochs = len(run(new_net(6), 500).seconds)
    assert run(new_net(6), epochs + 5, patience=math.inf).stop_reason == "max_epochs"


def test_a_small_autoencoder_does_not_learn_its_rows_by_heart():
    images = hf.demos.datasets.digits()[0].pixels
    errors = []
    for decay in "auto", 0:
        layers = [nn.Input(64), nn.Dense(40, "tanh"), nn.Dense(6), nn.Dense(40, "tanh")]
        net = hf.FFNet(
            [*layers, nn.Dense(64, "logistic")], loss_type=hf.loss_funcs.BinaryCrossEntropy(), rng=0
        )
        optimizer = hf.opt.HessianFree(weight_decay=decay)
        net.run_epochs(images[:400], images[:400], optimizer, 50, print_period=None)
        errors.append(np.square(net.predict(images[400:]) - images[400:]).mean())
    assert errors[0] < 0.75 * errors[1]
