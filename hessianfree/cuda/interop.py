"""Between PyCUDA's ``GPUArray``, which users hold, and the backend's views."""

import math
import sys
from typing import Any

import numpy as np

from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import cuda


def is_gpu_array(value: Any) -> bool:
    """Whether `value` is a ``GPUArray``. If PyCUDA has not been imported, nothing is."""
    module = sys.modules.get("pycuda.gpuarray")
    return module is not None and isinstance(value, module.GPUArray)


def checked(name: str, array: Any, dtype: np.dtype | None = None) -> Any:
    """Return `array` if it is a contiguous ``GPUArray`` of `dtype`, by default of any float.

    It must be on the current card.
    """
    if not is_gpu_array(array):
        raise TypeError(
            f"{name} must be a GPUArray (see pycuda.gpuarray.to_gpu), not {type(array).__name__}"
        )
    allowed = (np.dtype(np.float32), np.dtype(np.float64)) if dtype is None else (dtype,)
    if array.dtype not in allowed:
        raise TypeError(
            f"{name} must have dtype {' or '.join(map(str, allowed))}, not {array.dtype}"
        )
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous, not a transposed or strided view")
    current_device().require_on_card(name, int(array.gpudata or 0))
    return array


def view(array: Any, *shape: int) -> DeviceArray:
    """The backend's view of a checked array, in a shape with as many elements."""
    assert math.prod(shape) == array.size
    return DeviceArray.contiguous(int(array.gpudata or 0), shape, array.dtype, array)


def output(out: Any, shape: tuple[int, ...], dtype: np.dtype, stream: Any = None) -> Any:
    """Return `out`, checked, or else a new array."""
    if out is None:
        # The pool is safe only for work that is ordered with the main stream.
        device = current_device()
        allocator = device.settled_pool().allocate if stream is None else device.pool.allocate_alone
        return cuda().gpuarray.empty(shape, dtype, allocator=allocator)
    if checked("out", out, dtype).shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    return out


def overlap(a: Any, b: Any) -> bool:
    """Whether two contiguous arrays share memory."""
    if not (a.size and b.size):
        return False
    start_a, start_b = int(a.gpudata), int(b.gpudata)
    return start_a < start_b + b.nbytes and start_b < start_a + a.nbytes
