"""Recurrent nets: building them, sequences of unequal length, stepping and truncation."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import nn
from hessianfree.objective.data import Rows
from tests.cases import CASES, direction, hidden_losses, log_cosh, smoother

RNG = np.random.default_rng(0)
STABLE = {"W_rec_params": {"init_type": "orthogonal"}, "rng": 0, "dtype": np.float64}
LENGTHS = [3, 6, 1, 3]
XS, YS = ([RNG.standard_normal((n, size)) for n in LENGTHS] for size in (2, 1))


def test_which_layers_recur_and_where_their_weights_are():
    assert hf.RNNet([1, 2, 3, 1]).rec_layers == [1, 2]
    net = hf.RNNet([1, 2, 3, 1], rec_layers=[3, 1])
    assert list(net.offsets)[3:] == [(1, 1), (3, 3)] and net.offsets[1, 1] == (17, 21, 23)
    assert net.get_weights(net.W, (2, 2)) is None and isinstance(net, hf.FFNet)
    assert hf.RNNet([nn.Input(1), nn.Dense(2), nn.Recurrent(3), nn.Dense(1)]).rec_layers == [2]


def test_the_recurrent_bias_acts_at_step_0_alone(use_gpu):
    weights = np.float32([1, 0, 0.5, 8])
    net = hf.RNNet([1, 1], [1], layers="linear", load_weights=weights, use_gpu=use_gpu)
    x = np.zeros((1, 3, 1))
    assert net.predict(x).ravel().tolist() == [8, 4, 2]
    assert net.forward(x, init_activations=[None, [[2]]])[1].ravel().tolist() == [1, 0.5, 0.25]
    assert net.predict(x).ravel().tolist() == [8, 4, 2]


def test_continuous_moves_part_of_the_way(use_gpu):
    leaky = hf.nl.Continuous(hf.nl.Linear(), tau=[1, 2], dt=0.5)
    net = hf.RNNet([1, 2], layers=leaky, load_weights=np.float32([1, 1, 0, 0]), use_gpu=use_gpu)
    expected = [[0.5, 0.25], [0.75, 0.4375]]
    assert net.forward(np.ones((1, 2, 1)))[1][0].tolist() == expected
    assert leaky.state.tolist() == expected[1:]
    leaky.reset()
    assert [leaky.activation(np.ones((1, 2)))[0].tolist() for _ in range(2)] == expected


def test_a_subclass_of_continuous_gives_the_same_derivatives(use_gpu):
    class Own(hf.nl.Continuous):
        def activation(self, x):
            return super().activation(x)

    results = []
    for kind in (hf.nl.Continuous, Own):
        layers = ["linear", kind("tanh", 2), kind("softmax", 3)]
        net = hf.RNNet([2, 3, 2], layers=layers, use_gpu=use_gpu, **STABLE)
        net.cache_minibatch(XS[1][None], XS[1][None])
        results.append([net.calc_G(net.calc_grad()), *net.d_activations])
    for built_in, own in zip(*results, strict=True):
        np.testing.assert_allclose(own, built_in, atol=1e-12)


@pytest.mark.parametrize("shape", [(6, 6), (7, 3), (3, 7)])
def test_orthogonal_weights(shape):
    weights = hf.FFNet([1, 1], rng=0).init_weights([shape], coeff=2, init_type="orthogonal")
    np.testing.assert_allclose(np.linalg.svd(weights[: -shape[1]].reshape(shape))[1], 2, rtol=1e-5)


def test_exploding_dynamics_get_one_warning():
    with pytest.warns(UserWarning, match=r"about [34]\.\d times.*W_rec_params") as caught:
        net = hf.RNNet([1, 100, 100, 1], None, {"init_type": "sparse"}, layers="tanh", rng=0)
    assert len(caught) == 1 and caught[0].filename == __file__
    # Warnings are errors in these tests.
    hf.RNNet([1, 100, 100, 1], layers="tanh", load_weights=net.W)
    hf.RNNet([1, 100, 1], layers="tanh", rng=0)
    hf.RNNet([1, 100, 1], layers="tanh", W_rec_params={"coeff": 15**-0.5}, rng=0)
    stable = hf.RNNet([nn.Input(1), nn.Recurrent(100), nn.Dense(1)], rng=0)
    assert 0.9 < abs(np.linalg.eigvals(stable.get_weights(stable.W, (1, 1))[0])).max() < 1


class HiddenEnergy(hf.loss_funcs.SparseL2):
    def batch_loss(self, activities, targets):
        return super().batch_loss(activities, targets)


@pytest.mark.parametrize(
    "loss",
    [hidden_losses(hf.loss_funcs), [log_cosh(hf), HiddenEnergy(0.5)]],
    ids=["built in", "own"],
)
def test_unequal_sequences_count_as_each_would_alone(loss, use_gpu):
    net = hf.RNNet([2, 3, 1], layers="tanh", loss_type=loss, use_gpu=use_gpu, **STABLE)

    def results(xs, ys):
        net.cache_minibatch(xs, ys)
        return np.concatenate([[net.error()], net.calc_grad(), net.calc_G(direction(net))])

    alone = [results([x], [y]) for x, y in zip(XS, YS, strict=True)]
    np.testing.assert_allclose(results(XS, YS), np.mean(alone, axis=0), atol=1e-12)
    net.check_G(net.calc_G(direction(net)), direction(net))
    for x, output, hidden in zip(XS, net.predict(XS), net.forward(XS)[1], strict=True):
        np.testing.assert_allclose(output, net.predict(x[None])[0], atol=1e-12)
        assert hidden.shape == (len(x), 3)


def test_unequal_sequences_train_in_minibatches(use_gpu):
    net = hf.RNNet([nn.Input(2), nn.Recurrent(4), nn.Dense(1)], rng=0, use_gpu=use_gpu)
    sums = [np.cumsum(x[:, 0]) / 4 for x in XS]
    before = net.error(None, XS, sums)
    history = net.run_epochs(
        XS,
        sums,
        hf.opt.HessianFree(8, preconditioner=None),
        5,
        3,
        test=(XS, sums),
        print_period=None,
    )
    assert history.test_error[-1] < before / 10


@pytest.mark.parametrize(
    "name",
    ["rnn with skips", "one continuous twice", "one smoother twice", "rnn recurring everywhere"],
)
def test_stepping_equals_a_whole_sequence(name, use_gpu):
    net, inputs, _ = CASES[name].build(hf, use_gpu=use_gpu)
    expected, state, single = net.predict(inputs), None, None
    for time in range(inputs.shape[1]):
        net.step(-inputs[:, time], state)  # a state can be used again
        output, state = net.step(inputs[:, time], state)
        one, single = net.step(inputs[0, time].tolist(), single)
        np.testing.assert_allclose(output, expected[:, time], atol=1e-12)
        np.testing.assert_allclose(one, expected[0, time], atol=1e-12)


def test_a_stateful_nonlinearity_gets_one_call_of_each_kind_per_step(use_gpu):
    calls, f = [], smoother(hf)
    for name in ("reset", "activation", "d_activation"):
        method = getattr(f, name)
        setattr(
            f, name, lambda *args, name=name, method=method: calls.append(name) or method(*args)
        )
    net = hf.RNNet([2, 3], layers=f, use_gpu=use_gpu)
    net.forward(np.ones((4, 2, 2)))
    assert calls == ["reset", "activation", "activation"]
    calls.clear()
    net.cache_minibatch(np.ones((4, 2, 2)), np.ones((4, 2, 3)))
    net.calc_G(net.calc_grad())
    assert calls == ["reset", *["activation", "d_activation"] * 2]


@pytest.mark.parametrize(
    "name", ["continuous", "stateful of the user's own", "overlapping windows"]
)
def test_a_replaced_forward(name, use_gpu):
    plain, inputs, targets = CASES[name].build(hf)
    hooked = CASES[name].build(hf, use_gpu=use_gpu)[0]
    hooked.forward = lambda *args, **kwargs: hf.RNNet.forward(hooked, *args, **kwargs)
    results = []
    for net in (plain, hooked):
        net.cache_minibatch(inputs, targets)
        state = net.step(inputs[:, 0])[1]
        results.append([net.calc_G(net.calc_grad()), net.step(inputs[:, 1], state)[0]])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("truncation", "reach"),
    [
        (None, [1, 2, 3, 4, 5]),
        ((2, 2), [1, 2, 1, 2, 2]),
        ((2, 3), [1, 2, 2, 3, 3]),
        ((9, 4), [None, 1, 2, 3, 4]),
    ],
)
def test_how_far_back_each_target_reaches(truncation, reach):
    """A running sum of ones: the input weight's derivative counts the steps that are reached."""
    net = hf.RNNet([1, 1], [1], layers="linear", load_weights=np.float32([0, 0, 1, 0]))
    net.truncation = truncation
    for target_step, expected in enumerate(reach):
        targets = np.where(np.arange(5) == target_step, -1, np.nan)
        net.cache_minibatch(np.ones((1, 5, 1)), targets[None])
        if expected is not None:
            assert net.calc_grad()[0] == expected
            continue
        for compute in (net.calc_grad, lambda: net.calc_G(net.W)):
            with pytest.raises(ValueError, match="lie in no window"):
                compute()


