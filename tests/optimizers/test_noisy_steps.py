"""Training on many small batches, with whitened steps."""

import pickle

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.training.held_out import spread_rows


def wave(rows, seed=0, noise=0.0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 6))
    y = np.sin(x[:, :1] + x[:, 1:2]) * x[:, 2:3] + noise * rng.standard_normal((rows, 1))
    return x, y


def network(**options):
    return hf.FFNet(
        [nn.Input(6), nn.Dense(40, "tanh"), nn.Dense(40, "tanh"), nn.Dense(1)], rng=0, **options
    )


def train(net, data, epochs, **options):
    return net.run_epochs(*data, max_epochs=epochs, print_period=None, **options)


def test_they_are_the_default_for_many_rows_and_beat_steps_to_each_batchs_minimum():
    whitened, greedy = network(), network()
    history = train(whitened, wave(8000), 40)
    assert set(history.preconditioner) == {"whitening"} and set(history.CG_iter) == {0}
    assert len(set(history.minibatch_size)) == 1 and np.mean(history.averaged) > 0.7
    optimizer = hf.opt.HessianFree(preconditioner="kronecker")
    train(greedy, wave(8000), 40, optimizer=optimizer, minibatch_size=256)
    assert whitened.error(None, *wave(2000, 1)) < greedy.error(None, *wave(2000, 1))


@pytest.mark.parametrize(
    ("rows", "batch", "settings"),
    [(2000, "auto", {}), (4000, 1000, {}), (4000, 200, {"curvature_batch": 100})],
)
def test_few_batches_and_a_curvature_batch_keep_conjugate_gradient(rows, batch, settings):
    optimizer = hf.opt.HessianFree(**settings)
    history = train(network(), wave(rows), 1, optimizer=optimizer, minibatch_size=batch)
    assert history.preconditioner == ["kronecker"]


def test_a_given_decay_leads_to_the_minimum_of_ridge_regression():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4000, 60))
    y = x @ rng.standard_normal((60, 20)) / 8 + rng.standard_normal((4000, 20)) / 4
    net = hf.FFNet([nn.Input(60), nn.Dense(20)], rng=0)
    history = train(net, (x, y), 40, optimizer=hf.opt.HessianFree(weight_decay=0.5))
    assert history.preconditioner[-1] == "whitening"
    inputs = np.c_[x, np.ones(4000)]
    ridge = np.linalg.solve(inputs.T @ inputs / 4000 + 0.5 * np.eye(61), inputs.T @ y / 4000)
    assert np.linalg.norm(net.W - ridge.ravel()) < 0.02 * np.linalg.norm(ridge)


def test_the_automatic_decay_keeps_a_large_net_from_fitting_noise():
    automatic, without = network(), network()
    train(automatic, wave(4000, noise=0.5), 80)
    train(without, wave(4000, noise=0.5), 80, optimizer=hf.opt.HessianFree(weight_decay=0))
    assert automatic.error(None, *wave(2000, 1)) < without.error(None, *wave(2000, 1)) / 3


def test_units_do_not_matter():
    (x, y), errors = wave(4000, noise=0.1), []
    for scale in 1e-3, 1e4:
        train(net := network(), ((x + 5) * scale, y / scale), 8)
        errors.append(net.error(None, (x + 5) * scale, y / scale) * scale**2)
    assert errors[0] == pytest.approx(errors[1], rel=0.02) and errors[0] < y.var() / 20


def test_frozen_weights_stay_as_they_are():
    net = network()
    net.mask = np.random.default_rng(0).random(net.W.size) < 0.3
    before = net.W.copy()
    history = train(net, wave(4000, noise=0.3), 6)
    assert history.preconditioner[-1] == "whitening"
    np.testing.assert_array_equal(before == net.W, net.mask)


def test_weights_that_are_frozen_on_the_way_stay_as_their_average_was():
    def freeze(net, history):
        if len(history.averaged) == 4:
            assert history.averaged[-1]
            net.mask, seen[:] = slice(300), net.W[:300]

    data, seen = wave(4000, noise=0.3), np.zeros(300)
    train(net := network(), data, 6, callback=freeze)
    np.testing.assert_array_equal(net.W[:300], seen)
    train(net := network(), data, 4, checkpoint="run.npz")
    net.mask = slice(300)
    train(net, data, 6, checkpoint="run.npz")
    np.testing.assert_array_equal(net.W[:300], seen)


