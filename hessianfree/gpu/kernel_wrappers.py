"""The backend's plain primitives, as functions on PyCUDA's ``GPUArray``.

They take C-contiguous arrays that are all float32 or all float64, and compute at full precision.
Each returns its output. With ``increment=True`` the result is added to `out`. With ``stream=None``
the work is ordered with the default stream; otherwise it is queued on that stream alone.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.interop import checked, is_gpu_array, output, overlap, view
from hessianfree.support.fair_lock import gpu_lock


def cublas_dot(
    a: Any,
    b: Any,
    out: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    increment: bool = False,
    stream: Any = None,
) -> Any:
    """Multiply two matrices with cuBLAS; without it, warn once and use `shared_dot`.

    Parameters
    ----------
    a, b : GPUArray
    out : GPUArray, optional
    transpose_a, transpose_b : bool
    increment : bool
    stream : pycuda.driver.Stream, optional

    Returns
    -------
    GPUArray
    """
    return _dot(GpuBackend.matmul, a, b, out, transpose_a, transpose_b, increment, stream)


def shared_dot(
    a: Any,
    b: Any,
    out: Any = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    increment: bool = False,
    stream: Any = None,
) -> Any:
    """Multiply two matrices with the library's own tiled kernel. See `cublas_dot`."""
    return _dot(GpuBackend.shared_dot, a, b, out, transpose_a, transpose_b, increment, stream)


@gpu_lock
def J_dot(
    J: Any,
    v: Any,
    out: Any = None,
    transpose_J: bool = False,
    increment: bool = False,
    stream: Any = None,
) -> Any:
    """Multiply each row of `v` by its own Jacobian.

    Parameters
    ----------
    J : GPUArray of shape (batch, n) or (batch, n_out, n_in)
        Diagonals, or whole matrices.
    v : GPUArray of shape (batch, n_in), or (batch, n_out) with `transpose_J`
    out : GPUArray, optional
        May be `v`.
    transpose_J, increment : bool
    stream : pycuda.driver.Stream, optional

    Returns
    -------
    GPUArray
    """
    call = _Call(stream, J=J, v=v)
    if len(J.shape) not in (2, 3):
        raise ValueError(f"J must have shape (batch, n) or (batch, n_out, n_in), not {J.shape}")
    rows, n_out, n_in = J.shape[0], J.shape[1], J.shape[-1]
    if transpose_J:
        n_out, n_in = n_in, n_out
    if v.shape != (rows, n_in):
        raise ValueError(
            f"v must have shape {(rows, n_in)} for J of shape {J.shape}, not {v.shape}"
        )
    if len(J.shape) == 2:
        return multiply(J, v, out, increment, stream)
    out = call.output(out, (rows, n_out), increment)
    matrices, vectors = call.read(J, rows, n_out * n_in), call.read(v, rows, n_in)
    call.backend.j_dot(matrices, vectors, view(out, rows, n_out), transpose_J, increment)
    return out


@gpu_lock
def sum_cols(a: Any, out: Any = None, increment: bool = False, stream: Any = None) -> Any:
    """Sum a matrix along axis 0.

    Parameters
    ----------
    a : GPUArray of shape (rows, n)
    out : GPUArray of shape (n,), optional
    increment : bool
    stream : pycuda.driver.Stream, optional

    Returns
    -------
    GPUArray
    """
    call = _Call(stream, a=a)
    rows, cols = _matrix_shape("a", a)
    as_row = is_gpu_array(out) and out.shape == (1, cols)
    out = call.output(out, (1, cols) if as_row else (cols,), increment)
    call.backend.sum_cols(call.read(a, rows, cols), view(out, cols), increment)
    return out


@gpu_lock
def iadd(a: Any, b: Any, stream: Any = None) -> Any:
    """Add a row vector to each row of a matrix, in place.

    Parameters
    ----------
    a : GPUArray of shape (rows, n)
    b : GPUArray of shape (n,) or (1, n)
    stream : pycuda.driver.Stream, optional

    Returns
    -------
    GPUArray
        `a`.
    """
    call = _Call(stream, a=a, b=b)
    rows, cols = _matrix_shape("a", a)
    if b.shape not in ((cols,), (1, cols)):
        raise ValueError(f"b must have shape {(cols,)}, like a row of a, not {b.shape}")
    call.output(a, a.shape, increment=True)
    call.backend.iadd(view(a, rows, cols), call.read(b, cols))
    return a


