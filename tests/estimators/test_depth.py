"""The hidden layers that "auto" chooses."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.estimators import base

X, TEST = np.random.default_rng(0).uniform(-1, 1, (2, 300, 4))
NOISE = np.random.default_rng(1).standard_normal(300)


def peak(x):
    return np.exp(-2 * ((x - 0.2) ** 2).sum(axis=1))


def error(model):
    return np.std(model.predict(TEST) - peak(TEST))


@pytest.fixture(scope="module")
def deep():
    return hf.HFRegressor(random_state=0).fit(X, peak(X) + 0.01 * NOISE)


def test_a_peak_gets_two_layers_and_a_lower_error(deep):
    shallow = hf.HFRegressor(32, random_state=0).fit(X, peak(X) + 0.01 * NOISE)
    assert list(deep.net_.shape) == [4, 20, 10, 1] and error(deep) < 0.8 * error(shallow)
    assert deep.n_iter_ == len(deep.loss_curve_) <= deep.max_iter - shallow.n_iter_
    assert deep.noise_std_ == pytest.approx(0.01, rel=0.5)


def test_later_training_goes_on_with_the_chosen_layers(deep, tmp_path):
    copy.deepcopy(deep).set_params(warm_start=True, max_iter=3).save(tmp_path / "model.npz")
    model = hf.load(tmp_path / "model.npz").fit(X, peak(X)).partial_fit(X[:9], peak(X[:9]))
    assert model.net_.shape == deep.net_.shape and error(model) < 2 * error(deep)


def test_a_nearly_linear_table_is_fitted_once(monkeypatch):
    monkeypatch.setattr(base, "DEPTH", replace(base.DEPTH, deep=None))  # which cannot be built
    model = hf.HFRegressor(random_state=0).fit(X, X[:, 0] + NOISE)
    assert list(model.net_.shape) == [4, 32, 1]
