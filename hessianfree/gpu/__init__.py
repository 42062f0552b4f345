"""The GPU toolbox: operations, kernels and the backend's primitives, on PyCUDA's ``GPUArray``.

Importing this package needs no GPU; the CUDA libraries are loaded at first use.
"""

import importlib
from typing import Any

from hessianfree.cuda.driver.device import free_memory, init_kernels
from hessianfree.cuda.driver.libraries import GPUUnavailableError
from hessianfree.gpu import kernel_wrappers, ops
from hessianfree.gpu.image_data import GPUImageData, get1dgridsize, get2dgridsize
from hessianfree.gpu.kernel_wrappers import (
    J_dot,
    cublas_dot,
    debug_wrapper,
    iadd,
    multiply,
    shared_dot,
    sum_cols,
)
from hessianfree.gpu.kernel_wrappers import cublas_dot as dot
from hessianfree.gpu.runner import BatchRunner
from hessianfree.gpu.toolbox import CompileError, ElementwiseKernel, ReductionKernel
from hessianfree.gpu.versions import info

__all__ = [
    "BatchRunner",
    "CompileError",
    "ElementwiseKernel",
    "GPUImageData",
    "GPUUnavailableError",
    "J_dot",
    "ReductionKernel",
    "cublas_dot",
    "debug_wrapper",
    "dot",
    "free_memory",
    "get1dgridsize",
    "get2dgridsize",
    "iadd",
    "info",
    "init_kernels",
    "kernel_wrappers",
    "multiply",
    "ops",
    "shared_dot",
    "sum_cols",
]


def __getattr__(name: str) -> Any:
    if name == "profiling":  # it also runs as a program
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
