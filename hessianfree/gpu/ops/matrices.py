"""Products and transposes."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.cuda.driver.blas import MAX_SIZE
from hessianfree.cuda.tensor import (
    Shape,
    Tensor,
    broadcast_shape,
    require_aligned,
    require_writable,
)
from hessianfree.gpu.ops.rules import common_type, output, working_type
from hessianfree.gpu.toolbox import ReductionKernel
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.elementwise import COPY, copied
from hessianfree.gpu.toolbox.reduction import as_axes
from hessianfree.support.fair_lock import gpu_lock


@gpu_lock
def matmul(x1: Any, x2: Any, out: Any = None, *, stream: Any = None) -> Any:
    """``x1 @ x2``, for vectors, matrices and stacks of them, at full precision.

    Products of integers are exact but slow, since cuBLAS has none.
    """
    with Call.on(stream) as call:
        operands = {"x1": call.take_array("x1", x1), "x2": call.take_array("x2", x2)}
        return product(call, operands, out).result


@gpu_lock
def transpose(
    a: Any, axes: Sequence[int] | None = None, out: Any = None, *, stream: Any = None
) -> Any:
    """A contiguous copy with the axes in another order, by default reversed."""
    with Call.on(stream) as call:
        a = call.take_array("a", a)
        order, rank = as_axes("axes", axes), len(a.shape)
        order = tuple(reversed(range(rank))) if order is None else order
        if len(normalize_axis_tuple(order, rank, "axes")) != rank:
            raise ValueError(f"axes must name each of the {rank} axes of a, not {order}")
        a = a.arranged(*order)
        return COPY.run(call, a, output(call, out, a.shape, a.dtype))


def product(call: Call, operands: dict[str, Tensor], out: Any = None) -> Tensor:
    """`matmul` of two named arrays, as a part of a call."""
    (first, x1), (second, x2) = operands.items()
    a = x1.arranged(None, 0) if len(x1.shape) == 1 else x1
    b = x2.arranged(0, None) if len(x2.shape) == 1 else x2
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{first} of shape {x1.shape} cannot be multiplied by {second} of shape {x2.shape}"
        )
    stack = broadcast_shape({f"{first}'s stack": a.shape[:-2], f"{second}'s stack": b.shape[:-2]})
    rows, cols = x1.shape[-2:-1], x2.shape[-1:] if b is x2 else ()
    shape, dtype = (*stack, *rows, *cols), common_type(operands)
    result = out = output(call, out, shape, dtype)
    require_writable("out", out, call.samples)  # cuBLAS checks nothing, unlike our kernels
    for name, array in (operands | {"out": out}).items():
        require_aligned(name, array)
    if out.dtype != dtype or not out.is_contiguous or out.overlaps(a) or out.overlaps(b):
        result = call.empty(shape, dtype)
    c = result.arranged(*range(len(stack)), len(stack) if rows else None, -1 if cols else None)

    sizes = (*c.shape[-2:], a.shape[-1], call.samples * math.prod(stack))
    # With one column, a product is a pass over memory, at which a reduction is faster.
    suits_cublas = dtype.kind in "fc" and c.shape[-1] > 1 and 0 not in sizes
    if suits_cublas and max(sizes) <= MAX_SIZE and call.device.cublas:
        _with_cublas(call, a, b, c)
    else:
        a = a.arranged(*range(len(a.shape)), None)
        b = b.arranged(*range(len(b.shape) - 2), None, -2, -1)
        _inner_products(dtype).run(call, a, b, c, axis=-2)
    if result is not out:
        COPY.run(call, result, out)
    return out


@cache
def _inner_products(dtype: np.dtype) -> ReductionKernel:
    working = working_type(dtype)
    term = f"({working})x1 * ({working})x2"
    return ReductionKernel("X x1, Y x2", "Z out", term, "a + b", "out = a", 0, "matmul", working)


def _with_cublas(call: Call, a: Tensor, b: Tensor, c: Tensor) -> None:
    stack, count = c.shape[:-2], call.samples * math.prod(c.shape[:-2])
    described = [_for_cublas(call, x, stack, c.dtype) for x in (a, b, c)]
    left, right, out = (matrix for matrix, _ in described)
    spacings = [spacing for _, spacing in described]
    is_one_tall_matrix = not left.transposed and spacings[0] == left.shape[0] * left.stride
    if is_one_tall_matrix and spacings[1] == 0 and count * left.shape[0] <= MAX_SIZE:
        for matrix in (left, out):
            matrix.shape = (count * matrix.shape[0], matrix.shape[1])
        count = 1
    if call.device.cublas and not call.is_dry_run:
        call.device.cublas.use(call.stream.raw, call.stream.blas_workspace)
        call.device.cublas.gemm_stack(left, right, out, count, spacings)


def _for_cublas(call: Call, x: Tensor, stack: Shape, dtype: np.dtype) -> tuple[DeviceArray, int]:
    """The first matrix, and the elements from one to the next; of a copy, if need be."""
    if x.dtype != dtype or (matrix := _first_matrix(x)) is None:
        return _for_cublas(call, copied(call, x, dtype), stack, dtype)
    if not stack and call.samples == 1:
        return matrix, 0
    x = x.broadcast((*stack, *x.shape[-2:]))
    if (spacing := _spacing(x, call.samples)) is None:
        return _for_cublas(call, copied(call, x), stack, dtype)
    return matrix, spacing


def _first_matrix(x: Tensor) -> DeviceArray | None:
    """None unless its rows or its columns are contiguous."""
    shape, itemsize = x.shape[-2:], x.dtype.itemsize
    for inner, outer in [(-1, -2), (-2, -1)]:
        stride = x.strides[outer] // itemsize if shape[outer] > 1 else shape[inner]
        is_dense = shape[inner] == 1 or x.strides[inner] == itemsize
        if is_dense and shape[inner] <= stride <= MAX_SIZE:
            return DeviceArray(x.pointer, shape, x.dtype, stride, shape, inner == -2, x)
    return None


def _spacing(x: Tensor, samples: int) -> int | None:
    """None unless the matrices of all the samples are evenly spaced."""
    axes = zip((samples, *x.shape[:-2]), (x.spacing, *x.strides[:-2]), strict=True)
    steps = [(extent, stride) for extent, stride in axes if extent > 1] or [(1, 0)]
    is_even = all(outer == extent * inner for (_, outer), (extent, inner) in pairwise(steps))
    return steps[-1][1] // x.dtype.itemsize if is_even and steps[-1][1] >= 0 else None