def test_a_target_in_no_window_is_refused(use_gpu):
    net = hf.RNNet([1, 2, 1], truncation=(3, 2), rng=0, use_gpu=use_gpu)
    x, y = np.ones((2, 6, 1)), np.array([[np.nan, 1, 1, np.nan, 1, 1]] * 2)
    net.run_epochs(x, y, max_epochs=1, print_period=None)
    y[1, 3], weights, best = 1, net.W.copy(), net.best_error
    with pytest.raises(ValueError, match=r"from step 3 on, lie in no window.*make k at least n"):
        net.run_epochs(x, y, minibatch_size=1, print_period=None)
    assert np.array_equal(net.W, weights) and net.best_error == best
    assert net.error(None, x, y) > 0


def test_the_last_target_of_a_shorter_sequence_needs_a_window_too():
    net = hf.RNNet([1, 2, 1], truncation=(6, 2), rng=0)
    x, y = [np.ones(6), np.ones(3)], [[np.nan] * 5 + [1], [np.nan] * 2 + [1]]
    with pytest.raises(ValueError, match="from step 2 on, lie in no window"):
        net.run_epochs(x, y)


def test_a_loss_without_targets_needs_a_window_at_every_step():
    net = hf.RNNet([1, 2, 1], truncation=(6, 2), loss_type=hf.loss_funcs.SparseL2(1), rng=0)
    with pytest.raises(ValueError, match="at 4 steps, from step 0 on, lie in no window"):
        net.run_epochs(np.ones((1, 6, 1)), None)


