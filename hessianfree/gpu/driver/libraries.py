"""Loading the optional GPU libraries, and saying what is missing if that fails."""

import ctypes
import importlib
import os
import shutil
import sys
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.support import extras

INSTALL_EXTRA = extras.how_to_install("gpu")
_OUT_OF_MEMORY = 2  # a CUresult


class GPUUnavailableError(ImportError, RuntimeError):
    """The GPU was asked for, and something that it needs is missing."""


class Cuda(NamedTuple):
    """What every use of the GPU needs."""

    driver: Any  # pycuda.driver
    gpuarray: Any
    compiler: Any
    tools: Any
    bindings: Any  # cuda.bindings.driver, for graphs
    nvcc: str


@cache
def cuda() -> Cuda:
    """Load PyCUDA and start the driver, or raise one error that names everything missing."""
    missing = []
    try:
        names = "driver", "gpuarray", "compiler", "tools"
        pycuda = [importlib.import_module(f"pycuda.{name}") for name in names]
    except ImportError as error:
        no_driver = "libcuda" in str(error)
        missing.append(_no_gpu(error) if no_driver else f"PyCUDA ({error}): {INSTALL_EXTRA}")
    else:
        try:
            pycuda[0].init()
            pycuda[0].Device(0)
        except pycuda[0].Error as error:
            missing.append(_no_gpu(error))
        except UnicodeDecodeError:  # PyCUDA words its error with text that such a driver never gave
            missing.append(_no_gpu("libcuda is a stub, or is broken"))
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        missing.append(f"cuda-bindings ({error}): {INSTALL_EXTRA}")
    nvcc = find_nvcc()
    if nvcc is None:
        missing.append("nvcc: install the CUDA Toolkit, and put its bin folder on the PATH")
    if missing or nvcc is None:
        needs = "".join(f"\n  - {item}" for item in missing)
        raise GPUUnavailableError(f"use_gpu=True needs{needs}\nWith use_gpu=False the CPU is used.")
    driver, gpuarray, compiler, tools = pycuda
    return Cuda(driver, gpuarray, compiler, tools, bindings, nvcc)


def succeeded(result: tuple[Any, ...]) -> list[Any]:
    """What a function of cuda-bindings returned, after its status."""
    status, *values = result
    if int(status) == _OUT_OF_MEMORY:
        raise no_room_for("the driver's own needs")
    if int(status):
        raise RuntimeError(f"a call of the CUDA driver failed: {status!r}")
    return values


def with_edge_data(function: str) -> Any:
    """The version of a graph function that knows edges' data. CUDA 13 gave it the plain name."""
    bindings = cuda().bindings
    names = f"{function}_v3", f"{function}_v2", function
    return next(getattr(bindings, name) for name in names if hasattr(bindings, name))


def no_room_for(what: str) -> MemoryError:
    """The error for memory that no pool of ours gives out."""
    return MemoryError(
        f"the GPU has no memory left for {what}. Call hf.gpu.free_memory(), give nets a lower "
        "memory_limit, or stop other programs that use the card"
    )


def pinned_empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Host memory that the GPU can copy to and from while the host goes on."""
    try:
        return cuda().driver.pagelocked_empty(shape, dtype)
    except cuda().driver.MemoryError:
        size = np.prod(shape) * np.dtype(dtype).itemsize
        raise MemoryError(
            f"the host cannot pin {size / 2**20:,.1f} MiB for copies to and from the GPU. Free "
            "some of the host's memory, or lower minibatch_size or memory_limit"
        ) from None


def compiled(program: str) -> Any:
    """The module of a program, for the current card. PyCUDA keeps it on disk."""
    driver, nvcc = cuda().driver, cuda().nvcc
    build = partial(
        cuda().compiler.SourceModule, program, nvcc=nvcc, options=["-std=c++17"], no_extern_c=True
    )
    try:
        try:
            if folder := os.environ.get("PYCUDA_CACHE_DIR"):  # PyCUDA makes only its own
                os.makedirs(folder, exist_ok=True)
            return build()
        except OSError as error:
            module = build(cache_dir=False)
            warnings.warn(
                f"compiled kernels cannot be kept ({error}), so every process compiles them "
                "again: set PYCUDA_CACHE_DIR to a folder that you can write to",
                RuntimeWarning,
                stacklevel=2,
            )
            return module
        except driver.LogicError:  # another process may be half way through writing that file
            return build(cache_dir=False)
    except driver.MemoryError:
        raise no_room_for("the kernels") from None
    except driver.CompileError as error:
        if "Unsupported gpu architecture" not in str(error.stderr):
            raise
        major, minor = driver.Context.get_device().compute_capability()
        raise GPUUnavailableError(
            f"{nvcc} cannot compile for this card, of compute capability {major}.{minor}: install "
            "a CUDA Toolkit that supports it, and put its bin folder first on the PATH"
        ) from None


def find_nvcc() -> str | None:
    """The CUDA compiler on the PATH, or under ``CUDA_HOME`` or ``CUDA_PATH``."""
    roots = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = [os.environ.get("PATH", ""), *(os.path.join(root, "bin") for root in roots)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _no_gpu(error: Exception | str) -> str:
    return (
        f"a visible NVIDIA GPU ({error}): install NVIDIA's driver, and check nvidia-smi and "
        "CUDA_VISIBLE_DEVICES"
    )


def cublas() -> tuple[Any, Any]:
    """Load scikit-cuda's cuBLAS, and nvmath's bindings for what that predates.

    scikit-cuda 0.5.3 warns when it is imported, needs ``pkg_resources`` for its own version, and
    knows CUDA's libraries only by names that recent installations may lack.
    """
    if "skcuda" not in sys.modules:
        from importlib import metadata  # slow to import, and only the GPU needs it

        version = types.ModuleType("skcuda.version")
        vars(version)["__version__"] = metadata.version("scikit-cuda")
        sys.modules["skcuda.version"] = version
    with warnings.catch_warnings(), _versioned_libraries():
        warnings.simplefilter("ignore")
        return (
            importlib.import_module("skcuda.cublas"),
            importlib.import_module("nvmath.bindings.cublas"),
        )


@contextmanager
def _versioned_libraries() -> Iterator[None]:
    vars(ctypes.cdll)["LoadLibrary"] = _load
    try:
        yield
    finally:
        del vars(ctypes.cdll)["LoadLibrary"]


def _load(name: str) -> ctypes.CDLL:
    if name == "libcublas.so":
        # Both bindings use one handle, so they must use one copy of cuBLAS. That is the toolkit's,
        # unless a library such as PyTorch has loaded its own.
        with suppress(OSError):
            ctypes.CDLL(name)
        return _as_nvmath_finds("cublas")
    try:
        return ctypes.CDLL(name)
    except OSError:
        if name == "libcuda.so":
            return ctypes.CDLL("libcuda.so.1")
        if name == "libcudart.so":
            return _as_nvmath_finds("cudart")
        raise


def _as_nvmath_finds(library: str) -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)
