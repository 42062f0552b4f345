"""Older drivers, other cards and toolkits that do not fit: the same results, or one clear error."""

from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.cuda.backend import GpuBackend, scans
from hessianfree.cuda.driver import device, libraries, nvcc
from hessianfree.cuda.driver.kernels import NARROW
from hessianfree.gpu import GPUUnavailableError, ops
from tests.conftest import EMULATED
from tests.cuda.test_scans import TOLERANCE, cached, product
from tests.emulator import compiler, driver, machine
from tests.internals import backend_of
from tests.strided import Twin

X = np.random.default_rng(0).standard_normal((12, 3)).astype(np.float32)
COUNTED = "early starts", "replaced nodes", "cluster launches"


@pytest.fixture
def pose(machine, monkeypatch):
    """Changes the emulator, which the library then meets for the first time."""

    def pose(**facts):
        for name, value in facts.items():
            monkeypatch.setattr(machine, name, value)
        monkeypatch.setattr(device, "_devices", {})
        for name in COUNTED:
            del machine.counts[name]

    return pose


def new_net(use_gpu=True, activation="tanh"):
    return hf.FFNet([nn.Input(3), nn.Dense(4, activation), nn.Dense(3)], rng=0, use_gpu=use_gpu)


def trained(use_gpu=True):
    net = new_net(use_gpu)
    net.run_epochs(X, X, hf.opt.HessianFree(5, preconditioner=None), 3, print_period=None)
    return net.W


# Graphs


@pytest.mark.parametrize(
    ("version", "capability", "early_starts", "replaced"),
    [
        ((12, 0), (9, 0), 0, 0),
        ((12, 2), (9, 0), 0, 0),
        ((12, 3), (9, 0), 1, 1),
        ((13, 0), (8, 9), 0, 1),
    ],
)
def test_a_graph_uses_what_the_driver_and_card_have(
    version, capability, early_starts, replaced, pose
):
    pose(driver=version, capability=capability, shows_nodes=True)
    backend = GpuBackend(np.float32)
    x, total = backend.vector(8), backend.vector(8)

    def work():
        backend.fill(x, 0)  # a memset
        backend.combine(1, total, 1, x, total)
        backend.fill(x, 1)  # a kernel that does not wait
        backend.combine(1, total, 1, x, total)

    replay = backend.record(work)
    for _ in range(3):
        replay()
    np.testing.assert_array_equal(backend.download(total), 3)
    assert machine.counts["early starts"] == early_starts
    assert machine.counts["replaced nodes"] == replaced
    np.testing.assert_allclose(trained(), trained(use_gpu=False), atol=1e-3)


def test_doing_without_edge_data_changes_no_bit(gpu, monkeypatch):
    expected = trained()
    monkeypatch.setattr(libraries, "driver_version", lambda: (12, 2))
    monkeypatch.setattr(device, "_devices", {})
    np.testing.assert_array_equal(trained(), expected)


def test_a_launch_outside_a_graph_asks_the_driver_nothing(machine):
    backend, before = GpuBackend(np.float32), machine.counts["capture queries"]
    x = backend.vector(8)
    backend.combine(1, x, 1, x, x)
    assert machine.counts["capture queries"] == before


# Clusters


def test_a_whole_hopper_card_has_clusters_of_eight(gpu):
    card = device.current_device()
    if not EMULATED and (card.capability != (9, 0) or "MIG" in card.name):
        pytest.skip("NVIDIA promises that of a whole H100 or H200")
    assert card.largest_cluster == scans.CLUSTER


