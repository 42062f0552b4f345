"""Compiling for the current card, and saying why if nvcc or the driver will not have it."""

import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hessianfree.cuda.driver import cubins
from hessianfree.cuda.driver.libraries import cuda, driver_version, no_room_for, unavailable
from hessianfree.support import host_memory
from hessianfree.support.ahead import Ahead
from hessianfree.support.launchers import local_rank

PROBE = "probe"
PROBE_PROGRAM = f'extern "C" __global__ void __launch_bounds__(256) {PROBE}() {{}}'
# nvcc reads <cmath> for every program. The second option leaves out its special functions, which
# only the host can call, and which take a fifth of a small program's time.
OPTIONS = "-std=c++17", "-D_GLIBCXX_BITS_SPECFUN_H"
_MOST_WORKERS, _BYTES_PER_WORKER = 24, 2**29
# How nvcc refuses an architecture or a C++ standard, from CUDA 13 on and before.
_UNKNOWN_TO_NVCC = re.compile(r"Unsupported gpu architecture|Value '.*' is not defined")

_ahead = Ahead()


class Compiled(NamedTuple):
    """A program's machine code, and PyCUDA's module of it."""

    cubin: bytes
    module: Any


class Build:
    """A program for cards of one compute capability. Nothing here needs a context."""

    def __init__(self, program: str, capability: tuple[int, int]) -> None:
        self._program, self._architecture = program, "sm_{}{}".format(*capability)
        self.key = program, capability

    def is_stored(self) -> bool:
        """Whether the disk has a file for it."""
        return self._path is not None and os.path.exists(self._path)

    def stored(self) -> bytes | None:
        """Its cubin, if the disk has that."""
        return cubins.read(self._path) if self._path else None

    def store(self, cubin: bytes) -> None:
        """Keep its cubin on disk."""
        if self._path:
            cubins.write(self._path, cubin)

    def run(self) -> bytes:
        """Have nvcc make its cubin."""
        return cuda().compiler.compile(
            self._program,
            nvcc=cuda().nvcc,
            options=list(OPTIONS),
            no_extern_c=True,
            arch=self._architecture,
            cache_dir=False,
        )

    def run_and_store(self) -> bytes:
        """`run`, and `store` if that can be done."""
        cubin = self.run()
        with suppress(OSError):
            self.store(cubin)
        return cubin

    @cached_property
    def _path(self) -> Path | None:
        if (folder := cubins.folder()) is None:
            return None
        text, options = self._program, [*OPTIONS, "-arch", self._architecture]
        if "#include" in text:  # the headers may change
            compiler = cuda().compiler
            own_headers = f"-I{Path(compiler.__file__).with_name('cuda')}"
            try:
                text = compiler.preprocess_source(text, [*options, own_headers], cuda().nvcc)
            except (OSError, cuda().driver.CompileError):  # compiling it will say why
                return None
        return cubins.path_of(folder, text, *options)


def workers() -> int:
    """How many programs to compile at once. Of a machine's MPI processes, one does it for all."""
    room = host_memory.free_bytes() // _BYTES_PER_WORKER
    count = min(host_memory.usable_cores(), room, _MOST_WORKERS)
    return count if count > 1 and not local_rank() else 0


def compile_ahead(programs: Sequence[str], capability: tuple[int, int]) -> None:
    """Start on programs that `compiled` may soon be asked for, and return at once."""
    if count := workers():
        builds = [Build(program, capability) for program in programs]
        if works := {x.key: x.run_and_store for x in builds if not x.is_stored()}:
            _ = cuda().compiler  # imported by one thread
            _ahead.start(works, count)


def compiled(program: str) -> Compiled:
    """Load a program, which is compiled unless it is on disk.

    A ``CompileError`` is the program's own fault. Any other cause is a `GPUUnavailableError`.
    """
    driver = cuda().driver
    build = Build(program, driver.Context.get_device().compute_capability())
    if cubin := build.stored():
        with suppress(driver.Error):  # another nvcc may be behind the same script by now
            return _loaded(cubin)
    try:
        cubin = _ahead.take(build.key) or build.run()
    except (OSError, driver.CompileError):
        _require_working_nvcc()
        raise
    try:
        result = _loaded(cubin)
    except driver.Error as error:
        raise _cannot_load(error) from None
    try:
        build.store(cubin)
    except OSError as error:
        warnings.warn(
            f"compiled kernels cannot be kept in {cubins.folder()} ({error.strerror}), so every "
            "process compiles them again: set PYCUDA_CACHE_DIR to a folder that you can write to",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def probe() -> bytes:
    """The cubin of an empty kernel, which shows that nvcc, the driver and the card go together."""
    cubin, module = compiled(PROBE_PROGRAM)
    try:
        module.get_function(PROBE)  # a driver may put off loading until now
    except cuda().driver.MemoryError:
        raise no_room_for("the kernels") from None
    except cuda().driver.Error as error:
        raise _cannot_load(error) from None
    return cubin


def _loaded(cubin: bytes) -> Compiled:
    try:
        return Compiled(cubin, cuda().driver.module_from_buffer(cubin))
    except cuda().driver.MemoryError:
        raise no_room_for("the kernels") from None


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
    major, minor = driver.Context.get_device().compute_capability()
    try:
        Build(PROBE_PROGRAM, (major, minor)).run()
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
    raise unavailable(
        f"an nvcc that can compile for this card, of compute capability {major}.{minor} "
        f"({cuda().nvcc}: {words}): {cure}"
    ) from None
