"""Asking how many blocks a card can run as one cluster."""

from typing import Any

from hessianfree.cuda.driver import nvcc
from hessianfree.cuda.driver.kernels import BLOCK
from hessianfree.cuda.driver.libraries import cuda, succeeded

_LEAST_CAPABILITY = 9, 0
_LARGEST_PORTABLE = 8


def largest_cluster(card: Any, probe: bytes) -> int:
    """The most blocks, of a whole multiprocessor each. A MIG partition has fewer than its card.

    It asks about the probe, because of a kernel with a fixed cluster size the driver only repeats
    that size. PyCUDA hides its functions' handles, so the probe is loaded once more.
    """
    if card.compute_capability() < _LEAST_CAPABILITY:
        return 1
    bindings, attribute = cuda().bindings, cuda().driver.device_attribute
    all_shared = card.get_attribute(attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    launch = bindings.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = _LARGEST_PORTABLE, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = BLOCK, 1, 1
    launch.sharedMemBytes = all_shared  # so that no two blocks share a multiprocessor
    (module,) = succeeded(bindings.cuModuleLoadData(probe))
    try:
        (kernel,) = succeeded(bindings.cuModuleGetFunction(module, nvcc.PROBE.encode()))
        most_shared = bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        succeeded(bindings.cuFuncSetAttribute(kernel, most_shared, all_shared))
        status, size = bindings.cuOccupancyMaxPotentialClusterSize(kernel, launch)
    finally:
        bindings.cuModuleUnload(module)
    return 1 if int(status) else size
