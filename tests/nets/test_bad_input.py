"""Bad input gets an error that names the argument, before any weight changes."""

from pathlib import Path

import numpy as np
import pytest

import hessianfree as hf
from hessianfree import loss_funcs, nn
from hessianfree.optimizers import SGD, HessianFree

X, Y = np.ones((4, 2)), np.ones((4, 1))


def spoiled(array, value):
    array = array.copy()
    array[2, 0] = value
    return array


class AlwaysInfinite(loss_funcs.SquaredError):
    def batch_loss(self, activities, targets):
        return np.inf


class WrongShape(hf.nl.Tanh):
    def d_activation(self, x, a):
        return a[:, :2].T


class Undecorated(loss_funcs.SquaredError):
    def d_loss(self, activities, targets):
        return activities[-1] - targets


class NoCurvature(loss_funcs.LossFunction):
    loss, d_loss = loss_funcs.SquaredError().loss, loss_funcs.SquaredError().d_loss


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shape": [2, 0, 1]}, ValueError, r"shape\[1\] must be a whole number of at least 1"),
        ({"shape": [2, 1.5]}, ValueError, r"shape\[1\]"),
        ({"shape": [2]}, ValueError, "shape must have at least"),
        ({"shape": 2}, TypeError, "shape must be a list"),
        ({"shape": [nn.Input(2), 3]}, TypeError, "all sizes or all layer objects"),
        ({"shape": [nn.Dense(2), nn.Dense(3)]}, ValueError, "nn.Input first"),
        ({"shape": [nn.Input(2), nn.Dense(3)], "layers": "tanh"}, ValueError, "layers="),
        ({"layers": ["tanh", "tanh"]}, ValueError, "one for each of the 3 layers"),
        ({"layers": "tahn"}, ValueError, "unknown nonlinearity 'tahn'.*tanh"),
        ({"layers": np.tanh}, TypeError, "must be a Nonlinearity"),
        ({"conns": {0: [1, 1], 1: [2]}}, ValueError, "from 0 to 1 twice"),
        ({"conns": {1: [0]}}, ValueError, "conns must lead"),
        ({"conns": {0: [3]}}, ValueError, "conns must lead"),
        ({"loss_type": "mse"}, TypeError, "loss_type must be"),
        ({"loss_type": loss_funcs.CrossEntropy(), "layers": "linear"}, ValueError, "probabilities"),
        ({"W_init_params": {"init_type": "he"}}, ValueError, "init_type must be one of"),
        ({"W_init_params": {"coeff": [1]}}, ValueError, "coeff must be one value, or one for each"),
        ({"dtype": np.int32}, TypeError, "dtype must be float32 or float64"),
        ({"rng": "seed"}, TypeError, "rng must be"),
        ({"load_weights": np.zeros(3, np.float32)}, IndexError, "load_weights.*13 weights"),
        ({"load_weights": np.zeros(13)}, TypeError, "load_weights.*float32, not float64"),
        ({"load_weights": np.full(13, np.nan, "f")}, ValueError, r"load_weights\[0\] is nan"),
    ],
)
def test_building(options, error, message):
    with pytest.raises(error, match=message):
        hf.FFNet(**{"shape": [2, 3, 1]} | options)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-5], lambda b: b[:20], lambda b: b"", lambda b: b"1,2\n"]
)
def test_damaged_weight_files(damage):
    np.save("weights.npy", np.zeros(13, np.float32))
    Path("weights.npy").write_bytes(damage(Path("weights.npy").read_bytes()))
    with pytest.raises(ValueError, match=r"load_weights must be a whole \.npy file"):
        hf.FFNet([2, 3, 1], load_weights="weights.npy")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HessianFree(CG_iter=0, preconditioner=None), "CG_iter"),
        (lambda: HessianFree(init_damping=-1), "init_damping"),
        (lambda: HessianFree(weight_decay=np.nan), "weight_decay"),
        (lambda: HessianFree(CG_tol=-1), "CG_tol"),
        (lambda: HessianFree(precision="fp8"), "precision"),
        (lambda: HessianFree(preconditioner="jacobi"), "preconditioner"),
        (lambda: SGD(-1), "l_rate"),
        (lambda: hf.nl.SoftLIF(sigma=0), "sigma"),
        (lambda: loss_funcs.SparseL1(-1), "weight"),
    ],
)
def test_settings(make, message):
    with pytest.raises(ValueError, match=f"{message} must be"):
        make()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"inputs": spoiled(X, np.nan)}, ValueError, r"inputs\[2, 0\] is nan"),
        ({"inputs": spoiled(X, 1e300)}, ValueError, r"inputs\[2, 0\] is inf.*float32"),
        ({"targets": spoiled(Y, np.inf)}, ValueError, r"targets\[2, 0\] is inf"),
        ({"test": (spoiled(X, np.inf), Y)}, ValueError, r"test inputs\[2, 0\] is inf"),
        ({"test": X}, TypeError, "test must be a pair"),
        ({"targets": Y[:3]}, ValueError, "targets must have as many rows as inputs, 4"),
        ({"targets": X + 1}, ValueError, r"targets must have shape \(4, 1\)"),
        ({"targets": None}, TypeError, "targets must be an array"),
        ({"inputs": X[:0], "targets": Y[:0]}, ValueError, "inputs must have at least one row"),
        ({"inputs": np.ones((4, 3))}, ValueError, r"inputs must have shape \(rows, 2\)"),
        ({"inputs": [[1, 2], [3]]}, ValueError, "inputs must be a rectangular array"),
        ({"inputs": X + 1j}, TypeError, "inputs must be .* real numbers"),
        ({"minibatch_size": -1}, ValueError, "minibatch_size must be"),
        ({"max_epochs": -1}, ValueError, "max_epochs must be"),
        ({"max_time": -1}, ValueError, "max_time must be"),
        ({"print_period": 0}, ValueError, "print_period must be"),
        ({"callback": 3}, TypeError, "callback must be"),
        ({"optimizer": HessianFree}, TypeError, "optimizer must be"),
        ({"test_err": "accuracy"}, TypeError, "test_err must be"),
        ({"file_output": "nowhere/run"}, FileNotFoundError, "file_output must be in a folder"),
        ({"net": {"mask": [True, False]}}, ValueError, "mask must be 13 booleans"),
        ({"net": {"mask": [13]}}, ValueError, "mask must be"),
        ({"net": {"loss": AlwaysInfinite()}}, ValueError, "AlwaysInfinite.* is not finite"),
        ({"net": {"loss": Undecorated()}}, ValueError, "Undecorated.d_loss must return a list"),
        ({"net": {"loss": NoCurvature()}}, NotImplementedError, "NoCurvature has no d2_loss"),
        ({"net": {"loss": loss_funcs.ClassificationError()}}, ValueError, "with one output"),
        ({"net": {"loss": loss_funcs.SparseL2(1, [5])}}, ValueError, r"layers=\[5\]"),
        ({"net": {"layers": [WrongShape()] * 3}}, ValueError, "WrongShape.d_activation must"),
    ],
)
def test_training(options, error, message, use_gpu):
    net, options = hf.FFNet([2, 3, 1], rng=0, use_gpu=use_gpu), dict(options)
    before = net.W.copy()
    for name, value in options.pop("net", {}).items():
        setattr(net, name, value)
    with pytest.raises(error, match=message):
        net.run_epochs(**{"inputs": X, "targets": Y} | options)
    np.testing.assert_array_equal(net.W, before)


