"""Nets of image layers as users meet them: data, training, dropout, files and PyTorch."""

import pickle

import numpy as np
import pytest
import torch

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.nn import layer_io
from hessianfree.optimizers import HessianFree
from hessianfree.pytorch import from_torch, to_torch
from tests.cases import direction
from tests.cuda.test_sharing import OnGpu
from tests.curvature.test_derivatives import relative_error
from tests.internals import objective_of
from tests.nn.test_images import FIRST, IMAGE, NETS, built

QUIET = {"print_period": None, "target_err": 0}


def bars(count, seed=0):
    """Noisy images with a bar down or across them, and which it is."""
    rng = np.random.default_rng(seed)
    images, is_down = 0.3 * rng.standard_normal((count, 1, 6, 6)), rng.integers(0, 2, count)
    for image, down, place in zip(images, is_down, rng.integers(0, 6, count), strict=True):
        (image[0].T if down else image[0])[place] += 1
    return images, np.eye(2)[is_down]


def classifier(seed=0, **options):
    middle = nn.Conv(4, 3, "relu", padding=1), nn.LRN(3), nn.MaxPool(3), nn.Dropout(0.1)
    layers = [nn.Input(1, 6, 6), *middle, nn.Dense(2, "softmax")]
    return hf.FFNet(layers, loss_type=hf.loss_funcs.CrossEntropy(), rng=seed, **options)


@pytest.mark.parametrize("preconditioner", ["auto", "diagonal", "exact", None])
def test_a_classifier_learns(preconditioner):
    net, optimizer = classifier(), HessianFree(10, preconditioner=preconditioner)
    net.run_epochs(*bars(300), optimizer, max_epochs=8, minibatch_size=100, **QUIET)
    images, classes = bars(200, seed=1)
    assert np.mean(net.predict(images).argmax(1) == classes.argmax(1)) > 0.95


def test_the_gpu_trains_like_the_cpu(gpu):
    nets = [classifier(dtype=np.float64, use_gpu=flag) for flag in (False, True)]
    for net in nets:
        net.run_epochs(*bars(24), max_epochs=3, minibatch_size=8, **QUIET)
    np.testing.assert_allclose(nets[1].W, nets[0].W, atol=1e-8)


@pytest.mark.parametrize("name", ["strides", "max", "skips", "one by one", "dropout"])
@pytest.mark.parametrize("sampled_rows", [10**6, 40])
def test_the_exact_preconditioner_is_the_inverse(name, sampled_rows, monkeypatch):
    monkeypatch.setattr(layer_io, "_SAMPLED_ROWS", sampled_rows)
    net = built(name)[0]
    objective, v = objective_of(net), direction(net)
    exact, solved = hf.optimizers.preconditioners.Exact(objective.backend, v.size), np.empty_like(v)
    exact.fit(hf.optimizers.preconditioners.Point(objective, Precision.FULL, None, 0), 0.1)
    exact.apply(net.calc_G(v, 0.1), solved)
    assert relative_error(solved * (v @ v) / (solved @ v), v) < 1e-8


def test_a_sample_of_patches_stands_for_them_all(use_gpu, monkeypatch):
    monkeypatch.setattr(layer_io, "_SAMPLED_ROWS", 60)
    net, images = hf.FFNet([IMAGE, FIRST], rng=0, use_gpu=use_gpu), built("max")[1]
    net.cache_minibatch(images, 0 * net.predict(images))
    objective, found = objective_of(net), []
    objective.backward_gradient(found.extend)
    (io,) = found
    patches = torch.nn.functional.unfold(torch.tensor(images), 2, padding=1)
    rows = patches.reshape(5, 3, 4, -1).permute(3, 0, 2, 1).reshape(-1, 12)
    assert io.stands_for == 6  # 5 would always take the same one of the 5 examples
    np.testing.assert_allclose(objective.backend.download(io.feeds[0].source), rows[::6], 1e-6)


def test_dropout_keeps_one_mask_for_an_update_and_none_for_predictions(use_gpu):
    layers = [nn.Input(500), nn.Dropout(0.2), nn.Dropout(0.2), nn.Dense(1)]
    net, x, y = hf.FFNet(layers, rng=0, use_gpu=use_gpu), np.ones((40, 500)), np.ones(40)
    net.cache_minibatch(x, y)
    first, second = net.activations[1:3]
    assert set(np.unique(first)) == {0, 1.25}
    assert np.mean(first == 0) == pytest.approx(0.2, abs=0.01)
    assert np.mean(second == 0) == pytest.approx(0.36, abs=0.01)
    assert abs(np.corrcoef(first) - np.eye(40)).max() < 0.2
    assert net.error(net.W) == net.error() != net.error(net.W, x, y)
    part = objective_of(net).part(7, seed=0)
    np.testing.assert_array_equal(part.forward.output(1), first[part.rows.indices])
    net.W += 1
    np.testing.assert_array_equal(net.activations[1], first)
    net.cache_minibatch(x, y)
    assert np.mean((net.activations[1] == 0) & (first == 0)) == pytest.approx(0.04, abs=0.01)
    np.testing.assert_array_equal(net.forward(x)[2], x)


