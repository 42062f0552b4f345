"""The estimators' derivatives by their inputs, and training on measured ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import hessianfree as hf
from hessianfree.nn.tangents import with_tangents
from tests.internals import model_of
from tests.nets.test_jacobian import differences

SCALE, MEAN = np.array([0.1, 30, 0]), np.array([5, -200, 7])


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_regressors_jacobian_is_in_the_users_units(outputs, use_gpu):
    z = np.random.default_rng(0).standard_normal((30, 3))
    x, y = z * SCALE + MEAN, np.squeeze(np.sin(z[:, :outputs]) * [50, 0.1][:outputs])
    model = hf.HFRegressor(4, max_iter=3, random_state=0).fit(x, y).set_params(use_gpu=use_gpu)
    expected = differences(model.predict, x)
    np.testing.assert_allclose(model.jacobian(x), expected, rtol=1e-5, atol=1e-7, strict=True)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifiers_jacobian_is_that_of_its_probabilities(classes):
    z = np.random.default_rng(0).standard_normal((30, 3))
    x, y = z * SCALE + MEAN, z[:, :classes].argmax(axis=1)
    model = hf.HFClassifier(4, max_iter=3, random_state=0).fit(x, y)
    expected = differences(model.predict_proba, x)
    np.testing.assert_allclose(model.jacobian(x), expected, rtol=1e-5, atol=1e-7, strict=True)


# Training on measured gradients


def measured(rows, noise=0.02, gradient_noise=0.02, seed=0):
    """Inputs, targets and gradients of a smooth function, in odd units."""
    rng, units = np.random.default_rng(seed), np.array([0.01, 300, 2])
    a, b, c = (z := rng.uniform(-1, 1, (rows, 3))).T
    y = np.sin(2 * a) * b + c**2 + noise * rng.standard_normal(rows)
    dy = np.c_[2 * np.cos(2 * a) * b, np.sin(2 * a), 2 * c]
    dy += gradient_noise * rng.standard_normal(dy.shape)
    return (z + 5) * units, 40 * y + 1000, 40 * dy / units


X_TEST, Y_TEST, DY_TEST = measured(500, 0, 0, seed=99)


def error_of(model):
    """As a share of the targets' deviation."""
    return np.sqrt(np.mean((model.predict(X_TEST) - Y_TEST) ** 2)) / Y_TEST.std()


def regressor(**options):
    return hf.HFRegressor(**{"hidden_layer_sizes": 12, "max_iter": 60, "random_state": 0} | options)


@pytest.mark.parametrize("activation", ["tanh", "logistic", "relu", "linear"])
def test_the_twin_gives_values_and_derivatives_and_has_the_right_passes(activation, use_gpu):
    rng, options = np.random.default_rng(0), {"dtype": np.float64, "rng": 0}
    net = hf.FFNet([3, 4, 3, 2], ["linear", activation, activation, "linear"], **options)
    net.W += 0.3 * rng.standard_normal(net.W.size)
    layers = with_tangents(model_of(net).layers)
    twin = hf.RNNet(layers, load_weights=net.W, use_gpu=use_gpu, **options)
    x, targets = rng.standard_normal((5, 3, 3)), rng.standard_normal((5, 3, 2))
    along = x[:, 1:] @ differences(net.predict, x[:, 0]).swapaxes(1, 2)
    expected = np.hstack([net.predict(x[:, 0])[:, None], along])
    np.testing.assert_allclose(twin.predict(x), expected, atol=1e-7)

    def outputs(weights):
        return hf.RNNet(layers, load_weights=weights[0], **options).predict(x).reshape(1, -1)

    by_weights, v = differences(outputs, net.W[None])[0], rng.standard_normal(net.W.size)
    twin.cache_minibatch(x, targets)
    gradient = (expected - targets).ravel() @ by_weights / len(x)
    np.testing.assert_allclose(twin.calc_grad(), gradient, atol=1e-5)
    np.testing.assert_allclose(twin.calc_G(v), by_weights @ v @ by_weights / len(x), atol=1e-5)


def test_gradients_cut_the_error_and_narrow_the_error_bars():
    x, y, dy = measured(25)
    plain, model = regressor().fit(x, y), regressor().fit(x, y, dy=dy)
    assert error_of(model) < min(0.1, error_of(plain) / 2)
    assert (np.std(model.jacobian(X_TEST) - DY_TEST, axis=0) < 0.3 * DY_TEST.std(axis=0)).all()
    assert model.alpha_ > 0
    assert 0.4 < model.noise_std_ / (40 * 0.02) < 2.5
    model.save("model.npz")
    mean, std = hf.load("model.npz").predict(X_TEST, return_std=True)
    assert np.mean(abs(mean - Y_TEST) < 2 * std) > 0.8
    assert std.mean() < plain.predict(X_TEST, return_std=True)[1].mean()