def test_training_on_the_share_of_wrong_classes():
    net = hf.FFNet([2, 4], loss_type=loss_funcs.ClassificationError())
    with pytest.raises(NotImplementedError, match="pass it as test_err"):
        net.run_epochs(X, np.eye(4))


def test_working_by_hand():
    net = hf.FFNet([2, 3, 1], "linear")
    with pytest.raises(RuntimeError, match="cache_minibatch"):
        net.calc_grad()
    with pytest.raises(RuntimeError, match="has no net"):
        HessianFree().compute_update()
    net.cache_minibatch(X, Y)
    with pytest.raises(ValueError, match="needs the targets"):
        net.error(inputs=X)
    with pytest.raises(ValueError, match=r"v must have shape \(13,\)"):
        net.calc_G(np.ones(3))
    with pytest.raises(ValueError, match=r"W must have shape \(13,\)"):
        net.W = np.ones(3)
    with pytest.raises(OverflowError, match="layer 2 is not finite"):
        net.forward(X, np.full(13, 1e30))
    assert net.error(np.full(13, 1e30)) == np.inf


QUIET = {"print_period": None, "target_err": 0}


def test_xor_with_no_error_to_stop_at(use_gpu):
    net = hf.FFNet([2, 5, 1], rng=0, use_gpu=use_gpu)
    optimizer, errors = HessianFree(), []
    data = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    updates = 50 if use_gpu else 500  # the emulator is slow
    while len(errors) < updates:  # a stall ends a run, and the next goes on
        errors += net.run_epochs(*data, optimizer, updates - len(errors), **QUIET).train_error
    assert np.isfinite(net.W).all() and np.isfinite(optimizer.damping)
    assert np.all(np.diff(errors) <= 0) and errors[-1] < 1e-6


@pytest.mark.parametrize("preconditioner", [None, "diagonal", "kronecker", "exact"])
def test_a_net_trains_beside_a_layer_that_reaches_no_loss(preconditioner, use_gpu):
    net = hf.FFNet([2, 3, 4, 1], "tanh", conns={0: [1], 1: [2, 3]}, rng=0, use_gpu=use_gpu)
    x = np.random.default_rng(0).uniform(-1, 1, (12, 2))
    y, start = x[:, :1] / 2, net.W.copy()
    net.run_epochs(x, y, HessianFree(5, preconditioner=preconditioner), 10, **QUIET)
    first, _, stop = net.offsets[1, 2]
    np.testing.assert_array_equal(net.W[first:stop], start[first:stop])
    assert net.error(None, x, y) < net.error(start, x, y) / 5


def test_a_run_that_cannot_progress_stalls(use_gpu):
    net = hf.FFNet([1, 1], "linear", rng=0, use_gpu=use_gpu)
    history = net.run_epochs([0, 0], [0, 1], max_epochs=10**6, **QUIET)
    assert history.stop_reason == "stalled" and net.predict([0]) == pytest.approx(0.5, abs=1e-3)
