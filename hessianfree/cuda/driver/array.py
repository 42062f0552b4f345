"""Vectors and matrices in device memory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

#: NumPy has no bfloat16, so arrays of it are marked with an integer type of the same size.
BFLOAT16 = np.dtype(np.uint16)
#: As in ``cuda_src/common.cuh``: the neighbouring columns that a thread moves at once.
PACK = 4


@dataclass(slots=True, eq=False)
class DeviceArray:
    """A view of device memory. Unlike a ``GPUArray`` it has a row stride and zeroed padding."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype
    #: The elements from one stored row to the next.
    stride: int
    #: The shape with the padding, which tensor cores may work on as if it were part of the matrix.
    padded_shape: tuple[int, ...]
    #: Whether the stored rows are this view's columns.
    transposed: bool
    #: Keeps the memory allocated.
    owner: Any

    @classmethod
    def contiguous(
        cls, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any
    ) -> "DeviceArray":
        """A view of memory that has no gaps."""
        return cls(pointer, shape, dtype, max(shape[-1], 1), shape, False, owner)

    @property
    def T(self) -> "DeviceArray":
        """The transposed view."""
        shapes = self.shape[::-1], self.padded_shape[::-1]
        return self._view(self.pointer, *shapes, self.stride, not self.transposed)

    @property
    def padded(self) -> "DeviceArray":
        """The view that includes the padding."""
        return self._view(
            self.pointer, self.padded_shape, self.padded_shape, self.stride, self.transposed
        )

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in order, without gaps."""
        return not self.transposed and (len(self.shape) == 1 or self.stride == self.shape[1])

    @property
    def has_whole_packs(self) -> bool:
        """Whether kernels can read its rows a pack at a time, and find zeros beyond their ends."""
        start = self.pointer // self.dtype.itemsize
        return all(count % PACK == 0 for count in (start, self.stride, self.padded_shape[1]))

    def reshape(self, *shape: int) -> "DeviceArray":
        """A contiguous array in another shape."""
        assert self.is_contiguous and math.prod(shape) == self.size
        return DeviceArray.contiguous(self.pointer, shape, self.dtype, self.owner)

    def __getitem__(self, key: slice | tuple[slice, slice]) -> "DeviceArray":
        assert not self.transposed
        strides = (self.stride, 1)[-len(self.shape) :]
        shape, padded, offset = list(self.shape), list(self.padded_shape), 0
        stride = self.stride
        for axis, part in enumerate(key if isinstance(key, tuple) else (key,)):
            chosen = range(shape[axis])[part]
            if chosen.step > 1:
                assert axis == 0 and len(shape) == 2
                stride *= chosen.step
            if len(chosen) != shape[axis]:  # what lies beyond a part is no padding
                shape[axis] = padded[axis] = len(chosen)
                offset += chosen.start * strides[axis]
        pointer = self.pointer + offset * self.dtype.itemsize
        return self._view(pointer, tuple(shape), tuple(padded), stride, False)

    def _view(
        self,
        pointer: int,
        shape: tuple[int, ...],
        padded: tuple[int, ...],
        stride: int,
        transposed: bool,
    ) -> "DeviceArray":
        # ``dataclasses.replace`` is several times slower, and a first update makes thousands.
        return DeviceArray(pointer, shape, self.dtype, stride, padded, transposed, self.owner)


def with_padding(*arrays: Any) -> tuple[Any, ...]:
    """Matrices of one width with their columns of padding, if all have them. None stays None.

    Narrow rows are then whole packs, which suits kernels that turn zeros into zeros.
    """
    if len({array.padded_shape[-1] for array in arrays if array is not None}) > 1:
        return arrays
    return tuple([array and _widened(array) for array in arrays])


def _widened(array: DeviceArray) -> DeviceArray:
    width = array.padded_shape[-1]
    return array if width == array.shape[-1] else replace(array, shape=(*array.shape[:-1], width))
