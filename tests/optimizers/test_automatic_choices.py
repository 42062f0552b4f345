"""What `HessianFree` chooses by itself, and how it copes with hard starts and small batches."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import least_squares

import hessianfree as hf
from hessianfree import nn
from hessianfree.demos import datasets
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import HessianFree
from hessianfree.training import batches, tuning
from tests.conftest import tune

QUIET = {"print_period": None, "target_err": 0}
every_preconditioner = pytest.mark.parametrize(
    "preconditioner", [None, "diagonal", "kronecker", "exact"]
)


def surface(rows=60, noise=0.0):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, np.sin(2 * x[:, :1]) * x[:, 1:] + noise * rng.standard_normal((rows, 1))


def small_net(width=6, **options):
    return hf.FFNet([nn.Input(2), nn.Dense(width, "tanh"), nn.Dense(1)], rng=0, **options)


@pytest.mark.parametrize(
    ("options", "width", "minibatch_size", "expected"),
    [
        ({}, 6, None, ("exact", 4, 600)),
        ({}, 400, None, ("kronecker", 5, 600)),
        ({}, 400, 300, ("kronecker", 1, 300)),
        ({"CG_iter": 250}, 6, None, ("exact", 4, 600)),
        ({"CG_iter": 7, "preconditioner": None}, 6, None, (None, 7, 600)),
        ({"CG_iter": 2}, 400, None, ("kronecker", 2, 600)),
        ({"CG_iter": 90, "preconditioner": "kronecker"}, 6, None, ("kronecker", 5, 600)),
        ({"preconditioner": None, "curvature_batch": 50}, 6, None, (None, 250, 50)),
    ],
)
def test_history_says_what_was_chosen(options, width, minibatch_size, expected):
    net = small_net(width)
    history = net.run_epochs(*surface(600), HessianFree(**options), 1, minibatch_size, **QUIET)
    assert (*history.preconditioner, *history.CG_iter, *history.curvature_batch) == expected
    assert history.minibatch_size == [minibatch_size or 600] and history.averaged == [False]


def test_cg_iter_only_caps():
    late, nets = HessianFree(), [small_net(100) for _ in range(3)]
    late.CG_iter = 9
    for net, optimizer in zip(nets, [HessianFree(), HessianFree(250), late], strict=True):
        net.run_epochs(*surface(200), optimizer, 2, 64, **QUIET)
    np.testing.assert_array_equal([net.W for net in nets], [nets[0].W] * 3)


@pytest.mark.parametrize(
    ("units", "sequences", "steps", "expected"),
    [
        (16, 247, 500, ["kronecker"] * 2),
        (12, 100, 20, ["exact"] * 2),
        (16, 4, 40, ["kronecker", "exact"]),
    ],
)
def test_exact_updates_wait_until_they_are_worth_their_cost(units, sequences, steps, expected):
    net = hf.RNNet([nn.Input(1), nn.Recurrent(units), nn.Dense(1)], rng=0, dtype=np.float64)
    x, y = np.random.default_rng(0).standard_normal((2, sequences, steps, 1)) / 2
    optimizer, epochs = HessianFree(weight_decay=0), 120 if sequences < 10 else 1
    chosen = net.run_epochs(x, y, optimizer, epochs, **QUIET).preconditioner
    assert [chosen[0], chosen[-1]] == expected


def test_the_default_reaches_scipys_minimum():
    (x, y), net = surface(noise=0.05), small_net(3, dtype=np.float64)
    net.run_epochs(x, y, HessianFree(weight_decay=1e-4), 500, **QUIET)

    def residuals(w):
        return np.append((net.forward(x, w)[-1] - y) / np.sqrt(len(x)), 1e-2 * w)

    polished = least_squares(residuals, net.W, method="lm")
    assert np.sum(residuals(net.W) ** 2) / 2 == pytest.approx(polished.cost, rel=1e-9)


@every_preconditioner
def test_identical_columns_without_damping(preconditioner, use_gpu):
    net = hf.FFNet([2, 1], "linear", load_weights=np.zeros(3, np.float32), use_gpu=use_gpu)
    x, optimizer = [[1, 1], [2, 2], [3, 3]], HessianFree(None, 0, preconditioner=preconditioner)
    net.run_epochs(x, [2, 4, 6], optimizer, 15, **QUIET)
    np.testing.assert_allclose(net.predict(x)[:, 0], [2, 4, 6], atol=1e-5)


@every_preconditioner
@pytest.mark.parametrize("damping", [0, 1e-30, 1e9, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_damping_recovers_from_any_start(preconditioner, damping, dtype):
    optimizer = HessianFree(30, damping, preconditioner=preconditioner)
    history = small_net(dtype=dtype).run_epochs(*surface(), optimizer, 80, **QUIET)
    assert history.train_error[-1] < 1e-4


@every_preconditioner
def test_a_run_that_cannot_progress_says_so(preconditioner):
    net, optimizer = hf.FFNet([1, 1], "linear", rng=0), HessianFree(preconditioner=preconditioner)
    history = net.run_epochs([0, 0], [0, 1], optimizer, 10**6, **QUIET)
    assert history.stop_reason == "stalled" and len(history.seconds) < 100
    assert net.predict([0]) == pytest.approx(0.5, abs=1e-3)


@every_preconditioner
def test_a_perfect_start_stays_put(preconditioner, use_gpu):
    net = hf.FFNet([1, 1], "linear", load_weights=np.float32([2, 0]), use_gpu=use_gpu)
    net.run_epochs([1, 2], [2, 4], HessianFree(3, preconditioner=preconditioner), 2, **QUIET)
    np.testing.assert_array_equal(net.W, [2, 0])


@every_preconditioner
@pytest.mark.parametrize("minibatch_size", [None, 20])
def test_frozen_weights_stay_and_the_rest_learn(preconditioner, minibatch_size, use_gpu):
    net = small_net(use_gpu=use_gpu)
    net.mask, start = np.arange(net.W.size) % 4 == 0, net.W.copy()
    optimizer = HessianFree(3, preconditioner=preconditioner, weight_decay=1e-3)
    history = net.run_epochs(*surface(), optimizer, 3, minibatch_size, **QUIET)
    np.testing.assert_array_equal(net.W[net.mask], start[net.mask])
    assert history.train_error[-1] < 0.9 * net.error(start, *surface())


@pytest.mark.parametrize("preconditioner", ["auto", "diagonal", None])
def test_batches_of_eight_train_a_classifier(preconditioner):
    images, _ = datasets.digits()
    x, y = images.pixels[:400], np.eye(10)[images.labels[:400]]
    layers = [nn.Input(64), nn.Dense(24, "relu"), nn.Dense(10, "softmax")]
    net = hf.FFNet(layers, loss_type=hf.loss_funcs.CrossEntropy(), rng=0)
    optimizer = HessianFree(20, preconditioner=preconditioner)
    errors = net.run_epochs(x, y, optimizer, 14, 8, **QUIET).train_error
    assert max(errors[1:]) < errors[0] and errors[-1] < 0.15


@pytest.mark.parametrize("preconditioner", ["auto", "exact", None])
def test_batches_of_eight_train_a_regression(preconditioner):
    optimizer = HessianFree(preconditioner=preconditioner)
    errors = small_net(12).run_epochs(*surface(400, 0.05), optimizer, 12, 8, **QUIET).train_error
    assert errors[-1] < 2 * 0.05**2 / 2


def test_products_use_the_curvature_batch_and_the_gradient_all_rows(use_gpu):
    x, y = surface()
    net = hf.FFNet([2, 1], "linear", load_weights=np.zeros(3), dtype=np.float64, use_gpu=use_gpu)
    net.optimizer = HessianFree(3, 1, curvature_batch=20)
    net.cache_minibatch(x, y)
    step = net.optimizer.compute_update()
    sources = np.column_stack([x, np.ones(60)])
    part = sources[np.random.default_rng(0).choice(60, 20, replace=False)]
    expected = np.linalg.solve(part.T @ part / 20 + np.eye(3), sources.T @ y[:, 0] / 60)
    np.testing.assert_allclose(step, expected, 1e-9)


@pytest.mark.parametrize("rows", [1, 100, 3751, 10007, 60000])
def test_auto_batches_cover_every_row_and_grow(rows):
    schedule = batches.BatchSchedule("auto", Sizes(10, 5, rows, rows, 1, 1, False, False))
    epochs = [schedule.next_epoch(rows) for _ in range(5000)]
    assert all(sum(counts) == rows and max(counts) - min(counts) <= 1 for counts in epochs)
    sizes = [counts[0] for counts in epochs]
    assert sizes == sorted(sizes) and sizes[0] < 3750 and sizes[-1] >= rows / 2


@pytest.mark.parametrize(
    ("remembers", "targets", "rows", "first"),
    [
        (True, 1, 60_000, 10_000),
        (True, 0, 60_000, 10_000),
        (True, 2, 60_000, 5000),
        (True, 30, 60_000, 2500),
        (True, 1, 20_000, 5000),
        (True, 1, 5000, 2500),
        (False, 1, 60_000, 2500),
    ],
)
def test_sequences_with_few_targets_start_with_larger_batches(remembers, targets, rows, first):
    sizes = Sizes(10, 5, rows, rows, 30, 1, remembers, False, targets)
    assert batches.BatchSchedule("auto", sizes).next_epoch(rows)[0] == first


@pytest.fixture
def small_auto_batches(monkeypatch):
    tune(monkeypatch, tuning, "LOOP", first_rows=20)


@pytest.mark.usefixtures("small_auto_batches")
def test_reported_errors_are_those_of_the_weights_that_the_user_sees(use_gpu):
    (x, y), net, seen = surface(120, 0.5), small_net(3, use_gpu=use_gpu), []
    history = net.run_epochs(
        *(x, y, HessianFree(), 8, "auto"),
        callback=lambda net, _: seen.append(net.error(net.W, x, y)),
        **QUIET,
    )
    assert any(history.averaged) and history.minibatch_size[0] == 20
    np.testing.assert_allclose(history.train_error, seen, 1e-6)
    assert net.error(None, x, y) == pytest.approx(history.train_error[-1], 1e-6)
    assert net.error(net.best_W, x, y) == pytest.approx(net.best_error, 1e-6)


@pytest.mark.usefixtures("small_auto_batches")
def test_averaging_leaves_the_path_of_training_alone():
    plain, averaged = small_net(), small_net()
    fixed = plain.run_epochs(*surface(200, 0.5), HessianFree(), 20, 20, **QUIET)
    auto = averaged.run_epochs(*surface(200, 0.5), HessianFree(), 20, "auto", **QUIET)
    np.testing.assert_array_equal(plain.optimizer.init_delta, averaged.optimizer.init_delta)
    assert np.mean(auto.train_error[10:]) < np.mean(fixed.train_error[10:])


@pytest.mark.usefixtures("small_auto_batches")
def test_a_callbacks_weights_are_not_averaged_away():
    def freeze_at_three(net, history):
        net.W[0], net.mask = 3, [0]

    net = small_net()
    history = net.run_epochs(*surface(200, 0.5), None, 1, "auto", callback=freeze_at_three, **QUIET)
    seen = []
    net.run_epochs(*surface(200, 0.5), None, 5, "auto", callback=lambda n, _: seen.append(n.W[0]))
    assert seen == [3] * 5 and history.stop_reason == "max_epochs"


def test_a_wide_net_on_few_rows_takes_memory_in_proportion_to_its_weights():
    def peak_per_weight(inputs):
        rng = np.random.default_rng(0)
        net = hf.FFNet([nn.Input(inputs), nn.Dense(300, "tanh"), nn.Dense(3)], rng=0)
        tracemalloc.start()
        net.run_epochs(rng.random((38, inputs)), rng.random((38, 3)), None, 2, **QUIET)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / net.W.nbytes

    assert peak_per_weight(6000) <= peak_per_weight(2000) < 30


def test_too_large_an_exact_factor_is_refused_with_its_size():
    net = hf.FFNet([2000, 300, 3], rng=0)
    x, y = np.broadcast_to(np.float32(1), (100_000, 2000)), np.zeros((100_000, 3))
    with pytest.raises(ValueError, match=r"300,000 by 300,000, which needs 1,005\.8 GiB"):
        net.run_epochs(x, y, HessianFree(preconditioner="exact"), minibatch_size=None)


@every_preconditioner
@pytest.mark.parametrize("minibatch_size", [None, 8, 300])
def test_a_pickled_run_goes_on_bit_for_bit(preconditioner, minibatch_size):
    rows = 40 if minibatch_size == 8 else 900

    def train(net, epochs):
        net.run_epochs(*surface(rows, 0.1), None, epochs, minibatch_size, **QUIET)
        return net

    net = small_net()
    net.optimizer = HessianFree(5, preconditioner=preconditioner)
    copy = pickle.loads(pickle.dumps(train(net, 7)))
    np.testing.assert_array_equal(train(copy, 5).W, train(net, 5).W)


def test_a_pickle_from_before_preconditioners_goes_on_as_it_would_have():
    stored = pickle.loads(
        (Path(__file__).parents[1] / "data" / "xor-plain-recipe.pkl").read_bytes()
    )
    net, history = stored["net"], stored["history"]
    assert history.preconditioner == [None] * len(history.seconds)
    net.run_epochs([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], None, 3, **QUIET)
    np.testing.assert_allclose(net.W, stored["W three epochs later"], 1e-4)


def test_minibatch_updates_are_replayed_and_seldom_waited_for(machine):
    net, counts = small_net(use_gpu=True), []
    net.run_epochs(
        *(*surface(256 * 30, 0.1), HessianFree(preconditioner="kronecker"), 8, 256),
        callback=lambda *_: counts.append(machine.counts.copy()),
        **QUIET,
    )
    epoch = counts[-1] - counts[-2]  # by then the decay has found its level, which a graph freezes
    assert epoch["synchronizations"] <= 10 and epoch["downloaded bytes"] < 1000
    assert epoch["launches"] + epoch["graph launches"] <= 30 * 8


def test_a_first_step_that_the_model_gets_wrong_is_made_again():
    (x, y), net = surface(300), small_net(8)
    net.optimizer = HessianFree()
    net.cache_minibatch(x, 1000 * y)
    net.W += net.optimizer.compute_update()
    assert net.optimizer.damping > 10 and abs(net.W).max() < 3


def test_an_optimizer_starts_carefully_on_another_net():
    (x, y), optimizer = surface(300), HessianFree()
    for seed in range(8):
        net = hf.FFNet([nn.Input(2), nn.Dense(8, "tanh"), nn.Dense(1)], rng=seed)
        assert net.run_epochs(x, 3 * y, optimizer, 50, **QUIET).train_error[-1] < 3e-5


def test_a_batch_is_small_if_it_has_few_targets():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((200, 40, 1)), np.full((200, 40, 1), np.nan)
    y[:, -1] = x[:, -3] / 2 + 0.3 * rng.standard_normal((200, 1))
    net = hf.RNNet([nn.Input(1), nn.Recurrent(12), nn.Dense(1)], rng=0)
    assert net.run_epochs(x, y, None, 4, 8, **QUIET).train_error[-1] < 1.5 * 0.3**2 / 2

    x, y = surface(6000, 0.1)
    y[rng.random(6000) < 0.98] = np.nan
    errors = small_net(10).run_epochs(x, y, None, 10, 300, **QUIET).train_error
    assert max(errors) == errors[0] and errors[-1] < 3 * 0.02 * 0.1**2 / 2


@pytest.mark.parametrize("preconditioner", ["diagonal", "kronecker", "exact"])
def test_a_remainder_of_one_row_does_not_hold_a_fit_back(preconditioner):
    def error(rows):
        optimizer = HessianFree(30, preconditioner=preconditioner)
        return small_net(8).run_epochs(*surface(rows), optimizer, 40, 500, **QUIET).train_error[-1]

    assert error(1001) < 5 * error(1000)


@pytest.mark.parametrize("subclassed", [False, True])
def test_small_batches_by_hand_train_too(subclassed):
    class Passing(hf.FFNet):
        def calc_grad(self):
            return super().calc_grad()

    (x, y), rng = surface(400, 0.05), np.random.default_rng(0)
    net = (Passing if subclassed else hf.FFNet)(
        [nn.Input(2), nn.Dense(12, "tanh"), nn.Dense(1)], rng=0
    )
    net.optimizer = HessianFree(10, preconditioner="auto")
    for _ in range(400):
        net.cache_minibatch(x, y, rng.choice(400, 8))
        net.W += net.optimizer.compute_update()
    assert net.error(None, x, y) < 3 * 0.05**2 / 2
