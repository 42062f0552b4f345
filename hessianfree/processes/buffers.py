"""Handing a backend's arrays to MPI."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from hessianfree.backend import Array, Backend
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.cuda.driver.libraries import cuda, pinned_empty

_SWITCH = "HESSIANFREE_CUDA_AWARE_MPI"
#: Before MPI 4 a message's count is a 32-bit integer, so longer ones go in pieces of this many.
PIECE = 2**30


def is_cuda_aware() -> bool:
    """Whether MPI takes device memory: what the environment says, or else the library itself."""
    from mpi4py import MPI

    if (said := os.environ.get(_SWITCH)) not in (None, "", "0", "1"):
        raise ValueError(f"{_SWITCH} must be 0 or 1, not {said!r}")
    if said:
        return said == "1"
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


class Buffers:
    """Lends arrays to MPI: those on a GPU as they are if `is_direct`, else in pinned memory."""

    def __init__(self, is_direct: bool) -> None:
        self._is_direct = is_direct
        self._pinned = np.empty(0, np.uint8)

    @contextmanager
    def lent(self, backend: Backend, array: Array) -> Iterator[list[Any]]:
        """Yield buffers with the values of `array`, which then gets those of the buffers."""
        if not isinstance(backend, GpuBackend):
            packed = np.ascontiguousarray(array)
            yield _in_pieces(packed)
        else:
            packed = array
            if not array.is_contiguous:
                packed = backend.vector(array.size, array.dtype).reshape(*array.shape)
                backend.copy(array, packed)
            lend = self._as_it_is if self._is_direct else self._through_the_host
            yield from lend(packed, backend.stream.raw)
        if packed is not array:
            backend.copy(packed, array)

    def _as_it_is(self, array: DeviceArray, stream: Any) -> Iterator[list[Any]]:
        stream.synchronize()  # MPI knows nothing of streams
        yield [_exported(piece) for piece in _in_pieces(array)]

    def _through_the_host(self, array: DeviceArray, stream: Any) -> Iterator[list[Any]]:
        driver, size = cuda().driver, array.size * array.dtype.itemsize
        if self._pinned.size < size:
            self._pinned = pinned_empty(size, np.uint8)
        host = self._pinned[:size].view(array.dtype)
        driver.memcpy_dtoh_async(host, array.pointer, stream)
        stream.synchronize()
        yield _in_pieces(host)
        driver.memcpy_htod_async(array.pointer, host, stream)
        stream.synchronize()  # before the pinned memory can be freed


def _in_pieces(contiguous: Array) -> list[Array]:
    flat = contiguous.reshape(contiguous.size)
    return [flat[start : start + PIECE] for start in range(0, flat.size, PIECE)]


def _exported(vector: DeviceArray) -> Any:
    layout = {"shape": vector.shape, "typestr": vector.dtype.str, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=layout | {"data": (vector.pointer, False)})
