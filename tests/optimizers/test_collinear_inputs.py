"""Weights stay put in the directions of which the data says nothing."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import hessianfree as hf
from hessianfree import nn


def table(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4))
    more = {
        "copy": x[:, 0],
        "sum": 0.3 * x[:, 0] - 1.7 * x[:, 1],
        "one-hot": np.eye(3)[rng.integers(3, size=300)],
    }
    x = np.c_[x, more[kind]]
    return x, x @ rng.normal(size=x.shape[1]) + rng.normal(size=300)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("kind", "preconditioner"),
    [("copy", "auto"), ("sum", "auto"), ("one-hot", "auto"), ("sum", "kronecker"), ("sum", None)],
)
def test_a_linear_net_ends_at_the_solution_nearest_to_its_start(kind, preconditioner, dtype):
    x, y = table(kind)
    net = hf.FFNet([nn.Input(x.shape[1]), nn.Dense(1)], rng=0, dtype=dtype)
    net.optimizer = hf.opt.HessianFree(weight_decay=0, preconditioner=preconditioner)
    net.cache_minibatch(x, y[:, None])
    design = np.c_[x, np.ones(len(x))]
    expected = net.W + np.linalg.lstsq(design, y - design @ net.W, rcond=1e-6)[0]
    for _ in range(80):
        net.W += net.optimizer.compute_update()
    np.testing.assert_allclose(net.W, expected, atol=0.3)
    np.testing.assert_allclose(design @ net.W, design @ expected, atol=0.01)


@pytest.mark.parametrize("kind", ["copy", "sum", "one-hot"])
def test_a_classifier_without_decay_is_logistic_regression(kind):
    x, y = table(kind)
    model = hf.HFClassifier((), alpha=0, tol=0, max_iter=60, random_state=0).fit(x, y > 0)
    expected = LogisticRegression(C=1e12, tol=1e-12, max_iter=1000).fit(x[:, :-1], y > 0)
    np.testing.assert_allclose(model.predict_proba(x), expected.predict_proba(x[:, :-1]), atol=1e-5)
    assert abs(model.net_.W).max() < 20
