"""Rows that come later, weights of classes, and sparse inputs."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import hessianfree as hf
from hessianfree.estimators import arguments
from hessianfree.estimators.scaling import Scaling
from tests.estimators.test_estimators import QUICK, named_iris, wave


@pytest.mark.parametrize(("rows", "max_iter"), [(60, 1), (3, 30)])
def test_single_rows_do_not_undo_a_fit(rows, max_iter):
    x, y = datasets.make_blobs(300, centers=3, random_state=1)
    model = hf.HFClassifier(random_state=0, warm_start=True).fit(x, y)
    model.set_params(max_iter=max_iter)
    assert min(model.fit(x[[i]], y[[i]]).score(x, y) for i in range(rows)) > 0.98


def test_noisy_rows_do_not_undo_a_regression():
    model = hf.HFRegressor(8, random_state=0).fit(*wave(300, noise=0.1))
    for row, target in zip(*wave(60, noise=0.1, seed=2), strict=True):
        model.partial_fit([row], [target])
    assert model.score(*wave(seed=1)) > 0.98


def test_a_stream_in_any_units_is_learnt_from_one_row_on():
    x, y = wave(3001, noise=0.05)
    model, (x_test, y_test) = hf.HFRegressor(16, random_state=0), wave(seed=1)
    for rows in np.split(np.arange(3001), range(1, 3001, 50)):
        model.partial_fit(1e4 + 10 * x[rows], 1e-3 * y[rows])
    assert model.score(1e4 + 10 * x_test, 1e-3 * y_test) > 0.97
    assert len(model.loss_curve_) == 61


@pytest.mark.parametrize("calls", [250, 60])
def test_weights_count_in_full_in_calls_of_a_few_rows(calls):
    x, y = np.random.default_rng(0).standard_normal((250, 1)), np.arange(250) % 2
    regressor = hf.HFRegressor(4, random_state=0)
    classifier = hf.HFClassifier(4, random_state=0, class_weight={1: 9})
    for part in np.array_split(np.arange(250), calls):
        regressor.partial_fit(x[part], y[part], sample_weight=1 + 8 * y[part])
        classifier.partial_fit(x[part], y[part], classes=[0, 1])
    shares = regressor.predict(x).mean(), classifier.predict_proba(x)[:, 1].mean()
    assert shares == pytest.approx((0.9, 0.9), abs=0.09)


def test_a_wrong_label_does_not_undo_a_fit():
    x, y = datasets.make_blobs(300, centers=3, random_state=1)
    model, wrong = (
        hf.HFClassifier(8, random_state=0).fit(x, y),
        (y + (np.arange(300) % 20 == 2)) % 3,
    )
    assert min(model.partial_fit(x[[i]], wrong[[i]]).score(x, y) for i in range(45)) > 0.95


def test_a_stream_of_labels_goes_on_from_a_pickle():
    x, y = (each.sample(frac=1, random_state=0) for each in named_iris())
    model = hf.HFClassifier(random_state=0)
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(x[:1], y[:1])
    model.partial_fit(x[:1], y[:1], classes=y.unique())
    for _ in range(10):
        model.partial_fit(x, y)
    twin = pickle.loads(pickle.dumps(model)).partial_fit(x, y)
    assert np.array_equal(model.partial_fit(x, y).predict_proba(x), twin.predict_proba(x))
    assert model.score(x, y) > 0.9
    with pytest.raises(ValueError, match="classes must stay"):
        model.partial_fit(x, y, classes=["setosa", "rose"])
    assert len(model.fit(x[y != "setosa"], y[y != "setosa"]).classes_) == 2


def test_a_scaling_is_extended_as_if_it_had_seen_all_rows():
    x, counts = wave()[0] + 5, np.ones(60)
    found = Scaling.of(x[:1], counts[:1]).extended(x[1:20], counts[1:20], 1)
    np.testing.assert_allclose(found.extended(x[20:], counts[20:], 20)[:2], [x.mean(0), x.std(0)])


@pytest.mark.parametrize("class_weight", ["balanced", {1: 5}])
def test_class_weights_are_those_of_logistic_regression(class_weight):
    x, y = datasets.make_classification(
        200, 5, n_redundant=0, weights=[0.85], class_sep=0.5, random_state=0
    )
    x = scale(x)
    ours = hf.HFClassifier((), alpha=0, tol=1e-12, random_state=0, class_weight=class_weight)
    theirs = LogisticRegression(C=1e12, tol=1e-10, class_weight=class_weight)
    found, expected = (model.fit(x, y).predict_proba(x) for model in (ours, theirs))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("class_weight", ["even", {"rose": 2}, {"setosa": -1}])
def test_bad_class_weights(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        hf.HFClassifier(class_weight=class_weight).fit(*named_iris())


def test_sparse_inputs_give_the_same_fit_or_are_refused_at_once(monkeypatch):
    x, y = wave()
    x[x < 0] = 0
    expected = hf.HFRegressor(**QUICK).fit(x, y).predict(x)
    monkeypatch.setattr(arguments, "_CHUNK_VALUES", 14)
    model = hf.HFRegressor(**QUICK).fit(sparse.coo_array(x), y)
    np.testing.assert_allclose(model.predict(sparse.csc_matrix(x)), expected, atol=1e-12)
    with pytest.raises(ValueError, match="give partial_fit up to 268 rows"):
        model.fit(sparse.eye_array(10**6), np.zeros(10**6))
