"""The public functions on GPUArray, against NumPy."""

from itertools import product

import numpy as np
import pytest

import hessianfree as hf
from hessianfree.cuda.driver import libraries
from hessianfree.cuda.driver.device import current_device
from hessianfree.gpu import kernel_wrappers


@pytest.fixture(params=[np.float32, np.float64])
def arrays(request, gpu, thread_order):
    """Makes random arrays of some shapes, and returns them and their copies on the GPU."""
    rng = np.random.default_rng(0)

    def make(*shapes):
        host = [rng.standard_normal(shape).astype(request.param) for shape in shapes]
        return host, [gpu.to_gpu(array) for array in host]

    return make


def assert_close(found, expected):
    tolerance = 1e-4 if found.dtype == np.float32 else 1e-11
    assert found.shape == expected.shape
    np.testing.assert_allclose(found.get(), expected, tolerance, tolerance)


@pytest.mark.parametrize("dot", [hf.gpu.dot, kernel_wrappers.shared_dot])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (5, 1, 3), (65, 17, 130), (2, 300, 1), (3, 0, 2), (0, 2, 3)]
)
def test_matrix_products(arrays, dot, m, k, n):
    for flip_a, flip_b in product([False, True], repeat=2):
        (a, b, c), on_gpu = arrays(
            (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n), (m, n)
        )
        expected = (a.T if flip_a else a) @ (b.T if flip_b else b)
        assert_close(dot(*on_gpu[:2], transpose_a=flip_a, transpose_b=flip_b), expected)
        assert dot(*on_gpu, flip_a, flip_b, increment=True) is on_gpu[2]
        assert_close(on_gpu[2], c + expected)


@pytest.mark.parametrize(("rows", "n_out", "n_in"), [(1, 1, 1), (5, 3, 70), (9, 37, 2), (0, 2, 2)])
def test_J_dot(arrays, rows, n_out, n_in):
    (J, v, u), (J_gpu, v_gpu, u_gpu) = arrays((rows, n_out, n_in), (rows, n_in), (rows, n_out))
    assert_close(hf.gpu.J_dot(J_gpu, v_gpu), np.einsum("rij,rj->ri", J, v))
    assert_close(hf.gpu.J_dot(J_gpu, u_gpu, transpose_J=True), np.einsum("rij,ri->rj", J, u))
    assert_close(hf.gpu.J_dot(v_gpu, v_gpu), v * v)
    hf.gpu.J_dot(J_gpu, v_gpu, out=u_gpu, increment=True)
    assert_close(u_gpu, u + np.einsum("rij,rj->ri", J, v))


def test_an_input_may_be_the_output(arrays):
    (J, v, a), (J_gpu, v_gpu, a_gpu) = arrays((4, 40, 40), (4, 40), (70, 70))
    assert_close(hf.gpu.J_dot(J_gpu, v_gpu, out=v_gpu), np.einsum("rij,rj->ri", J, v))
    hf.gpu.iadd(a_gpu, a_gpu[0])
    a = a + a[0]
    assert_close(a_gpu, a)
    assert_close(hf.gpu.multiply(a_gpu[1:], a_gpu[1:], out=a_gpu[:-1]), a[1:] ** 2)
    (a,), (a_gpu,) = arrays((70, 70))
    assert_close(hf.gpu.shared_dot(a_gpu, a_gpu, out=a_gpu), a @ a)


@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 1030), (1100, 3), (130, 129), (0, 4), (4, 0)], ids=str
)
def test_sums_and_entrywise_work(arrays, shape):
    (a, b, row), (a_gpu, b_gpu, row_gpu) = arrays(shape, shape, shape[1:])
    assert_close(hf.gpu.sum_cols(a_gpu), a.sum(axis=0))
    assert_close(hf.gpu.multiply(a_gpu, b_gpu), a * b)
    assert_close(hf.gpu.multiply(a_gpu, a_gpu, out=b_gpu, increment=True), b + a * a)
    assert hf.gpu.iadd(a_gpu, row_gpu) is a_gpu
    assert_close(a_gpu, a + row)
    assert_close(hf.gpu.sum_cols(a_gpu, row_gpu, increment=True), row + (a + row).sum(axis=0))


