"""Formulas as a user meets them: what they may say, and training, saving and checking with them."""

import pickle
import sys

import numpy as np
import pytest
import sympy
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import formulas, nn
from hessianfree.backend import NumpyBackend
from hessianfree.cuda.backend import GpuBackend
from hessianfree.nonlinearities.base import formula_of
from tests.cases import formula_loss, mish

X = np.linspace(-2, 2, 24)[:, None]
IN_PYTORCH = {
    "x * tanh(softplus(x))": functional.mish,
    "x * logistic(x)": functional.silu,
    "x * (1 + erf(x / sqrt(2))) / 2": functional.gelu,
    "where(x > 0, x, exp(x) - 1)": functional.elu,
    "where(x <= 0, 0.01 * x, +x)": functional.leaky_relu,
    "where(abs(x) >= 0.5, x, 0)": functional.hardshrink,
    "Min(maximum(0, x), 6)": functional.relu6,
    "max(x, 0) + ln(1 + E**-Abs(x))": lambda x: (1 + x.exp()).log(),
    " x**-2 + 007 *\n 2**x": lambda x: x**-2 + 7 * 2**x,
    "(1 + x*x)**sin(x) - arctan(x)": lambda x: (1 + x * x) ** x.sin() - x.atan(),
    "x": lambda x: x + 0,
}


def small_net(**options):
    layers = [nn.Input(1), nn.Dense(6, mish(hf)), nn.Dense(1)]
    return hf.FFNet(layers, loss_type=formula_loss(hf.loss_funcs), rng=0, **options)


@pytest.mark.parametrize("text", IN_PYTORCH)
def test_against_pytorch(text):
    x = torch.linspace(-7.1, 7.3, 40000, dtype=torch.float64).reshape(200, 200).T
    value, slope = IN_PYTORCH[text](x), torch.func.grad(lambda x: IN_PYTORCH[text](x).sum())(x)
    f = hf.nl.Formula(text)
    np.testing.assert_allclose(f.activation(x.numpy()), value, 1e-10, 1e-12)
    np.testing.assert_allclose(f.d_activation(x.numpy(), None), slope, 1e-10, 1e-12)
    assert f.activation(x.numpy().astype(np.float32)).dtype == np.float32


def test_kinks_that_cancel_leave_the_right_slope():
    f = hf.nl.Formula("max(0, x) + log(1 + exp(-abs(x)))")
    assert f.d_activation(np.zeros(1), None) == 0.5


def test_an_expression_of_sympy_is_text():
    assert hf.nl.Formula(sympy.tanh(sympy.Symbol("x")) / 2).expression == "tanh(x)/2"


