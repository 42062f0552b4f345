"""The tensor operations and the batch runner, against NumPy."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit

import hessianfree as hf
from hessianfree.cuda.driver import libraries
from hessianfree.cuda.driver.device import current_device
from hessianfree.gpu import ops
from tests.strided import LAYOUTS, Twin, assert_same, random

ARITHMETIC = ["add", "subtract", "multiply", "divide"]
ACTIVATIONS = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: (x > 0).astype(x.dtype)),
    "sigmoid": (expit, lambda x: expit(x) * expit(-x)),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(np.clip(x, -40, 40)) ** 2),
}


@pytest.fixture
def make(gpu):
    rng = np.random.default_rng(0)
    return lambda shape, dtype="f4", layout="contiguous": Twin.random(rng, shape, dtype, layout)


def on_host(value):
    return value.host if isinstance(value, Twin) else value


def check(name, *arguments, scale=1, **options):
    expected = getattr(np, name)(*map(on_host, arguments), **options)
    assert_same(getattr(ops, name)(*arguments, **options), expected, scale)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(make, name):
    x = make((5, 12))
    for other in [make((5, 12), layout="transposed"), make((12,)), make((3, 5, 1)), 3, 0.1]:
        check(name, x, other)
    check(name, make((0, 12)), make((12,)))


def test_types_promote_as_in_numpy(make):
    check("subtract", 2, make((9,), "u1"))
    check("add", make((9,), "?"), make((9,), "?"))
    check("add", make((9,), "i4"), make((9,)))
    check("multiply", make((9,)), np.float64(0.1))
    check("multiply", make((9,), "f2"), 1j)
    check("divide", make((9,), "i1"), 1000)
    check("log", Twin(np.arange(1, 20, dtype="i1")))


@pytest.mark.skipif(np.dtype(np.longdouble) == np.float64, reason="there is no longer float")
def test_a_number_that_kernels_do_not_take(make):
    with pytest.raises(TypeError, match="x2 has dtype float"):
        ops.add(make((2,)), np.longdouble(1))


def test_out_may_be_larger_wider_or_an_input(make, gpu):
    x, out = make((4,)), make((3, 4), "f8", "stepped")
    assert ops.divide(x, 3, out) is out
    assert_same(out, np.divide(x.host, 3, out=np.empty((3, 4))))
    x = gpu.to_gpu(host := make((3000,)).host)
    ops.add(x[:-1], x[1:], out=x[1:])
    assert_same(x[1:], host[:-1] + host[1:])


def test_logarithms(make):
    x = Twin(abs(make((3, 7)).host))
    check("log", x)
    assert_same(ops.log(x, base=10), np.log10(x.host))
    assert_same(ops.logn(2, x), np.log2(x.host))
    assert_same(ops.log(Twin(np.float32([0, -1]))), np.float32([-np.inf, np.nan]))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(make, name):
    function, slope = ACTIVATIONS[name]
    x, grad = Twin(np.float32([-1e4, -30, -1.5, 0, 0.25, 12, 30, 1e4, np.nan])), make((9,))
    assert_same(getattr(ops, name)(x), function(x.host), 1e-20)
    slopes = np.where(np.isnan(x.host), x.host, slope(x.host))
    assert_same(getattr(ops, f"{name}_backward")(x, grad), slopes * grad.host, 1e-20)
    if name != "tanh":
        assert_same(getattr(ops, f"{name}_derivative")(x), slopes, 1e-20)


def test_activations_blend_into_out(make):
    x, out, unset = make((9,)), make((9,)), Twin(np.full(9, np.nan, "f4"))
    assert_same(ops.sigmoid(x, out, alpha=2, beta=-3), 2 * expit(x.host) - 3 * out.host, 3)
    assert_same(ops.sigmoid(x, unset, alpha=2), 2 * expit(x.host))
    wide = make((9,), "f8")
    assert_same(ops.relu(x, wide, beta=1), np.maximum(x.host, 0) + wide.host)


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_sums_and_products(make, name):
    for shape, axis, keepdims in product([(3, 8), (0, 2)], [None, 0, -1, (0, 1)], [False, True]):
        check(name, make(shape), axis=axis, keepdims=keepdims, scale=5)
    check(name, make((3, 8), "i1"), axis=1)
    check(name, make((3, 8)), dtype="f8")


def test_sums_do_not_overflow_or_stall(make):
    check("sum", Twin(np.ones(3000, "f2")))
    x, out = Twin(np.full((3, 50), 100, "i1")), make((3,), "i8")
    assert_same(ops.sum(x, 1, out=out), x.host.sum(1))


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2"])
def test_sums_of_narrow_integers_are_exact(gpu, dtype):
    low, high = (0, 1) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.random.default_rng(0).integers(low, high, (3, 40_003), dtype, endpoint=True)
    values[0], values[1] = low, high
    for x in Twin(values), Twin(values[:, :4096].copy()):
        for axis in None, 0, 1:
            check("sum", x, axis=axis)
    check("sum", x, dtype="i1")
    check("sum", x, dtype="?")


def test_transpose(make):
    for shape, axes in [((37, 50), None), ((3, 20, 9), (0, -1, 1)), ((4,), None), ((0, 3), None)]:
        check("transpose", make(shape), axes=axes)
    check("transpose", make((2, 3, 4)), axes=np.argsort([2, 0, 1]))
    x = make((20, 20))
    assert_same(ops.transpose(x, out=x), x.host.T)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 3), (3, 7)),
        ((5, 1), (1, 7)),
        ((3,), (3, 7)),
        ((2, 5, 3), (3,)),
        ((30,), (30,)),
        ((4, 5, 3), (3, 2)),
        ((5, 3), (4, 3, 2)),
        ((2, 1, 5, 3), (4, 3, 2)),
        ((5, 0), (0, 2)),
        ((0, 5, 3), (3, 2)),
    ],
)
def test_matmul(make, left, right):
    for first, second in product(LAYOUTS, repeat=2):
        check("matmul", make(left, layout=first), make(right, layout=second), scale=5)


def test_matmul_of_other_types_and_into_out(make, monkeypatch):
    for first, second in [("f8", "f4"), ("f2", "f2"), ("c8", "c8"), ("c16", "c16"), ("i4", "i4")]:
        check("matmul", make((2, 5, 3), first), make((3, 4), second), scale=3)
    x, y, out = make((6, 6)), make((6, 6)), make((6, 6), layout="transposed")
    for target in (out, x):
        assert ops.matmul(x, y, target) is target
        assert_same(target, x.host @ y.host, 3)
    monkeypatch.setitem(vars(current_device()), "cublas", None)
    check("matmul", y, y, scale=3)


def test_dense_layer(make):
    x, weights, bias, grad = arrays = [make(shape) for shape in [(5, 3), (3, 7), (7,), (5, 7)]]
    X, W, b, G = map(on_host, arrays)
    assert_same(ops.dense(x, weights), X @ W, 3)
    assert_same(ops.dense(x, weights, bias), X @ W + b, 3)
    assert_same(ops.dense(x, weights, bias, "relu"), np.maximum(X @ W + b, 0), 3)
    assert_same(ops.dense(x, weights, None, "sigmoid", make((5, 7))), expit(X @ W))
    assert_same(ops.dense_grad_input(weights, grad), G @ W.T, 3)
    assert_same(ops.dense_grad_weights(x, grad), X.T @ G, 3)
    assert_same(ops.dense_grad_weights(Twin(X[0]), bias), np.outer(X[0], b))
    assert_same(ops.dense_grad_bias(grad), G.sum(0), 3)
    assert_same(ops.step_weights(weights, x, grad, 0.3, out=weights), W - 0.3 * X.T @ G / 5)
    assert_same(ops.step_bias(bias, grad, 0.3), b - 0.3 * G.mean(0))


def test_operations_on_a_stream(make):
    stream, x = libraries.cuda().driver.Stream(1), make((40, 30))
    gram = ops.matmul(ops.transpose(x, stream=stream), x, stream=stream)
    total = ops.sum(ops.relu(gram, stream=stream), stream=stream)
    stream.synchronize()
    assert_same(total, np.maximum(x.host.T @ x.host, 0).sum())
    hf.gpu.free_memory()


def test_bad_arguments(make):
    x, row, flags = make((2, 3)), make((2,)), make((2,), "?")
    for error, problem, call in [
        (ValueError, r"x1 \(2, 3\), x2 \(2,\)", lambda: ops.add(x, row)),
        (ValueError, r"out must have shape \(2, 3\)", lambda: ops.add(x, 1, row)),
        (TypeError, "out has dtype bool", lambda: ops.add(row, 1, flags)),
        (TypeError, "x2 must be an array on the GPU", lambda: ops.add(x, [1, 2, 3])),
        (TypeError, "x must be an array on the GPU", lambda: ops.log(2.0)),
        (TypeError, "boolean subtract", lambda: ops.subtract(flags, flags)),
        (OverflowError, "x2 = 300", lambda: ops.add(make((2,), "i1"), 300)),
        (TypeError, "real numbers", lambda: ops.relu(make((2,), "c8"))),
        (TypeError, "real numbers", lambda: ops.relu(row, make((2,), "c8"), beta=1)),
        (ValueError, "x2's address", lambda: ops.matmul(row, Twin(x.host, strides=(14, 4)))),
        (ValueError, "beta needs an out", lambda: ops.relu(x, beta=1)),
        (ValueError, "axis 2 is out of bounds", lambda: ops.sum(x, 2)),
        (ValueError, "axes must name each", lambda: ops.transpose(x, [0])),
        (ValueError, r"x1 of shape \(2, 3\) cannot", lambda: ops.matmul(x, x)),
        (ValueError, r"weights of shape \(2, 3\)", lambda: ops.dense(x, x)),
        (ValueError, r"bias \(2,\)", lambda: ops.dense(row, x, row)),
        (ValueError, "activation must", lambda: ops.dense(row, x, None, "gelu")),
        (ValueError, r"bias must have shape \(3,\)", lambda: ops.step_bias(row, x, 0.1)),
    ]:
        with pytest.raises(error, match=problem):
            call()


def filled(count, *shapes, limit=2000):
    """A runner, and its samples. None stands for a number."""
    rng, runner = np.random.default_rng(0), hf.gpu.BatchRunner(memory_limit=limit)
    samples = [
        [rng.uniform(2, 3) if shape is None else random(rng, shape, "f4") for shape in shapes]
        for _ in range(count)
    ]
    for sample in samples:
        runner.append(*sample)
    return runner, samples


@pytest.mark.parametrize(
    ("name", "shapes", "options", "oracle"),
    [
        ("add", [(3, 4), (3, 4)], {}, np.add),
        ("subtract", [(4,), (3, 1)], {}, np.subtract),
        ("divide", [(3, 4), None], {}, np.divide),
        ("multiply", [(0, 4), (4,)], {}, np.multiply),
        ("relu", [(5,)], {}, ACTIVATIONS["relu"][0]),
        ("sum", [(3, 4)], {"axis": 0}, np.sum),
        ("prod", [(3, 2)], {}, np.prod),
        ("transpose", [(3, 10)], {}, np.transpose),
        ("matmul", [(2, 3), (3, 4)], {}, np.matmul),
        ("matmul", [(2, 2, 3), (3, 4)], {}, np.matmul),
        ("matmul", [(3,), (3, 4)], {}, np.matmul),
        ("dense", [(2, 3), (3, 4), (4,)], {}, lambda x, w, b: x @ w + b),
        ("dense_grad_input", [(3, 4), (2, 4)], {}, lambda w, g: g @ w.T),
        ("dense_grad_weights", [(2, 3), (2, 4)], {}, lambda x, g: x.T @ g),
    ],
)
@pytest.mark.parametrize("limit", [500, 2000, 2**20])
def test_the_runner_gives_a_result_per_sample(gpu, name, shapes, options, oracle, limit):
    runner, samples = filled(23, *shapes, limit=limit)
    expected = np.stack([oracle(*sample, **options) for sample in samples])
    assert_same(getattr(runner, name)(**options), expected, 3)


def test_the_runner_averages_steps(gpu):
    runner, samples = filled(23, (3, 4), (2, 3), (2, 4), None)
    steps = np.stack([w - rate * x.T @ g / 2 for w, x, g, rate in samples])
    assert_same(runner.step_weights(), steps.mean(0), 3)
    assert_same(runner.run(ops.step_weights), steps, 3)
    runner, samples = filled(23, (4,), (2, 4))
    assert_same(runner.step_bias(0.5), np.mean([b - 0.5 * g.mean(0) for b, g in samples], 0))


def test_the_runner_takes_shared_arrays_kernels_and_functions(make):
    (runner, samples), weights = filled(23, (2, 3)), make((3, 4))
    X = np.stack([x for (x,) in samples])
    assert_same(runner.dense(weights, activation="sigmoid"), expit(X @ weights.host))
    indexed = hf.gpu.ElementwiseKernel("T x", "int64 z", "z = x > 0 ? i : -_ind.size()")
    assert_same(runner.run(indexed), np.where(X > 0, np.arange(6).reshape(2, 3), -6))
    same, total = runner.run(lambda x: (x, ops.sum(ops.relu(x))))
    assert_same(same, X)
    assert_same(total, np.maximum(X, 0).sum((1, 2)))


def test_samples_are_copied_replaced_and_cleared(gpu):
    runner, reused = hf.gpu.BatchRunner(), np.zeros(9000, "f4")
    for value in range(5):
        reused[:] = value
        runner.append(reused, value)
    runner[-1] = ([1] * 9000, np.float64(0.5))
    assert len(runner) == 5
    assert_same(runner.add()[:, -1], np.float32([0, 2, 4, 6, 1.5]))
    runner.replace(np.float32([[1, 2], [3, 4]]))
    assert_same(runner.multiply(2), np.float32([[2, 4], [6, 8]]))
    runner.clear()
    assert len(runner) == len(runner.relu()) == 0


@pytest.mark.parametrize("limit", [208, 1000, 6000])
def test_the_runner_keeps_to_its_limit(machine, monkeypatch, limit):
    runner, _ = filled(100, (4, 4), (4, 4), limit=limit)
    runner.add()
    sizes, allocate, launches = [], machine.allocate, machine.counts["launches"]
    monkeypatch.setattr(machine, "allocate", lambda size: sizes.append(size) or allocate(size))
    before = machine.bytes_in_use()
    runner.add()
    assert 0 < sum(sizes) <= limit and machine.bytes_in_use() == before
    assert machine.counts["launches"] - launches == {208: 100, 1000: 50, 6000: 7}[limit]


def test_lists_adapt_to_the_first_sample_if_they_fit(gpu):
    runner = hf.gpu.BatchRunner()
    runner.append(np.uint8([1, 2]), 1)
    runner.append([3, 4], 2)
    assert_same(runner.add(), np.uint8([[2, 3], [5, 6]]))
    with pytest.raises(TypeError, match="value 0 of sample 2 has dtype float64"):
        runner.append([0.5, 4], 2)
    with pytest.raises(OverflowError, match=r"value 0 of sample 2.*300"):
        runner.append([300, 4], 2)
    runner.append([5, 6], 400)
    with pytest.raises(OverflowError, match=r"value 1 of a sample.*400"):
        runner.add()


def test_samples_cannot_share_an_out(make):
    runner, _ = filled(3, (2, 2), (2, 2))
    for operation in (runner.add, runner.matmul):
        with pytest.raises(ValueError, match=r"out is written.*shared by samples"):
            operation(make((2, 2)))


def test_bad_samples(make):
    runner, samples = filled(2, (3, 4), None, limit=100)
    x = samples[0][0]
    for error, problem, call in [
        (ValueError, r"value 0 of sample 2 has shape \(4, 3\)", lambda: runner.append(x.T, 1)),
        (ValueError, r"value 1 of sample 2 has shape", lambda: runner.append(x, x)),
        (ValueError, "sample 2 has 1 values", lambda: runner.append(x)),
        (TypeError, "sample 2 has dtype float64", lambda: runner.append(x.astype(float), 1)),
        (TypeError, "must hold numbers", lambda: runner.append(x, "one")),
        (TypeError, "is on the GPU", lambda: runner.append(make((3, 4)), 1)),
        (IndexError, "no sample 2", lambda: runner.__setitem__(2, (x, 1))),
        (ValueError, "needs 112 bytes.*memory_limit=100", runner.add),
        (TypeError, "takes no out=", lambda: runner.add(out=x)),
        (AttributeError, "sqrt", lambda: runner.sqrt),
        (ValueError, "memory_limit must be", lambda: hf.gpu.BatchRunner(0)),
        (ValueError, "no samples", hf.gpu.BatchRunner().step_bias),
    ]:
        with pytest.raises(error, match=problem):
            call()
    runner.memory_limit = 112
    assert_same(runner.add(), np.stack([x + number for x, number in samples]))
