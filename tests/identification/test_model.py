"""What users do with a `StateSpaceModel`."""

import itertools
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.utils.validation import check_is_fitted

import hessianfree as hf
from hessianfree.identification import search, tuning
from hessianfree.support import archive
from tests.conftest import tune


def record(steps, seed):
    """Two inputs, of which one has a dead time, and two outputs in very different units."""
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((steps + 50, 2))
    x = signal.lfilter([0, 1], [1, -0.9], u[:, 0] + np.roll(u[:, 1], 6))
    z = signal.lfilter([0, 1], [1, -0.5], u[:, 0])
    y = np.column_stack([x, x + 3 * z])[50:] + rng.normal(0, 0.01, (steps, 2))
    inputs = pd.DataFrame(u[50:] * [1e-6, 1e4] + [0, 1e6], columns=["current", "pressure"])
    return inputs, pd.DataFrame(y * [1e5, 1e-3] + [300, 0], columns=["force", "gap"])


U, Y = record(120, 9)
SPREAD = Y.to_numpy().std(axis=0)
X = np.random.default_rng(0).standard_normal(200)
Z = signal.lfilter([0, 1], [1, -0.7], X)


@pytest.fixture(scope="module")
def model():
    us, ys = zip(*(record(steps, steps) for steps in (400, 90, 33, 1)), strict=True)
    ys[0].iloc[100:130] = ys[0].iloc[::7, 1] = us[1].iloc[-1, 0] = np.nan
    us = [us[0], us[1][["pressure", "current"]], *us[2:]]
    return hf.StateSpaceModel(2, hidden=0, random_state=0).fit(us, list(ys))


def test_a_score_counts_only_what_was_measured_and_pairs_steps_by_label(model):
    wrong = Y.assign(force=Y.force.to_numpy()[::-1], gap=np.nan)
    assert model.score(U, wrong) < 0
    with pytest.raises(ValueError, match="no measurement after"):
        model.score(U, Y * np.nan)
    with pytest.raises(ValueError, match="same row labels in different orders"):
        model.score(U, Y[::-1])


def test_tables_of_any_lengths_and_units_with_gaps(model):
    assert model.delays_.tolist() == [0, 6] and (model.order_, model.hidden_) == (2, 0)
    assert model.feature_names_in_.tolist() == ["current", "pressure"]
    assert (model.rmse_ < 0.02 * SPREAD).all()
    simulated = model.simulate(U[["pressure", "current"]], Y[["gap", "force"]][:20])
    assert (abs(simulated - Y.to_numpy())[6:] < 0.05 * SPREAD).all()
    assert 0.999 < model.score(U, Y) < 1


def test_lists_give_lists(model):
    first, second = model.simulate([U, U[:9]], [Y[:20], Y[:1] * np.nan])
    np.testing.assert_array_equal(first, model.simulate(U, Y[:20]))
    assert second.shape == (9, 2) and np.isfinite(second).all()


def test_steps_are_a_simulation(model, use_gpu):
    twin = pickle.loads(pickle.dumps(model)).set_params(use_gpu=use_gpu)
    for first, y_init in (0, None), (3, None), (30, Y[:20]):
        state, outputs = twin.final_state(U[:first], y_init) if first else None, []
        for step in range(first, first + 9):
            output, state = twin.step(U.iloc[step, ::-1], state)
            outputs.append(output)
        np.testing.assert_allclose(outputs, model.simulate(U, y_init)[first : first + 9], 1e-6)


def test_a_file_opens_as_the_same_model(model, use_gpu):
    model.save("model")
    loaded = hf.load("model", use_gpu=use_gpu)
    assert loaded.get_params() == model.get_params() | {"use_gpu": use_gpu}
    np.testing.assert_array_equal(loaded.rmse_, model.rmse_)
    found, expected = (each.simulate(U.iloc[:25, ::-1], Y[:20]) for each in (loaded, model))
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize(
    "damage", [{"class": "Other"}, {"fitted": {}}, {"parameters": {"depth": 1}}]
)
def test_a_damaged_file_is_refused(model, damage):
    model.save("model")
    content = archive.read("model")
    archive.write("model", content | {"estimator": content["estimator"] | damage})
    with pytest.raises(ValueError, match="not a whole file"):
        hf.load("model")


def test_the_picture_has_each_output(model):
    figure = model.plot([U, U[:70]], [Y, Y[:70]], "fit.png")
    assert [axes.get_ylabel() for axes in figure.axes] == ["force", "error", "gap", "error"]
    np.testing.assert_allclose(
        figure.axes[2].lines[1].get_ydata()[:120], model.simulate(U, Y[:56])[:, 1]
    )


def test_scikit_learn_chooses_among_models():
    model = hf.StateSpaceModel(hidden=0, random_state=0)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)
    with pytest.raises(NotFittedError):
        model.predict(X)
    y = signal.lfilter([0, 1], [1, -1, 0.8], X)
    grid = GridSearchCV(model, {"order": [1, 2]}, cv=TimeSeriesSplit(2)).fit(X, y)
    assert grid.best_params_ == {"order": 2} and grid.best_score_ > 0.999
    check_is_fitted(grid.best_estimator_)
    np.testing.assert_allclose(grid.predict(X), y, atol=1e-3)


def test_it_needs_no_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.exceptions", None)
    with pytest.raises(AttributeError, match="not fitted yet"):
        hf.StateSpaceModel().simulate(X)