def test_useless_gradients_get_no_weight():
    x, y, dy = measured(80, gradient_noise=100)
    assert error_of(regressor().fit(x, y, dy=dy)) < 0.25


def test_missing_gradients():
    x, y, dy = measured(40)
    dy[::3], dy[:, 2] = np.nan, np.nan
    assert error_of(regressor().fit(x, y, dy=dy)) < 0.2
    plain, without = (regressor(max_iter=3).fit(x, y, dy=each) for each in (None, np.nan * dy))
    np.testing.assert_allclose(without.predict(x), plain.predict(x))


def test_several_targets_and_rows_that_are_held_out():
    x, y, dy = measured(40)
    model = regressor(early_stopping=True).fit(x, np.c_[y, -y / 50], dy=np.stack([dy, -dy / 50], 1))
    assert (np.std(model.predict(X_TEST) * [1, -50] - Y_TEST[:, None], 0) < 0.2 * y.std()).all()
    assert len(model.validation_loss_curve_) == len(model.loss_curve_) == model.n_iter_


def test_a_weight_is_a_repeated_row_and_tables_are_matched_by_name():
    x, y, dy = measured(12)
    counts, names = np.arange(12) % 3, ["a", "b", "c"]
    repeated = regressor(max_iter=8).fit(
        x.repeat(counts, 0), y.repeat(counts), dy=dy.repeat(counts, 0)
    )
    x, dy = pd.DataFrame(x, columns=names), pd.DataFrame(dy, columns=names)[names[::-1]]
    weighted = regressor(max_iter=8).fit(x, y, counts, dy)
    np.testing.assert_allclose(weighted.predict(x), repeated.predict(x.to_numpy()))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_linear_model_has_the_slope_of_exact_gradients(dtype, use_gpu):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(20)
    model = regressor(hidden_layer_sizes=(), alpha=1e-3, max_iter=25, dtype=dtype, use_gpu=use_gpu)
    model.fit(x[:, None], 3 * x + rng.standard_normal(20), dy=np.full(20, 3))
    np.testing.assert_allclose(model.jacobian([[0.0]]), 3, atol=0.01)
    assert model.alpha_ == 1e-3


def test_a_warm_start_goes_on():
    x, y, dy = measured(25)
    model = regressor(warm_start=True).fit(x, y, dy=dy)
    assert error_of(model.set_params(max_iter=1).fit(x, y, dy=dy)) < 0.15


@pytest.mark.parametrize(
    ("dy", "words"),
    [
        (np.ones((3, 9)), r"dy must have shape \(9, 3\), not \(3, 9\)"),
        (np.full((9, 3), np.inf), "dy"),
        (np.full((9, 3), "a"), "dy"),
    ],
)
def test_bad_gradients_are_named_and_change_nothing(dy, words):
    model = regressor()
    with pytest.raises((ValueError, TypeError), match=words):
        model.fit(*measured(9)[:2], dy=dy)
    assert vars(model) == vars(regressor())


def test_gradients_may_be_some_named_columns_or_sparse():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["a", "b", "c"])
    dy = pd.DataFrame({"c": x.a, "a": x.c})

    def fitted(dy):
        return regressor(max_iter=2).fit(x, x.a * x.c, dy=dy).predict(x)

    expected = fitted(whole := np.c_[x.c, np.full(20, np.nan), x.a])
    np.testing.assert_array_equal(fitted(dy), expected)
    np.testing.assert_array_equal(fitted(sparse.csr_array(whole)), expected)
    with pytest.raises(ValueError, match=r"but it has \['B'\]"):
        fitted(dy.assign(B=0))


def test_gradients_follow_targets_that_are_matched_by_name():
    x = np.linspace(-1, 1, 20)[:, None]
    y, dy = pd.DataFrame(np.c_[x, x**2], columns=["a", "b"]), np.c_[np.ones(20), 2 * x]
    first, second = (regressor(max_iter=2, warm_start=True).fit(x, y) for _ in range(2))
    first.fit(x, y, dy=dy)
    second.fit(x, y[["b", "a"]], dy=dy[:, ::-1])
    np.testing.assert_array_equal(first.predict(x), second.predict(x))
