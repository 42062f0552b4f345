"""Mixed-scale dense layers, against PyTorch."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.curvature.inverse import diagonal_blocks
from hessianfree.curvature.kfac import KFACSettings
from hessianfree.curvature.root import CurvatureRoot
from hessianfree.demos import noisy_images
from hessianfree.loss_funcs import CrossEntropy
from hessianfree.nn import mixed_scale_passes
from hessianfree.nn.linearization import Linearization
from hessianfree.nn.model import Site
from hessianfree.nn.scratch import Scratch
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import preconditioners
from hessianfree.pytorch import from_torch, to_torch
from hessianfree.training.batches import BatchSchedule
from tests.cases import direction
from tests.curvature.test_derivatives import relative_error
from tests.internals import backend_of, model_of, objective_of
from tests.optimizers.test_preconditioners import SHIFT, applied, as_matrix, fitted, unit

# Forward-mode PyTorch uses a deprecated part of itself.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

COUNT = 3
Mixed = nn.MixedScaleDense

#: The layers, and other arguments of the net.
NETS = {
    "smallest": ([nn.Input(1, 2, 2), Mixed(1, 1)], {}),
    "small": ([nn.Input(1, 4, 5), Mixed(3, [1, 2]), nn.Conv(1, 1)], {}),
    "widest dilations": ([nn.Input(3, 5, 7), Mixed(8, [4, 3, 1]), nn.Conv(2, 1)], {}),
    "three groups": ([nn.Input(2, 11, 13), Mixed(19), nn.Conv(1, 1)], {}),
    "classes": (
        [nn.Input(1, 9, 4), Mixed(9, [2, 3]), nn.Conv(3, 1, "softmax")],
        {"loss_type": CrossEntropy()},
    ),
    "stacked": ([nn.Input(2, 7, 6), nn.Conv(3, 2, "tanh"), Mixed(9, [1, 4]), Mixed(2, 2)], {}),
    "shared source": (
        [nn.Input(1, 5, 5), nn.Conv(2, 1, "tanh"), Mixed(3, 2), nn.Dense(2)],
        {"conns": {0: [1], 1: [2, 3], 2: [3]}},
    ),
}
every_net = pytest.mark.parametrize("name", NETS)


def built(name, count=COUNT, **extra):
    layers, options = NETS[name]
    defaults = {"rng": 0, "dtype": np.float64, "W_init_params": {"biases": 0.1}}
    net, rng = hf.FFNet(layers, **defaults | options | extra), np.random.default_rng(1)
    inputs = rng.standard_normal((count, layers[0].size, *layers[0].image))
    targets = rng.random(net.predict(inputs).shape)
    net.cache_minibatch(inputs, targets)
    return net, inputs, targets


def drive(layer, x, parts):
    if isinstance(layer, Mixed):
        for index, (matrix, bias) in enumerate(parts):
            apart = layer.dilations[index % len(layer.dilations)]
            padded = functional.pad(x, 4 * [apart], "reflect")
            z = functional.conv2d(padded, matrix.reshape(1, -1, 3, 3), bias, dilation=apart)
            x = torch.cat([x, torch.where(z >= 0, z, 0)], 1)
        return x
    ((matrix, bias),) = parts
    if isinstance(layer, nn.Conv):
        filters = matrix.reshape(*layer.size, -1, layer.channels).permute(3, 2, 0, 1)
        return functional.conv2d(x, filters, bias)
    return x.flatten(1) @ matrix + bias


def in_torch(net, inputs):
    """A function from the weights to the last layer's logits."""

    def logits(weights):
        outputs = [torch.tensor(inputs)]
        for post, layer in enumerate(model_of(net).layers[1:], 1):
            z = 0
            for pre in net.back_conns[post]:
                keys = [key for key in net.offsets if key[:2] == (pre, post)]
                z = z + drive(layer, outputs[pre], [net.get_weights(weights, key) for key in keys])
            outputs.append(z.tanh() if isinstance(layer.activation, hf.nl.Tanh) else z)
        return z

    return logits


