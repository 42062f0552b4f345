"""With a test, the net and its files have the best weights, and training goes on from the last."""

import pickle

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

import hessianfree as hf
from hessianfree import nn
from hessianfree.saving import checkpoints
from hessianfree.training import tuning
from tests.cases import cart
from tests.conftest import tune

X, Y = ((each - each.mean(0)) / each.std(0) for each in load_diabetes(return_X_y=True))
ROWS, TEST = (X[:60], Y[:60]), (X[300:], Y[300:])


def new_net(**options):
    """One that overfits."""
    net = hf.FFNet([nn.Input(10), nn.Dense(8, "tanh"), nn.Dense(1)], rng=0, **options)
    net.optimizer = hf.opt.HessianFree(weight_decay=0)
    return net


def train(net=None, epochs=10, rows=ROWS, optimizer=None, **options):
    net = net or new_net()
    options = {"test": TEST, "print_period": None, "target_err": None, "patience": 99} | options
    return net, net.run_epochs(*rows, optimizer, epochs, **options)


def weights_of_each_epoch(**options):
    seen = []
    _, history = train(restore_best=False, callback=lambda n, _: seen.append(n.W.copy()), **options)
    return seen, history


def through_a_file(net):
    net.save("net.npz")
    return hf.load("net.npz")


def test_the_net_and_all_its_files_have_the_best_weights(use_gpu, capsys):
    seen, history = weights_of_each_epoch(net=new_net(use_gpu=use_gpu))
    epoch = np.argmin(history.test_error)
    assert history.test_error[epoch] < 0.7 * history.test_error[-1]
    files = {"checkpoint": "run.npz", "file_output": "out", "print_period": 100}
    net, history = train(new_net(use_gpu=use_gpu), **files)
    for found in net.W, through_a_file(net).W, hf.load("run.npz").W, np.load("out_weights.npy"):
        np.testing.assert_array_equal(found, seen[epoch])
    assert history.restored_epoch == epoch and f"kept epoch {epoch}" in repr(history)
    line = capsys.readouterr().out.splitlines()[-1]
    assert f"kept epoch {epoch}" in line and line.endswith(f"test error {net.best_error:.6g}")


def test_the_last_weights_stay_on_request_and_without_a_test():
    last = weights_of_each_epoch()[0][-1]
    for options in [{"restore_best": False}, {"test": None}]:
        net, history = train(checkpoint=f"{[*options]}.npz", **options)
        np.testing.assert_array_equal([net.W, hf.load(f"{[*options]}.npz").W], [last, last])
        assert history.restored_epoch is None


def test_the_best_by_the_training_error_is_in_the_checkpoint_too():
    def spoil(net, history):
        net.W[-1] += net.epoch

    options = {"test": None, "restore_best": True, "checkpoint": "run.npz"}
    net, history = train(epochs=4, optimizer=hf.opt.SGD(0.01), callback=spoil, **options)
    assert net.error(None, *ROWS) == min(history.train_error) < history.train_error[-1]
    np.testing.assert_array_equal(hf.load("run.npz").W, net.W)


@pytest.mark.parametrize("minibatch_size", [None, 25, "auto"])
@pytest.mark.parametrize("cut", [{"epochs": 6}, {"max_time": 0}])
def test_a_resumed_run_is_the_unbroken_one(minibatch_size, cut, monkeypatch):
    tune(monkeypatch, tuning, "LOOP", first_rows=20)
    options = {"minibatch_size": minibatch_size, "checkpoint": "run.npz"}
    for _ in range(5):
        net, _ = train(**options, **cut)
        np.testing.assert_array_equal(hf.load("run.npz").W, net.W)
    found, history = train(net, **options)
    expected, unbroken = train(minibatch_size=minibatch_size)
    assert vars(history) | {"seconds": 0} == vars(unbroken) | {"seconds": 0}
    np.testing.assert_array_equal(found.W, expected.W)


def test_a_finished_checkpoint_follows_the_call_that_last_ended():
    seen, _ = weights_of_each_epoch(checkpoint="run.npz")
    best = train(checkpoint="run.npz")[0].W
    np.testing.assert_array_equal([best, hf.load("run.npz").W], [train()[0].W] * 2)
    np.testing.assert_array_equal(train(checkpoint="run.npz", restore_best=False)[0].W, seen[-1])


