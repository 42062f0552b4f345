"""The GPU backend as it allocates, without the GPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hessianfree.backend.memory import Dry
from hessianfree.cuda.driver.array import DeviceArray

_ALIGNED_ADDRESS = 2**20


class _Owner:
    """Lives as long as any view of an array."""


class DryLaunches(Dry):
    """Mixed into the backend, which then chooses the same layouts and kernels but launches none."""

    def launch(self, kernel: str, grid: Any, /, **arguments: Any) -> None:
        pass

    def matmul(self, *arguments: Any, **options: Any) -> None:
        pass

    @contextmanager
    def branch(self) -> Iterator[None]:
        yield

    def await_background(self) -> None:
        pass

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        self.charge(owner := _Owner(), math.prod(shape) * dtype.itemsize)
        return DeviceArray.contiguous(_ALIGNED_ADDRESS, shape, dtype, owner)

    def _clear(self, contiguous: DeviceArray) -> None:
        pass

    def _partials(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return DeviceArray.contiguous(_ALIGNED_ADDRESS, shape, dtype, None)
