"""What the GPU code runs on and with."""

import re
import subprocess
from typing import Any

from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import cuda, driver_version
from hessianfree.support.fair_lock import gpu_lock
from hessianfree.version import __version__

_PACKAGES = "pycuda", "scikit-cuda", "cuda-bindings", "nvmath-python"


@gpu_lock
def info() -> dict[str, Any]:
    """Describe the device, and the versions of the driver, the compiler and the libraries.

    Returns
    -------
    dict
        The ``device``'s name, its ``compute capability``, ``multiprocessors``, ``memory`` and
        ``free memory`` in bytes; the CUDA version of the ``driver``; and the versions of ``nvcc``,
        ``cuBLAS`` and each Python package, or None for one that is missing.

    Raises
    ------
    GPUUnavailableError
        If a GPU, PyCUDA, cuda-bindings or nvcc is missing, or they do not go together.
    """
    device = current_device()
    free, total = cuda().driver.mem_get_info()
    return {
        "device": device.name,
        "compute capability": "{}.{}".format(*device.capability),
        "multiprocessors": device.multiprocessors,
        "memory": total,
        "free memory": free,
        "driver": "{}.{}".format(*driver_version()),
        "nvcc": _compiler_version(),
        "cuBLAS": device.cublas and device.cublas.version(),
        **{name: _package_version(name) for name in _PACKAGES},
        "hessianfree": __version__,
    }


def _compiler_version() -> str | None:
    try:
        words = subprocess.run([cuda().nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    return found[1] if (found := re.search(r"\bV(\d[\d.]*)", words)) else None


def _package_version(name: str) -> str | None:
    from importlib import metadata  # slow to import, and only the GPU needs it

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
