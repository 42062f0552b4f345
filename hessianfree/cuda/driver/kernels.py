"""Compiling the kernels, and launching them with checked arguments."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Activation, Penalty
from hessianfree.cuda.driver import early_starts, graphs, nvcc, sources
from hessianfree.cuda.driver.array import BFLOAT16, PACK, DeviceArray
from hessianfree.cuda.driver.sources import Parameter, Variant

# As in cuda_src/common.cuh and tensor_cores.cuh.
BLOCK, WARP, NARROW = 256, 32, 128

NO_LIMIT = 2**31 - 1
_MAX_GRID_Y = 65535
_DTYPES: dict[str, np.dtype] = {
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "Bfloat16": BFLOAT16,
    "Index": np.dtype(np.int64),
    "int": np.dtype(np.int32),
}
_SPARE_WORKERS = 8
_VARIANT_OF = {
    np.dtype(np.float32): sources.FLOAT32,
    np.dtype(np.float64): sources.FLOAT64,
    BFLOAT16: sources.MIXED,
}


class Grid(NamedTuple):
    """The shape of a launch."""

    blocks: tuple[int, int]
    threads: tuple[int, int, int]

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return self.blocks[0] * self.blocks[1]

    @classmethod
    @lru_cache(maxsize=1024)
    def over_packs(
        cls, shape: tuple[int, ...], most: int, rows_each: int = 1, least_width: int = WARP
    ) -> "Grid":
        """For ``for_each_pack``, with at `most` so many blocks."""
        rows, cols = shape if len(shape) == 2 else (1, *shape)
        packs = ceil_div(cols, PACK)
        tall = min(power_of_two(rows), BLOCK // min(power_of_two(packs), least_width))
        wide = BLOCK // tall
        across = max(1, min(ceil_div(packs, wide), most))
        down = min(ceil_div(rows, tall * rows_each), most // across, _MAX_GRID_Y)
        return cls((across, max(down, 1)), (wide, tall, 1))

    @classmethod
    @lru_cache(maxsize=1024)
    def over_whole_rows(cls, shape: tuple[int, ...], most: int) -> "Grid":
        """For ``for_each_whole_row``: a thread for each pack of a row, up to a warp."""
        wide = min(power_of_two(ceil_div(shape[1], PACK)), WARP)
        tall = BLOCK // wide
        return cls((1, max(1, min(ceil_div(shape[0], tall), most, _MAX_GRID_Y))), (wide, tall, 1))

    @classmethod
    def over_tiles(cls, shape: tuple[int, ...], side: int, width: int) -> "Grid":
        """A block that is `width` threads wide for each square tile of a matrix."""
        tiles = ceil_div(shape[0], side) * ceil_div(shape[1], side)
        return cls((max(1, min(tiles, NO_LIMIT)), 1), (width, BLOCK // width, 1))


ONE_BLOCK = Grid((1, 1), (BLOCK, 1, 1))


def ceil_div(a: int, b: int) -> int:
    """``a / b``, rounded up."""
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    """The least one that is so large."""
    return 1 << max(at_least - 1, 0).bit_length()


class Generated(NamedTuple):
    """Stands for a member of an enumeration: the kernel is compiled again, around this code."""

    source: str


def kind_of(function: Activation | Penalty) -> str | Generated:
    """The argument that selects a nonlinearity or a penalty."""
    return Generated(function.source) if function.source else function.name


def formula_arguments(f: Activation) -> dict[str, Any]:
    """The arguments with which a kernel selects a nonlinearity."""
    constants = (*f.constants, 0, 0, 0, 0)[:4]
    return {"kind": kind_of(f)} | {f"c{i}": value for i, value in enumerate(constants)}


def argument_format(parameters: list[Parameter]) -> str:
    """How the arguments are packed, in the notation of the module ``struct``."""
    return "".join("Pqqq" if p.is_view else "d" if p.type == "double" else "q" for p in parameters)


def compile_ahead(units: Sequence[str], dtype: np.dtype, capability: tuple[int, int]) -> None:
    """Start on those of a net's units that the disk has nothing of, and return at once."""
    variant = _VARIANT_OF[dtype]

    def is_new(unit: str) -> bool:
        return not any(
            nvcc.Build(x, capability).is_stored() for x in sources.programs(unit, variant)
        )

    if new := list(filter(is_new, units)):
        # Only a large net rounds its signals, so that is worth a guess only with cores to spare.
        may_round = variant == sources.FLOAT32 and capability >= (8, 0)
        mixed = [sources.MIXED] * (may_round and nvcc.workers() >= _SPARE_WORKERS)
        programs = [x for v in (variant, *mixed) for unit in new for x in sources.programs(unit, v)]
        nvcc.compile_ahead([nvcc.PROBE_PROGRAM, *programs], capability)


