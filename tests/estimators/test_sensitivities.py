"""The estimators' derivatives by their inputs, and training on measured ones."""

import numpy as np
import pytest

import hessianfree as hf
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
