"""Time the GPU toolbox beside CuPy and a plain copy, after checking that both compute the same.

A time is the wall time per call of up to 20 in a row, each with a new result, as the median of at
least 5. Bandwidth is the least traffic that a case needs over its time, as a share of a copy's on
the device in the same run. The runner's times are from the host and back, with a limit of 4 MiB.
"""

import argparse
import importlib
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import hessianfree as hf
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.gpu import ops
from profiling.support.measuring import median_ms, report

CALLS = 20
SAMPLE_SHAPE = 8, 8


class Case(NamedTuple):
    """`run` takes a library, and the arrays. `passes` is the least traffic, in whole arrays."""

    name: str
    run: Callable[..., Any]
    arrays: tuple[Any, ...]
    passes: float | None = None


def kernels(module: Any) -> dict[str, Any]:
    """The same text, for either library."""
    mapping, folding = module.ElementwiseKernel, module.ReductionKernel
    mean = "z = a / _in_ind.size()"
    return {
        "squared": mapping("T x, T y", "T z", "z = (x - y) * (x - y)", "squared"),
        "mish": mapping("T x", "T z", "z = x * tanh(log1p(exp(x)))", "mish"),
        "flip": mapping("T x, raw T y", "T z", "z = x + y[_ind.size() - i - 1]", "flip"),
        "mse": folding("T x, T y", "T z", "(x - y) * (x - y)", "a + b", mean, "0", "mse"),
        "norm": folding("T x", "T z", "x * x", "a + b", "z = sqrt(a)", "0", "l2_norm"),
    }


def our_library() -> SimpleNamespace:
    """The operations and the kernels."""
    return SimpleNamespace(**{name: getattr(ops, name) for name in ops.__all__}, **kernels(hf.gpu))


def their_library(cupy: Any) -> SimpleNamespace:
    """CuPy under our names. What it lacks is fused there, as its users would."""
    sigmoid = cupy.ElementwiseKernel("T x", "T z", "z = 1 / (1 + exp(-x))")
    shifted = cupy.ElementwiseKernel("T x, T b", "T z", "z = max(x + b, T(0))")
    theirs = {name: getattr(cupy, name) for name in ops.__all__ if hasattr(cupy, name)} | {
        "logn": cupy.ElementwiseKernel("T base, T x", "T z", "z = log(x) / log(base)"),
        "relu": lambda x: cupy.maximum(x, 0),
        "sigmoid": sigmoid,
        "relu_backward": cupy.ElementwiseKernel("T x, T g", "T z", "z = x > 0 ? g : 0"),
        "transpose": lambda x: cupy.ascontiguousarray(x.T),
        "dense": lambda x, weights, bias, _: shifted(x @ weights, bias),
        "step_weights": lambda weights, x, grad, rate: weights - rate / len(x) * (x.T @ grad),
    }
    return SimpleNamespace(**theirs, **kernels(cupy))