@gpu_lock
def multiply(a: Any, b: Any, out: Any = None, increment: bool = False, stream: Any = None) -> Any:
    """Multiply two arrays of one shape, entry by entry.

    Parameters
    ----------
    a, b : GPUArray
    out : GPUArray, optional
        May be `a` or `b`.
    increment : bool
    stream : pycuda.driver.Stream, optional

    Returns
    -------
    GPUArray
    """
    call = _Call(stream, a=a, b=b)
    if a.shape != b.shape:
        raise ValueError(f"a and b must have the same shape, not {a.shape} and {b.shape}")
    out = call.output(out, a.shape, increment)
    size = math.prod(a.shape)
    a, b = call.read(a, size, in_place=True), call.read(b, size, in_place=True)
    call.backend.multiply(a, b, view(out, size), increment)
    return out


def debug_wrapper(
    cpu_func: Callable[..., Any], debug: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a decorator that checks a GPU function against its CPU twin on each call.

    Parameters
    ----------
    cpu_func : callable
        Takes the same arguments, with NumPy copies in place of the ``GPUArray``s.
    debug : bool
        If false, the decorator changes nothing.

    Returns
    -------
    callable
        The decorator. What it returns raises an `AssertionError` when the results differ.
    """

    def decorate(gpu_func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(gpu_func)
        def compared(*args: Any, **kwargs: Any) -> Any:
            expected = cpu_func(*map(_on_host, args), **{k: _on_host(v) for k, v in kwargs.items()})
            result = gpu_func(*args, **kwargs)
            actual = np.asarray(_on_host(result))
            tolerance = 1e-9 if actual.dtype == np.float64 else 1e-4
            np.testing.assert_allclose(
                actual,
                expected,
                rtol=tolerance,
                atol=tolerance * np.max(np.abs(expected), initial=0, where=np.isfinite(expected)),
                err_msg=f"{compared.__name__} differs from its CPU twin",
            )
            return result

        return compared if debug else gpu_func

    return decorate


def _on_host(value: Any) -> Any:
    if not is_gpu_array(value):
        return value
    current_device().context.synchronize()  # it may have been written on any stream
    return value.get()


class _Call:
    """The checks, the backend and the output of one call of a wrapper."""

    def __init__(self, stream: Any, **arrays: Any) -> None:
        dtype = None
        for name, array in arrays.items():
            dtype = checked(name, array, dtype).dtype
        self.backend = GpuBackend(np.dtype(dtype), stream)
        self._stream = stream
        self._out: Any = None

    def output(self, out: Any, shape: tuple[int, ...], increment: bool) -> Any:
        if increment and out is None:
            raise ValueError("increment=True needs an out to add to")
        self._out = output(out, shape, self.backend.dtype, self._stream)
        return self._out

    def read(self, array: Any, *shape: int, in_place: bool = False) -> Any:
        """A view of an input, or of a copy if the kernel would overwrite it before reading it."""
        source = view(array, *shape)
        is_out = source.pointer == view(self._out, self._out.size).pointer
        if not overlap(array, self._out) or (in_place and is_out):
            return source
        copy = view(output(None, shape, array.dtype, self._stream), *shape)
        self.backend.copy(source, copy)
        return copy


@gpu_lock
def _dot(
    primitive: Callable[..., None],
    a: Any,
    b: Any,
    out: Any,
    transpose_a: bool,
    transpose_b: bool,
    increment: bool,
    stream: Any,
) -> Any:
    call = _Call(stream, a=a, b=b)
    left = _matrix_shape("a", a)[:: -1 if transpose_a else 1]
    right = _matrix_shape("b", b)[:: -1 if transpose_b else 1]
    if left[1] != right[0]:
        raise ValueError(f"a and b do not fit: after any transposing they are {left} and {right}")
    out = call.output(out, (left[0], right[1]), increment)
    a, b = call.read(a, *a.shape), call.read(b, *b.shape)
    a, b = a.T if transpose_a else a, b.T if transpose_b else b
    primitive(call.backend, a, b, view(out, *out.shape), increment)
    return out


def _matrix_shape(name: str, array: Any) -> tuple[int, ...]:
    if len(array.shape) != 2:
        raise ValueError(f"{name} must be a matrix, not of shape {array.shape}")
    return array.shape