def test_more_rows_than_a_grid_is_tall(gpu):
    a = gpu.to_gpu(np.ones((8 * 2**16 + 5, 65), np.float32))
    assert hf.gpu.iadd(a, gpu.to_gpu(np.ones(65, np.float32))).get().min() == 2


def test_work_on_the_callers_stream(arrays):
    stream = libraries.cuda().driver.Stream(flags=1)  # not ordered with the default stream
    (a, b), (a_gpu, b_gpu) = arrays((300, 7), (7, 5))
    libraries.cuda().driver.Context.synchronize()
    ab = hf.gpu.dot(a_gpu, b_gpu, stream=stream)
    squares = hf.gpu.multiply(ab, ab, stream=stream)
    sums = hf.gpu.sum_cols(squares, stream=stream)
    stream.synchronize()
    assert_close(sums, ((a @ b) ** 2).sum(axis=0))


def test_bad_arguments_are_refused(gpu):
    def ones(*shape, dtype=np.float32):
        return gpu.to_gpu(np.ones(shape, dtype))

    a = ones(3, 4)
    for error, message, call in [
        (ValueError, r"\(3, 4\) and \(3, 4\)", lambda: hf.gpu.dot(a, a)),
        (ValueError, "b must be a matrix", lambda: hf.gpu.shared_dot(a, ones(4))),
        (ValueError, r"out must have shape \(3, 2\)", lambda: hf.gpu.dot(a, ones(4, 2), a)),
        (TypeError, "b must have dtype float32", lambda: hf.gpu.dot(a, ones(4, 2, dtype=float))),
        (TypeError, "a must have dtype", lambda: hf.gpu.sum_cols(ones(2, 2, dtype=np.int32))),
        (TypeError, "a must be a GPUArray", lambda: hf.gpu.sum_cols(np.ones((2, 2)))),
        (ValueError, "a must be C-contiguous", lambda: hf.gpu.sum_cols(a.T)),
        (ValueError, "b must be C-contiguous", lambda: hf.gpu.multiply(ones(3, 2), a[:, ::2])),
        (ValueError, "the same shape", lambda: hf.gpu.multiply(a, ones(4, 3))),
        (ValueError, r"b must have shape \(4,\)", lambda: hf.gpu.iadd(a, ones(3))),
        (ValueError, r"v must have shape \(3, 5\)", lambda: hf.gpu.J_dot(ones(3, 4, 5), a)),
        (ValueError, "needs an out", lambda: hf.gpu.multiply(a, a, increment=True)),
        (TypeError, "stream must be", lambda: hf.gpu.multiply(a, a, stream=7)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_debug_wrapper(arrays):
    (a,), (a_gpu,) = arrays((5, 3))
    right, wrong = (lambda a: a.sum(axis=0)), (lambda a: 1.01 * a.sum(axis=0))
    assert_close(hf.gpu.debug_wrapper(right, debug=True)(hf.gpu.sum_cols)(a=a_gpu), right(a))
    assert hf.gpu.debug_wrapper(wrong)(hf.gpu.sum_cols) is hf.gpu.sum_cols
    with pytest.raises(AssertionError, match="sum_cols differs from its CPU twin"):
        hf.gpu.debug_wrapper(wrong, debug=True)(hf.gpu.sum_cols)(a_gpu)


def test_init_kernels_adopts_the_current_context(gpu):
    driver, first = libraries.cuda().driver, current_device()
    hf.gpu.init_kernels()
    assert current_device() is first and hf.gpu_enabled
    context = driver.Device(0).make_context()
    try:
        hf.gpu.init_kernels()
        assert current_device().context.handle == context.handle != first.context.handle
        assert_close(hf.gpu.sum_cols(gpu.to_gpu(np.ones((3, 2), np.float32))), np.full(2, 3.0))
    finally:
        context.pop()
    assert current_device() is first
