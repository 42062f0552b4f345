"""The scikit-learn estimators."""

import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import hessianfree as hf
from hessianfree.estimators import trainer
from hessianfree.estimators.scaling import Scaling
from hessianfree.estimators.table import Table
from hessianfree.training import tuning
from tests.conftest import SEARCH_PATH, tune

ROOT = Path(__file__).parents[2]
QUICK = {"hidden_layer_sizes": 4, "max_iter": 15, "random_state": 0}


def wave(rows=60, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] ** 2 + noise * rng.normal(size=rows)


def named_iris():
    iris = datasets.load_iris(as_frame=True)
    return iris.data, pd.Series(iris.target_names[iris.target])


@parametrize_with_checks([hf.HFRegressor(4, max_iter=6), hf.HFClassifier(4, max_iter=6)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_missing_scikit_learn_names_the_extra():
    program = "import sys; sys.modules['sklearn'] = None; import hessianfree as hf; hf.HFRegressor"
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": SEARCH_PATH},
        capture_output=True,
        text=True,
    )
    last = result.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and 'the extra "sklearn"' in last


class TestDefaults:
    def test_diabetes_is_as_good_as_ridge(self):
        x, y = datasets.load_diabetes(return_X_y=True)
        ours, ridge = (
            cross_val_score(model, x, y, cv=KFold(3, shuffle=True, random_state=0)).mean()
            for model in (
                hf.HFRegressor(random_state=0),
                make_pipeline(StandardScaler(), RidgeCV()),
            )
        )
        assert ours > ridge - 0.03

    def test_digits_are_as_good_as_an_mlp(self):
        x, x_test, y, y_test = train_test_split(
            *datasets.load_digits(return_X_y=True), test_size=0.5, random_state=0
        )
        mlp = make_pipeline(StandardScaler(), MLPClassifier(max_iter=500, random_state=0))
        ours = hf.HFClassifier(random_state=0)
        scores = [model.fit(x, y).score(x_test, y_test) for model in (ours, mlp)]
        assert scores[0] > scores[1] - 0.005  # a standard error of one split's score

    def test_clean_data_is_fitted_precisely(self):
        model = hf.HFRegressor(random_state=0).fit(*wave(200))
        assert 1 - model.score(*wave(seed=1)) < 1e-7
        assert model.alpha_ < 1e-6

    def test_noise_is_not_fitted(self):
        rng = np.random.default_rng(0)
        x, y = rng.normal(size=(100, 5)), rng.normal(size=100)
        assert hf.HFRegressor(random_state=0).fit(x, y).predict(x).std() < 0.2

    def test_signal_without_a_trend_is_found(self):
        rng = np.random.default_rng(0)
        x = rng.uniform(-1, 1, (150, 1))
        clean = np.cos(9 * x[:, 0])
        model = hf.HFRegressor(random_state=0).fit(x, clean + 0.1 * rng.normal(size=150))
        assert model.score(x, clean) > 0.99

    def test_large_tables_train_in_batches(self, monkeypatch):
        monkeypatch.setattr(trainer, "_BATCH_ROWS", 500)
        monkeypatch.setattr(trainer, "_CURVATURE_ROWS", 200)
        tune(monkeypatch, tuning, "SEARCH", most_rows=200)
        model = hf.HFRegressor(8, random_state=0).fit(*wave(1201, noise=0.1))
        assert model.score(*wave(seed=1)) > 0.995

    def test_alpha_means_what_it_does_in_ridge(self):
        x, y = wave(noise=0.3)
        x = scale(x)
        ours = hf.HFRegressor((), alpha=7, tol=0, random_state=0).fit(x, y)
        np.testing.assert_allclose(ours.predict(x), Ridge(7).fit(x, y).predict(x), atol=1e-7)


class TestData:
    def test_units_do_not_matter(self):
        x, y = wave()
        factors = np.array([1e-200, 1e200])
        plain = hf.HFRegressor(**QUICK).fit(x, y).predict(x)
        odd = hf.HFRegressor(**QUICK).fit((x + 5) * factors, 1e180 * (y - 3))
        np.testing.assert_allclose(odd.predict((x + 5) * factors) / 1e180 + 3, plain, atol=1e-6)

    @pytest.mark.parametrize("alpha", ["auto", 0])
    def test_constant_columns(self, alpha):
        x, y = wave()
        model = hf.HFRegressor(**QUICK, alpha=alpha)
        model.fit(np.c_[x, np.full(60, 0.1), np.zeros(60)], np.c_[y, np.full(60, 0.7)])
        same, other = (model.predict(np.c_[x, np.full((60, 2), value)]) for value in (0.1, 1e3))
        np.testing.assert_allclose(same, other, atol=1e-9)
        np.testing.assert_allclose(same[:, 1], 0.7, atol=1e-12)
        assert np.std(same[:, 0] - y) < 0.1

    def test_rare_values_are_not_blown_up(self):
        values = np.c_[np.arange(400.0), np.eye(400)[0]]
        scaled = Scaling.of(values, np.ones(400), reach=4).apply(values)
        assert (scaled[:, 0].std(), scaled[:, 1].max()) == pytest.approx((1, 4))

    def test_nothing_but_constants(self):
        model = hf.HFRegressor(random_state=0).fit(np.ones((5, 2)), np.full(5, 3.0))
        assert model.predict([[0, 9]]) == [3]

    def test_outputs_of_different_sizes_count_alike(self):
        x, y = wave(100)
        targets = np.c_[1e6 * y, 1e-6 * x[:, 0] * x[:, 1]]
        model = hf.HFRegressor(10, max_iter=60, random_state=0).fit(x, targets)
        assert (np.std(model.predict(x) - targets, axis=0) < 0.01 * targets.std(axis=0)).all()

    @pytest.mark.parametrize("classes", [2, 3])
    def test_data_frames_and_string_labels(self, classes):
        x, y = (each[: 50 * classes] for each in named_iris())
        model = hf.HFClassifier(**QUICK).fit(x, y.astype("category"))
        assert list(model.feature_names_in_) == list(x.columns)
        assert list(model.classes_) == sorted(set(y))
        assert np.mean(model.predict(x) == y) > 0.95
        np.testing.assert_allclose(model.predict_proba(x).sum(axis=1), 1)
        with pytest.raises(ValueError, match="feature names"):
            model.predict(x[x.columns[::-1]])

    def test_several_labels_per_row(self):
        x, _ = wave()
        assert hf.HFClassifier(**QUICK).fit(x, x > 0).score(x, x > 0) > 0.95

    def test_weights_set_the_probabilities(self):
        model = hf.HFClassifier(random_state=0)
        model.fit([[0], [0], [1], [1]], list("abab"), sample_weight=[900, 100, 300, 700])
        np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], [0.1, 0.7], atol=0.01)

    def test_weights_that_sum_to_one_are_not_one_observation(self):
        x, y = wave(noise=0.1)
        plain, shares = (
            hf.HFRegressor(**QUICK).fit(x, y, weights).predict(x) for weights in (None, 1 / 60)
        )
        np.testing.assert_allclose(shares, plain, atol=1e-6)

    @pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
    def test_bad_weights(self, weight):
        with pytest.raises(ValueError, match="sample_weight"):
            hf.HFRegressor().fit(*wave(3), sample_weight=[1, weight, 1])


