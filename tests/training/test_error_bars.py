"""Error bars in use: what they cover, how they are kept, and when they are refused."""

import copy
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import hessianfree as hf
from hessianfree import nn
from hessianfree.saving import nets
from hessianfree.support import archive
from hessianfree.training import tuning
from tests.cases import CASES, cart
from tests.conftest import tune
from tests.saving.test_released_files import unpickled

DATA = Path(__file__).parents[1] / "data"
METHODS = pytest.mark.parametrize("method", ["exact", "kfac"])


def table(rows, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] + noise * rng.standard_normal(rows)


def small_net(outputs=1, **options):
    return hf.FFNet([nn.Input(2), nn.Dense(12, "tanh"), nn.Dense(outputs)], rng=0, **options)


def std(model, x):
    return model.predict(x, return_std=True)[1]


def surprise(model, x, y):
    """The root-mean-square error of each target, in standard deviations."""
    mean, deviation = model.predict(x, return_std=True)
    scores = (mean - y.reshape(mean.shape)) / deviation
    return np.sqrt(np.mean(scores.reshape(-1, *scores.shape[1:][-1:]) ** 2, axis=0))


def regressor(**options):
    return hf.HFRegressor(8, **{"alpha": 0.05, "max_iter": 20, "random_state": 0} | options)


@pytest.fixture(scope="module")
def in_raw_units():
    rng, (x, y) = np.random.default_rng(1), table(2300)
    y = np.c_[y, 5e3 + 1e3 * x[:, 1] ** 2 + 400 * rng.standard_normal(len(y))]
    x, known, net = x * [1e-3, 50] + [0, 1e4], y[:300].copy(), small_net(2)
    known[::3, 1] = np.nan
    net.run_epochs(x[:300], known, max_epochs=50, print_period=None)
    return net, (x[:300], known), (x[300:], y[300:])


@METHODS
def test_each_target_gets_its_noise_and_the_bars_widen_away_from_the_data(in_raw_units, method):
    net, training, (x, y) = in_raw_units
    np.testing.assert_allclose(
        net.fit_posterior(*training, method=method).noise_std, [0.1, 400], 0.3
    )
    np.testing.assert_allclose(surprise(net, x, y), 1, atol=0.25)
    far = x.mean(axis=0) + 3 * (x - x.mean(axis=0))
    near, away = (net.predict(rows, True, include_noise=False)[1].mean(axis=0) for rows in (x, far))
    assert (away > 2 * near).all()


@METHODS
def test_a_recurrent_net_is_calibrated(method):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 15, 1))
    y = np.tanh(lfilter([0.5], [1, -0.7], x, axis=1)) + 0.1 * rng.standard_normal(x.shape)
    net = hf.RNNet([nn.Input(1), nn.Recurrent(4), nn.Dense(1)], rng=0)
    net.run_epochs(x[:20], y[:20], max_epochs=15, print_period=None)
    net.fit_posterior(x[:20], y[:20], method=method)
    assert surprise(net, x[20:], y[20:]) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(("rows", "noise"), [(15, 0), (15, 0.5), (100, 0)])
def test_without_decay_the_bars_have_the_order_of_the_errors(rows, noise):
    model = regressor(alpha=0, max_iter=60).fit(*table(rows, noise))
    x, y = table(500, noise, seed=1)
    assert 0.03 < np.median(abs(model.predict(x) - y) / std(model, x)) < 5


def test_odd_data_gets_finite_bars():
    x, y = table(30)
    model = regressor().fit(np.c_[x, np.ones(30)], np.c_[y, np.full(30, 7)])
    assert 0 < std(model, [[0, 0, 1]])[0, 1] < 1e-10 < model.noise_std_[0]
    assert np.isfinite(std(regressor(alpha="auto").fit(x[:1], y[:1]), x)).all()
    net = small_net(2)
    net.fit_posterior(x, np.c_[y, np.full(30, np.nan)])
    assert np.isfinite(std(net, x)).all()
    for method in "exact", "kfac":
        net.mask = np.ones(net.W.size, bool)
        assert net.fit_posterior(x, x, method=method).effective_parameters == 0
        assert not net.predict(x, True, include_noise=False)[1].any()


