"""Watching and inspecting a net, and the forms that its data may take."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.sparse.linalg import eigsh

import hessianfree as hf
from hessianfree import nn
from tests.cases import CASES
from tests.oracles.torch_oracle import oracle

X = np.random.default_rng(0).integers(0, 2, (30, 3)).astype(float)
Y = X[:, 0] * (1 - X[:, 1])
QUIET = {"print_period": None}


def new_net(**options):
    return hf.FFNet([nn.Input(3), nn.Dense(4, "tanh"), nn.Dense(1)], rng=0, **options)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Notebook])
def test_someone_who_watches_gets_a_bar(stream, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := stream())
    new_net().run_epochs(X, Y, None, 4, target_err=0)
    shown = screen.getvalue()
    assert all(words in shown for words in ["|", " left", "epoch 0  error", "damping"])
    assert shown.count("\n") == 1 and "stopped after 4 epochs" in shown.split("\r")[-1]
    new_net().run_epochs(X, Y, None, 4, **QUIET)
    assert screen.getvalue() == shown


def test_patience_and_restoring_the_best_weights(use_gpu):
    def spoil(net, history):
        if len(history.seconds) >= 3:
            net.W[-1], net.mask = 5, slice(None)

    net = new_net(use_gpu=use_gpu)
    history = net.run_epochs(
        X, Y, None, 50, test=(X, Y), callback=spoil, patience=14, restore_best=True, **QUIET
    )
    assert history.stop_reason == "patience" and len(history.seconds) == 3 + 14
    assert net.error(None, X, Y) == pytest.approx(history.test_error[2]) == net.best_error
    with pytest.raises(ValueError, match="patience"):
        net.run_epochs(X, Y, patience=0)


def test_a_history_plots_and_describes_itself():
    history = new_net().run_epochs(X, Y, None, 3, test=(X[:5], Y[:5]), **QUIET)
    axes = history.plot("pictures/run.png")
    assert [list(line.get_ydata()) for line in axes.lines] == [
        history.train_error,
        history.test_error,
    ]
    assert pyplot.imread("pictures/run.png").std() > 0 and hf.History().plot(ax=axes) is axes
    pyplot.close("all")
    assert repr(history).startswith("<History of 3 epochs") and "'max_epochs'" in repr(history)


def test_a_net_shows_its_layers_and_sizes():
    net = hf.RNNet([nn.Input(2), nn.Recurrent(40), nn.Dense(1)], conns={0: [1, 2], 1: [2]})
    assert repr(net) == (
        "<RNNet [Input(2, Linear()), Recurrent(40, Tanh()), Dense(1, Linear())]: "
        "1,804 weights, float32 on the CPU>"
    )
    assert repr(net.summary()).splitlines() == [
        "   Layer      Units  Activation  From  Weights",
        "0  Input          2  Linear                  0",
        "1  Recurrent     40  Tanh        0, 1    1,760",
        "2  Dense          1  Linear      0, 1       44",
        "1,804 weights, float32 on the CPU, loss SquaredError()",
    ]


@pytest.mark.parametrize("name", ["defaults", "rnn with skips", "user's own"])
def test_eigsh_works_on_the_gauss_newton_matrix(name, use_gpu):
    net, inputs, targets = CASES[name].build(hf, use_gpu=use_gpu)
    matrix = oracle(net, inputs, targets)[2]
    net.cache_minibatch(inputs[:2], targets[:2])
    operator = net.gauss_newton(inputs, targets, damping=0.5)
    net.W[:] = 0
    largest = eigsh(operator, 2, v0=np.ones(len(matrix)), return_eigenvectors=False)
    np.testing.assert_allclose(np.sort(largest), np.linalg.eigvalsh(matrix)[-2:] + 0.5)
    block = np.eye(len(matrix))[:, :2]
    np.testing.assert_allclose(operator.T @ block, matrix[:, :2] + block / 2, atol=1e-12)
    assert len(net.inputs) == 2


def read_only(array):
    array = array.astype(np.float32)
    array.flags.writeable = False
    return array


def mapped(array):
    np.save(path := Path(f"{array.ndim}.npy"), array.astype(np.float32))
    return np.load(path, mmap_mode="r")


def labelled(array):
    index = np.arange(len(array))[::-1]
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index)


FORMS = {
    "list": np.ndarray.tolist,
    "pandas": labelled,
    "nullable": lambda array: labelled(array).convert_dtypes(),
    "read-only": read_only,
    "mapped": mapped,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    **{
        kind: lambda a, kind=kind: a.astype(kind)
        for kind in ["?", "u1", "i8", "f2", ">f4", ">i2", "g"]
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_any_form_trains_the_same_and_is_not_changed(form, use_gpu):
    def train(x, y):
        net = new_net(use_gpu=use_gpu)
        net.run_epochs(x, y, None, 1, 20, test=(x, y), **QUIET)
        net.cache_minibatch(x, y, [3, 1])
        return net.W, net.predict(x), net.calc_grad()

    x, y = FORMS[form](X), FORMS[form](Y)
    np.testing.assert_equal(train(x, y), train(X, Y))
    np.testing.assert_equal([np.asarray(x, float), np.asarray(y, float)], [X, Y])


def test_pandas_missing_values_are_missing_targets_and_bad_inputs():
    targets = pd.Series([1, pd.NA, 0], dtype=object)
    assert new_net().error(None, X[:3], targets) == new_net().error(None, X[:3], [1, np.nan, 0])
    inputs = pd.DataFrame(X[:3]).convert_dtypes()
    inputs.iloc[2, 1] = pd.NA
    with pytest.raises(ValueError, match=r"x\[2, 1\] is nan"):
        new_net().predict(inputs)


def test_a_callbacks_print_gets_a_line_of_its_own(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    new_net().run_epochs(X, Y, None, 2, callback=lambda *_: print("mine"))
    assert screen.getvalue().count("\rmine\n") == 2


def test_a_callback_may_trim_the_history():
    def trim(net, history):
        del history.seconds[:-2], history.train_error[:-2], history.test_error[:-2]

    net = new_net()
    net.run_epochs(X, Y, hf.opt.SGD(0.1), 6, callback=trim, max_time=20)
    assert net.epoch == 5


def test_training_leaves_a_gauss_newton_operator_alone():
    optimizer = hf.opt.HessianFree()
    net = new_net(
        loss_type=[
            hf.loss_funcs.SquaredError(),
            hf.loss_funcs.StructuralDamping(1, None, optimizer),
        ]
    )
    operator, v = net.gauss_newton(X, Y), net.W.copy()
    net.cache_minibatch(X, Y)
    expected = net.calc_G(v)
    net.run_epochs(X, Y, optimizer, 3, **QUIET)
    net.layers[1] = hf.nl.ReLU()
    np.testing.assert_array_equal(operator @ v, expected)


def test_choosing_rows_keeps_the_mask_of_the_targets():
    net, masked = new_net(), np.ma.masked_greater(np.where(Y, 1e3, 0), 1)
    net.cache_minibatch(X, masked, slice(None))
    assert net.error() == net.error(None, X, np.where(Y, np.nan, 0))


def test_subclasses_of_optimizers_may_use_any_plain_names():
    class Descent(hf.opt.SGD):
        def __init__(self):
            pass

        def compute_update(self, printing=False):
            return -0.1 * self.net.calc_grad()

    class Scaled(hf.opt.HessianFree):
        CG_iter = 5

        def __init__(self):
            super().__init__()
            self.preconditioner, self.curvature_batch = np.ones(3), 0.5
            self.prepare = self.choice = self.calls_user_code = "mine"

        def conjugate_gradient(self, init_delta, grad, iters=250, printing=False):
            return [(0, -0.1 * grad)]

    for optimizer in (Descent(), Scaled()):
        path = f"{type(optimizer).__name__}.npz"
        errors = new_net().run_epochs(X, Y, optimizer, 3, checkpoint=path, **QUIET).train_error
        assert errors[2] < errors[0]
    assert optimizer.choice == "mine"