@pytest.mark.parametrize("clone", [lambda net: net, lambda net: pickle.loads(pickle.dumps(net))])
def test_calls_add_up_as_epochs_do(clone, use_gpu):
    whole, expected = train(new_net(use_gpu=use_gpu))
    net, errors = new_net(use_gpu=use_gpu), []
    for _ in range(10):
        net, history = train(clone(net), 1)
        errors += history.test_error
        assert net.error(None, *TEST) == net.best_error == min(errors)
    assert errors == expected.test_error and history.restored_epoch == -1
    assert "kept the starting weights" in repr(history)
    np.testing.assert_array_equal(net.W, whole.W)


def test_calls_add_up_through_files_and_on_shuffled_rows():
    expected = train(optimizer=hf.opt.SGD(0.2), epochs=30)[1].test_error
    net, errors, rng = new_net(), [], np.random.default_rng(0)
    for _ in range(30):
        order = rng.permutation(60)
        net, history = train(through_a_file(net), 1, (X[order], Y[order]), hf.opt.SGD(0.2))
        errors += history.test_error
    assert np.argmin(errors) < 25
    np.testing.assert_allclose(errors, expected, 1e-3)


@pytest.mark.parametrize(
    ("touch", "options"),
    [
        (lambda net: setattr(net, "W", net.best_W), {}),
        (lambda net: net.W[:1].fill(0), {}),
        (lambda net: setattr(net, "mask", [3, 4]), {}),
        (lambda net: None, {"rows": (X[60:120], Y[60:120]), "test": None}),
    ],
)
def test_training_starts_from_the_visible_weights_once_a_user_steps_in(touch, options):
    net = train()[0]
    touch(net)
    start = net.W.copy()
    train(net, 1, optimizer=hf.opt.SGD(0), restore_best=False, **options)
    np.testing.assert_array_equal(net.W, start)


def test_a_users_weights_compete_and_drawn_ones_do_not():
    drawn = new_net()
    test = X, drawn.predict(X)
    net, _ = train(new_net(load_weights=drawn.W), 3, test=test)
    np.testing.assert_array_equal(net.W, drawn.W)
    net, history = train(drawn, 1, test=test)
    assert net.best_error == history.test_error[0] > 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, OverflowError, ZeroDivisionError])
def test_a_run_that_is_broken_off_leaves_the_best_weights(error, monkeypatch):
    def break_off(net, history):
        monkeypatch.setattr(checkpoints.CheckpointFile, "is_due", lambda _: net.epoch == 0)
        if net.epoch == 9 and error is OverflowError:
            net.W[:] = 1e30
        elif net.epoch == 9:
            raise error

    net, best = new_net(), train()[0].W
    with pytest.raises(error):
        train(net, 20, callback=break_off, checkpoint="run.npz", file_output="out")
    np.testing.assert_array_equal([net.W, hf.load("run.npz").W], [best, best])
    np.testing.assert_array_equal(np.load("out_weights.npy"), best)


def test_errors_from_before_a_change_of_the_loss_do_not_count():
    def add_penalty(net, history):
        if net.epoch == 3:
            net.init_loss([net.loss, hf.loss_funcs.SparseL2(500)])

    net, history = train(callback=add_penalty)
    assert net.error(None, *TEST) == min(history.test_error[4:]) > min(history.test_error)


def test_errors_from_before_a_longer_rollout_do_not_count():
    def lengthen(net, history):
        if net.epoch == 1:
            plant.shape[1] *= 3

    class Steps(hf.loss_funcs.LossFunction):
        def batch_loss(self, activities, targets):
            return activities[0].shape[1]

    plant = cart(hf)
    layers = [nn.Input(plant.shape[2]), nn.Recurrent(3), nn.Dense(1), nn.Dense(2)]
    options = {"test": (plant, None), "test_err": Steps(), "callback": lengthen}
    _, history = train(hf.RNNet(layers, rng=0), 4, (plant, None), **options)
    assert history.restored_epoch == 2


def test_a_warm_estimator_keeps_weights_that_it_does_not_beat():
    options = {"early_stopping": True, "warm_start": True, "alpha": 1e-6, "random_state": 0}
    model = hf.HFRegressor(16, **options).fit(X, Y)
    first, lowest = model.predict(X), min(model.validation_loss_curve_)
    assert min(model.fit(X, Y).validation_loss_curve_) > lowest
    np.testing.assert_array_equal(model.predict(X), first)