def test_the_decay_of_a_few_free_weights_is_not_put_on_all():
    data, net = wave(4000, noise=0.1), network()
    net.mask = slice(-41)
    assert train(net, data, 10).weight_decay[-1] > 1e-3
    net.mask = None
    assert max(train(net, data, 10).weight_decay) < 1e-3
    assert net.error(None, *wave(2000, 1)) < 0.02


def test_targets_without_signal_do_not_empty_the_net_for_good():
    (x, y), net = wave(4000, noise=0.1), network()
    noise = np.random.default_rng(5).standard_normal(y.shape)
    assert max(train(net, (x, noise), 50).weight_decay) < 0.1
    train(net, (x, y), 20)
    assert net.error(None, *wave(2000, 1)) < 0.02


def test_a_new_optimizer_does_not_ruin_a_close_fit():
    train(net := network(), wave(8000), 40)
    before = net.error(None, *wave(8000))
    train(net, wave(8000), 3, optimizer=hf.opt.HessianFree())
    assert net.error(None, *wave(8000)) < 3 * before


def test_a_checkpoint_and_a_pickle_go_on_exactly():
    data = wave(4000, noise=0.3)
    train(whole := network(), data, 5)
    for epochs in 2, 5:
        train(resumed := network(), data, epochs, checkpoint="run.npz")
    np.testing.assert_array_equal(resumed.W, whole.W)
    train(finished := network(), data, 5, checkpoint="run.npz")
    copies = pickle.loads(pickle.dumps(whole)), finished
    train(whole, data, 3)
    for net in copies:
        train(net, data, 3)
        np.testing.assert_array_equal(net.W, whole.W)


def test_a_checkpoint_goes_on_from_within_an_epoch():
    data = wave(288, noise=0.3)
    train(whole := network(), data, 2, minibatch_size=24)
    for _ in range(24):  # each call makes one update
        train(net := network(), data, 2, minibatch_size=24, checkpoint="run.npz", max_time=0)
    np.testing.assert_array_equal(net.W, whole.W)


def test_the_gpu_takes_the_same_steps(gpu):
    nets = [network(use_gpu=use_gpu) for use_gpu in (False, True)]
    for net in nets:
        assert train(net, wave(288), 1, minibatch_size=24).preconditioner == ["whitening"]
    np.testing.assert_allclose(nets[1].W, nets[0].W, atol=1e-4)


def test_a_callback_may_move_the_run_to_the_gpu_and_back(gpu):
    def move(net, _):
        net.use_gpu = not net.use_gpu

    nets = network(), network()
    for net, callback in zip(nets, (None, move), strict=True):
        train(net, wave(288), 3, minibatch_size=24, callback=callback)
    np.testing.assert_allclose(nets[1].W, nets[0].W, atol=1e-3)


def test_a_precise_fit_is_finished_on_all_rows_also_by_a_later_call():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4000, 150))
    data = x, x @ rng.standard_normal((150, 6)) / 25
    net = hf.FFNet([nn.Input(150), nn.Dense(6)], rng=0)
    history = train(net, data, 100, target_err=1e-9)
    assert history.preconditioner[0] == "whitening" and history.minibatch_size[-1] > 3000
    assert history.stop_reason == "target_err"
    assert train(net, data, 1, target_err=0).minibatch_size[0] > 3000


def test_an_outlier_among_the_held_out_rows_is_not_taken_for_noise():
    (x, y), errors = wave(4000), []
    y[spread_rows(4000, 250)[7]] += 5
    for decay in "auto", 0:
        train(net := network(), (x, y), 40, optimizer=hf.opt.HessianFree(weight_decay=decay))
        errors.append(net.error(None, *wave(2000, 1)))
    assert errors[0] < min(errors[1], 1e-3)


def test_steps_that_a_close_fit_has_shortened_grow_again_for_other_data():
    x = np.random.default_rng(0).standard_normal((4000, 150))
    net = hf.FFNet([nn.Input(150), nn.Dense(6)], rng=0)
    for seed in 1, 2:
        data = x, x @ np.random.default_rng(seed).standard_normal((150, 6)) / 25
        assert train(net, data, 100).stop_reason == "target_err"