@pytest.mark.parametrize(
    ("facts", "has_clusters"),
    [
        ({"largest_cluster": 8}, True),
        ({"largest_cluster": 7}, False),
        ({"largest_cluster": 0}, False),  # the query fails
        ({"capability": (8, 0)}, False),
    ],
    ids=str,
)
def test_wide_scans_take_clusters_only_where_they_fit(facts, has_clusters, pose):
    pose(multiprocessors=scans.CLUSTER + 1, **facts)
    cpu, gpu = (cached(NARROW + 1, 3, 3, leaky=False, use_gpu=flag) for flag in (False, True))
    expected = product(cpu, Precision.FULL)
    error = np.linalg.norm(product(gpu, Precision.TF32) - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE[Precision.TF32]
    assert bool(machine.counts["cluster launches"]) == has_clusters
    for backend in backend_of(gpu).dry(), backend_of(gpu):
        assert backend.can_scan(scans.CLUSTER_WIDTH, 48, Precision.TF32, False) == has_clusters


# Toolkits


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        (
            {"capability": (7, 0), "toolkit": (13, 0), "driver": (13, 0)},
            r"capability 7\.0.*Unsupported gpu architecture.*install a CUDA Toolkit",
        ),
        (
            {"capability": (12, 0), "toolkit": (12, 4)},
            r"capability 12\.0.*'sm_120' is not defined.*install a CUDA Toolkit",
        ),
        (
            {"toolkit": (13, 0), "driver": (12, 2)},
            r"image is invalid.*update NVIDIA's driver, which is for CUDA 12\.2",
        ),
    ],
    ids=["old card", "old nvcc", "old driver"],
)
def test_parts_that_do_not_go_together_are_named(facts, words, gpu, pose):
    x = gpu.to_gpu(X)
    pose(**facts)
    assert not hf.gpu_enabled
    for use in [
        new_net,
        lambda: new_net(activation=hf.nl.Formula("x * tanh(x)")),
        hf.gpu.init_kernels,
        hf.gpu.info,
        lambda: ops.tanh(x),
        lambda: hf.gpu.sum_cols(x),
        lambda: hf.gpu.ElementwiseKernel("T x", "T z", "z = x")(x),
    ]:
        with pytest.raises(GPUUnavailableError, match=words):
            use()


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (driver.CompileError("failed", [], "", "unsupported GNU version!"), r"GNU.*C\+\+ compiler"),
        (OSError("Exec format error"), "Exec format error.*check that it runs"),
    ],
    ids=["host compiler", "nvcc"],
)
def test_a_broken_compiler_is_not_blamed_on_a_kernel(failure, words, gpu, pose, monkeypatch):
    pose()
    assert hf.gpu_enabled  # as when the probe is in the disk cache
    monkeypatch.setattr(compiler, "compile", Mock(side_effect=failure))
    for use in lambda: new_net().predict(X), lambda: ops.tanh(gpu.to_gpu(X)):
        with pytest.raises(GPUUnavailableError, match=words):
            use()
    pose()
    assert not hf.gpu_enabled


def test_finding_out_compiles_one_empty_kernel_once(pose, monkeypatch):
    pose()
    monkeypatch.setattr(compiler, "compile", build := Mock(wraps=compiler.compile))
    assert hf.gpu_enabled and hf.gpu_enabled
    assert [call.args[0] for call in build.call_args_list] == [nvcc.PROBE_PROGRAM]


@pytest.mark.skipif(EMULATED, reason="it takes the real nvcc and driver")
@pytest.mark.parametrize(
    ("architecture", "words"),
    [("sm_20", "install a CUDA Toolkit"), ("sm_75", "a driver that can load")],
)
def test_the_real_refusals_are_understood(architecture, words, gpu, monkeypatch):
    if device.current_device().capability < (8, 0):
        pytest.skip("this card loads code for sm_75")
    real = libraries.cuda().compiler.compile
    with monkeypatch.context() as patch:
        patch.setattr(
            libraries.cuda().compiler,
            "compile",
            lambda *a, **k: real(*a, **k | {"arch": architecture}),
        )
        patch.setenv("PYCUDA_DISABLE_CACHE", "1")
        patch.setattr(nvcc, "_MOST_WORKERS", 0)
        patch.setattr(nvcc, "_ahead", nvcc.Ahead())
        patch.setattr(device, "_devices", {})
        assert not hf.gpu_enabled
        with pytest.raises(GPUUnavailableError, match=words):
            new_net()
    np.testing.assert_allclose(new_net().predict(X), new_net(False).predict(X), atol=1e-5)


