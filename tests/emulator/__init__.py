"""A stand-in for the CUDA driver and its libraries, so that the GPU code runs without a GPU.

The library's own Python and `.cu` text run unchanged. The stand-in is strict where hardware is
forgiving: new memory holds NaN and has guard zones, streams run as late as they may, and a graph
capture refuses allocation and read-back.
"""

import os
import sys
from types import ModuleType, SimpleNamespace

from hessianfree.cuda.driver import nvcc
from tests.emulator import blas, compiler, driver, gpuarray, graphs
from tests.emulator.machine import machine

__all__ = ["install", "machine"]


def install():
    """Put the stand-ins where `import` finds them."""
    # g++ has a cache of its own, and builds only what a test launches.
    os.environ["PYCUDA_DISABLE_CACHE"] = "1"
    nvcc._MOST_WORKERS = 0
    modules = {
        "pycuda.driver": driver,
        "pycuda.gpuarray": gpuarray,
        "pycuda.compiler": compiler,
        "pycuda.tools": SimpleNamespace(DeviceMemoryPool=driver.DeviceMemoryPool),
        "cuda.bindings.driver": graphs,
        "skcuda.cublas": blas,
        "nvmath.bindings.cublas": blas,
    }
    for name, module in modules.items():
        sys.modules[name] = module
        while "." in name:
            name, _, child = name.rpartition(".")
            parent = sys.modules.setdefault(name, ModuleType(name))
            setattr(parent, child, module)
            module = parent
