"""Loops that Numba compiles. It is imported here alone, and only when the first of them runs.

A loop is compiled once for each combination of its arguments' types, and kept on disk: beside its
source, or else in the user's cache folder. An array's type includes its layout and whether it is
writable, so hand over contiguous, writable ones.
"""

import ctypes
import inspect
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, as in BLAS, so that they vectorise. NaN and infinity keep their meaning,
# and a division by zero gives them.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}

_lock = threading.Lock()
_helpers: set[Callable[..., Any]] = set()
_unregistered: list[Callable[..., Any]] = []


def helper(function: Function) -> Function:
    """Let compiled loops, and other helpers, call a function. It stays a plain one for Python."""
    _helpers.add(function)
    _unregistered.append(function)
    return function


def compiled(function: Function) -> Function:
    """Compile a loop at its first call from Python. ``__wrapped__`` is the plain function."""
    loop = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal loop
        if loop is None:
            loop = _compile(function)
        return loop(*arguments)

    return call  # type: ignore[return-value]


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    import numba.extending

    with _lock:
        _teach_numba()
        while _unregistered:
            numba.extending.register_jitable(forceinline=True, **_OPTIONS)(_unregistered.pop())
    try:
        # Numba files a loop under its name, and would only notice a change to its own source.
        sources = (Path(file).read_bytes() for file in sorted({__file__, *_files_of(function)}))
        function.__qualname__ = f"{function.__name__}_{zlib.crc32(b''.join(sources)):x}"
        return numba.njit(function, cache=True, nogil=True, **_OPTIONS)
    except (OSError, RuntimeError):  # there is no source, or no folder can be written to
        return numba.njit(function, nogil=True, **_OPTIONS)


def _files_of(function: Callable[..., Any]) -> Iterator[str]:
    """The source files of a function and of all the helpers that it calls."""
    yield function.__code__.co_filename
    names = function.__code__.co_names
    found = [function.__globals__.get(name) for name in names]
    found += [vars(each).get(name) for each in filter(inspect.ismodule, found) for name in names]
    for each in _helpers.intersection(filter(inspect.isfunction, found)) - {function}:
        yield from _files_of(each)


def on_threads(
    pool: tuple[int, int], loop: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    """In a compiled loop: call the helper ``loop(part, parts, *arguments)`` once on each thread.

    `pool` is the address of OpenBLAS's ``gotoblas_pthread``, and the count. `loop` must not raise.
    """
    for part in range(pool[1]):
        loop(part, pool[1], *arguments)


def call_c(address: int, arguments: tuple[int, ...]) -> None:
    """In a compiled loop: call a C function that takes pointers, and returns nothing."""
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(int(address))(*map(int, arguments))


@cache
def _teach_numba() -> None:
    """How to compile those two."""
    import numba
    from numba.core import cgutils, types
    from numba.core.types.containers import BaseTuple
    from numba.extending import lower_builtin, type_callable

    ir = cgutils.ir
    type_callable(call_c)(lambda _: lambda address, arguments: types.none)
    type_callable(on_threads)(lambda _: lambda pool, loop, arguments: types.none)

    def call(builder: Any, address: Any, values: list[Any]) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    @lower_builtin(call_c, types.Integer, BaseTuple)
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        call(builder, values[0], cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    @lower_builtin(on_threads, BaseTuple, types.Function, BaseTuple)
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds = types.none(types.intp, types.intp, *signature.args[2])
        loop = numba.njit(signature.args[1].typing_key, **_OPTIONS).get_compile_result(kinds)
        context.add_linking_libs([loop.library])

        # Each thread is handed a pointer to a record of its arguments.
        start, parts = cgutils.unpack_tuple(builder, values[0])
        shared = parts, *cgutils.unpack_tuple(builder, values[2])
        record = ir.LiteralStructType([value.type for value in (parts, *shared)])
        records = builder.alloca(record, parts)
        with cgutils.for_range(builder, parts) as each:
            fields = cgutils.make_anonymous_struct(builder, [each.index, *shared])
            builder.store(fields, builder.gep(records, [each.index]))

        kind = ir.FunctionType(ir.VoidType(), [records.type])
        entry = ir.Function(builder.module, kind, f"{loop.fndesc.mangled_name}.entry")
        inside = ir.IRBuilder(entry.append_basic_block())
        fields = cgutils.unpack_tuple(inside, inside.load(entry.args[0]))
        context.call_internal_no_propagate(inside, loop.fndesc, loop.signature, fields)
        inside.ret_void()

        stride = cgutils.int32_t(context.get_abi_sizeof(record))
        call(builder, start, [builder.trunc(parts, stride.type), entry, records, stride])
        return context.get_dummy_value()
