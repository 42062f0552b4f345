"""Building and evaluating feed-forward nets."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.loss_funcs import BinaryCrossEntropy, ClassificationError, CrossEntropy
from hessianfree.objective import evaluation
from tests.cases import CASES, SKIPS, direction

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((8, 3)), RNG.random((8, 2))


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def with_weights(shape, weights, *layers, **options):
    return hf.FFNet(shape, ["linear", *layers], load_weights=np.float32(weights), **options)


def test_layer_objects_are_what_sizes_stand_for():
    objects = hf.FFNet([nn.Input(3), nn.Dense(4, "TANH"), nn.Dense(2)], rng=0)
    sizes = hf.FFNet([3, 4, 2], ["Linear", hf.nl.Tanh, "linear"], load_weights=objects.W)
    assert objects.shape == [3, 4, 2] and isinstance(objects.layers[2], hf.nl.Linear)
    np.testing.assert_array_equal(objects.predict(X), sizes.predict(X))


@pytest.mark.parametrize(("activation", "variance"), [("tanh", 1), ("relu", 2)])
def test_layer_objects_start_variance_scaled(activation, variance):
    net = hf.FFNet([nn.Input(400), nn.Dense(300, activation), nn.Dense(1)], rng=0)
    matrix, bias = net.get_weights(net.W, (0, 1))
    assert 400 * matrix.var() == pytest.approx(variance, rel=0.02) and not bias.any()


def test_sources_of_random_numbers():
    def weights(rng):
        return hf.FFNet([20, 3], rng=rng).W

    np.testing.assert_array_equal(weights(5), weights(np.random.RandomState(5)))
    np.testing.assert_array_equal(
        weights(np.random.default_rng(5)), weights(np.random.default_rng(5))
    )
    assert not np.array_equal(weights(None), weights(None))


def test_the_layout_of_the_weights():
    net = hf.FFNet([3, 4, 5, 2], conns=SKIPS)
    assert list(net.offsets) == [(0, 2), (0, 1), (0, 3), (1, 3), (1, 2), (2, 3)]
    assert net.offsets[0, 1] == (20, 32, 36)
    assert net.conns[3] == [] and net.back_conns[3] == [0, 1, 2]
    matrix, bias = net.get_weights(net.W, (0, 1))
    matrix[1, 2], bias[3] = 7, 8
    assert (net.W[26], net.W[35]) == (7, 8) and net.get_weights(net.W, (1, 0)) is None


def test_results_follow_edits_of_the_weights(use_gpu):
    net = with_weights([1, 1], [1, 0], "linear", use_gpu=use_gpu)
    weights = net.W
    net.cache_minibatch([2], [0])
    assert net.error() == 2
    weights[0] = 3
    assert (net.error(), net.calc_grad()[0], net.activations[1].item()) == (18, 12, 6)
    net.W = [0, 1]
    assert net.error() == 0.5 and weights[0] == 3
    net.W = weights
    assert net.predict([1]).item() == 3


def test_the_callers_arrays_are_left_alone():
    given, x, y = np.ones(26, np.float32), np.float32(X), np.float32(Y)
    for array in (given, x, y):
        array.flags.writeable = False
    net = hf.FFNet([3, 4, 2], ["tanh"] * 3, load_weights=given)
    net.run_epochs(x, y, max_epochs=2, print_period=None)
    assert not np.array_equal(net.W, given)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        np.ndarray.tolist,
        lambda a: a.astype(np.int16),
        lambda a: a.astype(">f4"),
    ],
    ids=["Fortran", "strided", "reversed", "list", "integer", "big-endian"],
)
def test_data_in_other_forms(disguise, use_gpu):
    net, results = hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu), []
    for form in (np.array, disguise):
        net.cache_minibatch(form((3 * X).round()), form(Y.round()))
        results.append(
            [net.predict(form((3 * X).round())), net.calc_grad(), net.calc_G(direction(net))]
        )
    for expected, found in zip(*results, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_vectors_as_targets_and_inputs():
    net = hf.FFNet([3, 1], rng=0)
    column = net.error(net.W, X, Y[:, :1])
    assert net.error(net.W, X, Y[:, 0]) == column
    history = net.run_epochs(X, Y[:, 0], hf.opt.SGD(0), 1, test=(X, Y[:, 0]), print_period=None)
    assert history.test_error == [column]
    np.testing.assert_array_equal(net.predict(X[0]), net.predict(X[:1]))


def test_chunks_change_nothing(use_gpu, monkeypatch):
    net, inputs, targets = CASES["losses on logits and output"].build(hf, use_gpu=use_gpu)

    def results():
        outputs, derivatives = net.forward(inputs, deriv=True)
        return [*outputs, *derivatives, net.predict(inputs), net.error(None, inputs, targets)]

    whole = results()
    monkeypatch.setattr(evaluation, "CHUNK_VALUES", 30)
    for expected, found in zip(whole, results(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_predict_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(evaluation, "CHUNK_VALUES", 2**16)
    net, x = hf.FFNet([2, 500, 1], rng=0), np.zeros((20_000, 2), np.float32)
    assert peak_bytes(lambda: net.predict(x)) < len(x) * 500 * 4 / 10


def test_memory_is_linear_in_the_weights():
    net = hf.FFNet([2000, 300, 3], rng=0)
    x, y = RNG.standard_normal((38, 2000)), RNG.random((38, 3))
    assert (
        peak_bytes(lambda: net.run_epochs(x, y, max_epochs=1, print_period=None))
        < 50 * net.W.nbytes
    )


def test_softmax_forms_no_jacobian():
    net = hf.FFNet([2, 1000], "softmax", rng=0)

    def work():
        net.cache_minibatch(np.ones((100, 2)), np.eye(100, 1000))
        net.calc_G(net.calc_grad())

    assert peak_bytes(work) < 10 * 2**20


def test_a_product_by_hand(use_gpu):
    net = hf.FFNet([1, 3], "linear", use_gpu=use_gpu)
    net.cache_minibatch([1, 2, 3], np.zeros((3, 3)))
    out = np.empty(6)
    assert net.calc_G(np.eye(6)[1], out=out) is out and out[1] == pytest.approx(14 / 3)


def test_weights_that_reach_no_loss(use_gpu):
    net, inputs, targets = CASES["dead end"].build(hf, use_gpu=use_gpu)
    net.cache_minibatch(inputs, targets)
    start, _, stop = net.offsets[1, 2]
    v = direction(net)
    assert not net.calc_grad()[start:stop].any()
    np.testing.assert_array_equal(net.calc_G(v, 2)[start:stop], 2 * v[start:stop])


def test_softmax_curvature_is_gauss_newton_in_the_logits(use_gpu):
    net = with_weights([1, 2], [0, 0, 3, 0], "softmax", loss_type=CrossEntropy(), use_gpu=use_gpu)
    net.cache_minibatch([0], [[1, 0]])
    assert net.calc_G([0, 0, 1, 0])[2] == pytest.approx(0.0452, abs=5e-5)


@pytest.mark.parametrize("logit", [30, 500])
@pytest.mark.parametrize(
    ("output", "loss"), [("softmax", CrossEntropy()), ("logistic", BinaryCrossEntropy())], ids=str
)
def test_cross_entropies_are_not_clipped(logit, output, loss, use_gpu):
    net = with_weights([1, 2], [0, 0, logit, 0], output, loss_type=loss, use_gpu=use_gpu)
    net.cache_minibatch([0], [[0, 1 if output == "softmax" else np.nan]])
    assert net.error() == pytest.approx(logit) and net.calc_grad()[2] == pytest.approx(1)


def test_a_missing_target_has_no_curvature(use_gpu):
    net = hf.FFNet([1, 1], "linear", use_gpu=use_gpu)
    net.cache_minibatch([1], [np.nan])
    assert net.error() == 0 and not net.calc_G([1, 1]).any()


def test_soft_lif_far_from_its_threshold():
    narrow, x = hf.nl.SoftLIF(sigma=0.1), np.array([[5.0, -1e4]])
    np.testing.assert_allclose(narrow.activation(x), [[1.7710, 0]], atol=5e-5)
    np.testing.assert_allclose(
        narrow.d_activation(x, narrow.activation(x)), [[0.2091, 0]], atol=5e-5
    )
    assert hf.nl.SoftLIF().activation(np.array(34.0)) == pytest.approx(3.8763, abs=5e-5)


def test_relu_has_slope_one_at_both_ends(use_gpu):
    net = with_weights([1, 1], [1, 0], hf.nl.ReLU(2), use_gpu=use_gpu)
    assert net.forward([-1, 0, 2, 3], deriv=True)[1][1].ravel().tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_numpy_form_of_a_loss_agrees_with_the_net(case):
    net, inputs, targets = case.build(hf)
    net.cache_minibatch(inputs, targets)
    layers = net.loss.loss(net.activations, targets)
    assert net.loss.batch_loss(net.activations, targets) == pytest.approx(net.error())
    assert sum(x.sum() for x in layers if x is not None) / len(inputs) == pytest.approx(net.error())
    assert len(net.d2_loss) == net.n_layers


def test_classification_error(use_gpu):
    net = with_weights([2, 2], [1, 0, 0, 1, 0, 0], "linear", use_gpu=use_gpu)
    x, y = [[1, 0], [1, 0], [0, 1], [0, 1]], [[1, 0], [0, 1], [0, 1], [np.nan, np.nan]]
    history = net.run_epochs(
        x, y, hf.opt.SGD(0), 1, test_err=ClassificationError(), print_period=None
    )
    assert history.test_error == [0.25]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_independent(clone, use_gpu):
    net = hf.FFNet([3, 4, 2], rng=0, use_gpu=use_gpu)
    net.run_epochs(X, Y, hf.opt.HessianFree(CG_iter=3, preconditioner=None), 1, print_period=None)
    twin, before = clone(net), net.predict(X)
    np.testing.assert_array_equal(twin.predict(X), before)
    np.testing.assert_array_equal(twin.best_W, net.best_W)
    twin.run_epochs(X, Y, max_epochs=1, print_period=None)
    assert twin.optimizer.net is twin and not np.array_equal(twin.predict(X), before)
    np.testing.assert_array_equal(net.predict(X), before)
