"""Each GPU primitive against the NumPy backend, at sizes that leave packs and tiles unfinished."""

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.backend import CGState, CGStop, CGVectors, NumpyBackend, Precision
from hessianfree.cuda.backend import GpuBackend
from hessianfree.loss_funcs import penalties
from hessianfree.nonlinearities.base import formula_of

pytestmark = pytest.mark.usefixtures("thread_order")
every_shape = pytest.mark.parametrize(
    "shape", [(1, 1), (3, 7), (70, 33), (9, 301), (600, 2)], ids=str
)
PENALTIES = [value for value in vars(penalties).values() if isinstance(value, hf.backend.Penalty)]


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def agree(dtype):
    """Runs `call(backend, *arrays)` on both backends, and compares all the arrays afterwards."""

    def put(backend, values):
        if values.ndim == 2:
            array = backend.matrix(*values.shape)
        else:
            array = backend.vector(len(values), values.dtype if values.dtype != float else None)
        backend.upload(values, array)
        return array

    def compare(call, *arrays, ignore=()):
        results = []
        for backend in (NumpyBackend(dtype), GpuBackend(dtype)):
            placed = [put(backend, values) for values in arrays]
            total = backend.vector(1, np.float64)
            backend.upload(np.ones(1), total)
            call(backend, *placed, *[total][: call.__code__.co_argcount - 1 - len(placed)])
            kept = [array for index, array in enumerate(placed) if index not in ignore]
            results.append([backend.download(array) for array in (*kept, total)])
        tolerance = 5e-5 if dtype == np.float32 else 1e-12
        for expected, found in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance)

    return compare


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def probabilities(shape, missing=False):
    values = np.random.default_rng(1 + missing).uniform(0.05, 0.95, shape)
    if missing:
        values[::3, ::2] = np.nan
    return values


@every_shape
def test_moving_values(agree, shape):
    agree(lambda b, out: b.fill(out, 2.5), *normal(shape))
    agree(lambda b, x, out: b.copy(x, out), *normal(shape, shape))
    agree(lambda b, x, out: b.copy(x.T, out), *normal(shape, shape[::-1]))
    agree(lambda b, x, out: b.copy(x[1:], out[:-1]), *normal(shape, shape))


@pytest.mark.parametrize("steps", [1, 3])
def test_take_rows(agree, steps):
    source, out = normal((6, steps * 5), (steps * 4, 5))
    agree(lambda b, x, rows, out: b.take_rows(x, rows, out), source, np.array([5, 0, 0, 2]), out)


@pytest.mark.parametrize("size", [1, 7, 1030])
def test_arithmetic_with_numbers_on_the_device(agree, size):
    x, y = normal(size, size)
    agree(lambda b, x, y: b.combine_by(b.to_device(np.array([0.5, -2])), x, y, y), x, y)
    agree(lambda b, x, y: b.approach(b.to_device(np.array([0.3])), x, y), x, y)
    agree(lambda b, x, y: b.approach(b.to_device(np.zeros(1)), x, y), x * np.inf, y)


@every_shape
def test_arithmetic(agree, shape):
    x, y, out, row = normal(shape, shape, shape, shape[1])
    agree(lambda b, x, y: b.combine(0.5, x, -2, y, y), x, y)
    agree(lambda b, x, y, out: b.multiply(x, y, out, increment=True), x, y, out)
    agree(lambda b, x, y: b.multiply(x, y, x), x, y)
    agree(lambda b, x, row: b.iadd(x, row), x, row)
    agree(lambda b, x, row, y: b.shift_multiply(x, row, y, x), x, row, y)
    agree(lambda b, x, row: b.sum_cols(x, row), x, row)
    agree(lambda b, x, y, total: b.dot(x, y, total), x.ravel(), y.ravel())


@every_shape
@pytest.mark.parametrize(
    "nonlinearity",
    [
        hf.nl.Linear(),
        hf.nl.Tanh(),
        hf.nl.Logistic(),
        hf.nl.ReLU(1),
        hf.nl.Gaussian(),
        hf.nl.SoftLIF(0.1),
    ],
    ids=repr,
)
def test_nonlinearities(agree, shape, nonlinearity):
    x, bias, out, slope = normal(shape, shape[1], shape, shape)
    x[-1] *= 200
    formula = formula_of(nonlinearity)
    agree(
        lambda b, x, c, out, d: b.activate(formula, x, c, out, d), x, bias, out, slope, ignore=[0]
    )
    agree(lambda b, x: b.activate(formula, x, None, x, None), x)


@every_shape
@pytest.mark.parametrize("penalty", PENALTIES, ids=lambda penalty: penalty.name)
def test_penalties(agree, shape, penalty):
    x, targets, out = probabilities(shape), probabilities(shape, missing=True), *normal(shape)
    agree(lambda b, x, t, total: b.add_penalty(penalty, x, t, 0.3, total), x, targets)
    agree(lambda b, x, total: b.add_penalty(penalty, x, 0.25, 0.3, total), x)
    agree(lambda b, x, t, out: b.add_penalty_gradient(penalty, x, t, 0.3, out), x, targets, out)
    agree(lambda b, x, t, out: b.add_penalty_curvature(penalty, x, t, 0.3, out), x, targets, out)


