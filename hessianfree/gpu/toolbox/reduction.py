"""Kernels that fold arrays along some of their axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hessianfree.cuda.driver.kernels import BLOCK, WARP, Grid, ceil_div, power_of_two
from hessianfree.cuda.tensor import Shape, Tensor
from hessianfree.gpu.toolbox import loops
from hessianfree.gpu.toolbox.call import Call
from hessianfree.gpu.toolbox.elementwise import copied
from hessianfree.gpu.toolbox.kernel import Kernel, Plan
from hessianfree.gpu.toolbox.loops import Axis, Loop
from hessianfree.gpu.toolbox.parameters import C_TYPES, named_dtype
from hessianfree.support.fair_lock import gpu_lock

_KEPT, _FOLDED = 0, 1
# One compilation serves all loops whose kept axes, and whose folded ones, merge into so many.
_RANK = 2
_PACKS_PER_THREAD = 16
# As in cuda_src/toolbox/reduction.cuh.
_AHEAD = 4
# How many packs make a row short, and long.
_SHORT, _LONG = 3, 32
# Only the compiler knows the size of a user's struct, so it gets this much room.
_STRUCT_BYTES = 128
_SEVERAL = tuple, list, range
_LITERALS = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", "True": "true", "False": "false"}
_SIZES = {name: dtype.itemsize for dtype, name in C_TYPES.items()}

Axes = int | Sequence[int] | None
Options = tuple[Shape | None, bool]


class ReductionKernel(Kernel):
    """A kernel that maps, folds and maps again, declared and called as in CuPy.

    Parameters
    ----------
    in_params, out_params : str
        As for `ElementwiseKernel`.
    map_expr : str
        The value of one element, from the inputs.
    reduce_expr : str
        Two values ``a`` and ``b`` as one. Their order and grouping are not defined.
    post_map_expr : str
        Assigns the outputs from the folded value ``a``. ``_in_ind.size()`` and ``_out_ind.size()``
        count all the elements of the inputs and of the outputs.
    identity : str, real number or None
        The value that each thread's folding starts from. None is the default value of
        `reduce_type`, which for numbers is 0, and makes folding an empty axis an error.
    name : str
    reduce_type : str or dtype, optional
        The type of the values, by default that of the first output.
    preamble : str

    Examples
    --------
    >>> norm = ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0")
    """

    template = "reduction"
    works_in_place = False
    #: A promise that it only adds up one array of 8 or 16-bit integers, as integers.
    _sums_narrow_integers = False

    def __init__(
        self,
        in_params: str,
        out_params: str,
        map_expr: str,
        reduce_expr: str,
        post_map_expr: str,
        identity: str | float | None,
        name: str = "reduce_kernel",
        reduce_type: Any = None,
        preamble: str = "",
    ) -> None:
        super().__init__(
            in_params,
            out_params,
            name,
            preamble=preamble,
            map_expr=map_expr,
            reduce_expr=reduce_expr,
            post_map_expr=post_map_expr,
            identity="" if identity is None else _literal(identity),
        )
        if not (self.nin and self.nout):
            raise ValueError("in_params and out_params must each have a parameter")
        default = self.parameters[self.nin].type
        self._code["reduce_type"] = _c_type(default if reduce_type is None else reduce_type)

    @gpu_lock
    def __call__(
        self,
        *arguments: Any,
        axis: Axes = None,
        keepdims: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Run it.

        Parameters
        ----------
        *arguments : arrays on the GPU, and numbers
            The inputs, or the inputs and all the outputs. Numbers are cast, and arrays are not.
        axis : int or tuple of int, optional
            The axes to fold; by default all.
        keepdims : bool
            Whether they stay, with length 1.
        out : array on the GPU, or a tuple of them, optional
        stream : stream, optional

        Returns
        -------
        GPUArray, or a tuple of them
        """
        if out is not None:
            if len(arguments) > self.nin:
                raise TypeError(f"{self.name} was given outputs both by position and as out=")
            arguments += out if isinstance(out, tuple) else (out,)
        with Call.on(stream) as call:
            return self.run(call, *arguments, axis=axis, keepdims=keepdims)

    def run(self, call: Call, *arguments: Any, axis: Axes = None, keepdims: bool = False) -> Any:
        """Run it as a part of a call that has begun."""
        options = as_axes("axis", axis), bool(keepdims)
        return self.launch(call, self._take(call, arguments), options)

    def _copy_of(self, call: Call, tensor: Tensor) -> Tensor:
        return copied(call, tensor)

    def _scratch(self, call: Call, plan: Plan) -> list[bytes]:
        partials = call.stream.partials.pointer if len(plan.launches) > 1 else 0
        return [partials.to_bytes(8, "little")]

    def _in_shape(self, arguments: list[Any]) -> Shape:
        shape = self._broadcast(arguments[: self.nin])
        if shape is None:
            raise ValueError(f"{self.name} needs an input array that is not raw")
        return shape

    def _out_shape(self, arguments: list[Any], options: Options) -> Shape:
        return reduced_shape(self._in_shape(arguments), *options)

    def _lay_out(self, call: Call, plan: Plan, arguments: list[Any], options: Options) -> None:
        shape, (axis, keepdims) = self._in_shape(arguments), options
        counts = math.prod(shape), math.prod(plan.out_shape)
        if not counts[1]:
            return
        if not counts[0] and not self._code["identity"]:
            raise ValueError(f"{self.name} has no identity, so it cannot fold an empty axis")
        folded = _folded_axes(shape, axis)
        kept = [each for each in range(len(shape)) if each not in folded]
        places = [kept.index(each) if each in kept else None for each in range(len(shape))]
        walked = self._walked(arguments)
        inputs = [array for index, array in walked.items() if index < self.nin]
        outputs = [array for index, array in walked.items() if index >= self.nin]
        outputs = outputs if keepdims else [array.arranged(*places) for array in outputs]
        axes = loops.axes_of(inputs + outputs, shape, call.samples)
        is_folded = [False, *(each in folded for each in range(len(shape)))]
        raw = [x.size for x in arguments if isinstance(x, Tensor) and x not in walked.values()]
        pack = loops.pack_size(inputs)
        loop, width, x_is_folded = _fastest_loop(axes, is_folded, inputs, pack, max(raw, default=0))

        value_bytes = self._value_bytes(plan)
        most_splits = call.stream.partials_bytes // (loop.size(_KEPT) * width * value_bytes)
        grid = _grid(loop, x_is_folded, call.device.resident_blocks, most_splits)
        stages = [(grid, x_is_folded, 0)]
        if (parts := grid.blocks[1]) > 1:
            lanes = min(power_of_two(ceil_div(parts, _AHEAD)), BLOCK)
            stages.append((_blocks(loop, lanes, False, 1), False, parts))
        for grid, x_is_folded, parts in stages:
            fields = [*loop.head(), *counts, width, x_is_folded, parts]
            plan.launches.append((grid, loop.encode(fields)))
        narrow = _literal(self._sums_narrow_integers)
        self._generate(
            call, plan, arguments, loop, pack, value_bytes=value_bytes, sums_narrow_integers=narrow
        )

    def _value_bytes(self, plan: Plan) -> int:
        name = self._code["reduce_type"]
        return plan.types[name].itemsize if name in plan.types else _SIZES.get(name, _STRUCT_BYTES)


