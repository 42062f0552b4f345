"""Stands in for `pycuda.gpuarray`."""

import math

import numpy as np

from tests.emulator.driver import default_stream_barrier, mem_alloc
from tests.emulator.machine import memory


class GPUArray:
    def __init__(self, values, owner):
        self._values, self._owner = values, owner
        self.gpudata = values.ctypes.data if values.size else None
        for name in ("shape", "dtype", "size", "nbytes", "flags"):
            setattr(self, name, getattr(values, name))

    def get(self):
        default_stream_barrier()
        return self._values.copy()

    @property
    def T(self):
        return GPUArray(self._values.T, self._owner)

    def __getitem__(self, key):
        return GPUArray(self._values[key], self._owner)


def empty(shape, dtype, allocator=mem_alloc):
    size = math.prod(shape)
    allocation = allocator(size * np.dtype(dtype).itemsize)
    return GPUArray(memory(allocation, size, dtype).reshape(shape), allocation)


def to_gpu(values):
    array = empty(values.shape, values.dtype)
    default_stream_barrier()
    array._values[...] = values
    return array