class TestParameters:
    @pytest.mark.parametrize(
        ("name", "value"),
        [
            ("hidden_layer_sizes", (4, 0)),
            ("hidden_layer_sizes", (2.5,)),
            ("hidden_layer_sizes", "big"),
            ("activation", "softmax"),
            ("alpha", -1),
            ("alpha", np.nan),
            ("alpha", "evidence"),
            ("max_iter", 0),
            ("validation_fraction", 1),
            ("dtype", "float16"),
        ],
    )
    def test_bad_values_are_named(self, name, value):
        with pytest.raises(ValueError, match=name):
            hf.HFRegressor(**{name: value}).fit(*wave())

    @pytest.mark.parametrize("activation", ["tanh", "relu", "logistic"])
    def test_deep_nets(self, activation):
        model = hf.HFRegressor((8, 6), activation, max_iter=90, random_state=0).fit(*wave(150))
        assert model.net_.shape == [2, 8, 6, 1]
        assert model.n_iter_ == len(model.loss_curve_) <= 90
        assert model.score(*wave(seed=1)) > 0.97

    def test_random_state(self):
        first, again, other = (
            hf.HFRegressor(**QUICK | {"random_state": seed}).fit(*wave()).net_.W
            for seed in (1, 1, 2)
        )
        assert np.array_equal(first, again) and not np.allclose(first, other)

    def test_early_stopping_keeps_the_best_epoch(self):
        x, y = wave(80, noise=0.5)
        options = {"alpha": 0, "max_iter": 60, "tol": 0, "random_state": 0}
        model = hf.HFRegressor(early_stopping=True, n_iter_no_change=5, **options).fit(x, y)
        best = int(np.argmin(model.validation_loss_curve_)) + 1
        assert model.n_iter_ == best + 5
        shorter = hf.HFRegressor(**model.get_params() | {"max_iter": best}).fit(x, y)
        assert np.array_equal(model.predict(x), shorter.predict(x))
        overfitted = hf.HFRegressor(**options).fit(x, y)
        assert overfitted.validation_loss_curve_ is None
        assert model.score(*wave(seed=1)) > overfitted.score(*wave(seed=1)) + 0.3

    def test_early_stopping_chooses_alpha(self):
        noisy, clean = (
            hf.HFRegressor(8, early_stopping=True, random_state=0).fit(*wave(150, noise))
            for noise in (0.3, 0)
        )
        assert noisy.alpha_ > 100 * clean.alpha_
        assert noisy.score(*wave(seed=1)) > 0.8

    def test_every_class_is_held_out_but_never_all_of_one(self):
        labels = np.repeat([0, 1, 2], [40, 3, 1])
        table = Table(np.arange(44.0)[:, None], np.eye(3)[labels], np.ones(44))
        is_held = table.to_hold_out(0.1, True, np.random.default_rng(0))
        kept, held = table.take(~is_held), table.take(is_held)
        assert held.targets.sum(axis=0).tolist() == [4, 1, 0]
        assert sorted([*kept.inputs[:, 0], *held.inputs[:, 0]]) == list(range(44))
        with pytest.raises(ValueError, match="early_stopping needs rows"):
            hf.HFClassifier(early_stopping=True).fit([[0], [1]], [0, 1])

    @pytest.mark.parametrize("alpha", [1e-4, "auto"])
    def test_warm_starts_add_up(self, alpha):
        x, y = wave()
        model = hf.HFRegressor(8, alpha=alpha, max_iter=1, warm_start=True, random_state=0)
        errors = [1 - model.fit(x, y).score(x, y) for _ in range(25)]
        assert errors[0] > 0.1 and errors[-1] < 1e-3
        assert 1 - model.set_params(warm_start=False).fit(x, y).score(x, y) == errors[0]

    def test_warm_start_keeps_scaling_and_classes(self):
        x, y = named_iris()
        model = hf.HFClassifier(**QUICK, warm_start=True).fit(x, y)
        model.set_params(max_iter=1).fit(x[50:], y[50:])
        assert len(model.classes_) == 3
        assert model.score(x[50:], y[50:]) > 0.9

    def test_a_refused_fit_changes_nothing(self):
        x, y = named_iris()
        model = hf.HFClassifier(**QUICK, warm_start=True).fit(x, y)
        before = model.predict_proba(x)
        with pytest.raises(ValueError, match=r"cannot add classes.*rose"):
            model.fit(x, y.replace("setosa", "rose"))
        with pytest.raises(ValueError, match="layers of the last fit"):
            model.set_params(activation="relu").fit(x, y)
        with pytest.raises(ValueError, match="one class"):
            model.set_params(warm_start=False).fit(x.iloc[:50, :2], y[:50])
        assert np.array_equal(model.predict_proba(x), before)

    @pytest.mark.parametrize("dtype", ["float64", "float32"])
    @pytest.mark.parametrize("kind", [hf.HFRegressor, hf.HFClassifier])
    def test_gpu_agrees_with_cpu(self, kind, dtype, gpu):
        x, y = wave(20)
        on_cpu, on_gpu = (
            kind(3, max_iter=3, random_state=0, dtype=dtype, use_gpu=use_gpu).fit(
                x, np.digitize(y, [0, 0.8]), sample_weight=1 + np.arange(20) % 3
            )
            for use_gpu in (False, True)
        )
        assert on_gpu.net_.use_gpu and on_gpu.net_.W.dtype == dtype
        np.testing.assert_allclose(on_gpu.net_.W, on_cpu.net_.W, atol=1e-3)
        moved = pickle.loads(pickle.dumps(on_gpu)).set_params(use_gpu=False)
        np.testing.assert_allclose(moved.predict(x), on_gpu.predict(x), atol=1e-5)