def test_a_seed_repeats_and_given_sizes_are_kept():
    model = hf.StateSpaceModel(2, hidden=3, random_state=1).fit(X[:60], Z[:60])
    assert (model.order_, model.hidden_) == (2, 3)
    np.testing.assert_array_equal(clone(model).fit(X[:60], Z[:60]).predict(X), model.predict(X))


@pytest.mark.parametrize("seconds", [0, 100])
def test_max_time_ends_the_search(seconds, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(search, "time", SimpleNamespace(perf_counter=ticks.__next__))
    model = hf.StateSpaceModel(max_time=seconds, random_state=0).fit(X, np.tanh(Z))
    assert next(ticks) < seconds + 30 and model.score(X, np.tanh(Z)) > 0.7


def test_a_long_record_is_searched_on_a_sample(monkeypatch):
    tune(monkeypatch, tuning, "SEARCH", sample=80, piece=40, window=64)
    assert hf.StateSpaceModel(hidden=0, random_state=0).fit(X, Z).score(X, Z) > 0.9999


def test_a_short_record_gets_a_consensus(monkeypatch):
    tune(monkeypatch, tuning, "SEARCH", least_voters=2, voters_error=99, disagreement=0)
    tune(monkeypatch, tuning, "SEARCH", made_up_steps=200, most_restarts=1)
    model = hf.StateSpaceModel(1, random_state=0).fit(X[:120], abs(Z[:120]) / 2 + Z[:120])
    assert model.hidden_ == 16 and model.score(X[120:], abs(Z[120:]) / 2 + Z[120:]) > 0.95


def test_the_gpu_fits_the_same_model(gpu, monkeypatch):
    tune(monkeypatch, tuning, "FIT", updates=2, state_updates=2, guesses=2)
    tune(monkeypatch, tuning, "LINEAR", rounds=1, horizons_and_ridges=[(2, 1e-3)])
    tune(monkeypatch, tuning, "SEARCH", rounds=1, final_rounds=1, most_restarts=0)
    u, y = X[:24].reshape(4, 6, 1), np.tanh(Z[:24]).reshape(4, 6, 1)
    cpu, gpu = (
        hf.StateSpaceModel(1, hidden=1, random_state=0, use_gpu=flag).fit(u, y) for flag in (0, 1)
    )
    assert gpu.net_.use_gpu
    np.testing.assert_allclose(gpu.predict(u), cpu.predict(u), atol=1e-5)


def test_constant_columns_stay_out_of_it():
    u, y = np.column_stack([X, 0 * X + 7]), np.column_stack([0 * Z - 2, Z])
    model = hf.StateSpaceModel(1, random_state=0).fit(u, y)
    np.testing.assert_allclose(model.simulate(u * [1, 9]), y, atol=1e-3)


@pytest.mark.parametrize("poles", [[1.02], [1, 1]], ids=["unstable", "double integrator"])
def test_records_that_run_away_are_fitted(poles):
    y = signal.lfilter([0, 1], np.poly(poles), X)
    assert hf.StateSpaceModel(len(poles), hidden=0, random_state=0).fit(X, y).score(X, y) > 0.9


def test_records_of_two_steps_are_enough():
    model = hf.StateSpaceModel(1, hidden=0).fit(X.reshape(-1, 2, 1), Z.reshape(-1, 2, 1))
    assert model.score(X, Z) > 0.999


def test_a_simulation_that_overflows_says_so():
    model = hf.StateSpaceModel(1, hidden=0).fit(X, Z)
    with pytest.raises(OverflowError, match="diverges"):
        model.simulate(np.full(50, 1e308))


@pytest.mark.parametrize(
    ("u", "y", "problem"),
    [
        (X, Z[1:], "y must have 200 steps, like its u, not 199"),
        ([X, X], [Z], r"y must have 2 record\(s\)"),
        ([X, np.ones((9, 2))], [Z, Z[:9]], r"u\[1\] must have shape \(steps, 1\)"),
        (X[None], Z[None], "A record has a row for each step"),
        (X, np.where(np.arange(200) == 3, np.inf, Z), r"y\[3\] is inf"),
        (X, Z * np.nan, "column 0 of y has only NaN"),
        ([], [], r"u must have shape \(steps, columns\)"),
        (pd.Series(X), pd.Series(Z)[::-1], "different orders"),
    ],
)
def test_bad_records_are_refused_and_nothing_is_lost(u, y, problem, model):
    before = model.predict(U)
    with pytest.raises(ValueError, match=problem):
        model.fit(u, y)
    np.testing.assert_array_equal(model.predict(U), before)


def test_other_bad_arguments_are_refused(model):
    for name, value in {"order": 0, "hidden": 1.5, "max_time": -1}.items():
        with pytest.raises(ValueError, match=f"{name} must be"):
            hf.StateSpaceModel(**{name: value}).fit(X, Z)
    calls = {
        "at most 5 steps": lambda: model.simulate(U[:5], Y[:6]),
        r"shape \(steps, 2\)": lambda: model.simulate(X),
        "unknown: .'other'": lambda: model.simulate(U.rename(columns={"current": "other"})),
        r"u\[1\] is nan": lambda: model.step([1, np.nan]),
        "column 1 of u has only NaN": lambda: model.simulate(U * [1, np.nan]),
        r"shape \(2,\)": lambda: model.step(1),
        "not among the parameters": lambda: model.set_params(depth=2),
    }
    for problem, call in calls.items():
        with pytest.raises(ValueError, match=problem):
            call()
