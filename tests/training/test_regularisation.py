"""The weight decay that chooses itself."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.optimizers import HessianFree
from hessianfree.optimizers.decay import DecayState
from hessianfree.training import regularisation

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
        regularisation.follow(state, target)
        strengths.append(state.strength)
    assert len(set(strengths)) < 10
    assert state.strength == pytest.approx(1e-3, rel=0.5)
    for _ in range(30):
        regularisation.follow(state, 0)
    assert state.strength < 1e-9