def test_weights_count_observations():
    (x, y), weights = table(40), np.arange(40) % 3
    model = hf.HFRegressor((), alpha=2, random_state=0)
    model.fit(x, y, weights)
    rows, errors = np.c_[model._inputs.apply(x), np.ones(40)], model.predict(x) - y
    inverse = np.linalg.inv(rows.T @ (weights[:, None] * rows) + 2 * np.eye(3))
    variances = np.einsum("ni,ij,nj->n", rows, inverse, rows)
    noise = weights @ errors**2 / (weights @ (1 - variances))
    np.testing.assert_allclose(std(model, x), np.sqrt(noise * (1 + variances)))
    assert model.noise_std_ == pytest.approx(noise**0.5)


def test_errors_that_grow_with_the_leverage_widen_an_estimators_own_part():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 1))
    y = np.c_[x**2, x + np.sign(rng.standard_normal((400, 1)))]
    model = hf.HFRegressor((), alpha=1e-9, random_state=0).fit(x, y)
    rows = np.c_[x, np.ones(400)]
    leverages = np.einsum("ni,in->n", rows, np.linalg.pinv(rows))
    squares = (model.predict(x) - y) ** 2
    noise = squares.sum(axis=0) / 398
    sandwich = leverages / (1 - leverages) @ squares[:, 0] / 2
    doubt = noise[0] * np.sqrt(leverages @ leverages / 2)
    own = model.predict(x, True, include_noise=False)[1] ** 2
    np.testing.assert_allclose(own, np.outer(leverages, [sandwich - doubt, noise[1]]), rtol=1e-4)
    np.testing.assert_allclose(model.noise_std_**2, noise, rtol=1e-4)
    assert sandwich > 2 * noise[0]


def test_the_bars_of_a_simulator_without_noise_cover_its_values():
    x = np.random.default_rng(0).uniform(size=(2200, 3))
    y = np.arctan((x[:, 0] - 0.3) / (x[:, 1] + 0.02)) + x[:, 2]
    mean, deviation = hf.HFRegressor(16, random_state=0).fit(x[:200], y[:200]).predict(x, True)
    assert np.mean(abs(mean - y)[200:] < 1.96 * deviation[200:]) > 0.88


def test_a_sample_of_a_long_table_gives_about_the_same_bars(monkeypatch):
    model = regressor(max_iter=10).fit(*(data := table(2000)))
    whole = model.predict(data[0], True, include_noise=False)[1]
    tune(monkeypatch, tuning, "POSTERIOR", quick_flops=0)
    sampled = model.fit_posterior(*data).predict(data[0], True, include_noise=False)[1]
    assert 0 < abs(np.median(sampled / whole) - 1) < 0.2


def test_an_estimator_has_the_same_bars_on_the_gpu(gpu):
    model = regressor(max_iter=3).fit(*(data := table(20)))
    expected = std(model, data[0])
    np.testing.assert_allclose(std(model.set_params(use_gpu=True), data[0]), expected)
    np.testing.assert_allclose(std(model.fit_posterior(*data), data[0]), expected)


def test_a_classifier_that_overfits_gains_by_moderation():
    x, score = table(1060, noise=1)
    y = np.digitize(score, [-1, 1])
    model = hf.HFClassifier(16, alpha=0.003, max_iter=40, random_state=0).fit(x[:60], y[:60])
    plain, moderated = (model.predict_proba(x[60:], moderated=each) for each in (False, True))
    np.testing.assert_allclose(moderated.sum(axis=1), 1)
    assert np.array_equal(plain.argmax(axis=1), moderated.argmax(axis=1))
    losses = [-np.log(p[np.arange(1000), y[60:]] + 1e-12).mean() for p in (plain, moderated)]
    assert losses[1] < 0.8 * losses[0]


@METHODS
def test_memory_is_bounded(method):
    (x, y), net = table(30_000), small_net(memory_limit=2**22)
    tracemalloc.start()
    try:
        net.fit_posterior(x[:1500], y[:1500], 0.1, method)
        std(net, x)
        assert tracemalloc.get_traced_memory()[1] < 2**22  # the Jacobian would take thrice that
    finally:
        tracemalloc.stop()


@METHODS
def test_files_pickles_and_copies_keep_the_posterior_and_no_rows(method):
    net, sizes = small_net(), set()
    for rows in 5, 200:
        net.fit_posterior(*(data := table(rows)), method=method)
        net.save("net.npz")
        for twin in hf.load("net.npz"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net):
            assert np.array_equal(std(twin, data[0]), std(net, data[0]))
        with np.load("net.npz") as file:
            sizes.add(sum(file[name].size for name in file if name != "description"))
    assert len(sizes) == 1 and b"Posterior" not in pickle.dumps(net)