def test_targets_in_no_window_are_looked_for_without_fetching_batches(gpu, monkeypatch):
    x, y = np.ones((4, 6, 1), np.float32), np.ones((4, 6, 1), np.float32)
    y[:, ::3] = np.nan
    net = hf.RNNet([1, 2, 1], truncation=(3, 2), use_gpu=True)
    fetch, fetched = Rows.examples.func, []
    monkeypatch.setattr(Rows, "examples", property(lambda r: fetched.append(r) or fetch(r)))
    net.run_epochs(gpu.to_gpu(x), gpu.to_gpu(y), hf.opt.SGD(0.1), 1, 2, print_period=None)
    assert [rows.extent.count for rows in fetched] == [4]  # the excerpt, and no batch
    y[2, 3] = 1
    with pytest.raises(ValueError, match="at 1 steps, from step 3 on, lie in no window"):
        net.run_epochs(gpu.to_gpu(x), gpu.to_gpu(y), hf.opt.SGD(0.1), 1, 2, print_period=None)


@pytest.mark.parametrize("name", ["continuous", "overlapping and partial windows"])
def test_debug(name):
    net, inputs, targets = CASES[name].build(hf, debug=True)
    assert len(net.run_epochs(inputs, targets, max_epochs=2, print_period=None).seconds) == 2


def test_pickling(use_gpu):
    net, inputs, targets = CASES["overlapping windows"].build(hf, use_gpu=use_gpu)
    net.run_epochs(
        inputs, targets, hf.opt.HessianFree(3, preconditioner=None), 1, print_period=None
    )
    twin = pickle.loads(pickle.dumps(net))
    assert twin.truncation == (1, 3)
    np.testing.assert_array_equal(twin.predict(inputs), net.predict(inputs))


