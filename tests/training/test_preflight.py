"""A run that could not learn its targets is refused, with the cure, and changes nothing."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.loss_funcs import (
    BinaryCrossEntropy,
    ClassificationError,
    CrossEntropy,
    Formula,
    NegativeLogLikelihood,
    SparseL2,
    SquaredError,
    StructuralDamping,
)

X = np.linspace(-3, 3, 200)[:, None]
SINE, NOISE = np.sin(X), np.random.default_rng(0).standard_normal(X.shape)
LABELS = np.digitize(X[:, 0], [-1, 1])
ONE_HOT, YES = np.eye(3)[LABELS], (X > 0) * 1.0
QUIET = {"print_period": None}


def net_of(size, output, loss=None, **options):
    layers = [nn.Input(1), nn.Dense(16, "tanh"), nn.Dense(size, output)]
    return hf.FFNet(layers, loss_type=loss, rng=0, **options)


def assert_refused(net, x, y, message, **options):
    before, net.best_error = net.W.copy(), 7
    with pytest.raises(ValueError, match=message):
        net.run_epochs(x, y, max_epochs=1, **options)
    assert np.array_equal(net.W, before) and net.best_error == 7


@pytest.mark.parametrize("output", ["logistic", "relu", "gaussian", "softlif"])
@pytest.mark.parametrize("targets", [YES, ONE_HOT], ids=["one", "three"])
def test_cross_entropy_on_independent_outputs(output, targets):
    net = net_of(targets.shape[1], output, CrossEntropy())
    assert_refused(net, X, targets, 'whatever the targets.*"softmax".*BinaryCrossEntropy')


def test_the_cures_classify():
    for targets, output, loss in [
        (ONE_HOT, "softmax", CrossEntropy()),
        (ONE_HOT, "logistic", BinaryCrossEntropy()),
        (YES, "logistic", BinaryCrossEntropy()),
    ]:
        net = net_of(targets.shape[1], output, loss)
        net.run_epochs(X, targets, max_epochs=40, **QUIET)
        assert np.mean(net.predict(X).round() == targets) > 0.99


def test_a_refused_net_still_loads_predicts_and_works_by_hand():
    net = net_of(3, "logistic", CrossEntropy())
    net.save("net.npz")
    outputs = hf.load("net.npz").predict(X)
    net.cache_minibatch(X, ONE_HOT)
    assert net.error() == pytest.approx(-(ONE_HOT * np.log(outputs)).sum() / 200, rel=1e-5)
    assert net.calc_grad().any()


def test_a_loss_or_a_nonlinearity_that_is_set_later():
    net = net_of(3, "linear")
    net.loss = CrossEntropy()
    assert_refused(net, X, ONE_HOT, "needs probabilities")
    net.loss, net.layers[-1] = BinaryCrossEntropy(), hf.nl.ReLU()
    assert_refused(net, X, ONE_HOT, r"needs probabilities, but ReLU\(\) gives values from 0 to")


@pytest.mark.parametrize(
    ("output", "loss"), [("softmax", CrossEntropy()), ("softmax", None), ("log_softmax", None)]
)
def test_a_softmax_of_one_unit(output, loss):
    assert_refused(net_of(1, output, loss), X, YES, "layer 2 is a .*Softmax.* of one unit")


def test_sine_with_the_default_nonlinearity(use_gpu):
    net = hf.FFNet([1, 16, 1], "logistic", use_gpu=use_gpu)
    assert_refused(net, X, SINE, "only values from 0 to 1.*from -1 to 1.*linear layer")


@pytest.mark.parametrize(
    ("output", "targets"),
    [
        ("tanh", 1.5 * SINE),
        ("relu", SINE),
        ("relu", SINE * 1e-8),
        (hf.nl.ReLU([9, 1]), np.hstack([X**2] * 2)),
        ("gaussian", SINE),
        ("softlif", 5 * X**2),
        ("logistic", np.full_like(X, 2)),
        ("logistic", np.hstack([YES, SINE / 1000])),
        ("logistic", np.hstack([YES] * 99 + [SINE])),
        ("logistic", np.where(NOISE > -1, np.nan, SINE)),
        ("softmax", np.hstack([YES, SINE**2])),
        ("log_softmax", ONE_HOT),
        (hf.nl.Formula("log(1 + exp(x))"), SINE),
    ],
)
def test_targets_out_of_reach(output, targets):
    assert_refused(net_of(targets.shape[1], output), X, targets, "cannot fit the targets")


@pytest.mark.parametrize(
    "last",
    [
        [nn.LSTM(1)],
        [nn.GRU(1)],
        [nn.Recurrent(1)],
        [nn.Dense(1, hf.nl.Continuous("tanh", 2))],
        [nn.Dense(1, "tanh"), nn.Dropout()],
    ],
)
def test_sequences_out_of_reach(last):
    net = hf.RNNet([nn.Input(1), *last], rng=0)
    assert_refused(net, [X, X[:50]], [3 * SINE, 3 * SINE[:50]], "only values from -1 to 1")
    net.run_epochs([X[:9], X[:5]], [SINE[:9], SINE[:5]], max_epochs=1, **QUIET)


def test_the_channels_of_images_are_judged_apart():
    net = hf.FFNet([nn.Input(1, 5, 4), nn.Conv(2, 1, "logistic")])
    targets = np.stack([YES, SINE], axis=0).reshape(2, 10, 5, 4).swapaxes(0, 1)
    assert_refused(net, X.reshape(10, 1, 5, 4), targets, "in column 1 from -1 to 1")


def test_a_formula_counts_if_it_asks_for_the_targets_themselves():
    assert_refused(net_of(1, "tanh", Formula("log(cosh(y - t))")), X, 3 * SINE, "cannot fit")
    net, rates = net_of(1, "tanh", Formula("exp(y) - t * y")), np.exp(SINE / 2)
    net.run_epochs(X, rates, max_epochs=30, **QUIET)
    np.testing.assert_allclose(np.exp(net.predict(X)), rates, atol=0.05)


@pytest.mark.parametrize(
    ("output", "clean"),
    [
        ("tanh", SINE),
        ("logistic", SINE**2),
        ("relu", X.clip(0)),
        ("softmax", np.hstack([SINE**2, 1 - SINE**2])),
        ("logistic", np.hstack([YES] * 30 + [0 * X] * 10)),
    ],
)
def test_noise_may_stray_beyond_the_range(output, clean):
    net = net_of(clean.shape[1], output)
    net.W[-clean.shape[1] :] = 1  # so that a ReLU starts on
    noise = np.random.default_rng(0).normal(0, 0.1, clean.shape)
    net.run_epochs(X, clean + noise, max_epochs=30, **QUIET)
    assert np.mean((net.predict(X) - clean) ** 2) < 0.1 * clean.var()


def test_only_nan_targets(use_gpu):
    nothing = np.full_like(X, np.nan)
    assert_refused(net_of(1, "linear", use_gpu=use_gpu), X, nothing, "targets are all NaN")
    sparse = [SquaredError(), SparseL2(1)]
    assert_refused(net_of(1, "linear", sparse, use_gpu=use_gpu), X, nothing, "all NaN")
    assert_refused(hf.RNNet([1, 2, 1], use_gpu=use_gpu), [X, X[:3]], [nothing, nothing[:3]], "NaN")
    assert net_of(1, "linear", use_gpu=use_gpu).error(None, X, nothing) == 0


def test_data_on_the_gpu(gpu):
    net, x = net_of(1, "logistic", use_gpu=True), gpu.to_gpu(X)
    assert_refused(net, x, gpu.to_gpu(X * np.nan), "all NaN")
    assert_refused(net, x, gpu.to_gpu(SINE), "cannot fit")


def test_data_that_is_read_in_place():
    x = np.linspace(-3, 3, 100_000)
    net, y = net_of(1, "logistic", memory_limit=2**22), np.full_like(x, np.nan)
    assert_refused(net, x, y, "all NaN")
    assert_refused(net, x, np.sin(x), "cannot fit")
    y[-1] = 0.5
    assert net.run_epochs(x, y, max_epochs=0, **QUIET).stop_reason == "max_epochs"


@pytest.mark.parametrize("targets", [None, X * np.nan])
def test_losses_on_hidden_layers_need_no_targets(targets):
    net = net_of(1, "logistic", SparseL2(1, target=0.5))
    net.run_epochs(X, targets, max_epochs=20, **QUIET)
    np.testing.assert_allclose(net.forward(X)[1], 0.5, atol=0.01)


@pytest.mark.parametrize(
    ("output", "loss"), [("softmax", CrossEntropy()), ("log_softmax", NegativeLogLikelihood())]
)
@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (LABELS, "give class labels one-hot"),
        (np.tile(LABELS[:, None], 3), "rows of zeros"),
        (ONE_HOT * [0, 1, 1], "rows of zeros"),
        (2 * ONE_HOT - 1, "at least 0 .* not -1"),
        (np.maximum(ONE_HOT, [1, 0, 0]), "several ones"),
    ],
)
def test_targets_that_name_no_class(output, loss, targets, message):
    assert_refused(net_of(3, output, loss), X, targets, message)


@pytest.mark.parametrize(
    "targets", [0.7 * ONE_HOT + 0.1, ONE_HOT * [1, 2, 1], np.where(NOISE > 1.5, np.nan, ONE_HOT)]
)
def test_soft_weighted_and_missing_labels_train(targets):
    net = net_of(3, "softmax", CrossEntropy())
    net.run_epochs(X, targets, max_epochs=20, **QUIET)
    assert np.mean(net.predict(X).argmax(axis=1) == LABELS) > 0.97


def test_an_output_that_no_input_reaches():
    net = hf.FFNet([1, 3, 3, 1], conns={0: [1], 2: [3]})
    assert_refused(net, X, YES, r"no path in conns .* layers \[0, 1\]")


def test_losses_without_a_value():
    assert_refused(net_of(1, "linear", StructuralDamping(1)), X, SINE, "only curvature")
    net = hf.FFNet([1, 1], loss_type=[SquaredError(), SparseL2(1)])
    assert_refused(net, X, YES, "applies to none of the net's layers")


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (YES, {"test": (X, X * np.nan)}, "test targets are all NaN"),
        (YES, {"test_err": ClassificationError()}, "with one output it is always 0"),
        (YES, {"test": (X, YES), "test_err": ClassificationError()}, "always 0"),
        (YES, {"test_err": StructuralDamping(1)}, "only curvature"),
        (ONE_HOT, {"test_err": CrossEntropy()}, "whatever the targets"),
        (ONE_HOT, {"test": (X, 0 * ONE_HOT), "test_err": ClassificationError()}, "rows of zeros"),
        (ONE_HOT * [1, 1, np.nan], {"test_err": ClassificationError()}, "skips rows with a NaN"),
    ],
)
def test_a_test_error_that_would_be_low_for_any_net(targets, options, message):
    net = net_of(targets.shape[1], "logistic", BinaryCrossEntropy())
    assert_refused(net, X, targets, message, **options)


def test_nothing_in_the_pair_for_testing_is_dropped():
    with pytest.raises(TypeError, match="not 3 items"):
        net_of(1, "linear").run_epochs(X, SINE, test=(X, SINE, YES))
