"""Where constant columns, relevance, weights and later rows meet."""

import copy

import numpy as np
import pandas as pd
import pytest

import hessianfree as hf

SMALL = {"hidden_layer_sizes": 8, "random_state": 0, "max_iter": 40}
X, TEST = np.random.default_rng(0).standard_normal((2, 300, 3))
NOISE = np.random.default_rng(1).standard_normal(300)


def both(x):
    return np.sin(x[:, 0]) + x[:, 1]


def streamed(model, units=1):
    for x in np.random.default_rng(2).standard_normal((40, 100, 3)):
        model.partial_fit(x * units, both(x))
    return model


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_constant_columns_play_no_part(method):
    torch = pytest.importorskip("torch")
    from hessianfree.pytorch import to_torch

    x, y = X * [1, 1, 0] + [0, 0, 1e-6], np.c_[both(X) + 0.1 * NOISE, np.full(300, 1e6)]
    model = getattr(hf.HFRegressor(**SMALL), method)(x, y).fit_posterior(x, y)
    rows = np.array([[0, 0, 1e-6], [0, 0, 100]])
    mean, std = model.predict(rows, return_std=True)
    np.testing.assert_allclose([mean[0], std[0]], [mean[1], std[1]])
    np.testing.assert_allclose(to_torch(model)(torch.tensor(rows)).detach(), mean)
    slopes = model.jacobian(rows)
    assert (mean[:, 1] == 1e6).all() and not slopes[:, 1].any() and not slopes[..., 2].any()


@pytest.mark.parametrize("unit", [1e-5, 1e5])
@pytest.mark.parametrize("constant", ["input", "target"])
def test_a_constant_column_gets_its_units_once_it_varies(constant, unit):
    units = np.array([1, unit, 1])
    x, y = (X * [1, 0, 1], np.sin(X[:, 0])) if constant == "input" else (X * units, 0 * NOISE)
    model = hf.HFRegressor(**SMALL, warm_start=True).fit(x, y)
    assert streamed(copy.deepcopy(model), units).score(TEST * units, both(TEST)) > 0.8
    factor = unit if constant == "target" else 1
    assert model.fit(X * units, factor * both(X)).score(TEST * units, factor * both(TEST)) > 0.95


@pytest.fixture(scope="module")
def selective():
    model = hf.HFRegressor(8, random_state=0).fit(X, np.sin(X[:, 0]) + 1e-3 * NOISE)
    assert model.relevance_[1] < 0.05 * model.relevance_[0]
    return model


def test_later_rows_may_use_an_input_that_the_fit_dropped(selective):
    assert streamed(copy.deepcopy(selective)).score(TEST, both(TEST)) > 0.85


def test_so_may_new_targets_of_the_same_rows(selective):
    model = copy.deepcopy(selective).set_params(warm_start=True)
    model.fit(X, X[:, 1] * X[:, 2] + 0.1 * NOISE)
    assert model.score(TEST, TEST[:, 1] * TEST[:, 2]) > 0.9


def test_a_given_alpha_is_one_decay_for_all(selective):
    model = copy.deepcopy(selective).set_params(alpha=0.01).partial_fit(X, np.sin(X[:, 0]))
    assert (model.relevance_ == 1).all() and model.score(TEST, np.sin(TEST[:, 0])) > 0.95


def test_weights_count_from_one_call_to_the_next():
    def share_of_ones(class_weight=None, sample_weights=(1, 1)):
        model = hf.HFClassifier(4, random_state=0, class_weight=class_weight)
        for call, x in enumerate(np.random.default_rng(0).standard_normal((31, 40, 1))):
            model.partial_fit(x, np.full(40, call % 2), [0, 1], sample_weights[call % 2])
        return model.predict_proba(TEST[:, :1])[:, 1].mean()

    assert min(share_of_ones({1: 9}), share_of_ones(None, (1, 9))) > share_of_ones() + 0.05


def test_later_targets_are_matched_by_name_or_refused(tmp_path):
    y = pd.DataFrame({"a": both(X) + 0.1 * NOISE, "b": 100 + X[:, 2] + 0.3 * NOISE})
    hf.HFRegressor(**SMALL).fit(X, y).save(tmp_path / "model.npz")
    model = hf.load(tmp_path / "model.npz")
    noise = model.noise_std_
    np.testing.assert_allclose(model.fit_posterior(X, y[["b", "a"]]).noise_std_, noise)
    with pytest.raises(ValueError, match="y must have 2 column"):
        model.fit_posterior(X, y["a"])
    assert model.partial_fit(X, y[["b", "a"]]).score(X, y) > 0.8


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_call_that_fails_at_its_end_changes_nothing(method, monkeypatch):
    model = hf.HFRegressor(**SMALL, warm_start=True).fit(X[:20] * [1, 0, 1], NOISE[:20])
    twin = copy.deepcopy(model.partial_fit(X[:9] * [1, 0, 1], NOISE[:9]))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(hf.HFRegressor, "_keep", lambda *_: 1 / 0)
        getattr(model, method)(X, both(X))
    found, expected = (getattr(x, method)(X[:30], NOISE[:30]).predict(TEST) for x in (model, twin))
    assert np.array_equal(found, expected)


def test_a_released_pickle_keeps_the_constant_columns_that_it_has_come_to_use(selective):
    state = selective.__getstate__()
    del state["relevance_"]
    for name in "_inputs", "_targets":
        state[name] = (*state[name][:2], ~state[name][2])
    (model := hf.HFRegressor()).__setstate__(state)
    assert np.array_equal(model.predict(TEST), selective.predict(TEST))


def test_class_weights_may_name_a_class_that_a_fold_lacks():
    x, y = np.arange(8.0)[:, None], np.arange(8) % 2
    models = (
        hf.HFClassifier(2, max_iter=2, random_state=0, class_weight={0: 1, 1: 3} | more).fit(x, y)
        for more in ({}, {2: 9})
    )
    np.testing.assert_array_equal(*(model.predict_proba(x) for model in models))


@pytest.mark.parametrize("dtype", ["datetime64[D]", "datetime64[us]", "timedelta64[s]"])
def test_a_file_keeps_dates_as_labels(dtype):
    x, y = np.arange(8.0)[:, None], (np.arange(8) // 4).astype(dtype)
    model = hf.HFClassifier(2, max_iter=2, random_state=0).fit(x, y)
    model.save("model.npz")
    np.testing.assert_array_equal(hf.load("model.npz").predict(x), model.predict(x), strict=True)
