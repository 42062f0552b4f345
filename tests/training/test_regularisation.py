"""The weight decay that chooses itself."""

import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hessianfree as hf
from hessianfree import loss_funcs as losses
from hessianfree import nn
from hessianfree.curvature.spectrum import Spectrum
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.decay import DecayState
from hessianfree.training import gap, regularisation
from hessianfree.training.evidence import Evidence, Observations
from hessianfree.training.neighbours import explained_share
from hessianfree.training.search import Search
from tests.objective.test_chunks import laid_out

QUIET = {"print_period": None}
RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 3))
Y = np.sin(X[:, :1]) + 0.5 * RNG.standard_normal((60, 1))


def small_net(inputs=3, width=8, outputs=1, **options):
    layers = [nn.Input(inputs), nn.Dense(width, "tanh"), nn.Dense(outputs)]
    return hf.FFNet(layers, **{"rng": 0} | options)


@pytest.mark.parametrize("decay", ["automatic", "0.1", -1, None])
def test_other_decays_are_refused(decay):
    with pytest.raises((ValueError, TypeError), match="weight_decay"):
        HessianFree(weight_decay=decay)


def test_history_has_a_given_decay():
    history = small_net().run_epochs(X, Y, HessianFree(weight_decay=0.01), 3, **QUIET)
    assert history.weight_decay == [0.01] * 3


@pytest.mark.parametrize("preconditioner", ["exact", "kronecker", None])
def test_a_linear_model_ends_at_the_ridge_fit_of_standardised_data(preconditioner, monkeypatch):
    monkeypatch.setattr(regularisation.Regulariser, "choose_weights", lambda *_: False)
    x, y = X * [1e-3, 30, 500] + [1, 400, -1e4], 200 * Y + 3000
    optimizer = HessianFree(weight_decay="auto", preconditioner=preconditioner)
    optimizer._stepper.state.decay.strength = 0.7
    net = hf.FFNet([nn.Input(3), nn.Dense(1)], rng=0, dtype="f8")
    history = net.run_epochs(x, y, optimizer, 40, **QUIET)
    standard = (X - X.mean(0)) / X.std(0)
    ridge = np.linalg.solve(standard.T @ standard + 0.7 * 60 * np.eye(3), standard.T @ y)
    np.testing.assert_allclose(net.predict(x), standard @ ridge + y.mean(), rtol=1e-6)
    assert set(history.weight_decay) == {0.7}


def test_the_strength_follows_a_noisy_gap_in_few_steps():
    state, strengths = DecayState(), []
    for target in 1e-3 * np.exp(0.2 * np.random.default_rng(0).standard_normal(100)):
        gap._follow(state, target)
        strengths.append(state.strength)
    assert len(set(strengths)) < 10
    assert state.strength == pytest.approx(1e-3, rel=0.5)
    for _ in range(30):
        gap._follow(state, 0)
    assert state.strength < 1e-9


def test_the_evidence_of_a_linear_model_is_its_marginal_likelihood():
    design, y = np.c_[X, np.ones(60)], Y[:, 0]
    spectrum = Spectrum(np.linalg.eigvalsh(design.T @ design / 60), np.ones(4))
    data, found, expected = Observations(60, 60, are_labels=False), [], []
    for alpha in (0.1, 3, 50):
        weights = np.linalg.solve(design.T @ design + alpha * np.eye(4), design.T @ y)
        loss = np.mean((design @ weights - y) ** 2) / 2
        found.append(Evidence.of(data, spectrum, loss, loss, weights @ weights, alpha / 60))
        covariance = np.eye(60) + design @ design.T / alpha
        misfit = y @ np.linalg.solve(covariance, y)
        expected.append(-30 * np.log(misfit) - np.linalg.slogdet(covariance)[1] / 2)
    gains = [each.gain_over(found[0], data) for each in found]
    np.testing.assert_allclose(gains, np.array(expected) - expected[0], atol=1e-8)


def test_neighbours_explain_a_function_and_no_noise():
    x = np.random.default_rng(0).uniform(-1, 1, (300, 1))
    assert 0.95 < explained_share(x, np.sin(20 * x)) <= 1
    noise = np.random.default_rng(1).standard_normal((300, 1))
    assert explained_share(x, noise) == 0
    assert explained_share(np.tile(x, (2, 1)), np.tile(noise, (2, 1))) < 0.02


