"""Formulas and their derivatives against mpmath, from tiny arguments to the largest there are."""

import functools

import mpmath
import numpy as np
import pytest
import sympy
from sympy.codegen.cfunctions import log1p

import hessianfree as hf
from hessianfree.backend import NumpyBackend
from hessianfree.cuda.backend import GpuBackend

# Between them, these use every operation both in the net's type and in wide numbers.
ON_BOTH_DEVICES = [
    "y * tanh(log(1 + exp(y))) / 2 + log(cosh(y - t)) / 4",
    "sqrt(1 + y**2) / 2 + asinh(sinh(y)) / 4 + exp(y) / (1 + exp(y))**2",
    "log(erf(atan(sin(tanh(exp(-y))))) * cos(1 / (2 + exp(y))))",
    "log(1 + abs(exp(y) - 1)**2.5) / 4",
]
ON_THE_CPU = [
    "log(1 + exp(y))",
    "log(cosh(y - t))",
    "1 / (1 + exp(-y))",
    "exp(y) / (1 + exp(y))",
    "exp(y) / (1 + exp(y))**2",
    "(exp(y) - exp(-y)) / (exp(y) + exp(-y))",
    "(exp(2 * y) - 1) / (exp(2 * y) + 1)",
    "sinh(y) / cosh(y)",
    "1 / cosh(y)**2",
    "sqrt(1 + y**2)",
    "y / sqrt(1 + y**2)",
    "y**3 / (1 + y**2)",
    "(1 + y**8)**(1 / 8)",
    "log(1 + (y - t)**2)",
    "(y - t)**2 / (1 + (y - t)**2)",
    "y * exp(y) / (1 + exp(y))",
    "y * exp(1.702 * y) / (3 + 7 * exp(1.702 * y))",
    "y * sigmoid(1.702 * y)",
    "y * (1 + erf(y / sqrt(2))) / 2",
    "y / 2 * (1 + tanh(sqrt(2 / pi) * (y + 0.044715 * y**3)))",
    "log(exp(y) + exp(t) + exp(-y / 2))",
    "log(1 + exp(10 * y)) / 10",
    "log(1 + 2**y)",
    "log(log(1 + e**y))",
    "y**2 * exp(-y**2)",
    "-t * log(sigmoid(y)) - (1 - t) * log(1 - sigmoid(y))",
    "1e-50 * sqrt(1e100 + y**2)",
    "atanh(tanh(y) / 2) + tan(atan(y) / 2)",
]
# The same functions in forms that are smooth, and that 700 digits are enough for.
FOR_MPMATH = {
    "log(1 + abs(exp(y) - 1)**2.5) / 4": "log(1 + (exp(2 * y) - 2 * exp(y) + 1)**1.25) / 4",
    "log(log(1 + e**y))": "log(log1p(e**y))",
    "-t * log(sigmoid(y)) - (1 - t) * log(1 - sigmoid(y))": "log(1 + exp(y)) - t * y",
}
TARGET = 0.25
SIZES = [1e-30, 1e-4, 0.3, 1.5, 9, 17, 30, 45, 87, 89, 100, 200, 400, 709, 720, 1e4, 1e10, 1e20]


def arguments(dtype):
    sizes = [*SIZES, 1e30, 3e38, *([1e100, 1e160, 1.7e308] if dtype == np.float64 else [])]
    return np.array([*sizes, *np.negative(sizes)], dtype)


@functools.cache
def exact_functions(text):
    """SymPy's derivatives of the whole expression, which mpmath evaluates without overflow."""
    y = sympy.Symbol("y", real=True)
    names = {"y": y, "t": sympy.Rational(TARGET), "e": sympy.E}
    names |= {"sigmoid": lambda a: 1 / (1 + sympy.exp(-a)), "log1p": log1p}
    whole = sympy.sympify(FOR_MPMATH.get(text, text), names, rational=True)
    slope = whole.diff(y)
    limits = {  # mpmath takes for ever over these, far out
        "tanh": lambda a: mpmath.tanh(a) if abs(a) < 1e4 else mpmath.sign(a),
        "erf": lambda a: mpmath.erf(a) if abs(a) < 100 else mpmath.sign(a),
    }
    return sympy.lambdify(y, [whole, slope, slope.diff(y)], [limits, "mpmath"], cse=True)


def exact(text, points):
    with mpmath.workdps(700):
        orders = np.array([[*map(float, exact_functions(text)(mpmath.mpf(y)))] for y in points]).T
    return orders[0], orders[1], np.maximum(orders[2], 0)


def computed(backend, text, points):
    penalty, count = hf.loss_funcs.Formula(text)._penalty, len(points)
    y, totals = backend.matrix(count, 1), backend.vector(count, np.float64)
    slope, curvature = backend.matrix(count, 1), backend.matrix(count, 1)
    backend.upload(points[:, None], y)
    for row in range(count):
        backend.add_penalty(penalty, y[row : row + 1], TARGET, 1, totals[row : row + 1])
    backend.add_penalty_gradient(penalty, y, TARGET, 1, slope)
    backend.add_penalty_curvature(penalty, y, TARGET, 1, curvature)
    return [backend.download(array).ravel() for array in (totals, slope, curvature)]


def compare(backend, text):
    points = arguments(backend.dtype)
    tolerance = 200 * np.finfo(backend.dtype).eps
    pairs = zip(computed(backend, text, points), exact(text, points.tolist()), strict=True)
    for order, (found, expected) in enumerate(pairs):
        assert np.isfinite(expected).all()
        errors = abs(found - expected) / (1 + abs(expected))
        assert errors.max() < tolerance, f"derivative {order} at {points[~(errors < tolerance)]}"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("text", ON_BOTH_DEVICES + ON_THE_CPU)
def test_numpy_against_mpmath(text, dtype):
    compare(NumpyBackend(dtype), text)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("text", ON_BOTH_DEVICES)
def test_cuda_against_mpmath(text, dtype, gpu):
    compare(GpuBackend(dtype), text)


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("log(1 + exp(y))", -30),
        ("log(1 - y)", 1e-10),
        ("log(cosh(y))", 1e-6),
        ("exp(y) - 1", 1e-10),
        ("1 - exp(y)", 1e-10),
        ("1 - sigmoid(y)", 30),
        ("exp(y) / (1 + exp(y))**2", 60),
    ],
)
def test_small_values_keep_their_digits(text, y):
    found = computed(NumpyBackend(np.float32), text, np.float32([y]))
    np.testing.assert_allclose(found[0], exact(text, [y])[0], rtol=1e-6)


def test_an_exponential_survives_beside_a_far_larger_one():
    x = np.array([-50.0, 50.0])
    slope = hf.nl.Formula("log(1 + exp(cosh(x)))").d_activation(x, None)
    np.testing.assert_allclose(slope, np.sinh(x), 1e-13)


def test_what_is_truly_infinite_or_undefined_stays_so():
    f = hf.nl.Formula("exp(x) + log(x) + 1 / max(1, x)")
    found = f.activation(np.float32([100, 0, -1, np.nan, 1]))
    np.testing.assert_allclose(found, [np.inf, -np.inf, np.nan, np.nan, np.e + 1], 1e-6)


def test_zero_times_infinity_is_zero():
    x = np.array([-1.0, 4.0])
    np.testing.assert_array_equal(hf.nl.Formula("sqrt(max(x, 0))").d_activation(x, None), [0, 0.25])
    assert hf.loss_funcs.Formula("-t * log(y)").batch_loss([np.eye(2)], np.eye(2)) == 0