def test_negative_curvature_is_clipped_and_nan_targets_are_ignored():
    loss, y = hf.loss_funcs.Formula("log(1 + (y - t)**2)"), [np.array([[0.0, 3.0, 1.0]])]
    targets = np.array([[0, 0, np.nan]])
    assert loss.batch_loss(y, targets) == pytest.approx(np.log(10))
    np.testing.assert_allclose(loss.d_loss(y, targets)[0], [[0, 0.6, 0]])
    np.testing.assert_allclose(loss.d2_loss(y, targets)[0], [[2, 0, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a whole expression"),
        ("2x", "write products with"),
        ("tanh(x", "brackets"),
        ("x^2", r"'\^' is not allowed"),
        ("x²", "'²' is not allowed"),
        ("y + 1", "the name 'y' is unknown"),
        ("open('made', 'w')", "the name 'open' is unknown"),
        ("x.real", r"'\.' is not allowed"),
        ("x; x", "';' is not allowed"),
        ("x if x else x", "the name 'if' is unknown"),
        ("x(2)", "is not a number"),
        ("x + tanh", "'tanh' is not a number"),
        ("x, x", "is not a number"),
        ("tanh(*x)", "is not a number"),
        ("tanh(x, **x)", "is not a number"),
        ("max(x)", "max takes 2"),
        ("x * (x > 0)", "belongs in where"),
        ("where(0 < x < 1, x, 0)", "one comparison"),
        ("3", "does not depend on x"),
        ("x / 0", "divides by zero"),
        ("x * 9**9**9", "comes to inf"),
        ("x * 1e999", "comes to inf"),
        ("x + sqrt(-1)", "comes to nan"),
        ("(2 * x)**9**9", "an exponent must lie within"),
        pytest.param("x" + " " * 2000, "longer than", id="long"),
        pytest.param("x+" * 200 + "x", "more than 300", id="many"),
        pytest.param("-" * 200 + "x", "nested", id="deep"),
        pytest.param("(" * 250, "brackets", id="brackets"),
    ],
)
def test_bad_formulas_are_refused(text, message):
    with pytest.raises(ValueError, match=f"cannot use the formula .*{message}"):
        hf.nl.Formula(text)


def test_the_size_of_the_derivatives_is_limited():
    with pytest.raises(ValueError, match="over 500 operations"):
        hf.loss_funcs.Formula("atanh(tan(" * 25 + "y" + "))" * 25)


def test_a_formula_must_be_text():
    with pytest.raises(TypeError, match="expression must be text"):
        hf.nl.Formula(np.tanh)


def test_without_sympy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy", None)
    formulas.translate.cache_clear()
    with pytest.raises(ImportError, match='the extra "formula"'):
        hf.nl.Formula("tanh(x)")


@pytest.mark.parametrize("text", IN_PYTORCH)
def test_the_checker_accepts_nonlinearities(text):
    assert hf.check_derivatives(hf.nl.Formula(text))


@pytest.mark.parametrize(
    "text",
    [
        "log(cosh(y - t))",
        "log(1 + (y - t)**2)",
        "1 - exp(-(y - t)**2)",
        "-(y - t)**2",
        "abs(y - t)",
        "where(abs(y - t) < 1, (y - t)**2 / 2, abs(y - t) - 1 / 2)",
        "exp(y) - t * y",
        "-t * log(y)",
    ],
)
def test_the_checker_accepts_losses(text):
    assert hf.check_derivatives(hf.loss_funcs.Formula(text))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_kernel_equals_numpy_where_rows_mix_large_and_small(dtype, gpu):
    x = np.random.default_rng(0).standard_normal((9, 37)) * np.geomspace(0.1, 1e30, 37)
    x[0, 0], results = np.nan, []
    for backend in (NumpyBackend(dtype), GpuBackend(dtype)):
        out, slope = backend.matrix(*x.shape), backend.matrix(*x.shape)
        backend.upload(x, out)
        backend.activate(formula_of(mish(hf)), out, None, out, slope)
        results.append([backend.download(out), backend.download(slope)])
    np.testing.assert_allclose(*results, *[50 * np.finfo(dtype).eps] * 2)


@pytest.mark.parametrize("kind", [hf.FFNet, hf.RNNet])
def test_on_the_gpu_it_takes_the_launches_and_transfers_of_a_built_in(kind, machine):
    x, counts = X if kind is hf.FFNet else X.reshape(4, 6, 1), []
    own = mish(hf), formula_loss(hf.loss_funcs)
    for units, loss in [("tanh", hf.loss_funcs.SquaredError()), own]:
        hidden = nn.Dense(6, units) if kind is hf.FFNet else nn.Recurrent(6, units)
        net = kind([nn.Input(1), hidden, nn.Dense(1)], loss_type=loss, use_gpu=True, rng=0)
        before = machine.counts.copy()
        for _ in range(3):  # directly, while being recorded, and replayed
            net.cache_minibatch(x, x)
            net.calc_G(net.calc_grad())
        counts.append({key: count - before.get(key, 0) for key, count in machine.counts.items()})
        del counts[-1]["allocations"]  # the first net fills the pool
    assert counts[0]["launches"] > 0 and counts[0] == counts[1]


def test_it_trains_and_is_saved_and_pickled(use_gpu):
    net = small_net(use_gpu=use_gpu)
    net.run_epochs(X, X**2, max_epochs=15, print_period=None)
    assert net.error(None, X, X**2) < 1e-3
    net.save("net.npz")
    for twin in (hf.load("net.npz"), pickle.loads(pickle.dumps(net))):
        assert type(twin.loss) is hf.loss_funcs.Formula and type(twin.layers[1]) is hf.nl.Formula
        assert twin.error(None, X, X) == pytest.approx(net.error(None, X, X), rel=1e-5)


def test_a_run_resumes_exactly():
    whole = small_net()
    whole.run_epochs(X, X**2, max_epochs=6, print_period=None)
    small_net().run_epochs(X, X**2, max_epochs=3, print_period=None, checkpoint="run.npz")
    resumed = small_net()
    resumed.run_epochs(X, X**2, max_epochs=6, print_period=None, checkpoint="run.npz")
    np.testing.assert_array_equal(resumed.W, whole.W)
    resumed.init_loss(hf.loss_funcs.Formula("(y - t)**4"))
    with pytest.raises(ValueError, match="cosh"):
        resumed.run_epochs(X, X**2, max_epochs=7, print_period=None, checkpoint="run.npz")


def test_a_formula_in_a_file_is_checked(monkeypatch):
    net = small_net()
    with monkeypatch.context() as patch:
        patch.setattr(net.loss, "expression", "open('made', 'w')")
        net.save("net.npz")
    with pytest.raises(ValueError, match="the name 'open' is unknown"):
        hf.load("net.npz")


def test_a_changed_expression_takes_effect():
    net = small_net()
    net.error(None, X, X)
    net.layers[1].expression, net.loss.expression = "tanh(x)", "(y - t)**2 / 2"
    twin = hf.FFNet([1, 6, 1], ["linear", "tanh", "linear"], load_weights=net.W)
    assert net.error(None, X, X) == pytest.approx(twin.error(None, X, X))


def test_the_demo_resists_outliers_and_draws(tmp_path):
    squared, robust = hf.demos.formula(plots="fit.png").values()
    assert robust < squared / 3
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