def assert_like_torch(net, inputs, targets):
    """Check the value, the gradient and Gv, and return Jv."""
    is_softmax = isinstance(net.layers[-1], hf.nl.Softmax)

    def loss(z):
        wanted = torch.tensor(targets)
        each = -wanted * z.log_softmax(1) if is_softmax else (z - wanted) ** 2 / 2
        return each.sum() / len(z)

    forward, v = in_torch(net, inputs), direction(net)
    z, pull_back = torch.func.vjp(forward, torch.tensor(net.W))
    _, tangent = torch.func.jvp(forward, (torch.tensor(net.W),), (torch.tensor(v),))
    slope, times_hessian = torch.func.vjp(torch.func.grad(loss), z)
    np.testing.assert_allclose(net.predict(inputs), z.softmax(1) if is_softmax else z, atol=1e-12)
    assert net.error() == pytest.approx(loss(z).item(), 1e-12)
    assert relative_error(net.calc_grad(), pull_back(slope)[0].numpy()) < 1e-12
    assert relative_error(net.calc_G(v), pull_back(times_hessian(tangent)[0])[0].numpy()) < 1e-12
    return tangent.numpy()


@every_net
def test_value_gradient_jv_and_the_adjoint_identity(name, use_gpu):
    net, inputs, targets = built(name, use_gpu=use_gpu)
    expected = assert_like_torch(net, inputs, targets)

    model, objective, v = model_of(net), objective_of(net), direction(net)
    backend, site = objective.backend, Site(model.last, logits=True)
    scratch = Scratch(backend, Precision.FULL)
    jacobian = Linearization(model, scratch, objective.weights, objective.forward.states, [site])
    scratch.refresh()
    jacobian.jvp(backend.to_device(v))
    tangent = backend.download(jacobian.signals[site])
    shown = objective.forward.batch.extent.by_example(tangent, model.shapes[-1])
    np.testing.assert_allclose(shown, expected, atol=1e-11)

    u, pulled_back = np.random.default_rng(2).standard_normal(tangent.shape), backend.vector(v.size)
    backend.upload(u, jacobian.signals[site])
    jacobian.vjp(pulled_back)
    assert v @ backend.download(pulled_back) == pytest.approx(np.vdot(tangent, u), rel=1e-12)


def test_the_slope_at_zero_is_one(use_gpu):
    net, inputs, targets = built("small", use_gpu=use_gpu, W_init_params={})
    inputs[1:] = 0
    net.cache_minibatch(inputs, targets)
    assert_like_torch(net, inputs, targets)


def test_lines_longer_than_a_block_of_threads(gpu):
    assert_like_torch(*built("small", count=61, use_gpu=True))


@pytest.mark.parametrize("name", ["smallest", "classes", "stacked", "shared source"])
def test_the_gpu_at_every_precision(name, thread_order):
    exact, net = built(name)[0], built(name, dtype=np.float32, use_gpu=True)[0]
    backend, v = backend_of(net), direction(net)
    product, tolerances = backend.vector(v.size), {"full": 1e-5, "tf32": 3e-3, "bf16": 3e-2}
    for _ in range(2):
        net.W *= 0.9
        exact.W = net.W.astype(float)
        for precision in backend.precisions():
            objective_of(net).curvature(precision).apply(backend.to_device(v), product)
            assert (
                relative_error(backend.download(product), exact.calc_G(v)) < tolerances[precision]
            )


def test_an_overflow_leaves_nothing_behind(gpu):
    net = hf.FFNet([nn.Input(1, 3, 3), Mixed(10, 1)], rng=0, use_gpu=True)
    net.cache_minibatch(np.ones((1, 1, 3, 3)), np.ones((1, 11, 3, 3)))
    backend, v = backend_of(net), direction(net)
    product = backend.vector(v.size)
    for vector in [np.full_like(v, np.inf), v]:
        net.W *= 0.9
        objective_of(net).curvature(Precision.BF16).apply(backend.to_device(vector), product)
    assert relative_error(backend.download(product), net.calc_G(v)) < 3e-2


def test_the_published_net():
    net = hf.FFNet([nn.Input(1, 32, 32), Mixed(100), nn.Conv(1, 1)], rng=0)
    assert net.W.size == 45_652
    assert model_of(net).layers[1].all_dilations == [i % 10 + 1 for i in range(100)]
    image = np.random.default_rng(0).standard_normal((1, 1, 32, 32), np.float32)
    channels = net.forward(image)[1]
    np.testing.assert_array_equal(channels[:, :1], image)
    assert 0.01 < np.mean(channels[:, -20:] ** 2) < 5  # the signal neither dies nor explodes