class TestWithoutNoise:
    @staticmethod
    def assert_as_without_decay(new_net, x, y):
        auto, plain = new_net(), new_net()
        history = auto.run_epochs(x, y, **QUIET)
        plain.run_epochs(x, y, HessianFree(weight_decay=0), **QUIET)
        assert history.stop_reason == "target_err" and not any(history.weight_decay)
        np.testing.assert_array_equal(auto.W, plain.W)

    @pytest.mark.parametrize("frequency", [3, 15])
    def test_a_sine(self, frequency):
        x = np.linspace(-1, 1, 200)
        self.assert_as_without_decay(partial(small_net, 1, 32), x, np.sin(frequency * x))

    @pytest.mark.parametrize("bits", [2, 4, 5])
    def test_parity(self, bits):
        x = np.array(list(itertools.product([0, 1], repeat=bits)))
        layers = [nn.Input(bits), nn.Dense(16, "tanh"), nn.Dense(1, "logistic")]
        new_net = partial(hf.FFNet, layers, loss_type=losses.BinaryCrossEntropy(), rng=0)
        self.assert_as_without_decay(new_net, x, x.sum(axis=1) % 2)

    def test_a_plateau_that_was_taken_for_noise_is_crossed(self):
        x = np.random.default_rng(0).uniform(-1, 1, (40, 1))
        layers = [nn.Input(1), nn.Dense(32, "tanh"), nn.Dense(32, "tanh"), nn.Dense(1)]
        net = hf.FFNet(layers, rng=0)
        history = net.run_epochs(x, x + 0.2 * np.sin(15 * x), **QUIET)
        assert any(history.weight_decay) and history.weight_decay[-1] == 0
        assert history.stop_reason == "target_err"

    def test_a_second_task_loses_the_decay_of_the_first(self):
        net = small_net()
        assert net.run_epochs(X, Y, max_epochs=60, **QUIET).weight_decay[-1] > 1e-3
        net.run_epochs(X, np.sin(X[:, :1]), max_epochs=150, **QUIET)
        assert net.error(None, X, np.sin(X[:, :1])) < 1e-4


