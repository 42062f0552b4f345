"""The backend contract on a GPU, with a file for each family of primitives."""

from hessianfree.cuda.backend.primitives import GpuBackend

__all__ = ["GpuBackend"]
