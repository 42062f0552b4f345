"""Given and learnt initial states."""

import numpy as np
import pytest
import torch
from scipy import signal
from scipy.optimize import approx_fprime

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Precision
from hessianfree.pytorch import to_torch
from tests.cases import direction, relative_error
from tests.internals import backend_of, objective_of

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((3, 7, 2)), RNG.standard_normal((3, 4, 1))
QUIET = {"print_period": None}
LAYERS = {
    "plain": lambda: nn.Recurrent(2),
    "leaky": lambda: nn.Recurrent(2, hf.nl.Continuous("tanh", tau=2)),
    "lstm": lambda: nn.LSTM(2),
    "gru": lambda: nn.GRU(2),
    "state space": lambda: nn.StateSpace(2, 3, 2),
    "learning lstm": lambda: nn.LSTM(2, learn_start=True),
    "learning gru": lambda: nn.GRU(2, learn_start=True),
}


def net_of(name, **options):
    options = {"dtype": np.float64, "rng": 0} | options
    net = hf.RNNet([nn.Input(2), LAYERS[name](), nn.Dense(1)], **options)
    net.W += 0.2 * direction(net)
    return net


def assert_derivatives(net, inputs, predict):
    """On `Y`, against finite differences of ``predict(W)``."""
    jacobian = approx_fprime(net.W, lambda w: predict(w).ravel(), 1e-7)
    errors, v = (predict(net.W) - Y).ravel(), direction(net)
    net.cache_minibatch(inputs, Y)
    assert net.error() == pytest.approx(errors @ errors / 6)
    np.testing.assert_allclose(net.calc_grad(), errors @ jacobian / 3, atol=1e-5)
    np.testing.assert_allclose(net.calc_G(v), jacobian @ v @ jacobian / 3, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_sequences_go_on_from_a_given_state(name, use_gpu):
    net, plain = net_of(name, use_gpu=use_gpu), net_of(name)
    state = plain.final_state(X[:, :3])
    rest = hf.WithState(X[:, 3:], state)
    for found in net.predict(X[:, 3:], state=state), net.predict(rest):
        np.testing.assert_allclose(found, plain.predict(X)[:, 3:])
    assert_derivatives(net, rest, lambda w: plain.forward(X[:, 3:], w, False, *state)[-1])
    assert_derivatives(net, X[:, 3:], lambda w: plain.forward(X[:, 3:], w)[-1])


@pytest.mark.parametrize("name", ["learning lstm", "learning gru"])
def test_a_learnt_start_is_pytorchs_initial_state(name):
    net = net_of(name)
    net.save("net")
    net, usual = hf.load("net"), net_of(name.split()[1])
    usual.W, start = net.W[: usual.W.size], torch.tensor(net.get_weights(net.W, (1, 1, 1))[1])
    parts = tuple(part.expand(1, 3, 2).contiguous() for part in start.split(2)[::-1])
    expected = to_torch(usual, 1)(torch.tensor(X), parts if parts[1:] else parts[0])[0]
    np.testing.assert_allclose(net.forward(X)[1], expected.detach())
    np.testing.assert_allclose(to_torch(net)(torch.tensor(X)).detach(), net.predict(X))
    with pytest.raises(ValueError, match=r"learn_start=True.* has no twin"):
        to_torch(net, 1)


@pytest.mark.parametrize("name", ["learning lstm", "learning gru"])
def test_a_learnt_start_in_windows_and_at_reduced_precision(name, gpu):
    net = net_of(name, dtype=np.float32, use_gpu=True, truncation=(2, 3), debug=False)
    exact = net_of(name, truncation=(2, 3))
    for each in net, exact:
        each.cache_minibatch(X[:, :4], Y)
    backend, v = backend_of(net), direction(net)
    exact.check_G(expected := exact.calc_G(v), v)
    for precision in set(backend.precisions()) - {Precision.FULL}:
        objective_of(net).curvature(precision).apply(
            backend.to_device(v), out := backend.vector(v.size)
        )
        assert relative_error(backend.download(out), expected) < 0.05
    optimizer = hf.opt.HessianFree(2, preconditioner="kronecker", precision="bf16")
    errors = net.run_epochs(X[:, :4], Y, optimizer, 2, **QUIET).train_error
    assert errors[-1] < exact.error()


@pytest.mark.parametrize("memory_limit", [None, 1_200_000])
def test_states_follow_their_sequences_through_groups_and_chunks(memory_limit):
    net, rng = net_of("lstm", memory_limit=memory_limit), np.random.default_rng(0)
    xs, ys = ([rng.random((n, width)) for n in [150, *range(1, 60)]] for width in (2, 1))
    state = [None, rng.random((60, 2))], [None, rng.random((60, 2))]

    def gradient(rows):
        net.cache_minibatch(hf.WithState(xs, state), ys, rows)
        return net.calc_grad() * len(rows)

    np.testing.assert_allclose(gradient(range(60)), sum(gradient([row]) for row in range(60)))


@pytest.mark.parametrize("size", [None, 16])
def test_a_net_learns_from_records_whose_states_are_known(size):
    rng = np.random.default_rng(0)
    u, first = rng.standard_normal((60, 10, 1)), 3 * rng.standard_normal((60, 1))
    y = signal.lfilter([0, 0.5], [1, -0.9], u, axis=1, zi=first[:, None])[0]
    train, test = (
        (hf.WithState(u[rows], (None, [None, first[rows]])), y[rows])
        for rows in (slice(48), slice(48, None))
    )
    net = hf.RNNet([nn.Input(1), nn.StateSpace(1, 1, 0)], rng=1)
    options = {"test": test, "checkpoint": "run.npz", "minibatch_size": size, **QUIET}
    net.run_epochs(*train, max_epochs=25, **options)
    assert np.std(net.predict(test[0]) - test[1]) < 0.1 * y.std()
    with pytest.raises(ValueError, match="training data differs"):
        net.run_epochs(hf.WithState(u[:48], (None, [None, -first[:48]])), y[:48], **options)


@pytest.mark.parametrize(
    ("state", "problem"),
    [
        (([None, np.ones((2, 2))], None), r"must have shape \(3, units\)"),
        (([None, np.ones(3)], None), "must have 2 units, not 3"),
        (([None, [1, np.nan]], None), "is nan"),
        ((None, [None, np.ones(2)]), r"memories\[1\] must be None"),
        (([None] * 3 + [np.ones(2)], None), "no such layer"),
        (np.ones((3, 2)), "state must be a pair"),
    ],
)
def test_a_bad_state_is_refused_before_any_change(state, problem):
    net = net_of("gru")
    before = net.W.copy()
    with pytest.raises((ValueError, TypeError), match=problem):
        net.run_epochs(hf.WithState(X[:, :4], state), Y, **QUIET)
    np.testing.assert_array_equal(net.W, before)


def test_error_bars_and_input_derivatives_start_from_the_state():
    net = net_of("lstm")
    state = net.final_state(X[:, :3])
    rest = hf.WithState(X[:, 3:], state)
    net.fit_posterior(rest, Y, weight_decay=0.1)
    outputs, deviations = net.predict(X[:, 3:], return_std=True, state=state)
    np.testing.assert_allclose(outputs, net.predict(X)[:, 3:])
    assert abs(deviations - net.predict(X[:, 3:], return_std=True)[1]).max() > 1e-4
    np.testing.assert_allclose(net.jacobian(rest), net.jacobian(X)[:, 3:, :, 3:], atol=1e-12)


def test_a_washout_keeps_the_states_and_windows_are_refused():
    net = net_of("gru")
    given = hf.WithState(X[:, :4], net.final_state(X))
    history = net.run_epochs(given, Y, max_epochs=1, washout=1, **QUIET)
    errors = (net.predict(given) - Y)[:, 1:]
    assert history.train_error[-1] == pytest.approx(np.square(errors).sum() / 6)
    with pytest.raises(ValueError, match="leave window out"):
        net.run_epochs(given, Y, window=3, **QUIET)


def test_nets_that_cannot_take_a_state_say_so():
    given = hf.WithState(X, ([None, np.ones(2)], None))
    with pytest.raises(ValueError, match="needs whole sequences"):
        hf.RNNet([nn.Input(2), nn.GRU(1, bidirectional=True)]).predict(given)
    with pytest.raises(ValueError, match="an RNNet's recorded sequences"):
        hf.FFNet([2, 2]).predict(hf.WithState(X[0], given.state))
    with pytest.raises(ValueError, match="have their initial state already"):
        net_of("gru").forward(given, init_activations=[None] * 3)
    with pytest.raises(ValueError, match="bidirectional layer cannot"):
        nn.LSTM(1, bidirectional=True, learn_start=True)


@pytest.mark.parametrize("name", ["state space", "learning lstm", "learning gru"])
def test_a_learnt_start_is_differentiated_round_a_closed_loop(name):
    plant = hf.StepPlant(lambda x, u: 0.9 * x + np.sin(u), X[:, 0], steps=4)
    net = net_of(name)
    net.cache_minibatch(plant, None)
    expected = approx_fprime(net.W, lambda w: net.error(w, plant), 1e-7)
    np.testing.assert_allclose(net.calc_grad(), expected, 1e-4, 1e-4)
