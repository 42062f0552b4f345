"""Data that is on the GPU already: any array with a ``__cuda_array_interface__``."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from hessianfree.backend.memory import MemoryLimitError, in_words
from hessianfree.cuda.backend import GpuBackend
from hessianfree.cuda.driver.array import DeviceArray
from hessianfree.cuda.driver.kernels import NO_LIMIT, Grid
from hessianfree.cuda.tensor import c_strides, from_interface, require_aligned
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.support.stored import Stored

_ELEMENTS = {"b": "UINT", "u": "UINT", "i": "INT", "f": "FLOAT"}
# A survey reads this many values back, or three rows if that is more.
_SURVEY_VALUES = 2**14


def is_foreign(values: Any) -> bool:
    """Whether `values` is another library's array on the GPU."""
    try:
        return hasattr(values, "__cuda_array_interface__")
    except (RuntimeError, KeyError):  # PyTorch's, for a tensor that it will not hand over
        return True


class Resident:
    """A C-ordered array that stays on the GPU, with as much of NumPy's interface as data needs."""

    def __init__(self, backend: GpuBackend, values: DeviceArray, shape: tuple[int, ...]) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, values.dtype, len(shape), values.size
        #: The backend's view, with an example in each row.
        self.by_example = values.reshape(shape[0], values.size // shape[0])
        self._backend = backend

    @cached_property
    def is_copy(self) -> bool:
        """Whether the memory is the library's."""
        return not is_foreign(self.by_example.owner)

    @classmethod
    @gpu_lock
    def of(
        cls, name: str, array: Any, dtype: np.dtype, memory_limit: int | None = None
    ) -> "Resident":
        """Take in an array as `dtype`. It is copied, on the device, only if it has to be."""
        tensor, _ = from_interface(name, array)
        address, shape, strides, given = tensor.pointer, tensor.shape, tensor.strides, tensor.dtype
        if not (given.kind in _ELEMENTS and given.isnative and given.itemsize <= 8):
            raise TypeError(f"{name} must hold real numbers, not {given}")
        if not 1 <= len(shape) <= 4 or 0 in shape:
            raise ValueError(f"{name} must have 1 to 4 axes and some rows, not shape {shape}")
        require_aligned(name, tensor)

        backend = GpuBackend(dtype)
        backend.device.require_on_card(name, address)
        backend.device.context.synchronize()  # its owner may still be writing it, on any stream
        if given == dtype and strides == c_strides(shape, given.itemsize):
            return cls(
                backend, DeviceArray.contiguous(address, (math.prod(shape),), dtype, array), shape
            )
        if memory_limit is not None and (size := math.prod(shape) * dtype.itemsize) > memory_limit:
            raise MemoryLimitError(
                f"memory_limit is {in_words(memory_limit)}, but {name} would be copied on the GPU, "
                f"to {in_words(size)}: give it C-ordered in {dtype}, or on the host"
            )
        copy = cls(backend, backend.vector(math.prod(shape)), shape)
        by_plane, by_step, by_feature = (0, 0, 0, *strides[1:])[-3:]
        planes, steps, features = (1, 1, 1, *shape[1:])[-3:]
        lines = copy.by_example.reshape(copy.size // features, features)
        backend.launch(
            "read_foreign",
            Grid.over_packs(lines.shape, NO_LIMIT),
            kind=f"{_ELEMENTS[given.kind]}{8 * given.itemsize}",
            address=address,
            by_example=strides[0],
            by_plane=by_plane,
            by_step=by_step,
            by_feature=by_feature,
            planes=planes,
            steps=steps,
            out=lines,
        )
        backend.stream.raw.synchronize()  # its owner may reuse the memory as soon as we return
        return copy

    def __len__(self) -> int:
        return self.shape[0]

    @gpu_lock
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._backend.enter()
        return np.asarray(self._backend.download(self.by_example), dtype).reshape(self.shape)

    def reshape(self, shape: tuple[int, ...]) -> "Resident":
        """The same values in another shape."""
        return self if shape == self.shape else Resident(self._backend, self.by_example, shape)

    @gpu_lock
    def __getitem__(self, indices: np.ndarray) -> "Resident":
        backend, width = self._backend, self.size // len(self)
        backend.enter()
        chosen = backend.vector(len(indices) * width).reshape(len(indices), width)
        backend.take_rows(self.by_example, backend.to_device(indices.astype(np.int64)), chosen)
        return Resident(backend, chosen, (len(indices), *self.shape[1:]))

    @cached_property
    @gpu_lock
    def survey(self) -> np.ndarray:
        """A few made-up examples, on the host, that pass the same checks as all the real ones.

        They have the same least and greatest value in each place, and a NaN wherever any has one.
        """
        backend, values = self._backend, self.by_example
        rows = 3 * min(len(self), max(1, _SURVEY_VALUES // (3 * values.shape[1])))
        out = backend.vector(rows * values.shape[1]).reshape(rows, values.shape[1])
        grid = Grid.over_packs((rows // 3, values.shape[1]), NO_LIMIT)
        backend.launch("survey", grid, values=values, out=out)
        return backend.download(out).reshape(rows, *self.shape[1:])


def surveyed(array: Any) -> Any:
    """What to run checks on: the array itself, unless it is on the GPU or very large."""
    return array.survey if isinstance(array, Resident | Stored) else array
