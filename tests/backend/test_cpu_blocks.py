"""Work in blocks of rows, against the same work on whole arrays."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import cpu_tuning
from hessianfree.backend.cpu_blocks import by_rows, sum_by_rows
from tests.conftest import tune


@by_rows
def add(out, x, bias):
    out += x + bias


@pytest.mark.parametrize("shape", [(300_001,), (701, 701), (1, 2**18), (3, 2**17), (5, 3, 2**15)])
def test_every_row_is_taken_once_and_a_bias_whole(shape):
    x = np.random.default_rng(0).integers(9, size=shape)
    for bias in x, x[0], x[:1], x[..., :1], 2:
        out = np.zeros_like(x)
        add(out, x, bias), add(out, x, bias=bias), add(out, bias, x)
        np.testing.assert_array_equal(out, 3 * (x + bias))
        assert sum_by_rows(lambda x, bias: (x + bias).sum(), x, bias) == (x + bias).sum()


def trained(kind):
    rng = np.random.default_rng(0)
    x, y = rng.random((260, 30)), rng.dirichlet(np.ones(9), 260)
    y[::7] = np.nan
    last, loss, options, batch = {
        "whitened": ("logistic", hf.loss_funcs.BinaryCrossEntropy(), {}, 20),
        "solved": ("softmax", hf.loss_funcs.CrossEntropy(), {"preconditioner": "kronecker"}, None),
    }[kind]
    layers = [nn.Input(30), nn.Dense(40, "relu"), nn.Dense(30, "tanh"), nn.Dense(9, last)]
    net = hf.FFNet(layers, loss_type=loss, rng=0, dtype=np.float64)
    history = net.run_epochs(x, y, hf.opt.HessianFree(**options), 2, batch, print_period=None)
    assert (history.preconditioner[-1] == "whitening") == (kind == "whitened")
    return net.W


@pytest.mark.parametrize("kind", ["whitened", "solved"])
def test_blocks_change_only_rounding(kind, monkeypatch):
    whole = trained(kind)
    tune(monkeypatch, cpu_tuning, "THREADS", block=64)
    np.testing.assert_allclose(trained(kind), whole, atol=1e-9)