@pytest.mark.parametrize(
    "shape", [(1, 1), (600, 2), (131, 5), (3, 7), (67, 16), (70, 33), (9, 301)], ids=str
)
def test_whole_rows(agree, shape):
    x, v, column = normal(shape, shape, (shape[0], 1))
    p, targets = hf.nl.Softmax().activation(x), probabilities(shape, missing=True)
    agree(lambda b, x: b.softmax(x, x), 40 * x)
    agree(lambda b, p, v, scale: b.softmax_product(p, v, v, scale), p, v, column)
    agree(lambda b, x: b.log_softmax(x, x), 40 * x)
    agree(lambda b, y, v: b.log_softmax_product(y, v, v, transpose=False), np.log(p), v)
    agree(lambda b, y, v: b.log_softmax_product(y, v, v, transpose=True), np.log(p), v)
    agree(lambda b, x, t, total: b.add_cross_entropy(x, t, 0.3, total), 40 * x, targets)
    agree(lambda b, p, t, out: b.add_cross_entropy_gradient(p, t, 0.3, out), p, targets, v)
    agree(lambda b, t, out: b.add_target_mass(t, 0.3, out), targets, column)
    agree(lambda b, x, t, total: b.add_misclassified(x, t, 0.3, total), x.round(), targets)


def test_conversion_to_bfloat16_rounds_to_nearest_even():
    torch = pytest.importorskip("torch")
    values = np.concatenate([*normal(100), [0, 1 + 2**-8, 1 + 3 * 2**-8, np.inf, 3.4e38]])
    values = values.astype(np.float32)[None]
    backend = GpuBackend(np.float32)
    rounded = backend.matrix(*values.shape, Precision.BF16)
    backend.copy(backend.to_device(values), rounded)
    expected = torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    np.testing.assert_array_equal(backend.download(rounded), expected)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("sign", "tolerance", "stop"),
    [(1, 0, CGStop.RUNNING), (1, 1, CGStop.SLOW), (-1, 0, CGStop.BREAKDOWN)],
)
@pytest.mark.parametrize("size", [1501, 5120, 10241])
@pytest.mark.parametrize("at_once", [False, True])
def test_cg_iterations(dtype, masked, sign, tolerance, stop, size, at_once):
    iterations = 14
    free = np.arange(size) % 5 != 0 if masked else np.ones(size)
    diagonal, rhs = sign * np.geomspace(1, 100, size), normal(size)[0] * free
    scalars = np.zeros(CGState.MODEL + 1 + iterations)
    scalars[[CGState.SHIFT, CGState.TOLERANCE, CGState.ALIGNMENT]] = 0.1, tolerance, rhs @ rhs

    results = []
    for backend in (NumpyBackend(dtype), GpuBackend(dtype)):
        arrays = (0 * rhs, rhs, rhs, rhs, free, diagonal)
        *vectors, mask, matrix = (backend.to_device(np.array(x, dtype)) for x in arrays)
        cg, state = CGVectors(*vectors, mask if masked else None), backend.to_device(scalars.copy())
        for _ in range(iterations):
            backend.multiply(matrix, cg.direction, cg.product)
            if at_once:
                backend.cg_advance_and_conjugate(cg, state)
            else:
                backend.cg_advance(cg, state)
                backend.cg_conjugate(cg.residual, cg.direction, state)
        results.append([backend.download(x) for x in (*vectors[: 2 if stop else 3], state)])
    assert results[0][-1][CGState.STOP] == stop
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("overflows", [False, True])
def test_the_start_of_cg(dtype, overflows):
    x, product, gradient = np.array(normal(1503, 1503, 1503), dtype)
    free = (np.arange(x.size) % 5 != 0).astype(dtype)
    product[1] = np.inf if overflows else 0
    residual = -free * (product + 0.25 * x + gradient)
    for backend in (NumpyBackend(dtype), GpuBackend(dtype)):
        state = backend.to_device(np.eye(CGState.MODEL + 1)[CGState.SHIFT] / 4)
        cg = CGVectors(*(backend.to_device(v.copy()) for v in (x, x, x, product, free)))
        backend.cg_begin(cg, backend.to_device(gradient), state)
        np.testing.assert_allclose(backend.download(cg.residual), residual, atol=1e-6)
        model = np.nan if overflows else x @ (gradient - residual) / 2
        np.testing.assert_allclose(backend.download(state)[CGState.MODEL], model, rtol=1e-5)


