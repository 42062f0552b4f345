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
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hessianfree.support import extras
from hessianfree.support.ahead import meanwhile

INSTALL_EXTRA = extras.how_to_install("gpu")
_OUT_OF_MEMORY = 2  # a CUresult
# Drivers 525 and 545, by the CUDA versions that they are for.
_OLDEST_DRIVER, _EDGE_DATA_DRIVER = (12, 0), (12, 3)


class GPUUnavailableError(ImportError, RuntimeError):
    """The GPU was asked for, and something that it needs is missing or does not fit the rest."""


@dataclass
class Cuda:
    """What every use of the GPU needs, and the parts of PyCUDA that are slow to import."""

    driver: Any  # pycuda.driver
    tools: Any
    bindings: Any  # cuda.bindings.driver, for graphs
    nvcc: str

    @cached_property
    def gpuarray(self) -> Any:
        """A net needs none."""
        return _of_pycuda("gpuarray")

    @cached_property
    def compiler(self) -> Any:
        """A warm start needs none."""
        return _of_pycuda("compiler")


@cache
def cuda() -> Cuda:
    """Load PyCUDA and start the driver, or raise one error that names everything missing."""
    missing, pycuda = [], []
    with meanwhile(_start_driver):
        try:
            pycuda = [importlib.import_module(f"pycuda.{name}") for name in ("driver", "tools")]
        except ImportError as error:
            missing.append(_no_pycuda(error))
        try:
            bindings = importlib.import_module("cuda.bindings.driver")
        except ImportError as error:
            missing.append(f"cuda-bindings ({error}): {INSTALL_EXTRA}")
    if pycuda and (problem := _failure_to_start(pycuda[0])):
        missing.insert(0, problem)
    nvcc = find_nvcc()
    if nvcc is None:
        missing.append("nvcc: install the CUDA Toolkit, and put its bin folder on the PATH")
    if missing or nvcc is None:
        raise unavailable(*missing)
    return Cuda(pycuda[0], pycuda[1], bindings, nvcc)


def _failure_to_start(driver: Any) -> str | None:
    try:
        driver.init()
        driver.Device(0)
    except driver.Error as error:
        return _no_gpu(error)
    except UnicodeDecodeError:  # PyCUDA words its error with text that such a driver never gave
        return _no_gpu("libcuda is a stub, or is broken")
    if (version := _version_of(driver)) < _OLDEST_DRIVER:
        return _old_driver("this one is for CUDA {}.{}".format(*version))
    return None


def _of_pycuda(name: str) -> Any:
    try:
        return importlib.import_module(f"pycuda.{name}")
    except ImportError as error:
        raise unavailable(_no_pycuda(error)) from None


def _plain_driver() -> ctypes.CDLL:
    """PyCUDA's calls hold up all other threads, and those through ctypes do not."""
    return ctypes.CDLL("libcuda.so.1")


def _start_driver() -> None:
    importlib.import_module("pycuda")  # without it, leave forks free to use the card
    _plain_driver().cuInit(0)


def prepare_context_and_cublas(ordinal: int) -> None:
    """Make a card's primary context while cuBLAS is read. A failure shows when they are used."""
    with suppress(ImportError, OSError, RuntimeError):
        plain, card, context = _plain_driver(), ctypes.c_int(), ctypes.c_void_p()
        if not plain.cuDeviceGet(ctypes.byref(card), ordinal):
            with meanwhile(lambda: plain.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)):
                _load("libcublas.so")  # not scikit-cuda, whose import needs a current context
                importlib.import_module("nvmath.bindings.cublas")


def unavailable(*missing: str) -> GPUUnavailableError:
    """The error that lists what is missing, each with its cure."""
    needs = "".join(f"\n  - {item}" for item in missing)
    return GPUUnavailableError(f"use_gpu=True needs{needs}\nWith use_gpu=False the CPU is used.")


def driver_version() -> tuple[int, int]:
    """The CUDA version that the driver is for."""
    return _version_of(cuda().driver)


def _version_of(driver: Any) -> tuple[int, int]:
    major, rest = divmod(driver.get_driver_version(), 1000)
    return major, rest // 10


def succeeded(result: tuple[Any, ...]) -> list[Any]:
    """What a function of cuda-bindings returned, after its status."""
    status, *values = result
    if int(status) == _OUT_OF_MEMORY:
        raise no_room_for("the driver's own needs")
    if int(status):
        raise RuntimeError(f"a call of the CUDA driver failed: {status!r}")
    return values


def has_edge_data() -> bool:
    """Whether the driver knows edges' data. The bindings have the functions even if it does not."""
    return driver_version() >= _EDGE_DATA_DRIVER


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


def find_nvcc() -> str | None:
    """The CUDA compiler on the PATH, or under ``CUDA_HOME`` or ``CUDA_PATH``."""
    roots = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = [os.environ.get("PATH", ""), *(os.path.join(root, "bin") for root in roots)]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _no_pycuda(error: ImportError) -> str:
    if "undefined symbol: cu" in str(error):
        return _old_driver(f"PyCUDA was built with a newer CUDA Toolkit than it is for: {error}")
    return _no_gpu(error) if "libcuda" in str(error) else f"PyCUDA ({error}): {INSTALL_EXTRA}"


def _old_driver(sign: str) -> str:
    return f"a newer driver ({sign}): update NVIDIA's driver"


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
    with warnings.catch_warnings(), _versioned_libraries(), _hidden("pkg_resources"):
        warnings.simplefilter("ignore")
        return (
            importlib.import_module("skcuda.cublas"),
            importlib.import_module("nvmath.bindings.cublas"),
        )


@contextmanager
def _hidden(module: str) -> Iterator[None]:
    """Make the import of a slow module fail inside, for a library that can do without it."""
    modules: dict[str, Any] = sys.modules
    is_new = module not in modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if is_new:
            del modules[module]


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
