"""The weights that a net starts from."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.demos import datasets

QUIET = {"print_period": None}


@pytest.mark.parametrize("name", ["tanh", "relu", "logistic", "softlif"])
def test_sizes_and_layer_objects_start_alike(name):
    names = ["linear", name, name, "linear"]
    for kind, middle in [(hf.FFNet, nn.Dense), (hf.RNNet, nn.Recurrent)]:
        objects = kind([nn.Input(3), middle(20, name), middle(20, name), nn.Dense(2)], rng=0)
        np.testing.assert_array_equal(kind([3, 20, 20, 2], layers=names, rng=0).W, objects.W)


@pytest.mark.parametrize(
    "function", ["tanh", "relu", "logistic", "softlif", hf.nl.Formula("1 / (1 + exp(-x))")], ids=str
)
def test_a_signal_passes_through_many_layers(function):
    net = hf.FFNet([nn.Input(50), *[nn.Dense(200, function)] * 8], rng=0)
    outputs = net.forward(np.random.default_rng(0).standard_normal((100, 50)))
    assert 0.05 < outputs[-1].std(axis=0).mean() < 2


@pytest.mark.parametrize("name", ["tanh", "logistic"])
def test_a_recurrent_layer_forgets_slowly(name):
    net, x = hf.RNNet([1, 32, 1], layers=name, rng=0, dtype=np.float64), np.zeros((2, 60, 1))
    x[0, 0] = 1e-4
    traces = np.linalg.norm(np.subtract(*net.forward(x)[1]), axis=1)
    np.testing.assert_allclose(traces[1:] / traces[:-1], 0.95, 1e-3)


def test_a_net_from_sizes_generalises():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 10))
    y = np.sin(x @ rng.standard_normal((10, 1)) / 3)
    net = hf.FFNet([10, 32, 32, 1], ["linear", "tanh", "tanh", "linear"], rng=0)
    net.run_epochs(x[:1500], y[:1500], max_epochs=40, **QUIET)
    assert np.mean((net.predict(x[1500:]) - y[1500:]) ** 2) < 0.01 * y.var()


def test_a_recurrent_net_from_sizes_generalises():
    x = np.random.default_rng(0).standard_normal((150, 15, 1))
    y = np.roll(x, 2, axis=1) / 4
    y[:, :2] = np.nan
    net = hf.RNNet([1, 32, 1], layers=["linear", "tanh", "linear"], rng=0)
    net.run_epochs(x[:100], y[:100], max_epochs=12, **QUIET)
    assert np.nanmean((net.predict(x[100:]) - y[100:]) ** 2) < 0.01 * np.nanvar(y)


def test_a_deep_logistic_autoencoder_learns_as_fast_as_from_a_sparse_start():
    x = datasets.digits()[0].pixels[:500]

    def error(**options):
        half = [nn.Dense(48, "logistic"), nn.Dense(24, "logistic")]
        layers = [nn.Input(64), *half, nn.Dense(6), *half[::-1], nn.Dense(64, "logistic")]
        net = hf.FFNet(layers, loss_type=hf.loss_funcs.BinaryCrossEntropy(), rng=0, **options)
        net.run_epochs(x, x, max_epochs=15, **QUIET)
        return np.mean((net.predict(x) - x) ** 2)

    assert error() < error(W_init_params={"init_type": "sparse"})


def test_with_sizes_a_factor_is_one_on_the_sparse_start():
    given = {"W_init_params": {"coeff": 0.5}, "W_rec_params": {"coeff": 0.2}}
    named = {key: value | {"init_type": "sparse"} for key, value in given.items()}
    np.testing.assert_array_equal(*(hf.RNNet([2, 30, 1], rng=0, **x).W for x in (given, named)))


@pytest.mark.parametrize("seed", range(8))
def test_an_output_after_a_relu_starts_switched_on(seed):
    x = np.random.default_rng(0).random((100, 4))
    y = x.sum(axis=1, keepdims=True) ** 2 / 8
    net = hf.FFNet([nn.Input(4), nn.Dense(16, "tanh"), nn.Dense(1, "relu")], rng=seed)
    assert net.predict(x).all()
    assert net.run_epochs(x, y, max_epochs=15, **QUIET).train_error[-1] < 1e-3 * y.var()
