"""Compiled programs on disk, in the folder of PyCUDA's cache.

PyCUDA's own entries cannot be looked up without compiling what is missing, and another process
may read half of one.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from hessianfree.cuda.driver.libraries import cuda
from hessianfree.support.files import atomic_write

_DIGEST_BYTES = 32


def folder() -> Path | None:
    """Where they are kept; None if PyCUDA has been told to keep nothing."""
    if "PYCUDA_DISABLE_CACHE" in os.environ or cuda().driver.CUDA_DEBUGGING:
        return None
    if chosen := os.environ.get("PYCUDA_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # PyCUDA needs it too

    return Path(platformdirs.user_cache_dir("pycuda", "pycuda"), "compiler-cache-v1")


def path_of(folder: Path, *inputs: str) -> Path:
    """The file for all that decides what nvcc makes."""
    digest = hashlib.sha256("\0".join([_compiler(), *inputs]).encode(errors="replace"))
    return folder / f"hessianfree-{digest.hexdigest()[:32]}"


def read(path: Path) -> bytes | None:
    """What `write` was given; None if the file is missing or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == hashlib.sha256(cubin).digest():
            return cubin
    return None


def write(path: Path, cubin: bytes) -> None:
    """Keep it, with a digest: the driver would read past the end of a cubin that is cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(hashlib.sha256(cubin).digest() + cubin)


def _compiler() -> str:
    """What tells one nvcc from another, without running it."""
    path = os.path.realpath(cuda().nvcc)
    flags = [os.environ.get(f"NVCC_{where}_FLAGS") for where in ("PREPEND", "APPEND")]
    return repr((path, os.path.exists(path) and os.path.getsize(path), flags))
