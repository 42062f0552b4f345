"""The persistent kernels against the step-by-step loops, at the edges of their tiles."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.backend import scans
from hessianfree.cuda.driver.kernels import NARROW
from tests.cases import direction
from tests.internals import backend_of, objective_of

pytestmark = pytest.mark.usefixtures("cpu_steps")

TOLERANCE = {Precision.FULL: 1e-5, Precision.TF32: 3e-3, Precision.BF16: 3e-2}


def cached(width, count, steps, leaky, **options):
    activation = hf.nl.Continuous("tanh", np.linspace(1, 3, width)) if leaky else "tanh"
    layers = [nn.Input(2), nn.Recurrent(width, activation), nn.Dense(2)]
    net = hf.RNNet(
        layers, W_rec_params={"biases": 0.3}, W_init_params={"biases": 0.1}, rng=0, **options
    )
    net.cache_minibatch(*np.random.default_rng(0).standard_normal((2, count, steps, 2)))
    return net


def product(net, precision):
    backend, out = backend_of(net), backend_of(net).vector(net.W.size)
    objective_of(net).curvature(precision).apply(backend.to_device(direction(net)), out)
    return backend.download(out)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("leaky", [False, True], ids=["tanh", "continuous"])
@pytest.mark.parametrize(
    ("width", "count", "steps"),
    [(1, 1, 2), (16, 8, 4), (37, 19, 9), (NARROW, 3, 5), (NARROW + 1, 3, 3)],
)
def test_scans_equal_the_loops(width, count, steps, leaky, dtype, thread_order):
    cpu, gpu = (
        cached(width, count, steps, leaky, use_gpu=flag, dtype=dtype) for flag in (False, True)
    )
    pairs = [(gpu.activations[1], cpu.activations[1]), (gpu.calc_grad(), cpu.calc_grad())]
    for found, expected in pairs:
        assert np.linalg.norm(found - expected) < 100 * np.finfo(dtype).eps * np.linalg.norm(
            expected
        )
    expected = product(cpu, Precision.FULL)
    for precision in backend_of(gpu).precisions():
        error = np.linalg.norm(product(gpu, precision) - expected) / np.linalg.norm(expected)
        assert error < TOLERANCE[precision]


@pytest.mark.parametrize(
    ("width", "count", "clusters"),
    [
        *[(NARROW + 1, 35, False), (530, 2, False)],
        *[(NARROW + 1, 9, True), (301, 27, True), (scans.CLUSTER_WIDTH, 3, True)],
    ],
)
@pytest.mark.parametrize("precision", [Precision.TF32, Precision.BF16])
def test_wide_scans_equal_the_loops(width, count, clusters, precision, thread_order, monkeypatch):
    monkeypatch.setattr(scans, "_STEP_WAVES", 100)
    monkeypatch.setattr(scans.GpuScans, "_has_clusters_for", lambda *_: clusters)
    cpu, gpu = (
        cached(width, count, 2 + clusters, leaky=False, use_gpu=flag) for flag in (False, True)
    )
    if clusters and backend_of(gpu).device.largest_cluster < scans.CLUSTER:
        pytest.skip("this card has no clusters")
    if precision not in backend_of(gpu).precisions():
        pytest.skip(f"this card has no {precision}")
    expected = product(cpu, Precision.FULL)
    error = np.linalg.norm(product(gpu, precision) - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE[precision]


@pytest.mark.parametrize("leaky", [False, True], ids=["tanh", "continuous"])
def test_launches_do_not_grow_with_the_steps(machine, leaky):
    def launches(steps):
        before = machine.counts["launches"]
        net = cached(8, 8, steps, leaky, use_gpu=True)
        net.calc_G(net.calc_grad())
        return machine.counts["launches"] - before

    assert launches(40) == launches(48)
