"""Laying a loop over strided arrays out on threads, for ``cuda_src/toolbox/packs.cuh``.

A thread takes a pack of elements along one axis. Where it can, that is 16 bytes in a row, moved by
one instruction. Otherwise its items lie far apart, and neighbouring threads take neighbours.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hessianfree.cuda.driver.kernels import ceil_div
from hessianfree.cuda.tensor import ALIGNMENT, Shape, Tensor

# Up to here, 32 bits have room for an offset, and for a thread that steps past the end.
NARROW_LIMIT = 2**30
# Rows of fewer packs than this should not end in a short one.
_MANY_PACKS = 16
# In a transposition, so many neighbouring threads read from one row of the source.
_READERS_PER_ROW = 4


class Axis(NamedTuple):
    """An axis of a loop, with each array's stride along it, in elements."""

    extent: int
    strides: Shape

    def split(self, inner: int) -> tuple["Axis", "Axis"]:
        """An axis of `inner`, and one over such pieces. They may reach past the end."""
        outer = Axis(ceil_div(self.extent, inner), tuple(inner * each for each in self.strides))
        return Axis(inner, self.strides), outer


def axes_of(arrays: Sequence[Tensor], shape: Shape, samples: int) -> list[Axis]:
    """The axis of the samples, and then those of a shape that the arrays broadcast to."""
    columns = [
        [
            stride // array.dtype.itemsize
            for stride in (array.spacing, *array.broadcast(shape).strides)
        ]
        for array in arrays
    ]
    return [
        Axis(extent, tuple(column[axis] for column in columns))
        for axis, extent in enumerate((samples, *shape))
    ]


def merged(axes: Iterable[Axis], leader: int) -> list[Axis]:
    """As few axes as cover the same elements, from the `leader` array's fastest to its slowest."""
    found: list[Axis] = []
    slowest_first = sorted(axes, key=lambda axis: pace(axis, leader), reverse=True)
    for axis in reversed(slowest_first):
        if found and axis.strides == tuple(found[-1].extent * each for each in found[-1].strides):
            found[-1] = Axis(found[-1].extent * axis.extent, found[-1].strides)
        elif axis.extent != 1:
            found.append(axis)
    return found


def pace(axis: Axis, array: int) -> float:
    """How far apart an array's elements lie along an axis. Repeats count as the farthest."""
    return abs(axis.strides[array]) or math.inf


def pack_size(arrays: Sequence[Tensor]) -> int:
    """How many items a thread takes at once."""
    return ALIGNMENT // max((array.dtype.itemsize for array in arrays), default=4)


def moves_whole_packs(
    along: Axis, axes: Sequence[Axis], arrays: dict[int, Tensor], pack: int
) -> bool:
    """Whether each of the numbered arrays either repeats along an axis, or has aligned packs."""
    if along.extent % pack and along.extent < _MANY_PACKS * pack:
        return False
    return all(
        along.strides[index] == 0
        or (
            along.strides[index] == 1
            and array.pointer % (pack * array.dtype.itemsize) == 0
            and all(axis is along or axis.strides[index] % pack == 0 for axis in axes)
        )
        for index, array in arrays.items()
    )


@dataclass
class Loop:
    """The axes over which threads count packs, in one space or in two.

    After the arrays' strides, each axis has that of the position along the packed axis.
    """

    spaces: list[list[Axis]]
    #: The length of the packed axis, and the strides from item to item.
    packed: Axis
    rank: int
    is_wide: bool

    @classmethod
    def packing(
        cls,
        spaces: list[list[Axis]],
        along: Axis,
        pack: int,
        is_consecutive: bool,
        least_rank: int,
        least_reach: int = 0,
    ) -> "Loop":
        """Pack one of the axes: into consecutive items, or into items that are evenly spread."""
        marked = Axis(along.extent, (*along.strides, 1))
        if is_consecutive:
            items, packs = marked.split(pack)
        else:
            packs, items = marked.split(max(ceil_div(along.extent, pack), 1))
        counted = [
            [packs if axis is along else Axis(axis.extent, (*axis.strides, 0)) for axis in space]
            for space in spaces
        ]
        axes = [axis for space in spaces for axis in space]
        reaches = (
            sum(abs(axis.strides[index]) * (axis.extent - 1) for axis in axes)
            for index in range(len(along.strides))
        )
        reach = max(least_reach, math.prod(axis.extent or 1 for axis in axes), *reaches)
        rank = max(least_rank, *map(len, spaces))
        return cls(counted, Axis(along.extent, items.strides), rank, reach > NARROW_LIMIT)

    def put_readers_first(self, place: int) -> None:
        """Count a few packs of an axis before all else, so that reads and writes both coalesce."""
        (axes,) = self.spaces
        few, axes[place] = axes[place].split(min(_READERS_PER_ROW, axes[place].extent))
        axes.insert(0, few)
        self.rank = max(self.rank, len(axes))

    def size(self, space: int) -> int:
        """The number of packs in a space."""
        return math.prod(axis.extent for axis in self.spaces[space])

    def head(self) -> list[int]:
        """The fields of each ``Space``, and of the ``PackedAxis``."""
        fields = []
        for space, axes in enumerate(self.spaces):
            fields.append(self.size(space))
            for extent in self._padded([axis.extent or 1 for axis in axes], 1)[:-1]:
                shift = (extent - 1).bit_length()
                fields += [extent, ((2**shift - extent) << 32) // extent + 1, shift]
        return [*fields, self.packed.extent, *self.walk(-1)]

    def walk(self, array: int) -> list[int]:
        """The fields of an array's ``Walk``."""
        strides = (self._padded([axis.strides[array] for axis in axes], 0) for axes in self.spaces)
        return [self.packed.strides[array], *(stride for space in strides for stride in space)]

    def encode(self, fields: list[int]) -> bytes:
        """Fields of type ``Index``, as a kernel's argument."""
        encoded = (
            np.array(fields, np.int64).astype(np.int64 if self.is_wide else np.int32).tobytes()
        )
        return encoded + bytes(-len(encoded) % 8)

    def _padded(self, values: list[int], filler: int) -> list[int]:
        return values + [filler] * (self.rank - len(values))
