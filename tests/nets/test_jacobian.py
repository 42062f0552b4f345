"""A net's outputs by its inputs, against finite differences and PyTorch."""

import numpy as np
import pytest
import torch

import hessianfree as hf
from hessianfree.pytorch import to_torch
from tests import every_layer
from tests.cases import CASES, cart


def differences(predict, x, step=1e-6):
    """Of examples that do not affect each other."""
    shifts = step * np.eye(x[0].size).reshape(-1, *x.shape[1:])
    columns = np.stack([predict(x + h) - predict(x - h) for h in shifts], -1) / (2 * step)
    return columns.reshape(*columns.shape[:-1], *x.shape[1:])


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    net, x, _ = CASES[name].build(hf)
    np.testing.assert_allclose(net.jacobian(x), differences(net.predict, x), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", every_layer.NETS)
def test_every_layer_against_pytorch(name, use_gpu):
    net = every_layer.build(name, use_gpu=use_gpu)
    x, module = every_layer.inputs_for(net, 2, 3), to_torch(net)
    expected = [
        torch.autograd.functional.jacobian(lambda one: module(one[None])[0], torch.tensor(each))
        for each in x
    ]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(net.jacobian(x), np.stack(expected), atol=1e-10, strict=True)


def test_a_chain_in_single_precision(use_gpu):
    net = hf.FFNet([5, 9, 7, 2], "tanh", rng=0, use_gpu=use_gpu)
    twin = hf.FFNet([5, 9, 7, 2], "tanh", load_weights=net.W.astype(float), dtype=np.float64)
    x = np.random.default_rng(0).standard_normal((11, 5))
    np.testing.assert_allclose(net.jacobian(x), differences(twin.predict, x), atol=1e-5)


def test_sequences_of_different_lengths():
    net = every_layer.build("gated")
    sequences = [x[:n] for x, n in zip(every_layer.inputs_for(net), (2, 4, 1), strict=True)]
    for found, x in zip(net.jacobian(sequences), sequences, strict=True):
        np.testing.assert_allclose(found, net.jacobian(x[None])[0], atol=1e-12, strict=True)


def test_chunks_give_the_same():
    x = np.random.default_rng(0).standard_normal((3000, 4))
    nets = (hf.FFNet([4, 50, 2], rng=0, memory_limit=limit) for limit in (None, 200_000))
    np.testing.assert_allclose(*(net.jacobian(x) for net in nets), atol=1e-5)


def test_an_output_that_no_input_reaches():
    net = hf.FFNet([2, 3, 2, 1], conns={0: [1], 2: [3]})
    np.testing.assert_array_equal(net.jacobian(np.ones((4, 2))), np.zeros((4, 1, 2)))


def test_bad_input_is_named():
    class Doubled(hf.FFNet):
        def forward(self, inputs, params=None, deriv=False):
            return super().forward(2 * inputs, params, deriv)

    with pytest.raises(TypeError, match="replaces forward"):
        Doubled([2, 1]).jacobian(np.ones((1, 2)))
    with pytest.raises(TypeError, match="not a plant"):
        hf.RNNet([2, 3, 2]).jacobian(cart(hf))
    with pytest.raises(ValueError, match=r"shape \(rows, 2\)"):
        hf.FFNet([2, 1]).jacobian(np.ones((4, 3)))
    huge = hf.FFNet([1, 1, 1], "linear", load_weights=np.full(4, 1e30, np.float32))
    with pytest.raises(OverflowError, match="not finite"):
        huge.jacobian([[1.0]])
