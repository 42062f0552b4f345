"""Error bars and moderated probabilities, against dense matrices and against laplace-torch."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

import hessianfree as hf
from hessianfree import nn
from hessianfree.curvature import covariance, kfac
from hessianfree.training import tuning
from tests.cases import CASES
from tests.conftest import tune

RECORDED = np.load(Path(__file__).parents[1] / "data" / "laplace_torch.npz")
DECAY = 0.03
REGRESSIONS = ["defaults", "skips", "dead end", "missing targets", "hidden softmax", "continuous"]
REGRESSIONS += ["rnn with missing targets", "overlapping windows", "stateful of the user's own"]
REGRESSIONS += ["state space"]
LAYERS = {
    "lstm": ([nn.Input(2), nn.LSTM(2, bidirectional=True), nn.Dense(1)], (5, 4, 2)),
    "learnt start": ([nn.Input(2), nn.GRU(2, learn_start=True), nn.Dense(1)], (5, 4, 2)),
    "dropout": ([nn.Input(2), nn.Dense(4, "tanh"), nn.Dropout(0.5), nn.Dense(2)], (9, 2)),
    "images": ([nn.Input((2, 3, 3)), nn.Conv(2, 2, activation="tanh")], (4, 2, 3, 3)),
    "mixed scale": ([nn.Input((1, 3, 3)), nn.MixedScaleDense(2), nn.Conv(1, 1)], (4, 1, 3, 3)),
}


def built(name, **options):
    if name in CASES:
        return CASES[name].build(hf, **options)
    (layers, shape), rng = LAYERS[name], np.random.default_rng(0)
    net = (hf.RNNet if len(shape) == 3 else hf.FFNet)(layers, rng=0, dtype="f8", **options)
    net.W += 0.1 * rng.standard_normal(net.W.size)
    x = rng.standard_normal(shape)
    return net, x, rng.standard_normal(net.predict(x).shape)


def jacobian(net, x, of=lambda outputs: outputs):
    """By central differences, with the weights on the last axis."""
    net = hf.FFNet.__copy__(net)
    net.use_gpu, steps = False, 1e-6 * np.eye(net.W.size)
    ends = [[of(net.forward(x, net.W + side * step)[-1]) for step in steps] for side in (1, -1)]
    return np.moveaxis(np.subtract(*ends), 0, -1) / 2e-6


def reference(net, x, y, new, prior=DECAY, free=slice(None)):
    """The noise, and the model's own deviations, from dense matrices."""
    axis = 1 if y.ndim == 4 else -1
    is_known, errors = ~np.isnan(y), net.predict(x) - y
    of_data, of_new = jacobian(net, x)[..., free], jacobian(net, new)[..., free]
    rows = of_data[is_known]
    inverse = np.linalg.inv(rows.T @ rows + len(x) * prior * np.eye(rows.shape[1]))
    leverages, variances = (np.einsum("...i,ij,...j", J, inverse, J) for J in (of_data, of_new))
    others = tuple(np.delete(np.arange(y.ndim), axis))
    freedom = np.sum(is_known * (1 - leverages), others, keepdims=True)
    implied = len(x) * np.sum(prior * net.W[free] ** 2) / is_known.sum()
    squares = np.nansum(errors**2, others, keepdims=True) + np.maximum(1 - freedom, 0) * implied
    noise = squares / np.maximum(freedom, 1)
    return np.sqrt(noise), np.sqrt(noise * variances)


def own_part(net, x):
    return net.predict(x, return_std=True, include_noise=False)[1]


@pytest.mark.parametrize("name", [*REGRESSIONS, *LAYERS])
def test_variances_equal_those_of_dense_matrices(name, use_gpu):
    net, x, y = built(name, use_gpu=use_gpu)
    noise, own = reference(net, x, y, new := 1.5 * x[:3])
    posterior = net.fit_posterior(x, y, DECAY)
    np.testing.assert_allclose(posterior.noise_std, noise.ravel(), rtol=1e-5)
    np.testing.assert_allclose(own_part(net, new), own, rtol=1e-5, atol=1e-8)
    mean, std = net.predict(new, return_std=True)
    np.testing.assert_allclose(std, np.hypot(noise, own), rtol=1e-5)
    assert np.array_equal(mean, net.predict(new))


