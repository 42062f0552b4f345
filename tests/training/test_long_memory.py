"""The start and the structural damping that rare targets and long records get."""

import numpy as np
import pytest
from scipy.signal import lfilter

import hessianfree as hf
from hessianfree import nn
from hessianfree.demos.sequences import addition_task
from hessianfree.loss_funcs import SquaredError, StructuralDamping
from hessianfree.training import tuning
from tests.conftest import tune


def recall(count, steps, seed=0):
    """At the last step, the first input of a channel that is silent from then on."""
    x = np.random.default_rng(seed).standard_normal((count, steps, 2))
    x[:, 1:, 0] = 0
    y = np.full((count, steps, 1), np.nan)
    y[:, -1, 0] = x[:, 0, 0] / 2
    return x, y


def record(steps):
    u = np.random.default_rng(0).standard_normal((1, steps, 2))
    return u, np.tanh(lfilter([0.4], [1, -0.5], u[..., :1], axis=1))


def new_net(units=6, **options):
    layers = [nn.Input(2), nn.Recurrent(units), nn.Dense(1)]
    return hf.RNNet(layers, **{"rng": 0, "dtype": np.float64} | options)


def trained(net, data, epochs, optimizer=None, **options):
    optimizer = optimizer or hf.opt.HessianFree(preconditioner="kronecker", weight_decay=0)
    net.run_epochs(*data, optimizer, epochs, print_period=None, **options)
    return net.W


def radius_at_the_start(net, data):
    trained(net, data, 1, hf.opt.HessianFree(init_damping=1e15))
    return abs(np.linalg.eigvals(net.get_weights(net.W, (1, 1))[0])).max()


def test_only_rare_targets_and_drawn_weights_get_the_start_with_slow_units():
    rare, frozen = recall(20, 40), new_net()
    frozen.mask = np.arange(frozen.offsets[1, 1][0], frozen.W.size)
    x, y = recall(200, 40)
    recent = 0 * y + np.sin(x[..., 1:])
    new_net().save("new.npz")
    for net, data, radius in [
        (new_net(), rare, 1 - 1 / 40),
        (hf.load("new.npz"), rare, 1 - 1 / 40),
        (new_net(), (x, recent), 0.95),
        (new_net(), (x, recent * np.roll(x[..., 1:], 1, axis=1)), 0.95),
        (new_net(), (x, recent + y), 1 - 1 / 40),
        (new_net(), recall(20, 10), 0.95),
        (new_net(), record(40), 0.95),
        (new_net(W_rec_params={"coeff": 0.5}), rare, 0.5),
        (new_net(load_weights=new_net().W), rare, 0.95),
        (frozen, rare, 0.95),
    ]:
        assert radius_at_the_start(net, data) == pytest.approx(radius, abs=1e-3)


def test_the_damping_is_the_one_that_a_user_could_give(use_gpu):
    optimizer, data = hf.opt.HessianFree(preconditioner="kronecker", weight_decay=0), recall(20, 30)
    given = [SquaredError(), StructuralDamping(1 / 30, optimizer=optimizer)]
    expected = trained(new_net(loss_type=given, use_gpu=use_gpu), data, 1, optimizer)
    net = new_net(use_gpu=use_gpu)
    np.testing.assert_allclose(trained(net, data, 1), expected, atol=1e-6)
    assert isinstance(net.loss, SquaredError)

    without = trained(new_net(loss_type=[SquaredError(), StructuralDamping(0)]), data, 1)
    assert abs(without - expected).max() > 1e-3


def test_it_ends_once_a_long_record_is_learnt(monkeypatch):
    data, net = record(1000), new_net()
    trained(net, data, 15)
    assert net.error(None, *data) < 0.02 * np.square(data[1]).sum() / 2

    def both():
        return [trained(new_net(load_weights=x), data, 1) for x in (new_net().W, net.W.copy())]

    early, late = both()
    tune(monkeypatch, tuning, "MEMORY", least_steps=2000)
    undamped_early, undamped_late = both()
    assert abs(early - undamped_early).max() > 1e-4
    np.testing.assert_allclose(late, undamped_late, atol=1e-10)


def test_a_checkpoint_goes_on_exactly():
    data = recall(40, 30)
    trained(new_net(), data, 2, checkpoint="run.npz", minibatch_size=20)
    resumed = trained(new_net(), data, 4, checkpoint="run.npz", minibatch_size=20)
    np.testing.assert_allclose(resumed, trained(new_net(), data, 4, minibatch_size=20), atol=1e-10)


def test_two_marked_values_are_added_with_no_settings():
    rng = np.random.default_rng(0)
    net, (x, y) = new_net(12, dtype=np.float32), addition_task(rng, 100, 60)
    net.run_epochs(*addition_task(rng, 300, 60), max_epochs=18, print_period=None)
    assert np.nanmean(np.square(net.predict(x) - y)) < 0.5 * np.nanvar(y)


def test_a_value_is_recalled_after_100_steps_with_no_settings():
    net, (x, y) = new_net(8, dtype=np.float32), recall(100, 100, seed=1)
    net.run_epochs(*recall(200, 100), max_epochs=40, print_period=None)
    assert np.nanmean(np.square(net.predict(x) - y)) < 0.6 * np.nanvar(y)
