"""Time the functions on GPUArray: shared_dot beside cuBLAS, and the others beside a plain copy."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import cuda
from profiling.support.measuring import median_ms, report

CALLS = 10


def queued_ms(run: Callable[[], object]) -> float:
    """The time per call, of several in a row."""

    def several() -> None:
        for _ in range(CALLS):
            run()
        current_device().context.synchronize()

    return median_ms(several, 3) / CALLS


def rows(side: int, product_side: int) -> Iterator[dict[str, Any]]:
    """Each function's speed, as a share of its peer's."""
    gpu, rng, gpuarray = hf.gpu, np.random.default_rng(0), cuda().gpuarray
    a, b, out = (gpuarray.to_gpu(rng.random((side, side), np.float32)) for _ in range(3))

    def part(array: Any, *shape: int) -> Any:
        return gpuarray.GPUArray(shape, np.float32, gpudata=array.gpudata)

    squares = [part(each, product_side, product_side) for each in (a, b, out)]
    for flags in [(False, False), (True, False), (False, True)]:
        ours, peer = (queued_ms(partial(f, *squares, *flags)) for f in (gpu.shared_dot, gpu.dot))
        yield {"function": f"shared_dot, transposes {flags}", "ms": ours, "of cuBLAS": peer / ours}

    copy_ms = queued_ms(partial(cuda().driver.memcpy_dtod_async, out.gpudata, a.gpudata, a.nbytes))
    cases = {  # with the traffic that each needs, in whole arrays
        "sum_cols": (partial(gpu.sum_cols, a, part(out, side)), 1),
        "iadd": (partial(gpu.iadd, out, part(b, side)), 2),
        "multiply": (partial(gpu.multiply, a, b, out), 3),
    }
    for n in (16, 64, 256):
        count = a.size // n**2
        arrays = part(a, count, n, n), part(b, count, n), part(out, count, n)
        for flag in (False, True):
            cases[f"J_dot, {n} wide, transpose {flag}"] = (
                partial(gpu.J_dot, *arrays, flag),
                1 + 2 / n,
            )
    for name, (run, passes) in cases.items():
        ours = queued_ms(run)
        yield {"function": name, "ms": ours, "of a copy's bandwidth": passes / 2 * copy_ms / ours}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=8192, help="at least 256; 8192 makes 256 MiB")
    parser.add_argument("--product-side", type=int, default=4096)
    parser.add_argument("--json", type=Path, default=Path("results/wrapper_speed.json"))
    args = parser.parse_args()
    hf.gpu.init_kernels()
    report(list(rows(args.side, args.product_side)), True, args.json)