def recorded(likelihood, last, loss=None):
    names = "W", "x", "y", "new", "mean", "covariance"
    weights, *rest = (RECORDED[f"{likelihood} {name}"] for name in names)
    layers = [nn.Input(3), nn.Dense(6, "tanh"), last]
    return hf.FFNet(layers, loss_type=loss, load_weights=weights, dtype="f8"), *rest


def test_variances_equal_those_of_laplace_torch():
    net, x, y, new, mean, expected = recorded("regression", nn.Dense(2))
    noise = RECORDED["noise"]  # which it is given, and which we estimate
    found = net.fit_posterior(x, y, float(RECORDED["prior_precision"] * noise**2 / len(x)))
    np.testing.assert_allclose(net.predict(new), mean)
    variances = (own_part(net, new) * noise / found.noise_std) ** 2
    np.testing.assert_allclose(variances, expected.diagonal(axis1=1, axis2=2), rtol=1e-8)


@pytest.mark.parametrize("last", ["softmax", "log_softmax"])
def test_moderated_probabilities_follow_from_the_covariance_of_laplace_torch(last, use_gpu):
    losses = hf.loss_funcs
    loss = losses.CrossEntropy() if last == "softmax" else losses.NegativeLogLikelihood()
    net, x, y, new, logits, covariances = recorded("classification", nn.Dense(3, last), loss)
    net.use_gpu = use_gpu
    decay = float(RECORDED["prior_precision"] / len(x))
    gain = net.fit_posterior(x, np.eye(3)[y], decay).logit_gain
    contrasts = np.eye(3) - np.eye(3)[logits.argmax(axis=1), None]
    variances = np.einsum("nki,nij,nkj->nk", contrasts, covariances, contrasts)
    margins = logits - logits.max(axis=1, keepdims=True)
    found = net.predict(new, moderated=True)
    np.testing.assert_allclose(
        found if last == "softmax" else np.exp(found),
        softmax(gain * margins / np.sqrt(1 + np.pi / 8 * variances), axis=1),
    )


@pytest.mark.parametrize("overlap", [0, 0.7])
def test_moderated_probabilities_are_near_those_of_the_true_posterior(overlap):
    rng = np.random.default_rng(0)
    x, new = rng.standard_normal((25, 2)), 2 * rng.standard_normal((50, 2))
    y = x[:, 0] + overlap * rng.standard_normal(25) > 0
    loss = hf.loss_funcs.BinaryCrossEntropy()
    net = hf.FFNet([nn.Input(2), nn.Dense(1, "logistic")], loss_type=loss, dtype="f8", rng=0)
    net.run_epochs(x, y, hf.opt.HessianFree(weight_decay=0.004), 30, print_period=None)
    net.fit_posterior(x, y)

    draws = rng.standard_normal((100_000, 3)) / np.sqrt(25 * 0.004)  # from the prior
    likelihoods = expit((draws[:, :2] @ x.T + draws[:, 2:]) * (2 * y - 1)).prod(axis=1)
    expected = np.average(expit(draws[:, :2] @ new.T + draws[:, 2:]), 0, likelihoods)
    plain, found = (abs(net.predict(new, moderated=m)[:, 0] - expected).max() for m in (0, 1))
    assert found < min(0.1, plain / 2)


def test_a_recurrent_classifier_is_moderated_alike_by_either_kind_of_pass(monkeypatch):
    net, x, y = built("rnn with recurrent logits")
    net.fit_posterior(x, y, DECAY)
    found = []
    for answer in True, False:
        monkeypatch.setattr(covariance.DenseCovariance, "prefers_gradients", lambda *_, a=answer: a)
        found.append(net.predict(x, moderated=True))
    np.testing.assert_allclose(*found)
    assert (found[0].argmax(axis=-1) == net.predict(x).argmax(axis=-1)).all()


