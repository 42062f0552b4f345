"""The memory of the NumPy backend."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.backend.contract import Array, Backend, Precision
from hessianfree.backend.memory import Dry, Feeder, MemoryFacts
from hessianfree.support import host_memory


class NumpyMemory(Backend):
    """Nothing enforces its limit: the plans leave room for NumPy's temporary arrays."""

    is_host = True
    temporaries = 5

    def __init__(self, dtype: DTypeLike, memory_limit: int | None = None) -> None:
        super().__init__(dtype)
        self.memory_limit = memory_limit

    def free_bytes(self) -> int:
        return host_memory.free_bytes()

    def feeder(self) -> Feeder:
        return _Reader()

    def dry(self) -> Any:
        return _dry_twin(type(self))(self.dtype)


class _Reader:
    @contextmanager
    def fed(self, arrays: Sequence[Any], indices: np.ndarray) -> Iterator[list[Array]]:
        yield [np.asarray(array[indices]).reshape(len(indices), -1) for array in arrays]


class _Shapes(Dry):
    """Arrays whose entries are all in one place."""

    dtype: np.dtype

    def vector(self, size: int, dtype: DTypeLike | None = None) -> Array:
        return self._array((size,), np.dtype(dtype or self.dtype))

    def matrix(self, rows: int, cols: int, precision: Precision = Precision.FULL) -> Array:
        return self._array((rows, cols), self.dtype)

    def convolution(self, *arguments: Any) -> Any:
        allocated = super().convolution(*arguments)  # type: ignore[misc]
        allocated.refresh = allocated.apply = allocated.gradient = allocated.transpose = _skip
        return allocated

    def _array(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        array = np.ndarray(shape, dtype, bytearray(dtype.itemsize), strides=[0] * len(shape))
        self.charge(array, math.prod(shape) * dtype.itemsize)
        return array


@cache
def _dry_twin(kind: Any) -> type:
    """A backend's class, with every plain primitive left out."""
    primitives = Backend.__abstractmethods__ - MemoryFacts.__abstractmethods__ - set(dir(_Shapes))
    primitives |= {name for name in dir(Backend) if name.startswith("scan_")} - {"scan_operand"}
    primitives |= {"shift_multiply"}
    return type(f"Dry{kind.__name__}", (_Shapes, kind), dict.fromkeys(primitives, _skip))


def _skip(*arguments: Any, **options: Any) -> None:
    pass
