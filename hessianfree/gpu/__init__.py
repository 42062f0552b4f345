"""The GPU backend, and its primitives as functions on PyCUDA's ``GPUArray``.

Importing this package needs no GPU; the CUDA libraries are loaded at first use.
"""

from hessianfree.gpu import kernel_wrappers
from hessianfree.gpu.device import init_kernels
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
from hessianfree.gpu.libraries import GPUUnavailableError

__all__ = [
    "GPUUnavailableError",
    "J_dot",
    "cublas_dot",
    "debug_wrapper",
    "dot",
    "iadd",
    "init_kernels",
    "kernel_wrappers",
    "multiply",
    "shared_dot",
    "sum_cols",
]
