"""Kernels that run the user's statements for each element."""

import math
import re
from typing import Any

import numpy as np

from hessianfree.cuda.driver.kernels import BLOCK, Grid, ceil_div
from hessianfree.cuda.tensor import Shape, Tensor, c_strides
from hessianfree.gpu.toolbox import loops
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.kernel import Kernel, Plan
from hessianfree.gpu.toolbox.loops import Axis, Loop
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.support.validation import whole_number

# One compilation serves all loops that merge into so many axes.
_RANK = 4
# Shorter rows than this are close enough together for the cache to transpose them.
_SHORT_ROW = 8


class ElementwiseKernel(Kernel):
    """A kernel that runs some C++ for each element, declared and called as in CuPy.

    The outputs decide a letter's type, or else the input arrays, or else the numbers. An input that
    an output could overwrite is copied first. The kernel is compiled for each set of types, and
    again for a number in place of an array, for another rank of ``raw`` array, for views whose axes
    do not merge into a few, and with 64-bit indices beyond 2³⁰ elements.

    Parameters
    ----------
    in_params, out_params : str
        ``[raw] TYPE name``, separated by commas. ``TYPE`` is the name of a dtype, or one letter
        that the arguments decide. ``raw`` arrays do not broadcast, and are indexed by hand.
    operation : str
        Statements, in which ``i`` is the element's index and ``_ind.size()`` the count.
    name : str
        For errors and profilers.
    preamble : str
        Code that comes first, such as ``__device__`` functions.

    Examples
    --------
    >>> squared_difference = ElementwiseKernel("T x, T y", "T z", "z = (x - y) * (x - y)")
    """

    template = "elementwise"
    works_in_place = True

    def __init__(
        self,
        in_params: str,
        out_params: str,
        operation: str,
        name: str = "kernel",
        preamble: str = "",
    ) -> None:
        super().__init__(in_params, out_params, name, preamble=preamble, operation=operation)
        self._needs_index = bool(re.search(r"\bi\b", f"{preamble} {operation}"))

    @gpu_lock
    def __call__(self, *arguments: Any, size: int | None = None, stream: Any = None) -> Any:
        """Run it.

        Parameters
        ----------
        *arguments : arrays on the GPU, and numbers
            The inputs, or the inputs and all the outputs. Numbers are cast, and arrays are not.
        size : int, optional
            How many elements to run over, if all the arrays are ``raw``.
        stream : stream, optional

        Returns
        -------
        GPUArray, or a tuple of them
        """
        if size is not None:
            size = None if size == -1 else whole_number("size", size, 0)  # CuPy's default is -1
        with Call.on(stream) as call:
            return self.run(call, *arguments, size=size)

    def run(self, call: Call, *arguments: Any, size: int | None = None) -> Any:
        """Run it as a part of a call that has begun."""
        return self.launch(call, self._take(call, arguments), size)

    def _copy_of(self, call: Call, tensor: Tensor) -> Tensor:
        return copied(call, tensor)

    def _out_shape(self, arguments: list[Any], size: int | None) -> Shape:
        shape = self._broadcast(arguments)
        if shape is None:
            if size is None:
                raise ValueError(f"{self.name} needs size=, or an array that is not raw")
            return (size,)
        if size is not None:
            raise ValueError(f"{self.name} takes size= only if all its arrays are raw")
        for parameter in self.parameters[len(arguments) :]:
            if parameter.is_raw:
                raise ValueError(f"{parameter.name} is raw, so its size is unknown: pass it")
        return shape

    def _lay_out(self, call: Call, plan: Plan, arguments: list[Any], size: int | None) -> None:
        shape, count = plan.out_shape, math.prod(plan.out_shape)
        if not count:
            return
        arrays = list(self._walked(arguments).values())
        strides = c_strides(shape, 1) if self._needs_index else (0,) * len(shape)
        index = Tensor(0, shape, strides, np.dtype(np.uint8))
        leader = max(len(arrays) - 1, 0)  # an output, if there is one
        axes = loops.merged(loops.axes_of([*arrays, index], shape, call.samples), leader)
        axes = axes or [Axis(1, (0,) * (len(arrays) + 1))]
        raw = [x for x in arguments if isinstance(x, Tensor) and x not in arrays]
        pack = loops.pack_size(arrays)
        if raw:
            # Code may loop over a raw array, so a small job should get a thread for each element.
            is_small = count * call.samples < pack * BLOCK * call.device.resident_blocks
            loop = _spread(axes, 1 if is_small else pack, max(x.size for x in raw))
        else:
            loop = _fastest_loop(axes, arrays, pack)
        grid = Grid((ceil_div(loop.size(0), BLOCK), 1), (BLOCK, 1, 1))
        plan.launches = [(grid, loop.encode([*loop.head(), *loop.walk(len(arrays)), count]))]
        self._generate(call, plan, arguments, loop, pack)


def _fastest_loop(axes: list[Axis], arrays: list[Tensor], pack: int) -> Loop:
    if loops.moves_whole_packs(axes[0], axes, dict(enumerate(arrays)), pack):
        return Loop.packing([axes], axes[0], pack, True, _RANK)
    for array in range(len(arrays)):
        if abs(axes[0].strides[array]) < _SHORT_ROW or axes[0].extent < _SHORT_ROW:
            continue
        for place, axis in enumerate(axes):
            if axis.strides[array] == 1 and axis.extent >= pack:  # this array is transposed
                loop = Loop.packing([axes], axis, pack, True, _RANK)
                loop.put_readers_first(place)
                return loop
    return _spread(axes, pack)


def _spread(axes: list[Axis], pack: int, least_reach: int = 0) -> Loop:
    longest = max(axes, key=lambda axis: axis.extent)
    return Loop.packing([axes], longest, pack, False, _RANK, least_reach)


COPY = ElementwiseKernel("X x", "Z out", "out = Z(x)", "copy")


def copied(call: Call, tensor: Tensor, dtype: np.dtype | None = None) -> Tensor:
    """A contiguous copy, by default of the same dtype."""
    copy = call.empty(tensor.shape, tensor.dtype if dtype is None else dtype)
    COPY.launch(call, [tensor, copy])
    return copy
