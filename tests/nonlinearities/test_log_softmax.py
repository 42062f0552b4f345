"""Log-softmax and its loss, beyond what the table of cases covers; and classes along channels."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree.loss_funcs import ClassificationError, CrossEntropy, NegativeLogLikelihood
from hessianfree.loss_funcs.curvature import gauss_newton_d2_loss

RNG = np.random.default_rng(0)
INPUTS = RNG.standard_normal((40, 3))
TARGETS = np.eye(3)[INPUTS.argmax(axis=1)]


class Relayed(NegativeLogLikelihood):
    """Runs on the host, as a user's loss does."""

    def loss(self, activities, targets):
        return super().loss(activities, targets)


def classifier(output, loss, size=3, **options):
    layers = ["linear", "tanh", output]
    return hf.FFNet([3, 5, size], layers, loss_type=loss, rng=0, dtype=np.float64, **options)


@pytest.mark.parametrize("loss", [NegativeLogLikelihood, Relayed])
def test_it_trains_as_softmax_with_cross_entropy_does(loss, use_gpu):
    nets = [classifier("softmax", CrossEntropy), classifier("logsoftmax", loss, use_gpu=use_gpu)]
    for net in nets:
        net.run_epochs(
            INPUTS,
            TARGETS,
            hf.opt.HessianFree(CG_iter=4, preconditioner=None),
            3,
            print_period=None,
        )
    np.testing.assert_allclose(np.exp(nets[1].predict(INPUTS)), nets[0].predict(INPUTS), 1e-6)


def test_the_defaults_learn_and_the_net_is_saved(use_gpu):
    net = classifier("log_softmax", NegativeLogLikelihood, use_gpu=use_gpu)
    net.run_epochs(INPUTS, TARGETS, max_epochs=12, print_period=None)
    net.save("net.npz")
    loaded = hf.load("net.npz")
    assert loaded.error(None, INPUTS, TARGETS) == pytest.approx(net.error(None, INPUTS, TARGETS))
    assert (loaded.predict(INPUTS).argmax(axis=1) == TARGETS.argmax(axis=1)).mean() > 0.95


def test_large_logits_are_not_clipped(use_gpu):
    net = hf.FFNet([2, 2], ["linear", "log_softmax"], use_gpu=use_gpu)
    net.W[:] = [1, 0, 0, 1, 0, 0]
    np.testing.assert_array_equal(net.predict([[1e4, -1e4]]), [[0, -2e4]])


@pytest.mark.parametrize(
    ("output", "loss", "size", "message"),
    [
        ("softmax", NegativeLogLikelihood, 3, r"Softmax\(\) does not give"),
        ("linear", [NegativeLogLikelihood], 3, r"Linear\(\) does not give"),
        ("log_softmax", CrossEntropy, 3, "use NegativeLogLikelihood"),
        ("log_softmax", hf.loss_funcs.BinaryCrossEntropy, 3, "gives their logarithms"),
        ("log_softmax", NegativeLogLikelihood, 1, "at least 2"),
    ],
)
def test_senseless_pairs_are_refused(output, loss, size, message):
    with pytest.raises(ValueError, match=message):
        classifier(output, loss, size)


@pytest.mark.parametrize("part", [hf.nl.LogSoftmax, NegativeLogLikelihood])
def test_the_checker_accepts_them(part):
    assert hf.check_derivatives(part)


def test_the_classes_of_images_are_their_channels():
    logits, labels = torch.tensor(RNG.standard_normal((2, 3, 4, 5))), RNG.integers(0, 3, (2, 4, 5))
    targets, log_p = 2 * np.moveaxis(np.eye(3)[labels], -1, 1), logits.log_softmax(1).numpy()
    expected = functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
    assert NegativeLogLikelihood().batch_loss([log_p], targets) == pytest.approx(expected.item())
    wrong = (log_p.argmax(axis=1) != labels).sum()
    assert ClassificationError().batch_loss([log_p], targets) == wrong / 2

    p = np.exp(log_p)
    (of_log,) = gauss_newton_d2_loss(NegativeLogLikelihood(), hf.nl.LogSoftmax(), [log_p], targets)
    (of_p,) = gauss_newton_d2_loss(CrossEntropy(), hf.nl.Softmax(), [p], targets)
    np.testing.assert_allclose(of_log, 2 * p)
    np.testing.assert_allclose(of_p, 2 / p)


def test_every_pixel_of_an_image_has_its_own_classes(use_gpu):
    images = np.random.default_rng(1).standard_normal((2, 2, 4, 5))
    targets, results = np.moveaxis(np.eye(3)[(images > 0).sum(axis=1)], -1, 1), []
    for output, loss in [("softmax", CrossEntropy), ("log_softmax", NegativeLogLikelihood)]:
        layers = [hf.nn.Input(2, 4, 5), hf.nn.Conv(3, 3, output, padding=1)]
        net = hf.FFNet(layers, loss_type=loss, rng=0, dtype=np.float64, use_gpu=use_gpu)
        net.cache_minibatch(images, targets)
        results.append([net.error(), *net.calc_grad(), *net.calc_G(net.W)])
    np.testing.assert_allclose(*results, 1e-10, 1e-12)


def test_a_users_nonlinearity_gets_all_the_pixels_at_once():
    shapes = []

    class Watched(hf.nl.LogSoftmax):
        def activation(self, x):
            shapes.append(x.shape)
            return super().activation(x)

    hf.FFNet([hf.nn.Input(1, 4, 5), hf.nn.Conv(3, 1, Watched())]).predict(np.ones((2, 1, 4, 5)))
    assert shapes == [(2 * 4 * 5, 3)]