def test_the_gauss_newton_matrix_drops_nothing(use_gpu):
    x = np.random.default_rng(0).random((5, 3))
    dropping, plain = (
        hf.FFNet([nn.Input(3), nn.Dense(4, "tanh"), *more, nn.Dense(3)], rng=0, use_gpu=use_gpu)
        for more in ([nn.Dropout()], [])
    )
    found, expected = (net.gauss_newton(x, x) @ net.W for net in (dropping, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    dropping.cache_minibatch(x, x)
    assert dropping.error() != pytest.approx(plain.error(plain.W, x, x))


def test_each_full_batch_update_has_a_new_mask():
    net, masks = hf.FFNet([nn.Input(50), nn.Dropout(), nn.Dense(1)], rng=0), []
    x = np.random.default_rng(0).random((4, 50))
    watch = {"callback": lambda net, _: masks.append((net.activations[1] == 0).tobytes())}
    net.run_epochs(x, x[:, 0], max_epochs=3, **watch, **QUIET)
    assert len(set(masks)) == 3


def on_sequences(*layers, **options):
    net = hf.RNNet([nn.Input(2), *layers], rng=0, dtype=np.float64, **options)
    net.cache_minibatch(*np.random.default_rng(0).standard_normal((2, 4, 5, 2)))
    return net


def test_dropout_between_recurrent_layers(use_gpu):
    net = on_sequences(nn.Recurrent(3), nn.Dropout(0.4), nn.Recurrent(2), use_gpu=use_gpu)
    net.check_grad(net.calc_grad())
    net.check_G(net.calc_G(direction(net)), direction(net))


def test_windows_take_their_own_part_of_masks_and_slopes(use_gpu):
    layers = nn.Dense(3), nn.Dropout(0.4), nn.LRN(2, alpha=1), nn.Dense(2)
    whole, cut = (on_sequences(*layers, truncation=t, use_gpu=use_gpu) for t in (None, (2, 3)))
    np.testing.assert_allclose(cut.calc_G(whole.W), whole.calc_G(whole.W), 1e-12)


@pytest.mark.parametrize("name", [name for name in NETS if name != "the user's own"])
def test_saved_and_pickled(name):
    net, images, _ = built(name)
    net.save("net.npz")
    for twin in (hf.load("net.npz"), pickle.loads(pickle.dumps(net))):
        assert repr(twin) == repr(net)
        np.testing.assert_array_equal(twin.predict(images), net.predict(images))


def test_a_run_with_dropout_resumes_exactly(use_gpu):
    def trained(epochs, checkpoint):
        net, options = classifier(use_gpu=use_gpu), {"checkpoint": checkpoint, **QUIET}
        net.run_epochs(*bars(16), max_epochs=epochs, minibatch_size=8, **options)
        return net.W

    trained(2, "run.npz")
    np.testing.assert_array_equal(trained(4, "run.npz"), trained(4, None))


def test_images_in_other_forms(use_gpu):
    net = hf.FFNet([nn.Input((1, 6, 6)), nn.Conv(1, 3, padding=1)], rng=0, use_gpu=use_gpu)
    images = bars(4)[0]
    expected, error = net.predict(images), net.error(net.W, images, images)
    for form in (images[:, 0], images.reshape(4, 36), images.tolist(), np.asfortranarray(images)):
        np.testing.assert_array_equal(net.predict(form), expected)
        assert net.error(net.W, form, form) == net.error(net.W, images, form) == error
    for one in (images[0], images[0, 0], images[0].ravel()):
        np.testing.assert_allclose(net.predict(one), expected[:1], atol=1e-6)


def test_a_dense_output_takes_images_like_the_inputs_as_targets(use_gpu):
    net = hf.FFNet([IMAGE, FIRST, nn.Dense(126)], rng=0, use_gpu=use_gpu)
    images = np.random.default_rng(0).random((4, 3, 7, 6))
    expected = np.sum((net.predict(images) - images.reshape(4, -1)) ** 2) / 8
    for targets in (images, images.copy()):
        assert net.error(net.W, images, targets) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="targets must have shape"):
        net.error(net.W, images, images.transpose(0, 2, 3, 1))


def test_images_that_are_on_the_gpu(gpu):
    net, base = hf.FFNet([IMAGE, FIRST], rng=0, use_gpu=True), np.arange(504.0).reshape(4, 7, 6, 3)
    found = net.predict(OnGpu(gpu, base / 500, lambda a: a.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(found, net.predict(base.transpose(0, 3, 1, 2) / 500))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: hf.FFNet([IMAGE, nn.Conv(2, 7)]), r"layer 1, Conv\(2, 7.*3x7x6.*7x7.*7x6"),
        (lambda: hf.FFNet([IMAGE, FIRST, nn.Conv(2, 2, dilation=8)]), "layer 2.*5x8x7.*spans 9x9"),
        (lambda: hf.FFNet([IMAGE, FIRST, nn.MaxPool(9)]), r"layer 2, MaxPool\(9\)"),
        (lambda: hf.FFNet([nn.Input(9), FIRST]), "layer 1.*needs an image.*9 plain units"),
        (lambda: hf.FFNet([IMAGE, FIRST, FIRST], conns={0: [1, 2], 1: [2]}), "3x7x6 and 5x8x7"),
        (lambda: hf.FFNet([IMAGE, FIRST, nn.LRN()], conns={0: [1, 2], 1: [2]}), "one source"),
        (lambda: hf.FFNet([IMAGE, nn.MaxPool(2)]), "no weights"),
        (lambda: hf.RNNet([IMAGE, FIRST]), "layer 0.*only an FFNet"),
        (lambda: nn.Input(28, 28), r"\(channels, height, width\), not \(28, 28\)"),
        (lambda: nn.Input([]), r"Input takes.*not \(\)"),
        (lambda: nn.Input(3, "tanh", activation="relu"), r"not \(3, 'tanh'\)"),
        (
            lambda: hf.FFNet([IMAGE, FIRST]).error(
                None, np.ones((2, 3, 7, 6)), np.ones((2, 8, 7, 5))
            ),
            "targets.*channels first",
        ),
        (lambda: nn.Conv(0, 3), "channels"),
        (lambda: nn.Conv(1, (3, 3, 3)), "size of a filter.*pair"),
        (lambda: nn.Conv(1, 3, stride=0), "stride"),
        (lambda: nn.Conv(1, 3, padding=-1), "padding"),
        (lambda: nn.Conv(1, 3, stride=2**32 + 1), "stride must be at most"),
        (lambda: hf.FFNet([IMAGE, nn.Conv(1, 3, padding=10**5)]), "layer 1.*pixels in its padded"),
        (lambda: nn.LRN(10**30), "n must be at most"),
        (lambda: nn.MaxPool(2, padding=2), "padding must be less"),
        (lambda: nn.LRN(0), "n must"),
        (lambda: nn.Dropout(1), "Dropout must be at least 0 and below 1, not 1"),
        (lambda: nn.Dropout(-0.1), "Dropout must be"),
        (
            lambda: built("max")[0].predict(np.ones((4, 2, 7, 6))),
            r"\(images, 3, 7, 6\), not \(4, 2",
        ),
        (lambda: built("max")[0].predict(np.ones((4, 7, 6, 3))), "channels first"),
        (lambda: built("max")[0].predict(np.ones((0, 3, 7, 6))), "must have shape"),
        (lambda: built("max")[0].predict(np.full((1, 3, 7, 6), np.nan)), r"x\[0, 0, 0, 0\] is nan"),
        (lambda: built("strides")[0].cache_minibatch(built("max")[1], np.ones((5, 3))), "targets"),
    ],
)
def test_bad_input(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize("index", [2, 3, 4])
def test_a_nonlinearity_that_no_file_would_keep_is_refused(index):
    net = classifier()
    net.layers[index] = hf.nl.Tanh()
    with pytest.raises(ValueError, match=f"layer {index}.*cannot take Tanh"):
        net.save("net.npz")


def test_a_replaced_forward_is_refused():
    class Own(hf.FFNet):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    with pytest.raises(ValueError, match="cannot replace forward"):
        Own([nn.Input(2), nn.Dropout(), nn.Dense(2)]).cache_minibatch(np.eye(2), np.eye(2))


def test_weights_go_to_pytorch_and_back():
    layers = [IMAGE, nn.Conv(4, (3, 2), "tanh", (2, 1), (1, 0), (1, 2)), nn.Dense(3)]
    net, other = (hf.FFNet(layers, rng=seed, W_init_params={"biases": seed}) for seed in (1, 2))
    model = torch.nn.Sequential(
        to_torch(net, 1), torch.nn.Tanh(), torch.nn.Flatten(), to_torch(net, -1)
    )
    images = torch.rand(4, 3, 7, 6, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(model(images).detach(), net.predict(images), atol=1e-5)
    from_torch(other, 1, model[0])
    from_torch(other, 2, model[3])
    np.testing.assert_array_equal(other.W, net.W)


def test_modules_that_match_in_other_words_or_not_at_all():
    net = hf.FFNet([IMAGE, nn.Conv(2, 3, padding=1), nn.MaxPool(2)], W_init_params={"biases": 1})
    from_torch(net, 1, torch.nn.Conv2d(3, 2, 3, padding="same", bias=False))
    weights = net.W.copy()
    assert not weights[-2:].any()
    for index, module, words in [
        (1, torch.nn.Conv2d(4, 2, 3, padding=1), "in_channels=3, not 4"),
        (1, torch.nn.Conv2d(3, 2, 3), r"padding=\(1, 1\)"),
        (1, torch.nn.Linear(3, 2), "needs a torch.nn.Conv2d"),
        (2, torch.nn.MaxPool2d(2), "no weights"),
        (3, None, "one of the 3 layers"),
    ]:
        with pytest.raises(ValueError, match=words):
            from_torch(net, index, module)
    np.testing.assert_array_equal(net.W, weights)