def cases(xp: Any, side: int) -> Iterator[Case]:
    """Everything that is timed, with the arrays of `xp`, which is CuPy or NumPy."""
    rng = xp.random.default_rng(0)
    x, y = (rng.random((side, side), xp.float32) + 0.5 for _ in range(2))
    flat, other = x.ravel(), y.ravel()
    others = {
        "float64": [each[: side // 2].astype("f8") for each in (x, y)],
        "float16": [xp.tile(each.astype("f2"), 2) for each in (x, y)],
        "int8": [xp.tile((4 * each).astype("i1"), 4) for each in (x, y)],
    }
    for name, pair in {"float32": (x, y), **others, "unaligned": (flat[1:], other[:-1])}.items():
        yield Case(f"elementwise: (x - y)², {name}", lambda m, *a: m.squared(*a), tuple(pair), 3)
    yield Case("elementwise: mish", lambda m, x: m.mish(x), (x,), 2)
    yield Case("elementwise: raw", lambda m, *a: m.flip(*a), (x, y), 3)
    for name, pair, passes in [
        ("row", (x, y[0]), 2),
        ("column", (x, y[:, :1].copy()), 2),
        ("outer", (x[:, :1].copy(), y[0]), 1),
        ("rows of 3", (flat[1:].reshape(-1, 3), other[:3]), 2),
        ("transposed", (x.T, y), 3),
        ("both transposed", (x.T, y.T), 3),
        ("every other", (x[:, ::2], y[:, 1::2]), 2.5),
        ("window", (x[1:-1, 1:-1], y[2:, 2:]), 3),
        ("channels last", (x.reshape(-1, 64, 32, 32).transpose(0, 2, 3, 1), other[:64]), 2),
    ]:
        yield Case(f"views: {name}", lambda m, *a: m.squared(*a), pair, passes)

    yield Case("full: mean squared error", lambda m, *a: m.mse(*a), (x, y), 2)
    yield Case("full: norm", lambda m, x: m.norm(x), (x,), 1)
    for name, array in [("float32", x), ("unaligned", flat[1:]), ("transposed", x.T)]:
        yield Case(f"full: sum, {name}", lambda m, x: m.sum(x), (array,), 1)
    for name, (array, _) in others.items():
        small = array / 2**13 if name == "float16" else array
        yield Case(f"full: sum, {name}", lambda m, x: m.sum(x), (small,), 1)
    for shape, axes in [
        ((side, side), [0, 1]),
        ((-1, 4), [0, 1]),
        ((-1, 8), [1]),
        ((-1, 30), [1]),
        ((4, -1), [0, 1]),
        ((-1, 128), [0, 1]),
        ((-1, 1023), [0, 1]),
        ((-1, 64, 32, 32), [1, (0, 2, 3)]),
    ]:
        array = flat[: flat.size - flat.size % abs(int(np.prod(shape)))].reshape(shape)
        for axis in axes:
            label = f"{array.shape} along {axis}"
            yield Case(
                f"axes: norm of {label}", lambda m, x, a=axis: m.norm(x, axis=a), (array,), 1
            )
            yield Case(f"axes: sum of {label}", lambda m, x, a=axis: m.sum(x, axis=a), (array,), 1)

    for name, arrays in {
        **dict.fromkeys(["add", "divide", "relu_backward"], (x, y)),
        **dict.fromkeys(["log", "relu", "sigmoid", "transpose"], (x,)),
    }.items():
        yield Case(f"ops: {name}", lambda m, *a, n=name: getattr(m, n)(*a), arrays, len(arrays) + 1)
    yield Case("ops: multiply by a number", lambda m, x: m.multiply(x, 3.0), (x,), 2)
    yield Case("ops: logn", lambda m, x: m.logn(3.0, x), (x,), 2)
    yield Case("ops: prod along 1", lambda m, x: m.prod(x, axis=1), (x.reshape(-1, 16),), 1)
    stacks = x.reshape(-1, 32, 32), y.reshape(-1, 32, 32)
    for name, pair in [
        ("square", (x, y)),
        ("float16", (x.astype("f2"), y.astype("f2"))),
        ("stacks", stacks),
        ("matrix by vector", (x, y[0])),
        ("vector by matrix", (y[0], x)),
    ]:
        yield Case(f"products: {name}", lambda m, *a: m.matmul(*a), pair)
    tall, weights = x.reshape(-1, 256), other[: 256**2].reshape(256, 256)
    yield Case("products: dense", lambda m, *a: m.dense(*a, "relu"), (tall, weights, y[0, :256]))
    yield Case("products: step", lambda m, *a: m.step_weights(*a, 2.0), (weights, tall, tall))
    yield Case("small: add 1,000 values", lambda m, *a: m.add(*a), (flat[:1000], other[:1000]))


def queued_ms(run: Callable[[], object]) -> float:
    """The wall time per call, of several in a row and a wait for the device."""
    wait = current_device().context.synchronize
    calls = 1 if median_ms(lambda: (run(), wait()), 1) > 2 else CALLS

    def several() -> None:
        for _ in range(calls):
            run()
        wait()

    return median_ms(several, 5) / calls


def race(cupy: Any, pattern: str, side: int) -> Iterator[dict[str, Any]]:
    """A row for each case."""
    source, target = (cupy.ones((side, side), "f4") for _ in range(2))
    copy_ms = queued_ms(lambda: target.data.copy_from_device_async(source.data, source.nbytes))
    yield {"case": "copy", "ours ms": copy_ms, "GB/s": round(2 * source.nbytes / copy_ms / 1e6)}
    both = our_library(), their_library(cupy)
    for name, run, arrays, passes in cases(cupy, side):
        if not re.search(pattern, name):
            continue
        found, expected = (cupy.asarray(run(library, *arrays)) for library in both)
        tolerance = 1e-2 if found.dtype == np.float16 else 1e-3
        if found.dtype != expected.dtype or not cupy.allclose(found, expected, tolerance, 1e-5):
            raise SystemExit(f"the results differ on {name}")
        ours, theirs = (queued_ms(lambda m=m, f=run, a=arrays: f(m, *a)) for m in both)
        row = {"case": name, "ours ms": ours, "CuPy ms": theirs, "ours / CuPy": ours / theirs}
        yield row | ({"of copy": passes / 2 * copy_ms / ours} if passes else {})


def time_alone(pattern: str, side: int) -> Iterator[dict[str, Any]]:
    """A row for each case, without CuPy."""
    library = our_library()
    for name, run, arrays, _ in cases(np, side):
        if re.search(pattern, name):
            yield {
                "case": name,
                "ours ms": queued_ms(partial(run, library, *map(uploaded, arrays))),
            }


def uploaded(view: np.ndarray) -> Any:
    """An array on the GPU with the same values, strides and alignment."""
    whole = view if view.base is None else view.base
    memory = cuda().gpuarray.to_gpu(whole)
    address = int(memory.gpudata) + view.ctypes.data - whole.ctypes.data
    interface = view.__array_interface__ | {"data": (address, False)}
    return SimpleNamespace(memory=memory, __cuda_array_interface__=interface)


def race_runner(cupy: Any, name: str, count: int) -> dict[str, Any]:
    """From samples on the host to results on the host: the runner, and the faster of two loops."""
    rng = np.random.default_rng(0)
    samples = [tuple(pair) for pair in rng.random((count, 2, *SAMPLE_SHAPE), np.float32)]
    runner, pool = hf.gpu.BatchRunner(memory_limit=2**22), current_device().pool

    def append_and_run() -> np.ndarray:
        runner.clear()
        for sample in samples:
            runner.append(*sample)
        return getattr(runner, name)()

    def looped(operation: Any, upload: Any) -> float:
        def loop(chosen: list[Any]) -> list[np.ndarray]:
            return [operation(upload(a), upload(b)).get() for a, b in chosen]

        np.testing.assert_allclose(loop(samples[-9:]), append_and_run()[-9:], rtol=1e-5)
        start = time.perf_counter()
        loop(samples)
        return 1000 * (time.perf_counter() - start)

    loops = {
        "our loop ms": looped(
            getattr(ops, name), lambda a: cuda().gpuarray.to_gpu(a, pool.allocate)
        ),
    }
    if cupy:
        loops["CuPy's loop ms"] = looped(getattr(cupy, name), cupy.asarray)
    whole, alone = median_ms(append_and_run), median_ms(getattr(runner, name))
    return {
        "case": name,
        **loops,
        "runner ms": alone,
        "with appends ms": whole,
        "loop / runner": min(loops.values()) / alone,
        "loop / with appends": min(loops.values()) / whole,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help='a pattern for the cases, or "runner"')
    parser.add_argument("--side", type=int, default=8192, help="a power of 2, from 256")
    parser.add_argument("--samples", type=int, default=10_000, help="for the runner")
    parser.add_argument("--no-cupy", action="store_true", help="time only ours")
    parser.add_argument("--json", type=Path, default=Path("results/toolbox_speed.json"))
    args = parser.parse_args()
    current_device()
    cupy = None if args.no_cupy else importlib.import_module("cupy")
    timed = race(cupy, args.match, args.side) if cupy else time_alone(args.match, args.side)
    report(list(timed), True, args.json)
    if re.search(args.match, "runner"):
        rows = [race_runner(cupy, name, args.samples) for name in ("add", "matmul")]
        report(rows, True, args.json.with_stem(f"{args.json.stem}_runner"))
