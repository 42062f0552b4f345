"""Arrays on the device with any shape and strides, whoever owns them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

Shape = tuple[int, ...]
#: The most that one instruction moves, and so the alignment that is worth having.
ALIGNMENT = 16
_SHAPES_KEPT = 256


@dataclass(slots=True, eq=False)
class Tensor:
    """A view of device memory. In a `BatchRunner` it describes one sample, and stands for all."""

    pointer: int
    shape: Shape
    #: In bytes.
    strides: Shape
    dtype: np.dtype
    #: The bytes from one sample to the next.
    spacing: int = 0
    #: The array that users hold, if there is one. It keeps the memory allocated.
    array: Any = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def result(self) -> Any:
        """What a public function returns for it."""
        return self if self.array is None else self.array

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order, without gaps."""
        wanted = c_strides(self.shape, self.dtype.itemsize)
        return all(
            n <= 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def layout(self) -> tuple[Any, ...]:
        """All that the plan of a launch depends on."""
        return self.dtype, self.shape, self.strides, self.spacing, self.pointer % ALIGNMENT

    def arranged(self, *axes: int | None) -> "Tensor":
        """A view with the given axes in that order, and a new one of length 1 for each None."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return Tensor(self.pointer, shape, strides, self.dtype, self.spacing, self.array)

    def broadcast(self, shape: Shape) -> "Tensor":
        """A view that repeats the elements, in a shape that they broadcast to."""
        own = (0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        strides = (*(0,) * (len(shape) - len(self.shape)), *own)
        return Tensor(self.pointer, shape, strides, self.dtype, self.spacing, self.array)

    def overlaps(self, other: "Tensor") -> bool:
        """Whether they may share memory."""
        low, high = _reach(self.shape, self.strides)
        other_low, other_high = _reach(other.shape, other.strides)
        gap = other.pointer - self.pointer
        meet = (
            low - other_high - other.dtype.itemsize < gap < high + self.dtype.itemsize - other_low
        )
        return meet and self.size > 0 and other.size > 0

    def coincides(self, other: "Tensor") -> bool:
        """Whether each element lies just where the other's does."""
        return self.pointer == other.pointer and self.layout == other.layout


def from_interface(name: str, array: Any) -> tuple[Tensor, dict[str, Any]]:
    """Another library's array, and its ``__cuda_array_interface__``."""
    try:
        interface = array.__cuda_array_interface__
    except AttributeError:
        raise TypeError(
            f"{name} must be an array on the GPU (see pycuda.gpuarray.to_gpu), "
            f"not {type(array).__name__}"
        ) from None
    except (RuntimeError, KeyError) as error:  # PyTorch's, for a tensor that it keeps to itself
        raise TypeError(f"{name} cannot be read on the GPU: {error}") from None
    if interface.get("mask") is not None:
        raise TypeError(f"{name} must not have a mask")
    shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
    strides = interface.get("strides")
    strides = tuple(map(int, strides)) if strides else c_strides(shape, dtype.itemsize)
    return Tensor(int(interface["data"][0] or 0), shape, strides, dtype, 0, array), interface


def require_aligned(name: str, array: Tensor) -> None:
    """Raise an error unless the GPU can address each element."""
    itemsize = array.dtype.itemsize
    if array.size and any(offset % itemsize for offset in (array.pointer, *_steps(array))):
        raise ValueError(f"{name}'s address and strides must be multiples of {itemsize} bytes")


def require_writable(name: str, array: Tensor, samples: int) -> None:
    """Raise an error if several results would go to one place."""
    if (0 in _steps(array) or (samples > 1 and not array.spacing)) and array.size:
        raise ValueError(f"{name} is written, so it cannot be broadcast, or shared by samples")


def _steps(array: Tensor) -> list[int]:
    """The strides that lead to another element."""
    return [stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]


@lru_cache(_SHAPES_KEPT)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The least and the greatest offset of an element."""
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


@lru_cache(_SHAPES_KEPT)
def c_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of a contiguous array."""
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent or 1
    return tuple(reversed(strides))


def broadcast_shape(shapes: dict[str, Shape]) -> Shape:
    """The shape that some named shapes broadcast to."""
    if len(distinct := set(shapes.values())) == 1:  # the usual case, and NumPy is slow at it
        return distinct.pop()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"these shapes do not broadcast together: {listed}") from None