X, Y = np.ones((4, 3, 2)), np.ones((4, 3, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.predict(X[0]), r"x must have shape \(sequences, steps, 2\), not \(3, 2\)"),
        (lambda net: net.predict(X[:, :0]), "at least one sequence of one step"),
        (lambda net: net.run_epochs(X, Y[:, :2]), r"targets must have shape \(4, 3, 1\)"),
        (lambda net: net.run_epochs(X, Y[:, -1]), "give NaN at the steps that have no target"),
        (lambda net: net.run_epochs(XS, YS[::-1]), r"targets\[1\] must have 6 steps"),
        (lambda net: net.run_epochs(XS, YS[:3]), "a list of 4 sequences"),
        (lambda net: net.run_epochs(X, YS), r"targets\[1\] must have 3 steps"),
        (lambda net: net.predict([X[0], np.ones((2, 3))]), r"x\[1\] must have shape \(steps, 2\)"),
        (lambda net: net.predict([X[0], [[1, np.nan]]]), r"x\[1\]\[0, 1\] is nan"),
        (lambda net: net.forward(X, init_state=[None]), "init_state must have an array or None"),
        (
            lambda net: net.forward(X, init_activations=[None, X, None]),
            r"layer 1 must have shape \(4, 3\)",
        ),
        (lambda net: net.step([1, 2, 3]), r"x must have shape \(2,\) or \(sequences, 2\)"),
        (lambda _: hf.RNNet([1, 1], truncation=3), "truncation must be a pair"),
        (lambda _: hf.RNNet([1, 1], truncation=(2, 0)), r"truncation\[1\] must be a whole number"),
        (lambda _: hf.RNNet([1, 1], rec_layers=[2]), "rec_layers must be among the 2 layers"),
        (lambda _: hf.RNNet([nn.Input(1), nn.Dense(1)], rec_layers=[1]), "use nn.Recurrent"),
        (lambda _: hf.FFNet([nn.Input(1), nn.Recurrent(1)]), "layer 1.*use an RNNet"),
        (lambda _: hf.FFNet([1, 1], hf.nl.Continuous("tanh")), "stateful.*use an RNNet"),
        (lambda _: hf.nl.Continuous("tanh", tau=0), "tau must be above 0"),
        (
            lambda _: hf.RNNet([2, 1], layers=hf.nl.Continuous("tanh", [1, 2])).predict(X),
            "tau must be one value, or one for each of the layer's 1 units",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(hf.RNNet([2, 3, 1], rng=0))


def test_the_state_of_unequal_sequences_is_where_each_ended(use_gpu):
    net = hf.RNNet([2, 3], layers=hf.nl.Continuous("tanh", 3), use_gpu=use_gpu, **STABLE)
    net.forward(XS)
    for x, state in zip(XS, net.layers[1].state, strict=True):
        net.forward([x])
        np.testing.assert_allclose(state, net.layers[1].state[0], atol=1e-12)


def test_a_list_of_vectors_is_sequences_of_one_feature():
    net = hf.RNNet([1, 2, 1], rng=0)
    equal, unequal = (net.predict([np.ones(4), np.ones(n)]) for n in (4, 3))
    np.testing.assert_array_equal(equal[0], unequal[0])


def test_a_built_in_nonlinearity_with_a_reset_of_its_own():
    tanh = hf.nl.Tanh()
    tanh.reset = Mock()
    hf.RNNet([1, 1], layers=tanh).predict(np.ones((1, 2, 1)))
    tanh.reset.assert_called_once_with(None)


def test_a_stateless_nonlinearity_of_ones_own_sees_single_steps(use_gpu):
    class Centring(hf.nl.Nonlinearity):
        resets = 0

        def reset(self, init=None):
            self.resets += 1

        def activation(self, x):
            return x - x.mean(axis=0)

    net = hf.RNNet([2, 3], layers=Centring(), rng=0, use_gpu=use_gpu)
    output = net.predict(RNG.standard_normal((4, 5, 2)))
    assert abs(output.mean(axis=0)).max() < 1e-6 and net.layers[1].resets == 1
