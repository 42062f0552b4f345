"""Noise that follows the prediction."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.curvature.noise import NoiseTrend


def trend_of(outputs, squares, weights=1.0):
    return NoiseTrend.of(*np.broadcast_arrays(outputs[:, None], squares[:, None], weights))


@pytest.mark.parametrize("slope", [-2, 3])
def test_a_trend_is_recovered_and_ends_with_the_data(slope):
    rng = np.random.default_rng(0)
    outputs = rng.uniform(100, 101, 20_000)
    variances = np.exp(slope * outputs.clip(100.1, 100.9))
    trend = trend_of(outputs, variances * rng.normal(size=20_000) ** 2)
    found = trend.factors(outputs[:, None])[:, 0]
    np.testing.assert_allclose(found, variances / variances.mean(), rtol=0.1)
    np.testing.assert_allclose(
        trend.factors(np.c_[[-1e300, 1e300]]), trend.factors(np.c_[[100, 101]])
    )


def test_even_noise_seldom_gets_a_trend_even_with_heavy_tails():
    rng, ends = np.random.default_rng(0), np.c_[[-9, 9]]
    trends = [trend_of(rng.normal(size=300), rng.standard_t(4, 300) ** 2) for _ in range(100)]
    assert sum((trend.factors(ends) == 1).all() for trend in trends) > 75


@pytest.mark.parametrize(
    ("outputs", "squares", "weights"),
    [
        (np.ones(99), np.arange(99.0), 1.0),
        (np.arange(99.0), np.zeros(99), 1.0),
        (np.arange(99.0), np.arange(99.0) ** 4, 0.0),
        (np.arange(9.0), np.arange(9.0) ** 4, 1.0),
    ],
)
def test_nothing_to_go_by_gives_no_trend(outputs, squares, weights):
    assert (trend_of(outputs, squares, weights).factors(outputs[:, None]) == 1).all()


def test_a_regressor_covers_both_ends_of_each_target():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(4600, 1))
    noise = np.c_[np.exp(2 * x), 1e3 * np.exp(-2 * x), np.ones_like(x)]
    y = x * [30, 5e3, 10] + noise * rng.normal(size=noise.shape)
    hf.HFRegressor(4, random_state=0).fit(x[:600], y[:600]).save("model.npz")
    mean, std = hf.load("model.npz").predict(x[600:], return_std=True)
    is_inside = abs(mean - y[600:]) < 1.96 * std
    for rows in x[600:, 0] < 0.3, x[600:, 0] > 0.7:
        assert (abs(is_inside[rows].mean(axis=0) - 0.945) < 0.05).all()
    assert abs(np.log(std / noise[600:])).mean() < 0.15
