"""Convolution, pooling, normalisation and dropout, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import NumpyBackend, Precision, convolution
from hessianfree.backend.images import Stencil
from hessianfree.cuda.backend import GpuBackend
from hessianfree.loss_funcs import CrossEntropy, SparseL2, SquaredError
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.nonlinearities.base import formula_of
from hessianfree.training import finite_differences
from tests.cases import direction, log_cosh, sine
from tests.curvature.test_derivatives import relative_error
from tests.internals import backend_of, model_of, objective_of
from tests.oracles.torch_oracle import NONLINEARITIES

# Forward-mode PyTorch uses a deprecated part of itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

COUNT = 5
IMAGE = nn.Input(3, 7, 6)
FIRST = nn.Conv(5, 2, "tanh", padding=1)
STRONG = {"alpha": 0.9, "k": 1.3}

#: The layers, and other arguments of the net.
NETS = {
    "one filter": ([nn.Input(1, 3, 3), nn.Conv(1, 3)], {}),
    "strides": ([IMAGE, nn.Conv(4, (3, 2), "tanh", (2, 1), (1, 0)), nn.Conv(2, 2, stride=3)], {}),
    "dilations": ([IMAGE, FIRST, nn.Conv(3, (2, 3), "relu", 2, (3, 1), (3, 2))], {}),
    "all padding": ([IMAGE, FIRST, nn.Conv(2, 1, "tanh", padding=2)], {}),
    "many channels": ([nn.Input(1, 2, 3), nn.Conv(35, (1, 2), "tanh"), nn.Conv(9, (2, 1))], {}),
    "one by one": ([IMAGE, nn.Conv(4, 1, "tanh"), nn.Conv(2, 1, stride=2), nn.Conv(3, 1)], {}),
    "max": ([IMAGE, FIRST, nn.MaxPool(2), nn.Dense(2)], {}),
    "overlapping max": ([IMAGE, FIRST, nn.MaxPool((3, 2), (2, 1), 1)], {}),
    "average": ([IMAGE, FIRST, nn.AvgPool((2, 3), (3, 2), (0, 1)), nn.Dense(3, "tanh")], {}),
    "pooled inputs": ([IMAGE, nn.AvgPool(2, 1), nn.MaxPool(2), nn.LRN(), nn.Dense(2)], {}),
    "odd normalisation": ([IMAGE, FIRST, nn.LRN(3, **STRONG)], {}),
    "even normalisation": ([IMAGE, FIRST, nn.LRN(4, **STRONG), nn.LRN(12, **STRONG)], {}),
    "dropout": ([IMAGE, nn.Dropout(0.2), FIRST, nn.Dropout(), nn.Dense(6), nn.Dropout(0.3)], {}),
    "flat inputs": ([nn.Input(2, 3, 4, "tanh"), nn.Dense(2)], {}),
    "classes of pixels": ([IMAGE, FIRST, nn.Conv(3, 3, "softmax")], {"loss_type": CrossEntropy()}),
    "skips": (
        [IMAGE, nn.Conv(2, 3, "tanh", padding=1), nn.Conv(4, 2), nn.MaxPool(3), nn.Dense(2)],
        {"conns": {0: [1, 2], 1: [4, 2, 3], 2: [4], 3: [4]}},
    ),
    "hidden losses": (
        [IMAGE, FIRST, nn.MaxPool(2), nn.Dense(2)],
        {"loss_type": [SquaredError(), SparseL2(0.3, target=0.1)]},
    ),
    "the user's own": (
        [IMAGE, nn.Conv(2, 3, sine(hf)), nn.Conv(2, 2)],
        {"loss_type": log_cosh(hf)},
    ),
}
every_net = pytest.mark.parametrize("name", NETS)


def built(name, **extra):
    layers, options = NETS[name]
    defaults = {"rng": 0, "dtype": np.float64, "W_init_params": {"biases": 0.1}}
    net, rng = hf.FFNet(layers, **defaults | options | extra), np.random.default_rng(1)
    inputs = rng.standard_normal((COUNT, layers[0].size, *layers[0].image))
    targets = rng.random(net.predict(inputs).shape)
    net.cache_minibatch(inputs, targets)
    return net, inputs, targets


def normalised(layer, x):
    mirrored = functional.local_response_norm(x.flip(1), layer.n, layer.alpha, layer.beta, layer.k)
    return mirrored.flip(1)


def drive(layer, x, matrix, bias, mask):
    match layer:
        case nn.Conv():
            filters = matrix.reshape(*layer.size, -1, layer.channels).permute(3, 2, 0, 1)
            return functional.conv2d(x, filters, bias, layer.stride, layer.padding, layer.dilation)
        case nn.MaxPool():
            return functional.max_pool2d(x, layer.size, layer.stride, layer.padding)
        case nn.AvgPool():
            return functional.avg_pool2d(x, layer.size, layer.stride, layer.padding)
        case nn.LRN():
            return normalised(layer, x)
        case nn.Dropout():
            return x * mask / (1 - layer.p)
    return x.flatten(1) @ matrix + bias


def in_torch(net, inputs):
    """A function from the weights to every layer's output and the last one's logits."""
    masks = [torch.tensor(output != 0) for output in net.activations]

    def forward(weights):
        outputs = []
        for post, layer in enumerate(model_of(net).layers):
            z = 0 if post else torch.tensor(inputs)
            for pre in net.back_conns[post]:
                parts = net.get_weights(weights, (pre, post)) or (None, None)
                z = z + drive(layer, outputs[pre], *parts, masks[post])
            function = NONLINEARITIES[type(layer.activation).__name__]
            outputs.append(function(layer.activation, z.movedim(1, -1)).movedim(-1, 1))
        return (*outputs, z)

    return forward


def torch_loss(name, sites, targets):
    *outputs, logits = sites
    gap = outputs[-1] - targets
    if name == "classes of pixels":
        return -(targets * logits.log_softmax(1)).sum() / COUNT
    total = (gap.cosh().log() if name == "the user's own" else gap**2 / 2).sum()
    if name == "hidden losses":
        total = total + 0.3 * sum(((x - 0.1) ** 2).sum() / 2 for x in outputs[1:-1])
    return total / COUNT


def assert_like_torch(name, net, inputs, targets):
    forward, v = in_torch(net, inputs), direction(net)
    sites, pull_back = torch.func.vjp(forward, torch.tensor(net.W))
    _, tangents = torch.func.jvp(forward, (torch.tensor(net.W),), (torch.tensor(v),))
    slope = torch.func.grad(lambda at: torch_loss(name, at, torch.tensor(targets)))
    slopes, times_hessian = torch.func.vjp(slope, sites)
    for found, expected in zip(net.activations, sites, strict=False):
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)
    assert net.error() == pytest.approx(
        torch_loss(name, sites, torch.tensor(targets)).item(), 1e-12
    )
    assert relative_error(net.calc_grad(), pull_back(slopes)[0].numpy()) < 1e-12
    assert relative_error(net.calc_G(v), pull_back(times_hessian(tangents)[0])[0].numpy()) < 1e-12
    return tangents


@every_net
def test_value_gradient_and_both_products(name, use_gpu):
    net, inputs, targets = built(name, use_gpu=use_gpu)
    tangents = assert_like_torch(name, net, inputs, targets)

    model, objective = model_of(net), objective_of(net)
    backend, states, v = objective.backend, objective.forward.states, direction(net)
    scratch, sites = Scratch(backend, Precision.FULL), list(map(Site, range(net.n_layers)))
    jacobian = Linearization(model, scratch, objective.weights, states, sites)
    scratch.refresh()
    jacobian.jvp(backend.to_device(v))
    rng, inner, pulled_back = np.random.default_rng(2), 0, backend.vector(v.size)
    for site, signal in jacobian.signals.items():
        tangent, u = backend.download(signal), rng.standard_normal(signal.shape)
        shown = objective.forward.batch.extent.by_example(tangent, model.shapes[site.layer])
        np.testing.assert_allclose(shown, tangents[site.layer], rtol=1e-11, atol=1e-12)
        inner += np.vdot(tangent, u)
        backend.upload(u, signal)
    jacobian.vjp(pulled_back)
    assert v @ backend.download(pulled_back) == pytest.approx(inner, rel=1e-12)


@pytest.mark.parametrize("name", ["strides", "dilations", "all padding", "skips"])
@pytest.mark.parametrize("values", [1, 2000])
def test_patches_in_several_tiles(name, values, use_gpu, monkeypatch):
    monkeypatch.setattr(convolution, "TILE_VALUES", values)
    assert_like_torch(name, *built(name, use_gpu=use_gpu))


@every_net
def test_the_gpu_at_every_precision(name, gpu):
    assert_close_at_every_precision(name)


@pytest.mark.parametrize("values", [2000, 2**20])
def test_stored_patches_at_every_precision(values, thread_order, monkeypatch):
    monkeypatch.setattr(hf.cuda.backend.convolution, "MOST_CHANNELS", 0)
    monkeypatch.setattr(convolution, "TILE_VALUES", values)
    assert_close_at_every_precision("dilations")


@pytest.mark.parametrize("count", [1, 3, 37])
def test_the_gathering_kernels_against_stored_patches(count, thread_order):
    stencil = Stencil((4, 3), (2, 3), (2, 1), (1, 1))
    rng, results = np.random.default_rng(0), []
    shapes = (12 * count, 5), (9 * count, 11), (31, 11)
    values = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    for backend in (NumpyBackend(np.float32), GpuBackend(np.float32)):
        image, out = (backend.matrix(*shape) for shape in shapes[:2])
        backend.upload(values[0], image), backend.upload(values[1], out)
        filters, gradient = (backend.to_device(values[2].copy()) for _ in range(2))
        product = backend.convolution(stencil, image, 11, Precision.TF32)
        product.refresh()
        product.apply(filters[:-1], out, increment=True)
        product.gradient(out, gradient)
        product.transpose(out, filters[:-1], increment=True)
        results.append([backend.download(array) for array in (image, out, gradient)])
    for found, expected in zip(*results, strict=True):  # small whole numbers are not rounded
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("channels", [3, 11, 37])
@pytest.mark.parametrize("differentiates", [False, True])
def test_a_convolution_rectifies_its_own_sums(channels, differentiates, thread_order):
    stencil, f = Stencil((4, 3), (2, 3), (2, 1), (1, 1)), formula_of(hf.nl.ReLU(max=9))
    rng, results = np.random.default_rng(0), []
    values = [rng.integers(-3, 4, shape).astype(np.float32) for shape in [(60, 5), (31, channels)]]
    for backend in (NumpyBackend(np.float32), GpuBackend(np.float32)):
        image, weights = backend.matrix(60, 5), backend.to_device(values[1])
        out, slopes = (backend.matrix(45, channels) for _ in range(2))
        backend.upload(values[0], image)
        product = backend.convolution(stencil, image, channels, Precision.TF32)
        product.refresh()
        bias, derivative = weights[-1:].reshape(channels), slopes if differentiates else None
        backend.convolve_and_activate(product, weights[:-1], f, bias, out, derivative)
        results.append([backend.download(array) for array in (out, slopes)])
    np.testing.assert_equal(*results)
    assert {0, 9} < set(results[0][0].flat)
    for array, expected in zip((out, slopes), results[0], strict=True):
        assert backend.download(array.padded).sum() == expected.sum()


def assert_close_at_every_precision(name):
    exact, net = built(name)[0], built(name, dtype=np.float32, use_gpu=True)[0]
    backend, v = backend_of(net), direction(net)
    product, tolerances = backend.vector(v.size), {"full": 1e-5, "tf32": 3e-3, "bf16": 3e-2}
    for _ in range(3):  # directly, while being recorded, and replayed
        net.W *= 0.9
        exact.W = net.W.astype(float)
        for precision in backend.precisions():
            objective_of(net).curvature(precision).apply(backend.to_device(v), product)
            found = backend.download(product)
            assert relative_error(found, exact.calc_G(v)) < tolerances[precision]


@pytest.mark.parametrize("name", ["max", "dropout", "classes of pixels"])
def test_finite_differences_agree(name):
    net = built(name)[0]
    net.optimizer = hf.opt.HessianFree()
    finite_differences.spot_check(net)


def test_the_first_cell_wins_a_tie_and_padding_never_does(use_gpu):
    layers = [nn.Input(2, 2, 2), nn.Conv(1, 1), nn.MaxPool(3, 2, 1)]
    net = hf.FFNet(layers, load_weights=[1, 0, -5], use_gpu=use_gpu)
    net.cache_minibatch([[np.ones((2, 2)), [[2, 3], [4, 5]]]], [[[[-5]]]])
    np.testing.assert_array_equal(net.calc_grad(), [1, 2, 1])
