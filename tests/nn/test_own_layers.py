"""Layers that users write against the contract."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.nn.activation import activate
from hessianfree.nn.affine import AffinePasses, affine
from hessianfree.nn.layer_io import LayerIO


class Affine(nn.Layer):
    """A linear dense layer, with only the two methods that every layer must have."""

    def forward(self, backend, wiring, state, steps):
        rows = state.rows(steps)
        activate(backend, self.activation, state, affine(backend, wiring, state, rows), rows)

    def linearize(self, scratch, wiring, state, signals):
        return Passes(scratch.backend, AffinePasses(scratch, wiring, state), signals.output.array)


class Passes:
    def __init__(self, backend, products, signal):
        self.backend, self.products, self.signal = backend, products, signal

    def jvp(self, v):
        if (bias := self.products.jvp(v, self.signal)) is not None:
            self.backend.iadd(self.signal, bias)

    def vjp(self, out):
        self.products.vjp(self.signal, out)

    def layer_ios(self):
        return [LayerIO(self.products.feeds, self.signal)]


def test_a_layer_of_the_users_own_trains_like_the_librarys(use_gpu):
    images = np.random.default_rng(0).random((6, 1, 3, 3))
    layers = [nn.Input(1, 3, 3), nn.Conv(2, 2, "tanh")]
    nets = [hf.FFNet([*layers, kind(1)], rng=0, use_gpu=use_gpu) for kind in (Affine, nn.Dense)]
    for net in nets:
        net.run_epochs(images, images.mean(axis=(1, 2, 3)), max_epochs=2, print_period=None)
    np.testing.assert_allclose(nets[0].W, nets[1].W, atol=1e-6)  # a chain sums in its own order


class Uncovered(Affine):
    """One that shows the preconditioners nothing."""

    def linearize(self, scratch, wiring, state, signals):
        passes = super().linearize(scratch, wiring, state, signals)
        passes.layer_ios = list
        return passes


def errors_with(kind, rows, preconditioner, epochs, use_gpu=False):
    x = np.random.default_rng(0).uniform(-1, 1, (rows, 2))
    layers = [nn.Input(2), nn.Dense(4, "tanh"), kind(3), nn.Dense(2, "tanh"), nn.Dense(1)]
    net = hf.FFNet(layers, rng=0, dtype=np.float64, use_gpu=use_gpu)
    optimizer = hf.opt.HessianFree(20, preconditioner=preconditioner)
    y = np.sin(2 * x[:, :1]) * x[:, 1:]
    return net.run_epochs(x, y, optimizer, epochs, print_period=None).train_error


@pytest.mark.parametrize("rows", [20, 100], ids=["by residuals", "by weights"])
def test_the_exact_matrix_has_the_weights_that_a_layer_does_not_tap(rows, use_gpu):
    found = errors_with(Uncovered, rows, "exact", 5, use_gpu)
    np.testing.assert_allclose(found, errors_with(nn.Dense, rows, "exact", 5), 1e-8)


@pytest.mark.parametrize("preconditioner", ["kronecker", "diagonal"])
def test_other_preconditioners_cope_with_them(preconditioner):
    uncovered, dense = (errors_with(x, 100, preconditioner, 100) for x in (Uncovered, nn.Dense))
    assert uncovered[-1] < 10 * dense[-1] < 0.01