@pytest.mark.parametrize("dilations", [2, np.int32(2), np.array(2), [2.0], iter(lambda: 2, 0)])
def test_dilations_in_any_form(dilations):
    assert Mixed(3, dilations).all_dilations == [2, 2, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0,), "depth"),
        ((2.5,), "depth"),
        ((10**9,), "at most"),
        ((2, []), "dilations"),
        ((2, [1, 0]), "a dilation"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        Mixed(*arguments)


@pytest.mark.parametrize(
    ("layers", "conns", "words"),
    [
        ([nn.Input(2, 9, 5), Mixed(5)], None, r"layer 1, MixedScaleDense\(5.*of 5.*2x9x5"),
        ([nn.Input(7), Mixed(1)], None, "layer 1, Mixed.*an image.*7 plain units"),
        (
            [nn.Input(1, 4, 4), nn.Conv(3, 1), Mixed(1)],
            {0: [1, 2], 1: [2]},
            "layer 2, Mixed.*one source.*1x4x4 and 3x4x4",
        ),
    ],
)
def test_bad_sources(layers, conns, words):
    with pytest.raises(ValueError, match=words):
        hf.FFNet(layers, conns=conns)


# Preconditioners


def dense_curvature(net):
    return np.stack([net.calc_G(row) for row in np.eye(net.W.size)])


@pytest.mark.parametrize(("count", "patches"), [(4, 1000), (4, 10), (1, 1000)])
def test_exact_is_a_multiple_of_the_inverse(count, patches, monkeypatch):
    monkeypatch.setattr(mixed_scale_passes, "_SAMPLED_PATCHES", patches)
    net = built("small", count)[0]
    v = direction(net)
    expected = np.linalg.solve(dense_curvature(net) + SHIFT * np.eye(v.size), v)
    found = applied(fitted(net, preconditioners.Exact), v)
    np.testing.assert_allclose(unit(found), unit(expected), atol=1e-8)


def test_diagonal_squares_each_pixels_share(use_gpu):
    net = hf.FFNet([nn.Input(2, 4, 5), Mixed(1, 3)], rng=0, dtype=np.float64, use_gpu=use_gpu)
    rng = np.random.default_rng(0)
    inputs, targets = rng.standard_normal((2, 2, 4, 5)), rng.standard_normal((2, 3, 4, 5))
    net.cache_minibatch(inputs, targets)
    forward, weights = in_torch(net, inputs), torch.tensor(net.W)
    shares = torch.func.jacrev(lambda w: ((forward(w) - torch.tensor(targets)) ** 2 / 2).flatten())
    expected = (shares(weights).square().sum(0).numpy() / 2 + SHIFT) ** -0.75
    np.testing.assert_allclose(
        applied(fitted(net, preconditioners.FisherDiagonal), 1 + 0 * net.W), expected
    )


@pytest.mark.parametrize("side", [1280, 8])
def test_kronecker_inverts_its_product_on_the_weights_that_exist(side):
    net = hf.FFNet([nn.Input(1, 6, 7), Mixed(3, 2)], rng=0, dtype=np.float64)
    inputs = np.random.default_rng(0).standard_normal((4, 1, 6, 7))
    net.cache_minibatch(inputs, net.predict(inputs))
    kronecker = fitted(net, preconditioners.Kronecker, KFACSettings(largest_side=side))

    def whole(stack):
        root = np.zeros((len(stack),) * 2)
        for span, square in diagonal_blocks(stack):
            root[span, span] = square
        return np.linalg.inv(root.T @ root)

    _, of_inputs, _, of_gradients = kronecker.state_dict()["arrays"]
    # W has each channel's filters and then its bias; the factors start with the last one's bias.
    rows = np.concatenate([np.roll(np.arange(9 * c + 1), -1) for c in (1, 2, 3)])
    units = np.repeat([2, 1, 0], [10, 19, 28])
    product = whole(of_inputs)[np.ix_(rows, rows)] * whole(of_gradients)[np.ix_(units, units)]
    np.testing.assert_allclose(as_matrix(kronecker) @ product, np.eye(57), atol=1e-8)


def test_kronecker_sees_the_patches_and_cotangents_of_a_sample(use_gpu, monkeypatch):
    monkeypatch.setattr(mixed_scale_passes, "_SAMPLED_PATCHES", 20)
    net, inputs, _ = built("small", use_gpu=use_gpu)
    root = CurvatureRoot.of(next(objective_of(net).pieces()), Precision.FULL)
    root.draw(0)
    root.backward_sample(lambda layer_ios: None)
    backend, io = root.backend, root.layer_ios[1]
    sources = backend.matrix(*io.sources_shape)
    io.write_sources(backend, sources)

    channels = torch.tensor(net.forward(inputs)[1])
    patches = functional.unfold(functional.pad(channels[:, :2], 4 * [2], "reflect"), 3, dilation=2)
    expected = patches.permute(2, 0, 1).flatten(0, 1)[:: io.stands_for]
    np.testing.assert_allclose(backend.download(sources), np.insert(expected.numpy(), 0, 1, 1))
    is_on = channels[:, 2].permute(1, 2, 0).flatten()[:: io.stands_for] > 0
    np.testing.assert_array_equal(backend.download(io.cotangent)[:, 0] != 0, is_on)
    assert io.stands_for == 4


@pytest.mark.parametrize("preconditioner", ["kronecker", "exact", "diagonal"])
def test_the_devices_train_alike(preconditioner, gpu, monkeypatch):
    def train(use_gpu):
        net, inputs, targets = built("small", use_gpu=use_gpu)
        optimizer = hf.opt.HessianFree(2, preconditioner=preconditioner, weight_decay=0.01)
        net.run_epochs(inputs, targets, optimizer, 2, print_period=None)
        return net.W

    monkeypatch.setattr(mixed_scale_passes, "_SAMPLED_PATCHES", 20)
    np.testing.assert_allclose(train(True), train(False), atol=1e-7)


# Training and saving


def denoiser(depth=8, side=24, **options):
    return hf.FFNet([nn.Input(1, side, side), Mixed(depth), nn.Conv(1, 1)], rng=0, **options)


def test_the_defaults_beat_the_best_linear_filter():
    train, test = (noisy_images.shapes(n, 24, noise=0.3, seed=n) for n in (416, 50))
    net = denoiser()
    history = net.run_epochs(*train[:2], max_epochs=8, minibatch_size="auto", print_period=None)
    assert history.preconditioner[-1] == "kronecker" and history.minibatch_size[-1] < 416

    def patches(images):
        padded = functional.pad(torch.tensor(images), 4 * [2], "reflect")
        return np.insert(functional.unfold(padded, 5).mT.flatten(0, 1).numpy(), 0, 1, 1)

    best = np.linalg.lstsq(patches(train.noisy), train.clean.ravel())[0]
    linear = np.mean((patches(test.noisy) @ best - test.clean.ravel()) ** 2)
    assert np.mean((net.predict(test.noisy) - test.clean) ** 2) < 0.9 * linear


@pytest.mark.parametrize(("side", "batch"), [(1, 2500), (64, 20), (256, 4)])
def test_automatic_batches_count_an_image_as_several_rows(side, batch):
    sizes = Sizes(10, 5, 10_000, 10_000, 1, 1, False, False, pixels=side**2)
    assert BatchSchedule("auto", sizes).next_epoch(10_000)[0] == batch


def test_resuming_goes_on_exactly(use_gpu):
    data = noisy_images.shapes(8, 6)[:2]
    options = {"minibatch_size": 4, "print_period": None}
    whole, first, second = (denoiser(3, 6, use_gpu=use_gpu) for _ in range(3))
    whole.run_epochs(*data, max_epochs=6, **options)
    first.run_epochs(*data, max_epochs=5, checkpoint="run.npz", **options)
    second.run_epochs(*data, max_epochs=6, checkpoint="run.npz", **options)
    np.testing.assert_array_equal(second.W, whole.W)
    assert not np.array_equal(first.W, whole.W)


def test_saving_and_pickling():
    net, inputs, _ = built("stacked")
    net.save("net.npz")
    for copy in [hf.load("net.npz"), pickle.loads(pickle.dumps(net))]:
        assert repr(model_of(copy).layers) == repr(model_of(net).layers)
        np.testing.assert_array_equal(copy.predict(inputs), net.predict(inputs))


def test_to_and_from_torch():
    net, inputs, _ = built("widest dilations")
    module, x = to_torch(net, 1), torch.tensor(inputs)
    for member in module:
        x = torch.cat([x, member(x).relu()], 1)
    np.testing.assert_allclose(x.detach(), net.forward(inputs)[1], atol=1e-12)
    other = built("widest dilations", rng=1)[0]
    from_torch(other, 1, module)
    np.testing.assert_array_equal(other.forward(inputs)[1], net.forward(inputs)[1])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda module: module[:2], "ModuleList of 3 Conv2d, not a ModuleList of 2"),
        (lambda module: module[0], "not a Conv2d"),
        (lambda module: module[:2].append(torch.nn.ReLU()), "channel 2.*Conv2d"),
        (
            lambda module: module[:2].append(torch.nn.Conv2d(3, 1, 3, padding=1)),
            "channel 2.*padding_mode='reflect'",
        ),
    ],
)
def test_a_module_that_does_not_match(spoil, words):
    net, module = built("small")[0], spoil(to_torch(built("small", rng=1)[0], 1))
    before = net.W.copy()
    with pytest.raises(ValueError, match=words):
        from_torch(net, 1, module)
    np.testing.assert_array_equal(net.W, before)
