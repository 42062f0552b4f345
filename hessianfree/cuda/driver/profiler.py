"""Bracketing work for a profiler."""

import cProfile
import pstats
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import INSTALL_EXTRA, GPUUnavailableError, cuda


def profiled(name: str, cprofile: bool) -> AbstractContextManager[None]:
    """Print cProfile's table for the work inside, or else show that work to a CUDA profiler."""
    return _python_profile() if cprofile else _cuda_profile(name)


@contextmanager
def _python_profile() -> Iterator[None]:
    with cProfile.Profile() as profile:
        yield
    pstats.Stats(profile).strip_dirs().sort_stats("tottime").print_stats(20)


@contextmanager
def _cuda_profile(name: str) -> Iterator[None]:
    context, driver = current_device().context, cuda().driver
    try:
        import nvtx
    except ImportError as error:
        raise GPUUnavailableError(f"cprofile=False needs nvtx: {INSTALL_EXTRA}") from error
    context.synchronize()
    driver.start_profiler()
    try:
        with nvtx.annotate(name):
            yield
            context.synchronize()
    finally:
        driver.stop_profiler()
