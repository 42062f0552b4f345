"""A decay for each input."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.curvature.effective import EffectiveParameters
from hessianfree.curvature.gram import Gram
from hessianfree.estimators import relevance
from hessianfree.estimators.chain import first_block
from tests.conftest import tune
from tests.estimators.test_estimators import QUICK, wave


def padded(x, columns, seed=5):
    return np.c_[x, np.random.default_rng(seed).uniform(-1, 1, (len(x), columns))]


@pytest.mark.parametrize("rows", [5, 40], ids=["by residuals", "by weights"])
def test_effective_parameters_are_those_of_the_dense_matrix(rows, use_gpu):
    rng, decay = np.random.default_rng(0), 0.01
    layers = [nn.Input(3), nn.Dense(4, "tanh"), nn.Dense(2)]
    net = hf.FFNet(layers, W_init_params={"coeff": 1}, dtype=np.float64, rng=0, use_gpu=use_gpu)
    x, steps = rng.normal(size=(rows, 3)), 1e-6 * np.eye(net.W.size)
    jacobian = np.array(
        [(net.forward(x, net.W + h)[-1] - net.forward(x, net.W - h)[-1]).ravel() for h in steps]
    )
    curvature = jacobian @ jacobian.T / 2e-6**2 / rows
    damped = np.eye(net.W.size) + curvature / decay
    shares = np.diag(np.linalg.solve(damped, curvature / decay))

    net.cache_minibatch(x, rng.normal(size=(rows, 2)))
    gram = Gram(net._learner.backend, net.W.size)
    gram.form(net._learner.own_objective())
    found = EffectiveParameters.of(gram, decay, first_block(net))
    assert gram.in_weight_space == (rows == 40)
    assert found.total == pytest.approx(shares.sum(), rel=1e-5)
    assert found.log_determinant == pytest.approx(np.linalg.slogdet(damped)[1], rel=1e-5)
    np.testing.assert_allclose(found.by_input, shares[:12].reshape(3, 4).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_twenty_useless_columns_cost_little(dtype):
    (x, y), (x_test, truth) = wave(200, noise=0.05), wave(500, seed=1)
    plain, wide = (
        hf.HFRegressor(12, random_state=0, dtype=dtype).fit(padded(x, more), y) for more in (0, 20)
    )
    error = np.std(wide.predict(padded(x_test, 20, seed=6)) - truth)
    assert error < 2 * np.std(plain.predict(x_test) - truth)
    assert wide.relevance_[2:].max() < 0.1 * wide.relevance_[:2].min()


def test_a_classifier_finds_two_inputs_among_twelve():
    x = np.random.default_rng(0).uniform(-1, 1, (900, 12))
    inside = np.hypot(x[:, 0], x[:, 1]) < 0.8
    model = hf.HFClassifier(12, random_state=0).fit(x[:300], inside[:300])
    assert set(np.argsort(model.relevance_)[-2:]) == {0, 1}
    assert model.score(x[300:], inside[300:]) > 0.9


def test_the_reported_decays_are_those_of_the_fit():
    x, y = wave(100, noise=0.3)
    x = padded(x, 2)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    model = hf.HFRegressor((), random_state=0).fit(x, y)
    decays = np.diag(model.alpha_ / model.relevance_**2)
    ridge = x @ np.linalg.solve(x.T @ x + decays, x.T @ y) + y.mean()
    np.testing.assert_allclose(model.predict(x), ridge, atol=1e-3)


def test_a_net_that_is_too_small_stops_early():
    assert hf.HFRegressor((), random_state=0).fit(*wave(300)).n_iter_ < 50


def test_a_weight_is_a_repeated_row():
    (x, y), counts = wave(noise=0.1), 1 + np.arange(60) % 3
    weighted = hf.HFRegressor(**QUICK).fit(x, y, counts)
    repeated = hf.HFRegressor(**QUICK).fit(x.repeat(counts, axis=0), y.repeat(counts))
    assert np.ptp(weighted.relevance_) > 0
    assert np.array_equal(weighted.predict(x), repeated.predict(x))


def test_a_warm_start_takes_up_an_input_that_was_useless():
    x, y = wave(300, noise=0.05)
    model = hf.HFRegressor(8, warm_start=True, random_state=0).fit(x := padded(x, 1), y)
    assert model.relevance_.argmin() == 2
    assert model.fit(x, y + np.sin(2 * x[:, 2])).score(x, y + np.sin(2 * x[:, 2])) > 0.99


def test_a_given_alpha_or_a_costly_curvature_leaves_one_decay(monkeypatch):
    x, y = wave(noise=0.1)
    model = hf.HFRegressor(**QUICK, warm_start=True).fit(x, y)
    model.set_params(alpha=1e-3, max_iter=1).fit(x, y)
    assert model.relevance_.tolist() == [1, 1] and model.score(x, y) > 0.9
    tune(monkeypatch, relevance, "RELEVANCE", largest_side=10)
    assert hf.HFRegressor(**QUICK).fit(x, y).relevance_.tolist() == [1, 1]


def test_gpu_agrees_with_cpu(gpu, monkeypatch):
    tune(monkeypatch, relevance, "RELEVANCE", head_start=1, stride=1e6)
    on_cpu, on_gpu = (
        hf.HFRegressor(3, max_iter=3, random_state=0, use_gpu=use_gpu).fit(*wave(40, noise=2))
        for use_gpu in (False, True)
    )
    assert np.ptp(on_cpu.relevance_) > 0
    np.testing.assert_allclose(on_gpu.relevance_, on_cpu.relevance_, rtol=1e-3)
