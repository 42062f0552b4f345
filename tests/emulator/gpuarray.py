"""Stands in for `pycuda.gpuarray`."""

import math

import numpy as np

from tests.emulator.driver import default_stream_barrier, mem_alloc
from tests.emulator.machine import memory


class GPUArray:
    def __init__(self, shape, dtype, allocator=mem_alloc, gpudata=None):
        size = math.prod(shape)
        allocation = gpudata or allocator(size * np.dtype(dtype).itemsize)
        self._show(memory(allocation, size, dtype).reshape(shape), allocation)

    def _show(self, values, owner):
        self._values, self._owner = values, owner
        self.gpudata = values.ctypes.data if values.size else None
        for name in ("shape", "strides", "dtype", "size", "nbytes", "flags"):
            setattr(self, name, getattr(values, name))
        return self

    @property
    def __cuda_array_interface__(self):
        return self._values.__array_interface__ | {"stream": None}

    def get(self):
        default_stream_barrier()
        return self._values.copy()

    @property
    def T(self):
        return object.__new__(GPUArray)._show(self._values.T, self._owner)

    def __getitem__(self, key):
        return object.__new__(GPUArray)._show(self._values[key], self._owner)


empty = GPUArray


def to_gpu(values, allocator=mem_alloc):
    array = empty(values.shape, values.dtype, allocator)
    default_stream_barrier()
    array._values[...] = values
    return array