class Kernels:
    """The kernels of one context.

    A file's variant is compiled at its first use and kept on disk. Meanwhile, other cores compile
    the rest of its unit.
    """

    def __init__(self, capability: tuple[int, int]) -> None:
        self._capability = capability
        self._can_start_early = early_starts.are_possible(capability)
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str, Variant, str], _Function] = {}

    def load_unit(self, unit: str, variant: Variant) -> None:
        """Load all its files now."""
        for file in sources.units()[unit]:
            self._module(sources.program(variant, file), file, variant)

    def load(self, name: str, dtype: np.dtype) -> None:
        """Load a kernel's file now, since a capture cannot."""
        file, variant = sources.signatures()[name].file, _VARIANT_OF[dtype]
        self._module(sources.program(variant, file), file, variant)

    def launch(
        self, name: str, grid: Grid, stream: Any, default: np.dtype, arguments: dict[str, Any]
    ) -> None:
        """Launch the variant that the arrays' types call for, or else the one for `default`."""
        kind = arguments.get("kind")
        formula = kind.source if isinstance(kind, Generated) else ""
        key = name, _VARIANT_OF[_signal_type(name, arguments, default)], formula
        if key not in self._functions:
            self._functions[key] = self._load(*key)
        function, packers, waits = self._functions[key]
        assert len(arguments) == len(packers), f"{name} takes {list(packers)}"
        values: list[Any] = []
        for parameter, pack in packers.items():
            values += pack(arguments[parameter])
        if waits and self._can_start_early and graphs.is_capturing():
            early_starts.let_next_start_early(stream)
        function.prepared_async_call(*grid, stream, *values)

    def _load(self, name: str, variant: Variant, formula: str) -> "_Function":
        file, parameters, waits = sources.signatures()[name]
        if formula:
            module = self._module(sources.formula_program(name, variant, formula), file, variant)
        else:
            module = self._module(sources.program(variant, file), file, variant)
        function = module.get_function(name).prepare(argument_format(parameters))
        return _Function(function, {p.name: _packer(p, variant) for p in parameters}, waits)

    def _module(self, program: str, file: str, variant: Variant) -> Any:
        if program not in self._modules:
            unit = sources.unit_of(file)
            if unit != sources.RARE and not nvcc.Build(program, self._capability).is_stored():
                nvcc.compile_ahead(sources.programs(unit, variant), self._capability)
            self._modules[program] = nvcc.compiled(program).module
        return self._modules[program]


class _Function(NamedTuple):
    """A compiled kernel, with what turns each of its arguments into numbers."""

    prepared: Any
    packers: dict[str, Callable[[Any], tuple[Any, ...]]]
    waits: bool


def _signal_type(kernel: str, arguments: dict[str, Any], default: np.dtype) -> np.dtype:
    for name in _signals_of(kernel):
        if arguments[name] is not None:
            return arguments[name].dtype
    return default


@cache
def _signals_of(kernel: str) -> list[str]:
    return [each.name for each in sources.signatures()[kernel].parameters if each.type == "Signal"]


def _packer(parameter: Parameter, variant: Variant) -> Callable[[Any], tuple[Any, ...]]:
    kind = {"Real": variant.real, "Signal": variant.signal}.get(parameter.type, parameter.type)
    if parameter.is_view:
        return partial(_pack_view, parameter.name, _DTYPES[kind])
    if parameter.type == "double":
        return lambda number: (float(number),)
    if parameter.type == "Index":
        return lambda number: (int(number),)
    members = sources.enumerations()[parameter.type]
    # A generated kernel never looks.
    return lambda member: (0 if isinstance(member, Generated) else members.index(member),)


def _pack_view(name: str, dtype: np.dtype, array: DeviceArray | None) -> tuple[int, ...]:
    if array is None:
        return 0, 0, 0, 0
    assert array.dtype == dtype, f"{name} is {array.dtype}, not {dtype}"
    assert not array.transposed, f"{name} is transposed"
    rows, cols = array.shape if len(array.shape) == 2 else (1, array.shape[0])
    return array.pointer, rows, cols, array.stride
