"""Chains of narrow layers, and stacked products of wide ones, against NumPy's passes."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.backend.chains import CHAIN_TILE, MOST_LINKS
from hessianfree.cuda.driver.kernels import NARROW
from tests.cases import direction, relative_error
from tests.internals import backend_of, objective_of

TOLERANCE = {Precision.FULL: 1e-5, Precision.TF32: 3e-3, Precision.BF16: 3e-2}
NETS = {
    "one weight": ([1, 1], 1, {}),
    "whole tiles": ([NARROW, 64, 16], CHAIN_TILE, {}),
    "odd sizes": ([3, 67, NARROW - 1, 5, 2], 2 * CHAIN_TILE + 3, {}),
    "between wide layers": ([9, NARROW + 1, 20, 7, 33, NARROW + 5, 3], 19, {}),
    "too long for one": ([3] * (MOST_LINKS + 4), 5, {}),
    "a source with two readers": (
        [4, 5, 6, 7, 3],
        18,
        {"conns": {0: [1], 1: [2, 4], 2: [3], 3: [4]}},
    ),
    "a loss in the middle": (
        [4, 5, 6, 7, 3],
        18,
        {"loss_type": [hf.loss_funcs.SquaredError(), hf.loss_funcs.SparseL2(0.3, layers=[2])]},
    ),
}


def products(net, precision):
    """Gv, and the three products of v and W under G."""
    backend, curvature = backend_of(net), objective_of(net).curvature(precision)
    u, v = backend.to_device(net.W.copy()), backend.to_device(direction(net))
    product, plane = backend.vector(net.W.size), backend.vector(3, np.float64)
    curvature.apply(v, product)
    curvature.on_plane(u, v, plane)
    return backend.download(product), backend.download(plane)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("widths", "rows", "options"), NETS.values(), ids=NETS)
def test_chains_equal_the_layers(widths, rows, options, dtype, thread_order):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((rows, widths[0])), rng.standard_normal((rows, widths[-1]))
    cpu, gpu = (
        hf.FFNet(widths, "tanh", rng=0, use_gpu=flag, dtype=dtype, **options)
        for flag in (False, True)
    )
    cpu.W = gpu.W = rng.standard_normal(cpu.W.size) / np.sqrt(max(widths))
    cpu.cache_minibatch(*data), gpu.cache_minibatch(*data)
    assert relative_error(gpu.calc_grad(), cpu.calc_grad()) < 100 * np.finfo(dtype).eps
    for precision in backend_of(gpu).precisions():
        pairs = zip(products(gpu, precision), products(cpu, Precision.FULL), strict=True)
        for found, expected in pairs:
            assert relative_error(found, expected) < TOLERANCE[precision]


def launches_of_a_product(machine, widths, precision):
    net = hf.FFNet([nn.Input(widths[0]), *(nn.Dense(n, "tanh") for n in widths[1:])], use_gpu=True)
    net.cache_minibatch(np.ones((4, widths[0])), np.ones((4, widths[-1])))
    curvature, backend = objective_of(net).curvature(precision), backend_of(net)
    v, out = backend.vector(net.W.size), backend.vector(net.W.size)
    before = machine.counts.copy()
    curvature.apply(v, out)
    return machine.counts - before


@pytest.mark.parametrize("precision", Precision)
def test_a_narrow_nets_product_is_three_launches(machine, precision):
    assert launches_of_a_product(machine, [2, 8, 8, 8, 1], precision)["launches"] == 3


def test_a_wide_layers_tangent_is_one_matrix_product(machine):
    counts = launches_of_a_product(machine, [NARROW + 1] * 4, Precision.TF32)
    assert counts["matrix products"] == 3 + 3 + 2  # up, for the weights, and down
