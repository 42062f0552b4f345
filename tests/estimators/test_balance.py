"""Several targets with unequal noise."""

import numpy as np
import pytest

import hessianfree as hf

X, TEST = np.random.default_rng(0).uniform(-1, 1, (2, 200, 3))
LEVELS = np.array([0.01, 1000, 0])


def truth(x):
    return np.c_[np.sin(2 * x[:, 0]) * x[:, 1], 1000 * x[:, 2], np.full(len(x), 7)]


Y = truth(X) + LEVELS * np.random.default_rng(1).standard_normal(X.shape)


def errors(model):
    return np.sqrt(np.mean((model.predict(TEST) - truth(TEST)) ** 2, axis=0))


def test_a_noisy_target_does_not_spoil_a_precise_one():
    model = hf.HFRegressor(12, random_state=0).fit(X, Y)
    assert (errors(model) <= [0.02, 700, 0]).all()
    np.testing.assert_allclose(model.noise_std_, LEVELS, rtol=0.5, atol=1e-9)
    assert model.n_iter_ == len(model.loss_curve_) <= model.max_iter

    model.save("model.npz")
    model = hf.load("model.npz").partial_fit(X[:20], Y[:20]).fit_posterior(X, Y)
    assert (errors(model) <= [0.03, 700, 0]).all()


@pytest.mark.parametrize("max_iter", [300, 40])
def test_the_stages_share_the_passes_and_the_curves(max_iter):
    model = hf.HFRegressor(6, max_iter=max_iter, tol=0.01, early_stopping=True, random_state=0)
    model.fit(X, Y)
    assert model.n_iter_ == len(model.loss_curve_) == len(model.validation_loss_curve_) <= max_iter
