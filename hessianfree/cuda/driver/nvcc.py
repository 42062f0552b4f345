"""Compiling for the current card, and saying why if nvcc or the driver will not have it."""

import os
import re
import warnings
from typing import Any, NamedTuple

from hessianfree.cuda.driver.libraries import cuda, driver_version, no_room_for, unavailable

PROBE = "probe"
_PROBE_PROGRAM = f'extern "C" __global__ void __launch_bounds__(256) {PROBE}() {{}}'
# How nvcc refuses an architecture or a C++ standard, from CUDA 13 on and before.
_UNKNOWN_TO_NVCC = re.compile(r"Unsupported gpu architecture|Value '.*' is not defined")


class Compiled(NamedTuple):
    """A program's machine code, and PyCUDA's module of it."""

    cubin: bytes
    module: Any


def compiled(program: str) -> Compiled:
    """Compile a program and load it. PyCUDA keeps it on disk.

    A ``CompileError`` is the program's own fault. Any other cause is a `GPUUnavailableError`.
    """
    driver = cuda().driver
    try:
        if folder := os.environ.get("PYCUDA_CACHE_DIR"):  # PyCUDA makes only its own
            os.makedirs(folder, exist_ok=True)
        return _loaded(_cubin(program))
    except OSError as error:
        result = _without_cache(program)
        warnings.warn(
            f"compiled kernels cannot be kept ({error}), so every process compiles them "
            "again: set PYCUDA_CACHE_DIR to a folder that you can write to",
            RuntimeWarning,
            stacklevel=2,
        )
        return result
    except driver.CompileError:
        _require_working_nvcc()
        raise
    except driver.Error:  # another process may be half way through writing that file
        return _without_cache(program)


def probe() -> bytes:
    """The cubin of an empty kernel, which shows that nvcc, the driver and the card go together."""
    cubin, module = compiled(_PROBE_PROGRAM)
    try:
        module.get_function(PROBE)  # a driver may put off loading until now
    except cuda().driver.MemoryError:
        raise no_room_for("the kernels") from None
    except cuda().driver.Error as error:
        raise _cannot_load(error) from None
    return cubin


def _cubin(program: str, **options: Any) -> bytes:
    return cuda().compiler.compile(
        program, nvcc=cuda().nvcc, options=["-std=c++17"], no_extern_c=True, **options
    )


def _loaded(cubin: bytes) -> Compiled:
    try:
        return Compiled(cubin, cuda().driver.module_from_buffer(cubin))
    except cuda().driver.MemoryError:
        raise no_room_for("the kernels") from None


def _without_cache(program: str) -> Compiled:
    driver = cuda().driver
    try:
        return _loaded(_cubin(program, cache_dir=False))
    except (OSError, driver.CompileError):
        _require_working_nvcc()
        raise
    except driver.Error as error:
        raise _cannot_load(error) from None


def _cannot_load(error: Exception) -> Exception:
    cuda().driver.Context.synchronize()  # after a kernel's fault every call fails: let that be seen
    major, minor = driver_version()
    return unavailable(
        f"a driver that can load what {cuda().nvcc} builds ({error}): update NVIDIA's driver, "
        f"which is for CUDA {major}.{minor}, or put the bin folder of a CUDA Toolkit that is "
        "no newer first on the PATH"
    )


def _require_working_nvcc() -> None:
    driver = cuda().driver
    try:
        _cubin(_PROBE_PROGRAM, cache_dir=False)
        return
    except OSError as error:
        words, cure = str(error), "check that it runs, and that TMPDIR can be written to"
    except driver.CompileError as error:
        words = " ".join((error.stderr or error.stdout or error.msg).split())
        cure = "install a C++ compiler that it supports, and name that in NVCC_CCBIN"
        if _UNKNOWN_TO_NVCC.search(words):
            cure = (
                "install a CUDA Toolkit that supports the card (CUDA 12 for a capability under "
                "7.5, and 12.8 or later from 10.0 on), and put its bin folder first on the PATH"
            )
    major, minor = driver.Context.get_device().compute_capability()
    raise unavailable(
        f"an nvcc that can compile for this card, of compute capability {major}.{minor} "
        f"({cuda().nvcc}: {words}): {cure}"
    ) from None