@METHODS
def test_a_stored_posterior_of_version_3_opens(method):
    stored = hf.load(DATA / f"posterior-{method}-version-3.npz")
    (x, y), net = table(30), copy.deepcopy(stored)
    net.fit_posterior(x, y, 0.01, method)
    np.testing.assert_allclose(std(stored, x), std(net, x), rtol=0.1)


@METHODS
def test_a_damaged_posterior_is_refused(method):
    net = small_net()
    net.fit_posterior(*table(20), method=method)
    content = nets.describe(net)[0]
    form = content["posterior"]["covariance"]
    form, name = (form, "triangle") if method == "exact" else (form["layers"][0], "variances")
    form[name] = form[name][1:]
    archive.write("net.npz", content)
    with pytest.raises(ValueError, match="its posterior has shape"):
        hf.load("net.npz")


def test_a_posterior_of_other_weights_is_refused(use_gpu):
    (x, y), net = table(20), small_net(use_gpu=use_gpu)
    with pytest.raises(RuntimeError, match=r"no posterior: call net.fit_posterior"):
        std(net, x)
    for change in lambda: net.run_epochs(x, y, max_epochs=1), lambda: net.W[:1].fill(2):
        assert net.fit_posterior(x, y) is net.posterior
        change()
        with pytest.raises(RuntimeError, match=r"weights have changed.*fit_posterior"):
            std(net, x)
        assert net.posterior is None and nets.describe(net)[0]["posterior"] is None


def test_a_posterior_between_epochs_leaves_the_run_alone():
    (x, y), found = table(30), []
    for callback in None, lambda net, _: net.fit_posterior(x, y) is None:
        (net := small_net()).run_epochs(x, y, max_epochs=6, callback=callback)
        found.append(net.W)
    assert np.array_equal(*found)


def test_an_estimator_without_a_posterior_says_how_to_get_one():
    x, y = table(40)
    model = regressor().fit(x[:30], y[:30]).partial_fit(x[30:], y[30:])
    with pytest.raises(RuntimeError, match=r"call fit_posterior\(X, y\)"):
        std(model, x)
    assert not hasattr(model, "noise_std_")
    model.fit_posterior(x, y).save("model.npz")
    for twin in hf.load("model.npz"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(std(twin, x), std(model, x))


def test_released_pickles_say_how_to_get_a_posterior():
    regressor, classifier = unpickled("regressor"), unpickled("classifier")
    x = pd.DataFrame(table(9)[0], columns=regressor.feature_names_in_)
    with pytest.raises(RuntimeError, match=r"older version.*fit_posterior\(X, y\)"):
        classifier.predict_proba(x, moderated=True)
    with pytest.raises(RuntimeError, match=r"older version.*fit_posterior\(X, y\)"):
        std(regressor, x)
    assert (std(regressor.fit_posterior(x, regressor.predict(x) + 1), x) > 1).all()


def test_refusals():
    (x, y), net = table(20), small_net()
    with pytest.raises(ValueError, match="method must be one of"):
        net.fit_posterior(x, y, method="full")
    with pytest.raises(ValueError, match="weight_decay"):
        net.fit_posterior(x, y, -1)
    with pytest.raises(ValueError, match="needs targets"):
        net.fit_posterior(x, y * np.nan)
    with pytest.raises(ValueError, match="no room for the exact covariance"):
        small_net(300, memory_limit=2**22).fit_posterior(x, np.ones((20, 300)), method="exact")
    net.fit_posterior(x, y)
    with pytest.raises(ValueError, match="is for a classifier"):
        net.predict(x, moderated=True)

    net, x, y = CASES["softmax cross-entropy"].build(hf)
    net.fit_posterior(x, y)
    with pytest.raises(ValueError, match="moderated=True"):
        std(net, x)
    for name in "user's own", "gaussian cross-entropy":
        net, x, y = CASES[name].build(hf)
        with pytest.raises(ValueError, match="no known likelihood"):
            net.fit_posterior(x, y)
    with pytest.raises(TypeError, match="not a plant"):
        hf.RNNet([2, 3, 2]).fit_posterior(cart(hf), None)