@pytest.mark.parametrize(
    ("noise", "outlier", "most"),
    [(0, 0, 0.0055), (0.03, 0, 0.04), (0.1, 30, 0.6)],
    ids=["exact", "noisy", "outliers"],
)
def test_a_net_with_more_weights_than_rows_does_not_memorise_them(noise, outlier, most):
    """There are too many of both for the exact spectrum, and more rows than an excerpt has."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.5, 1.5, (3000, 5))
    clean = np.sin(2 * x[:, 0]) * x[:, 1] + 0.5 * x[:, 2] ** 2
    y = clean[:1300] + noise * rng.standard_normal(1300)
    excerpt = np.random.default_rng(0).choice(1300, 512, replace=False)
    y[np.delete(np.arange(1300), excerpt)[:2]] += outlier, -outlier / 2
    net = hf.FFNet([nn.Input(5), nn.Dense(48, "tanh"), nn.Dense(48, "tanh"), nn.Dense(1)], rng=0)
    net.run_epochs(x[:1300], y, **QUIET)
    assert np.std(net.predict(x[1300:])[:, 0] - clean[1300:]) < most


class OwnSquares(losses.LossFunction):
    """It lies far above 0."""

    @losses.output_loss
    def loss(self, output, targets):
        return np.sum((output - targets) ** 2, axis=-1) + 100

    @losses.output_loss
    def d_loss(self, output, targets):
        return 2 * (output - targets)

    @losses.output_loss
    def d2_loss(self, output, targets):
        return np.full_like(output, 2)


def noisy_problem(kind):
    """A way to make a net, inputs, noisy targets, and the outputs that would be right."""
    rng, make = np.random.default_rng(0), partial(hf.FFNet, rng=0)
    x, hidden = rng.standard_normal((400, 3)), [nn.Input(3), nn.Dense(16, "tanh")]
    clean = np.sin(x[:, :1])
    layers, noisy, loss = [*hidden, nn.Dense(1)], None, losses.SquaredError()
    if kind == "own loss":
        loss = OwnSquares()
    elif kind == "counts":
        loss, noisy = losses.Formula("exp(y) - t * y"), rng.poisson(np.exp(clean))
    elif kind in ("labels", "soft labels"):
        clean, draws = 0.5 + 0.4 * clean, 1 if kind == "labels" else 20
        layers, loss = [*hidden, nn.Dense(1, "logistic")], losses.BinaryCrossEntropy()
        noisy = rng.binomial(draws, clean) / draws
    elif kind == "missing targets":
        clean, layers = np.sin(x[:, :2]), [*hidden, nn.Dense(2)]
        noisy = clean + rng.choice([np.nan, -0.5, 0.5], clean.shape)
    elif kind == "recurrent":
        x, make = rng.standard_normal((400, 3, 2)), partial(hf.RNNet, rng=0)
        clean, layers = np.tanh(x[..., :1].cumsum(1)), [nn.Input(2), nn.Recurrent(10), nn.Dense(1)]
        loss = [loss, losses.StructuralDamping(0.1)]
    elif kind == "images":
        x = rng.standard_normal((400, 1, 3, 3))
        clean = x.mean(axis=(2, 3)) * 2
        layers = [nn.Input((1, 3, 3)), nn.Conv(8, 2, "tanh"), nn.Dense(1)]
    noisy = clean + 0.5 * rng.standard_normal(clean.shape) if noisy is None else noisy
    return partial(make, layers, loss_type=loss), x, noisy, clean


class TestWithNoise:
    @pytest.mark.parametrize(
        "kind",
        ["own loss", "counts", "labels", "soft labels", "missing targets", "recurrent", "images"],
    )
    def test_the_test_error_is_far_lower_than_without_decay(self, kind):
        new_net, x, y, clean = noisy_problem(kind)
        errors = []
        for decay in ("auto", 0):
            net = new_net()
            net.run_epochs(x[:80], y[:80], HessianFree(weight_decay=decay), 50, **QUIET)
            errors.append(np.mean((net.predict(x[80:]) - clean[80:]) ** 2))
        assert errors[0] < min(errors[1] / 3, clean.var() / 2)

    def test_diabetes_in_raw_units_is_as_good_as_ridge(self):
        x, y = load_diabetes(return_X_y=True, scaled=False)
        net = small_net(10, 32)
        net.run_epochs(x[:300], y[:300], **QUIET)
        ridge = make_pipeline(StandardScaler(), RidgeCV()).fit(x[:300], y[:300])
        ours, theirs = (np.mean((m.predict(x[300:]).ravel() - y[300:]) ** 2) for m in (net, ridge))
        assert ours < 1.05 * theirs

    def test_with_more_columns_than_rows_the_net_is_not_emptied(self):
        rng = np.random.default_rng(0)
        x = rng.standard_normal((1000, 100))
        y = x[:, :10].sum(axis=1) + 1.5 * rng.standard_normal(1000)
        net = small_net(100, 32)
        net.run_epochs(x[:80], y[:80], max_epochs=50, **QUIET)
        assert 2 * net.error(None, x[80:], y[80:]) < 0.8 * y.var()

    @staticmethod
    def trained(x=X, y=Y, epochs=40, **options):
        net = small_net(dtype="f8", **options)
        return net, net.run_epochs(x, y, max_epochs=epochs, **QUIET)

    def test_units_do_not_matter(self):
        first, history = self.trained(X * 10, Y * 10 + 100)
        other, its_history = self.trained(X * [1e-5, 10, 1e4], Y * 1e-6 + 1e-5)
        assert its_history.weight_decay == history.weight_decay and history.weight_decay[-1]
        expected = first.predict(X * 10) / 10
        np.testing.assert_allclose(other.predict(X * [1e-5, 10, 1e4]) * 1e6, expected, atol=1e-5)

    def test_chunks_and_the_gpu_choose_alike(self, use_gpu):
        expected = self.trained(epochs=24)[1].weight_decay
        with laid_out(32):
            assert self.trained(epochs=24, use_gpu=use_gpu)[1].weight_decay == expected
        assert expected[-1]

    def test_an_estimate_of_the_spectrum_serves_under_a_memory_limit(self):
        limited, exact = (self.trained(memory_limit=limit)[1] for limit in (10**7, None))
        assert 1 / 4 < limited.weight_decay[-1] / exact.weight_decay[-1] < 4

    @pytest.mark.parametrize("way", ["calls", "pickles", "checkpoint"])
    def test_it_goes_on_exactly_from_any_epoch(self, way):
        expected, net = self.trained()[0], small_net(dtype="f8")
        for epoch in range(1, 41):
            if way == "checkpoint":
                net = small_net(dtype="f8")
                net.run_epochs(X, Y, max_epochs=epoch, checkpoint="run.npz", **QUIET)
            else:
                net = pickle.loads(pickle.dumps(net)) if way == "pickles" else net
                net.run_epochs(X, Y, max_epochs=1, **QUIET)
        np.testing.assert_array_equal(net.W, expected.W)

    def test_a_saved_net_goes_on_with_its_decay(self):
        net, history = self.trained()
        net.save("net.npz")
        resumed = hf.load("net.npz").run_epochs(X, Y, max_epochs=1, **QUIET)
        assert resumed.weight_decay == history.weight_decay[-1:]

    def test_errors_are_those_of_the_weights_that_users_get(self):
        def compare(net, history):
            assert history.train_error[-1] == pytest.approx(net.error(None, X, Y))

        small_net().run_epochs(X, Y, max_epochs=40, callback=compare, **QUIET)

    def test_weights_that_are_frozen_during_the_search_stay(self):
        frozen = []

        def freeze(net, history):
            if not frozen and Search.of(net.optimizer._stepper.state.decay).stand_in:
                net.mask = np.arange(net.W.size) < 9
                frozen.append(net.W[:9].copy())

        net = small_net()
        net.run_epochs(X, Y, max_epochs=60, callback=freeze, **QUIET)
        np.testing.assert_array_equal(net.W[:9], frozen[0])

    def test_another_net_starts_without_the_optimizers_decay(self):
        optimizer = self.trained()[0].optimizer
        assert small_net().run_epochs(X, Y, optimizer, 2, **QUIET).weight_decay == [0, 0]