def as_axes(name: str, axes: Any) -> Shape | None:
    """One axis or several, as a tuple."""
    if axes is None:
        return None
    try:
        listed = axes.tolist() if isinstance(axes, np.ndarray) else axes
        return tuple(map(operator.index, listed if isinstance(listed, _SEVERAL) else [listed]))
    except TypeError:
        raise TypeError(
            f"{name} must be None, an integer or a tuple of them, not {axes!r}"
        ) from None


def reduced_shape(shape: Shape, axis: Shape | None, keepdims: bool) -> Shape:
    """What is left of a shape."""
    folded = _folded_axes(shape, axis)
    return tuple(
        1 if i in folded else n for i, n in enumerate(shape) if keepdims or i not in folded
    )


def _folded_axes(shape: Shape, axis: Shape | None) -> Sequence[int]:
    if axis is None:
        return range(len(shape))
    try:
        return normalize_axis_tuple(axis, len(shape))
    except np.exceptions.AxisError:
        raise
    except ValueError:
        raise ValueError(f"axis {axis} names an axis twice") from None


def _fastest_loop(
    axes: list[Axis], is_folded: list[bool], inputs: list[Tensor], pack: int, least_reach: int
) -> tuple[Loop, int, bool]:
    """The loop, the outputs of each thread, and whether the folded axes run along memory."""
    leader = max(range(len(inputs)), key=lambda index: inputs[index].size)
    spaces = [
        loops.merged((a for a, side in zip(axes, is_folded, strict=True) if side == wanted), leader)
        or [Axis(1, (0,) * len(axes[0].strides))]
        for wanted in (False, True)
    ]
    axes = [*spaces[_FOLDED], *spaces[_KEPT]]
    fastest = min(axes, key=lambda axis: loops.pace(axis, leader))
    x_is_folded = fastest is spaces[_FOLDED][0]
    # A thread needs several packs to be worth starting, so it takes several rows if they are short.
    is_short = x_is_folded and math.prod(axis.extent for axis in spaces[_FOLDED]) < _SHORT * pack
    is_consecutive = not is_short and loops.moves_whole_packs(
        fastest, axes, dict(enumerate(inputs)), pack
    )
    is_long = x_is_folded and fastest.extent >= _LONG * pack
    along = fastest if is_consecutive or is_long else max(axes, key=lambda axis: axis.extent)
    loop = Loop.packing(spaces, along, pack, is_consecutive, _RANK, least_reach)
    width = pack if any(along is axis for axis in spaces[_KEPT]) else 1
    return loop, width, x_is_folded


