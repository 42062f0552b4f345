"""A net that was trained on a table matches later tables by the names of their columns."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import hessianfree as hf
from hessianfree import nn

X = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (30, 3)), columns=["a", "b", "c"])
Y = pd.DataFrame({"sum": X.a + 2 * X.b, "product": X.a * X.c})
MIXED_X, MIXED_Y = X[["c", "a", "b"]], Y[["product", "sum"]]
SHORT = {"max_epochs": 2, "print_period": None}


def new_net(**options):
    return hf.FFNet([nn.Input(3), nn.Dense(4, "tanh"), nn.Dense(2)], rng=0, **options)


def trained(x=X, y=Y, **options):
    net = new_net()
    net.run_epochs(x, y, **SHORT | options)
    return net


def test_every_method_matches_by_name(use_gpu):
    def results(x, y):
        net = new_net(use_gpu=use_gpu)
        net.run_epochs(X, Y, **SHORT)
        found = [net.predict(x), net.forward(x)[1], net.error(None, x, y)]
        found.append(net.gauss_newton(x, y) @ net.W)
        net.cache_minibatch(x, y)
        found.append(net.calc_grad())
        return [*found, net.run_epochs(x, y, test=(x, y), **SHORT).test_error, net.W]

    np.testing.assert_equal(results(MIXED_X, MIXED_Y), results(X.to_numpy(), Y.to_numpy()))


def test_chosen_rows_are_matched_too():
    net = trained()
    net.cache_minibatch(MIXED_X, MIXED_Y, [4, 2])
    np.testing.assert_array_equal(net.inputs, X.to_numpy("f")[[4, 2]])
    np.testing.assert_array_equal(net.targets, Y.to_numpy("f")[[4, 2]])


def test_the_test_of_the_first_call():
    history = new_net().run_epochs(X, Y, test=(MIXED_X, MIXED_Y), **SHORT)
    assert history.test_error == pytest.approx(history.train_error)


def test_series_as_rows():
    net, rows = trained(), X.to_numpy()[:2]
    np.testing.assert_array_equal(net.predict(MIXED_X.iloc[0]), net.predict(rows[0]))
    np.testing.assert_array_equal(net.predict([MIXED_X.iloc[0], X.iloc[1]]), net.predict(rows))
    expected = net.error(None, rows[0], Y.to_numpy()[0])
    assert net.error(None, MIXED_X.iloc[0], MIXED_Y.iloc[0]) == expected


@pytest.mark.parametrize("cut", [15, 20], ids=["equal", "ragged"])
def test_sequences(cut):
    def train(x, y):
        net = hf.RNNet([nn.Input(3), nn.Recurrent(4), nn.Dense(2)], rng=0)
        net.run_epochs([X[:cut], x[cut:]], [Y[:cut], y[cut:]], **SHORT)
        return net

    net = train(MIXED_X, MIXED_Y)
    np.testing.assert_array_equal(net.W, train(X, Y).W)
    np.testing.assert_array_equal(net.predict([MIXED_X]), net.predict([X.to_numpy()]))
    for rows in (0, slice(3)):
        expected = net.step(X.to_numpy()[rows])[0]
        np.testing.assert_array_equal(net.step(MIXED_X.iloc[rows])[0], expected)


def test_any_table_with_columns():
    class Table:
        """What polars offers."""

        columns = property(lambda self: list(MIXED_X))

        def __array__(self, dtype=None, copy=None):
            return MIXED_X.to_numpy()

    net = trained()
    np.testing.assert_array_equal(net.predict(Table()), net.predict(X))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("abd", r"\['a', 'b', 'd'\], but the net's are \['a', 'b', 'c'\] \(missing: \['c'\]; unk"),
        ("aab", r"missing: \['c'\]"),
        ([1, 2, 3], r"unknown: \['1', '2', '3'\]"),
    ],
)
def test_other_names_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        trained().predict(X.set_axis(list(names), axis=1))


def test_numbers_as_names():
    numbered = pd.DataFrame(X.to_numpy())
    net = trained(numbered)
    np.testing.assert_array_equal(net.predict(numbered[[2, 0, 1]]), net.predict(X.to_numpy()))
    with pytest.raises(ValueError, match=r"missing: \['0'\]"):
        net.predict(numbered.set_axis([1, 2, 3], axis=1))
    net.run_epochs(X, Y, **SHORT)
    assert net.input_columns == ("a", "b", "c")
    np.testing.assert_array_equal(net.predict(numbered), net.predict(MIXED_X))


def test_repeated_names_must_keep_their_order():
    table = X.set_axis(list("aab"), axis=1)
    net = trained(table)
    np.testing.assert_array_equal(net.predict(table), net.predict(X.to_numpy()))
    with pytest.raises(ValueError, match="repeated names"):
        net.predict(table.iloc[:, ::-1])


def test_arrays_go_by_position_and_leave_the_names():
    net = trained(X.to_numpy(), Y.to_numpy(), test=(X, Y))
    assert net.input_columns is None and net.target_columns is None
    np.testing.assert_array_equal(net.predict(MIXED_X), net.predict(MIXED_X.to_numpy()))
    net = trained()
    net.run_epochs(X.to_numpy(), Y.to_numpy(), **SHORT)
    assert (net.input_columns, net.target_columns) == (("a", "b", "c"), ("sum", "product"))


def test_training_on_other_columns():
    net, renamed = trained(), X.add_prefix("new ")
    with pytest.raises(ValueError, match=r"set net\.input_columns = None"):
        net.run_epochs(renamed, Y)
    with pytest.raises(ValueError, match=r"set net\.target_columns = None"):
        net.run_epochs(X, Y.add_prefix("new "))
    net.input_columns = None
    net.run_epochs(renamed, Y, **SHORT)
    assert net.input_columns == ("new a", "new b", "new c")
    net.input_columns = X.columns
    np.testing.assert_array_equal(net.predict(MIXED_X), net.predict(X.to_numpy()))
    with pytest.raises(ValueError, match="input_columns must be 3 names"):
        net.input_columns = ["a"]


def test_a_call_that_fails_leaves_names_only_if_it_has_trained():
    net = new_net()
    with pytest.raises(ValueError, match="all NaN"):
        net.run_epochs(X, Y * np.nan)
    assert net.input_columns is None and net.target_columns is None
    with pytest.raises(ZeroDivisionError):
        net.run_epochs(X, Y, callback=lambda *_: 1 / 0, **SHORT)
    assert net.input_columns == ("a", "b", "c")


def test_the_names_are_stored():
    net = trained(checkpoint="run.npz")
    net.save("net.npz")
    twins = [hf.load("net.npz"), hf.load("run.npz"), pickle.loads(pickle.dumps(net))]
    for twin in [*twins, copy.copy(net), copy.deepcopy(net)]:
        np.testing.assert_array_equal(twin.predict(MIXED_X), net.predict(X))
        assert twin.target_columns == ("sum", "product")
    trained(X.to_numpy(), Y.to_numpy(), checkpoint="run.npz", max_epochs=3)
    assert hf.load("run.npz").input_columns == ("a", "b", "c")


def test_rows_with_the_same_labels_in_another_order():
    shuffled = X.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=r"different orders.*targets\.loc\[inputs\.index\]"):
        trained(shuffled, Y)
    with pytest.raises(ValueError, match="test inputs and test targets have the same row labels"):
        trained(test=(shuffled, Y))
    with pytest.raises(ValueError, match="different orders"):
        hf.RNNet([3, 2, 1]).run_epochs([shuffled], [Y["sum"]])
    np.testing.assert_array_equal(trained(X, Y.set_axis(Y.index + 100)).W, trained().W)
