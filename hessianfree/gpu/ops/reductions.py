"""Sums and products along axes."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.cuda.tensor import Tensor
from hessianfree.gpu.ops.rules import output, working_type
from hessianfree.gpu.toolbox import ReductionKernel
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.parameters import C_TYPES, supported
from hessianfree.gpu.toolbox.reduction import Axes, as_axes, reduced_shape
from hessianfree.support.fair_lock import gpu_lock

_FOLDS = {"sum": ("a + b", 0), "prod": ("a * b", 1)}


class _NarrowSum(ReductionKernel):
    _sums_narrow_integers = True


@gpu_lock
def sum(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    stream: Any = None,
) -> Any:
    """The sum along some axes.

    Parameters
    ----------
    a : array on the GPU
    axis : int or tuple of int, optional
        By default all, which leaves an array of shape ``()``.
    dtype : dtype, optional
        By default that of `a`, with booleans and integers widened to 64 bits.
    out : array on the GPU, optional
    keepdims : bool
    stream : stream, optional

    Returns
    -------
    GPUArray
    """
    with Call.on(stream) as call:
        return fold(call, "sum", call.take_array("a", a), axis, dtype, out, keepdims).result


@gpu_lock
def prod(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    stream: Any = None,
) -> Any:
    """The product along some axes. See `sum`."""
    with Call.on(stream) as call:
        return fold(call, "prod", call.take_array("a", a), axis, dtype, out, keepdims).result


def fold(
    call: Call,
    name: str,
    a: Tensor,
    axis: Axes,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Tensor:
    """`sum` or `prod`, as a part of a call."""
    axis = as_axes("axis", axis)
    if out is not None:
        out = call.take_array("out", out, is_written=True)
    if dtype is None:
        dtype = _default_type(supported("a", a.dtype), None if out is None else out.dtype)
    dtype = supported("the result", np.dtype(dtype))
    if a.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"a is complex, so dtype cannot be {dtype}")
    shape = reduced_shape(a.shape, axis, keepdims)
    # Unlike its ufuncs, NumPy's sums may be written to any integers.
    is_integral = out is not None and dtype.kind in "iu" and out.dtype.kind in "iu"
    result = output(call, out, shape, out.dtype if is_integral else dtype)
    kernel = _kernel(name, a.dtype, dtype)
    if out is None:  # a new array overlaps nothing
        kernel.launch(call, [a, result], (axis, bool(keepdims)))
    else:
        kernel.run(call, a, result, axis=axis, keepdims=keepdims)
    return result


@cache
def _default_type(own: np.dtype, out: np.dtype | None) -> np.dtype:
    return np.zeros(0, own if out is None else np.promote_types(own, out)).sum().dtype


@cache
def _kernel(name: str, own: np.dtype, dtype: np.dtype) -> ReductionKernel:
    (folding, identity), rounded = _FOLDS[name], f"({C_TYPES[dtype]})"
    is_narrow_sum = name == "sum" and own.kind in "biu" and own.itemsize < 4 and dtype.kind in "iu"
    return (_NarrowSum if is_narrow_sum else ReductionKernel)(
        "X x",
        "Z out",
        f"{rounded}x",
        folding,
        f"out = Z({rounded}a)",
        identity,
        name,
        working_type(dtype),
    )