class TestCompany:
    def test_parallel_grid_search_over_a_pipeline(self, monkeypatch):
        monkeypatch.setenv("PYTHONPATH", SEARCH_PATH)
        x, y = named_iris()
        pipeline = make_pipeline(StandardScaler(), hf.HFClassifier(**QUICK))
        grid = GridSearchCV(pipeline, {"hfclassifier__alpha": [1e4, "auto"]}, cv=2, n_jobs=2)
        assert grid.fit(x, y).best_params_ == {"hfclassifier__alpha": "auto"}
        assert grid.best_score_ > 0.9

    def test_joblib_keeps_the_model_and_leaves_the_data(self):
        x, y = wave(2000)
        model, file = hf.HFRegressor(**QUICK, warm_start=True).fit(x, y), io.BytesIO()
        predicted = model.predict(x)
        joblib.dump(model, file)
        assert file.tell() < y.nbytes
        file.seek(0)
        loaded = joblib.load(file)
        assert np.array_equal(loaded.predict(x), predicted)
        assert np.array_equal(loaded.fit(x, y).predict(x), model.fit(x, y).predict(x))

    @pytest.mark.parametrize("labels", ["names", "texts", "numbers", "several", None])
    def test_a_file_keeps_the_model_and_goes_on(self, labels, tmp_path):
        x, y = named_iris()
        forms = {"names": y, "texts": y.to_numpy(str), "numbers": np.arange(150) // 50 - 7}
        y = (forms | {"several": (x > x.mean()).to_numpy(np.int8)}).get(labels, x.sum(axis=1))
        model = (hf.HFClassifier if labels else hf.HFRegressor)(**QUICK)
        if labels in forms:
            model.set_params(class_weight={np.unique(y)[1]: 2})
        model.set_params(random_state=np.random.RandomState(0), hidden_layer_sizes=(3, 2))
        for train in "fit", "partial_fit":
            getattr(model, train)(x, y).save(tmp_path / "model.npz")
            loaded = hf.load(tmp_path / "model.npz")
            assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
            np.testing.assert_array_equal(loaded.predict(x), model.predict(x), strict=True)
        assert np.array_equal(loaded.partial_fit(x, y).net_.W, model.partial_fit(x, y).net_.W)

    def test_threads_predict_at_once(self):
        model = hf.HFRegressor(**QUICK).fit(*wave())
        parts = [wave(5000, seed=seed)[0] for seed in range(16)]
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(model.predict, parts))
        assert np.array_equal(together, [model.predict(part) for part in parts])
