"""Arrays whose ufuncs run on all threads.

Each thread calls NumPy's own inner loop on its share, so the results are NumPy's to the bit. That
leaves it free to go by the clock whether threads are used.
"""

import ctypes
import sys
import time
from functools import cache
from typing import Any

import numpy as np

from hessianfree.backend import cpu_threads, cpu_tuning
from hessianfree.backend.compiled import call_c, compiled, helper, on_threads

_INPUT = "readonly", "aligned", "copy", "overlap_assume_elementwise"
_OUTPUT = "writeonly", "allocate", "no_broadcast", "overlap_assume_elementwise"


class Threaded(np.ndarray):
    """A view of an array. What the threads cannot do with it, NumPy does."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs, (out, *_) = tuple(map(_plain, inputs)), options.get("out", [None])
        if method == "__call__" and options.keys() <= {"out"}:
            result = _call(ufunc, inputs, _plain(out))
            if result is not None:
                return result.view(Threaded) if out is None else out
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        return getattr(ufunc, method)(*inputs, **options)

    def __setitem__(self, key: Any, value: Any) -> None:
        is_view = key is ... or isinstance(key, slice)
        if not is_view or _call(np.positive, (_plain(value),), _plain(self)[key]) is None:
            super().__setitem__(key, value)


class _Patience:
    """Says whether threads pay: not for a short program, and not on a busy machine."""

    def __init__(self) -> None:
        self._values, self._pause_ends = 0, 0.0

    def threads_for(self, values: int) -> int:
        """How many should work on an array of this size."""
        tuned = cpu_tuning.THREADS
        if values < 2 * tuned.block:
            return 1
        self._values += values
        has_started = self._values > tuned.start_up or "numba" in sys.modules
        return cpu_threads.thread_count() if has_started and not self.is_pausing() else 1

    def is_pausing(self) -> bool:
        return time.perf_counter() < self._pause_ends

    def note(self, values: int, started: float) -> None:
        """Pause if threads with so many values each have taken too long."""
        now, tuned = time.perf_counter(), cpu_tuning.THREADS
        lost = now - started - values * tuned.seconds_a_value
        self._pause_ends = now + min(tuned.pause * lost, tuned.longest_pause)


PATIENCE = _Patience()


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Threaded) else value


def _call(ufunc: np.ufunc, inputs: tuple[Any, ...], out: np.ndarray | None) -> np.ndarray | None:
    """The result, or None if this is left to NumPy."""
    size = max(getattr(each, "size", 1) for each in (*inputs, out))
    if size < cpu_tuning.THREADS.block or PATIENCE.is_pausing():
        return None
    if "raise" in np.geterr().values():  # the threads report no overflow
        return None
    kinds: Any = tuple(getattr(each, "dtype", type(each)) for each in inputs)
    if (loop := _inner_loop(ufunc, kinds, None if out is None else out.dtype)) is None:
        return None
    function, data, dtypes = loop
    _keep_freed_memory()
    flags: Any = [_INPUT] * len(inputs) + [_OUTPUT]
    operands = np.nditer(
        [*map(_cast, inputs, dtypes), out], ["external_loop", "copy_if_overlap"], flags, dtypes
    )
    with operands:  # its views have the fewest axes, in the order of memory
        views, pool = operands.itviews, cpu_threads.pool()
        table = np.array([(view.ctypes.data, *view.strides[::-1]) for view in views]).T.copy()
        shape, started = np.array(views[0].shape[::-1]), time.perf_counter()
        _run(pool, function, data, shape, table)
        PATIENCE.note(max(size // pool[1], cpu_tuning.THREADS.block), started)
        return operands.operands[-1] if out is None else out


@cache
def _keep_freed_memory() -> None:
    """Or glibc would hand the large blocks' temporary arrays back, and each fault in anew.

    It keeps twice the largest allocation, under 32 MiB, that was ever freed.
    """
    np.empty(30 << 20, np.uint8)


def _cast(value: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, np.ndarray) and value.dtype.kind == "b" and value.flags.c_contiguous:
        result = np.empty(value.shape, dtype)
        _convert(cpu_threads.pool(), value.ravel(), result.ravel())
        return result
    return np.asarray(value, dtype)


class _UFunc(ctypes.Structure):
    """The start of ``PyUFuncObject``, in NumPy's C API."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_ssize_t)),
        ("data", ctypes.POINTER(ctypes.c_ssize_t)),
        ("ntypes", ctypes.c_int),
    )


@cache
def _inner_loop(ufunc: np.ufunc, kinds: tuple[Any, ...], out: np.dtype | None) -> Any:
    """The addresses of a loop over floats and of its data, and its dtypes; if there is one."""
    if ufunc.signature or ufunc.nout > 1:
        return None
    try:
        is_copy = ufunc is np.positive and out is not None
        dtypes: Any = (out, out) if is_copy else ufunc.resolve_dtypes((*kinds, None))
    except TypeError:
        return None
    *inputs, result = (dtype.char for dtype in dtypes)
    code = f"{''.join(inputs)}->{result}"
    if set(inputs) - {"f", "d"} or code not in ufunc.types or (out or dtypes[-1]) != dtypes[-1]:
        return None
    index, fields = ufunc.types.index(code), _UFunc.from_address(id(ufunc))
    if fields.ntypes != len(ufunc.types) or not fields.functions[index]:
        return None
    return fields.functions[index], fields.data[index] if fields.data else 0, dtypes


@helper
def _run_part(
    part: int, parts: int, loop: int, data: int, shape: np.ndarray, table: np.ndarray
) -> None:
    """`table` has a row of the operands' addresses, then one of strides for each axis."""
    size, call = shape.prod(), np.empty(1 + table.shape[1], np.intp)
    length, pointers = call[:1], call[1:]
    arguments = pointers.ctypes.data, length.ctypes.data, table[1].ctypes.data, data
    position, stop = size * part // parts, size * (part + 1) // parts
    while position < stop:
        length[0] = min(stop - position, shape[0] - position % shape[0])
        for operand in range(len(pointers)):
            pointers[operand] = table[0, operand]
        rest = position
        for axis in range(len(shape)):
            rest, index = divmod(rest, shape[axis])
            for operand in range(len(pointers)):
                pointers[operand] += index * table[1 + axis, operand]
        call_c(loop, arguments)
        position += length[0]


@compiled
def _run(pool: tuple[int, int], loop: int, data: int, shape: np.ndarray, table: np.ndarray) -> None:
    on_threads(pool, _run_part, (loop, data, shape, table))


@helper
def _convert_part(part: int, parts: int, source: np.ndarray, out: np.ndarray) -> None:
    share = slice(len(out) * part // parts, len(out) * (part + 1) // parts)
    source, out = source[share], out[share]
    for index in range(len(out)):
        out[index] = source[index]


@compiled
def _convert(pool: tuple[int, int], source: np.ndarray, out: np.ndarray) -> None:
    on_threads(pool, _convert_part, (source, out))