@every_shape
def test_what_factors_are_sampled_with(agree, shape):
    agree(
        lambda b, x, out: b.power(x, 0.5, -0.75, out), *[np.round(x) for x in normal(shape, shape)]
    )
    agree(lambda b, out: b.random_signs(2**32 - 5, out), *normal(shape))
    agree(lambda b, a, by: b.weigh_rows(a, by), *normal(shape, (shape[0], 5)))


@pytest.mark.parametrize(("steps", "examples"), [(1, 6), (1, 4), (3, 6), (3, 1)])
def test_outer_rows(agree, steps, examples):
    arrays = normal((6 * steps, 5), (6 * steps, 7), (examples, 35))
    agree(lambda b, x, y, out: b.outer_rows(x, y, 6, out), *arrays)


def positive_definite(side):
    (rows,) = normal((2 * side + 3, side))
    return rows.T @ rows / len(rows)


@pytest.mark.parametrize("scale", [1, 0, np.inf])
def test_balancing_and_damping_factors(agree, scale):
    def call(backend, left, right, out):
        numbers, shares = backend.vector(3, np.float64), backend.vector(4, np.float64)
        backend.upload(np.array([1.5, 0.01, 1e-3]), numbers)
        backend.balance(left, right, numbers, shares)
        backend.damp(left, shares[:2], 1e-3, out)

    stack = np.vstack([positive_definite(5)] * 2)[:9]
    agree(call, stack, np.eye(3) + np.diag([scale] * 3) - np.eye(3), 0 * stack)


@pytest.mark.parametrize("side", [1, 7, 64, 65, 150])
def test_inverse_root(gpu, dtype, side):
    backend, matrix = GpuBackend(dtype), positive_definite(side)
    placed, root = backend.matrix(side, side), backend.matrix(side, side)
    backend.upload(matrix, placed)
    backend.inverse_root(placed, root)
    expected = np.linalg.inv(np.linalg.cholesky(matrix))
    np.testing.assert_allclose(backend.download(root), expected, atol=500 * np.finfo(dtype).eps)


@pytest.mark.parametrize("backend_type", [NumpyBackend, GpuBackend])
@pytest.mark.parametrize("side", [5, 70])
def test_the_root_of_a_singular_matrix_is_finite(gpu, dtype, backend_type, side):
    backend = backend_type(dtype)
    placed, root = backend.matrix(side, side), backend.matrix(side, side)
    backend.fill(placed, 1)
    backend.inverse_root(placed, root)
    assert np.isfinite(backend.download(root)).all()


@pytest.mark.parametrize("backend_type", [NumpyBackend, GpuBackend])
@pytest.mark.parametrize("last", ["other", "parallel", "zero", "broken"])
def test_the_step_in_a_plane(gpu, backend_type, last):
    backend, matrix, (gradient, u, v) = (
        backend_type(np.float64),
        positive_definite(9),
        normal(9, 9, 9),
    )
    v = {"other": v, "parallel": 2 * u, "zero": 0 * v, "broken": v * np.nan}[last]
    pairs = [(u, u), (u, v), (v, v)]
    scalars = [0.1, 0.5, np.inf, u @ gradient, v @ gradient, *(a @ b for a, b in pairs)]
    scalars += [*(a @ matrix @ b for a, b in pairs), 0, 0]
    state, step = backend.vector(len(scalars), np.float64), backend.to_device(v.copy())
    backend.upload(np.array(scalars), state)
    backend.plane_step(backend.to_device(u), step, state, step)

    basis = np.column_stack([u, v] if last == "other" else [u])
    best = basis @ np.linalg.solve(
        basis.T @ (matrix + 0.1 * np.eye(9)) @ basis, -basis.T @ gradient
    )
    np.testing.assert_allclose(backend.download(step), 0.5 * best, atol=1e-12)


@pytest.mark.parametrize(
    ("terms", "cols"), [(1, 1), (101, 1), (300, 3), (1, 100), (4, 259), (3, 5)]
)
@pytest.mark.parametrize("precision", [Precision.TF32, Precision.BF16])
def test_thin_products(terms, cols, precision, monkeypatch):
    monkeypatch.setattr(hf.cuda.backend.products, "_THIN_ROWS", 1)
    backend, rng = GpuBackend(np.float32), np.random.default_rng(0)
    if precision not in backend.precisions():
        pytest.skip(f"this card has no {precision}")
    # So few and so small that no sum is rounded.
    values = [rng.integers(-1, 2, shape) for shape in [(77, terms), (cols, terms), (77, cols)]]
    a, b_t, out = arrays = [backend.matrix(*each.shape, precision) for each in values]
    for each, array in zip(values, arrays, strict=True):
        backend.copy(backend.to_device(each.astype(np.float32)), array)
    total = backend.vector(cols)
    for increment in (True, False):
        backend.matmul(a, b_t.T, out, increment, precision)
        for row in (0, 40, 76):
            backend.sum_cols(out[row : row + 1], total)
            expected = values[0][row] @ values[1].T + increment * values[2][row]
            np.testing.assert_array_equal(backend.download(total), expected)