def test_frozen_weights_are_certain():
    net, x, y = built("skips")
    net.mask = np.arange(net.W.size) % 3 == 0
    net.fit_posterior(x, y, DECAY)
    expected = reference(net, x, y, x, free=~net.mask)[1]
    np.testing.assert_allclose(own_part(net, x), expected, rtol=1e-5)


@pytest.mark.parametrize("method", ["exact", "kfac"])
@pytest.mark.parametrize("name", ["missing targets", "rnn"])
def test_chunks_change_nothing(name, method, monkeypatch, use_gpu):
    net, x, y = built(name, use_gpu=use_gpu)
    net.fit_posterior(x, y, DECAY, method)
    whole = own_part(net, x)
    tune(monkeypatch, tuning, "POSTERIOR", chunk_values=600)
    np.testing.assert_allclose(own_part(net, x), whole)
    net.fit_posterior(x, y, DECAY, method)
    np.testing.assert_allclose(own_part(net, x), whole, rtol=1e-7 if method == "exact" else 0.5)


def test_sequences_may_go_on_from_a_given_state():
    net, x, y = built("learnt start")
    state = net.final_state(3 * x)
    net.fit_posterior(started := hf.WithState(x, state), y, DECAY)
    found = net.predict(x, return_std=True, include_noise=False, state=state)[1]
    np.testing.assert_allclose(found, reference(net, started, y, started)[1], rtol=1e-5)


def test_sequences_of_different_lengths_get_a_list():
    net, x, y = built("rnn")
    y[np.arange(6) >= (lengths := np.array([6, 2, 4, 1, 3]))[:, None]] = np.nan
    net.fit_posterior(x, y, DECAY)
    padded = own_part(net, x)
    x, y = ([each[:n] for each, n in zip(part, lengths, strict=True)] for part in (x, y))
    net.fit_posterior(x, y, DECAY)
    for found, expected, length in zip(own_part(net, x), padded, lengths, strict=True):
        np.testing.assert_allclose(found, expected[:length])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_kfac_has_the_exact_shape_for_a_last_layer(is_frozen, use_gpu):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((30, 3)) * [1, 50, 0.01] + [0, 900, 0]
    layers = [nn.Input(3), *[nn.Dense(4, "tanh")] * is_frozen, nn.Dense(1)]
    net, y = hf.FFNet(layers, rng=0, dtype="f8", use_gpu=use_gpu), 70 * x[:, 0] + x[:, 1]
    if is_frozen:
        x, net.mask = (x - x.mean(axis=0)) / x.std(axis=0), np.arange(16)
    found = []
    for method in "exact", "kfac":
        assert net.fit_posterior(x, y, DECAY * is_frozen, method).method == method
        found.append(own_part(net, 1.1 * x))
    ratios = found[1] / found[0]
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-6)
    assert 0.7 < ratios.mean() < 1.4


@pytest.mark.parametrize("largest_side", [3, 1280])
def test_draws_from_kfac_have_its_variances(largest_side, monkeypatch):
    def settings(**given):
        return kfac.KFACSettings(largest_side, **given)

    monkeypatch.setattr(covariance, "KFACSettings", settings)
    net, x, y = built("skips")
    net.fit_posterior(x := 30 * x + 200, 40 * y, method="kfac")
    expected = own_part(net, x)
    monkeypatch.setattr(covariance.KroneckerCovariance, "prefers_gradients", lambda *_: False)
    np.testing.assert_allclose(own_part(net, x), expected, rtol=0.3)


@pytest.mark.parametrize("name", ["skips", "rnn", "state space", *LAYERS])
def test_kfac_is_near_the_exact_covariance(name, use_gpu):
    net, x, y = built(name, use_gpu=use_gpu)
    exact = reference(net, x, y, x, prior=0.3)[1]
    net.fit_posterior(x, y, 0.3, "kfac")
    assert 0.7 < np.median(own_part(net, x) / exact) < 2