def _grid(loop: Loop, x_is_folded: bool, blocks_wanted: int, most_splits: int) -> Grid:
    outputs, packs = loop.size(_KEPT), loop.size(_FOLDED)
    lanes = power_of_two(ceil_div(packs, _PACKS_PER_THREAD))
    if x_is_folded:  # neighbours should read a cache line together, if that keeps them busy
        lanes = min(max(lanes, min(power_of_two(ceil_div(packs, _AHEAD)), 8)), BLOCK)
    else:
        lanes = min(lanes, BLOCK // WARP)
    lanes = max(lanes, BLOCK // power_of_two(outputs))
    splits = min(blocks_wanted // ceil_div(outputs, BLOCK // lanes), packs // (_AHEAD * lanes))
    return _blocks(loop, lanes, x_is_folded, max(min(splits, most_splits), 1))


def _blocks(loop: Loop, lanes: int, x_is_folded: bool, splits: int) -> Grid:
    """Blocks in which `lanes` threads share each output."""
    others = BLOCK // lanes
    threads = (lanes, others, 1) if x_is_folded else (others, lanes, 1)
    return Grid((ceil_div(loop.size(_KEPT), others), splits), threads)


def _literal(identity: Any) -> Any:
    """A number as C++."""
    if not isinstance(identity, int | float | np.bool_ | np.integer | np.floating):
        return identity
    return _LITERALS.get(str(identity), str(identity))


def _c_type(kind: Any) -> str:
    """A dtype's name in C++. Any other string is C++ already, ``float`` and ``int`` included."""
    if isinstance(kind, str):
        dtype = named_dtype(kind) if kind[-1:].isdigit() else None
        return kind if dtype is None else C_TYPES[dtype]
    try:
        return C_TYPES[np.dtype(kind)]
    except (TypeError, KeyError):
        raise TypeError(f"reduce_type must be a C++ type or a dtype, not {kind!r}") from None
