"""Between users' arrays and the matrices that the layers' kernels work on."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from hessianfree.backend import Array, Precision
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.tensor import Shape, Tensor, c_strides
from hessianfree.gpu.ops.rules import checked_scales, output
from hessianfree.gpu.toolbox import ElementwiseKernel
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.compiling import text_of
from hessianfree.gpu.toolbox.elementwise import COPY

#: Orders of a user's axes, with those that become a matrix's rows first, and the columns last.
IMAGE, SEQUENCES = (2, 3, 0, 1), (1, 0, 2)


class Bridge:
    """The work of one call. Like all of a backend's, it runs on the main stream.

    An empty batch is carried in as one example of zeros, which adds nothing to a gradient.
    """

    def __init__(self, call: Call) -> None:
        self._caller, self._call = call, copy.copy(call)
        self._call.stream = call.device.main
        self.backend: GpuBackend = None  # type: ignore[assignment]

    def take(self, name: str, value: Any, shape: str | Shape) -> Tensor:
        """An array of the first one's type, with this `shape` or the axes that it names.

        Only the axis called N may be empty, and ``...`` stands for any number of axes.
        """
        array = self._caller.take_array(name, value)
        self._call.stream.wait_for(self._caller.stream)
        if array.dtype not in ([self.backend.dtype] if self.backend else [np.float32, np.float64]):
            wanted = self.backend.dtype if self.backend else "float32 or float64"
            raise TypeError(f"{name} must be {wanted}, not {array.dtype}")
        self.backend = self.backend or GpuBackend(array.dtype)
        if isinstance(shape, str):
            _require_axes(name, array.shape, shape)
        elif array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
        return array

    def matrix(self, shape: Shape, order: Shape) -> Array:
        """Room for an array of `shape`, with its axes in `order`."""
        *rows, columns = (shape[axis] or 1 for axis in order)
        return self.backend.matrix(math.prod(rows), columns)

    def carried_in(self, array: Tensor, order: Shape, matrix: Array = None) -> Array:
        """A matrix, by default a new one, with the values of `array`."""
        matrix = self.matrix(array.shape, order) if matrix is None else matrix
        COPY.run(self._call, array, _view(matrix, array.shape, order))
        return matrix

    def carried_out(
        self,
        matrix: Array,
        shape: Shape,
        order: Shape,
        out: Any = None,
        alpha: float = 1,
        beta: float = 0,
    ) -> Any:
        """``alpha * matrix + beta * out``, as an array of `shape`."""
        alpha, beta = checked_scales(alpha, beta, out)
        if out is not None:
            self.take("out", out, shape)
        out = output(self._caller, out, shape, self.backend.dtype)
        self._call.stream.wait_for(self._caller.stream)
        _blend().run(self._call, _view(matrix, shape, order), alpha, beta, out)
        return out.result

    def precision(self, name: Any) -> Precision:
        """The precision that an argument names, if the device has it."""
        if name not in ("full", "tf32"):
            raise ValueError(f'precision must be "full" or "tf32", not {name!r}')
        return Precision(name) if name in self.backend.precisions() else Precision.FULL


@contextmanager
def bridged(stream: Any) -> Iterator[Bridge]:
    """A `Bridge`, whose work is ordered with `stream`."""
    with Call.on(stream) as call:
        if type(call) is not Call:
            raise TypeError(
                "the layers' operations take whole batches, so no BatchRunner runs them"
            )
        try:
            yield Bridge(call)
        finally:
            call.stream.wait_for(call.device.main)


def _require_axes(name: str, shape: Shape, pattern: str) -> None:
    axes = pattern.strip("()").split(", ")
    if len(shape) < len(axes) - 1 if axes[-1] == "..." else len(shape) != len(axes):
        raise ValueError(f"{name} must have shape {pattern}, not {shape}")
    if 0 in (shape[1:] if axes[0] == "N" else shape):
        raise ValueError(f"{name} must have shape {pattern} with no empty axis but N, not {shape}")


def _view(matrix: Array, shape: Shape, order: Shape) -> Tensor:
    """A matrix as an array of `shape`."""
    size = matrix.dtype.itemsize
    by_order = (*c_strides(tuple(shape[axis] for axis in order[:-1]), matrix.stride * size), size)
    strides = tuple(by_order[order.index(axis)] for axis in range(len(shape)))
    return Tensor(matrix.pointer, shape, strides, matrix.dtype)


@cache
def _blend() -> ElementwiseKernel:
    inputs, operation = "T x, T alpha, T beta", "out = ops::blend<T>(alpha, x, beta, out)"
    return ElementwiseKernel(inputs, "T out", operation, "blend", text_of("ops.cuh"))