# A second card


@contextmanager
def on_card(ordinal):
    context = libraries.cuda().driver.Device(ordinal).make_context()
    try:
        yield
    finally:
        context.pop()


@pytest.fixture
def two_cards(gpu, monkeypatch):
    monkeypatch.setattr(device, "_devices", dict(device._devices))
    monkeypatch.setattr(machine, "cards", 2)
    if libraries.cuda().driver.Device.count() < 2:
        pytest.skip("there is one card")


def uses_of(wrap):
    """Each entry that takes arrays on the GPU, as a function of one of the shape of `X`."""
    here, net, runner = libraries.cuda().gpuarray.to_gpu(X), new_net(), hf.gpu.BatchRunner()
    runner.append(X)
    twice = hf.gpu.ElementwiseKernel("raw T x", "T z", "z = 2 * x[i]")
    total = hf.gpu.ReductionKernel("T x", "T z", "x", "a + b", "z = a", 0)
    uses = [
        net.predict,
        new_net(use_gpu=False).predict,
        lambda x: net.run_epochs(X, x),
        lambda x: net.run_epochs(X, X, test=(x, X)),
        lambda x: net.cache_minibatch(x, X),
        lambda x: hf.RNNet([3, 1], use_gpu=True).predict([x, x]),
        ops.tanh,
        ops.softmax,
        total,
        lambda x: twice(x, here),
        lambda x: ops.add(here, 1, out=x),
        lambda x: ops.softmax(here, out=x),
        lambda x: ops.matmul(ops.transpose(here), x),
        lambda x: runner.add(x),
        lambda x: runner.mean(lambda _: x),
    ]
    functions = [
        hf.gpu.sum_cols,
        lambda x: hf.gpu.dot(here, x, transpose_a=True),
        lambda x: hf.gpu.shared_dot(x, here, transpose_a=True),
        lambda x: hf.gpu.J_dot(here, x),
        lambda x: hf.gpu.iadd(x, here[0]),
        lambda x: hf.gpu.multiply(here, here, out=x),
    ]
    return uses + functions * (wrap is not Twin)


@pytest.mark.parametrize("kind", ["PyCUDA's", "another library's"])
def test_an_array_on_another_card_is_refused(kind, gpu, two_cards):
    wrap = gpu.to_gpu if kind == "PyCUDA's" else Twin
    with on_card(1):
        there = wrap(X)
    for use in uses_of(wrap):
        with pytest.raises(ValueError, match="is on GPU 1, but hessianfree works on GPU 0"):
            use(there)
    with on_card(1):
        np.testing.assert_array_equal(there.get(), X)


def test_vectors_and_images_on_another_card_are_refused(gpu, two_cards):
    net, images = new_net(), hf.gpu.GPUImageData((1, 3, 3), [1], 1)
    net.cache_minibatch(X, X)
    with on_card(1):
        vector, other_images = gpu.to_gpu(net.W), hf.gpu.GPUImageData((1, 3, 3), [1], 1)
        np.testing.assert_array_equal(ops.add(vector, 1).get(), net.W + 1)
    for name, use in [
        ("v", lambda: net.GPU_calc_G(vector)),
        ("out", lambda: net.GPU_calc_G(net.W, out=vector)),
        ("other", lambda: images.relu2(0, other_images, 0)),
    ]:
        with pytest.raises(ValueError, match=f"{name} is on GPU 1"):
            use()


def test_the_driver_names_the_card_of_an_array(gpu, monkeypatch):
    x = gpu.to_gpu(X)
    assert ops.tanh(x[:0]).shape == (0, 3)
    monkeypatch.setattr(device.current_device(), "ordinal", 5)
    for use in ops.tanh, hf.gpu.sum_cols, new_net().predict:
        with pytest.raises(ValueError, match="is on GPU 0, but hessianfree works on GPU 5"):
            use(x[3:])
