"""Time training in several processes against one, and fit a model of compute against exchange.

It starts mpiexec itself, with one BLAS thread a process. With --gpu it also times a product of the
MNIST autoencoder on one GPU, and projects that to many. With P processes, B rows and S bytes of
weights, the model of a product's time is::

    B c / P  +  f  +  h  +  2 log2(P) α  +  2 (P - 1) / P · S / β

c is the time of a row, f the fixed time, h the trip through pinned memory (0 if MPI is CUDA-aware),
and α and β the link's latency and bandwidth. It leaves out the inversions of the preconditioner,
which every process repeats. Compute and exchange both grow with the weights, so the batch that pays
changes little with a dense net's size. A net that uses each weight n times needs an nth of it.
"""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import hessianfree as hf
from hessianfree import nn
from hessianfree.backend import Backend, NumpyBackend, Precision
from hessianfree.processes.buffers import is_cuda_aware
from hessianfree.processes.process_group import ProcessGroup
from profiling.support.launching import CROWDED, mpiexec
from profiling.support.measuring import median_ms

WIDTHS = 128, 256, 256, 10
AUTOENCODER = 784, 1000, 500, 250, 30, 250, 500, 1000, 784
UPDATES = 3  # the first, which allocates, is not timed
EXCHANGED_BYTES = 4, 2**12, 2**16, 2**20, 2**24
#: A virtual machine may show each thread of a core as a core. "pairs" then gives a process both.
PLACEMENTS = {
    "cores": ("--map-by", "core", "--bind-to", "core"),
    "pairs": ("--map-by", "slot:PE=2", "--bind-to", "core"),
    "free": CROWDED,
}


class Link(NamedTuple):
    """What joins processes: the seconds of a message, and bytes a second."""

    latency: float
    bandwidth: float

    @classmethod
    def fit(cls, count: int, seconds: dict[int, float]) -> Self:
        """From the times of exchanges of some sizes, by least relative squares."""
        rows = np.array([np.divide(cls._load(count, size), t) for size, t in seconds.items()])
        latency, per_byte = np.linalg.lstsq(rows, np.ones(len(rows)))[0]
        return cls(latency, 1 / per_byte)

    def seconds(self, count: int, size: float) -> float:
        """Of a roll call and a sum of `size` bytes over `count` processes."""
        messages, moved = self._load(count, size)
        return messages * self.latency + moved / self.bandwidth

    @staticmethod
    def _load(count: int, size: float) -> tuple[float, float]:
        return 2 * math.log2(count), 2 * (count - 1) / count * size


#: Assumed, not measured.
NETWORK, NVLINK = Link(5e-6, 12.5e9), Link(5e-6, 200e9)


def problem(widths: tuple[int, ...], rows: int, **options: Any) -> tuple[Any, Any, Any]:
    """A net, and a regression for it."""
    layers = [nn.Input(widths[0]), *(nn.Dense(n, "tanh") for n in widths[1:-1])]
    x = np.random.default_rng(0).standard_normal((rows, widths[0]), np.float32)
    net = hf.FFNet([*layers, nn.Dense(widths[-1])], rng=0, **options)
    return net, x, np.sin(x[:, : widths[-1]])


def product_seconds(net: Any, x: Any, y: Any, precision: Precision, repeats: int) -> float:
    """Of one curvature product on these rows, in this process alone."""
    net.cache_minibatch(x, y)
    backend = net._learner.backend
    v, out = backend.to_device(net.W.copy()), backend.vector(net.W.size)
    multiply = backend.record(
        partial(net._learner.own_objective().curvature(precision).apply, v, out)
    )
    return _seconds(lambda: (multiply(), backend.download(out[:1])), repeats)


def exchange_seconds(group: ProcessGroup, backend: Backend, size: int) -> float:
    """Of a sum of so many bytes over the processes."""
    return _seconds(partial(group.all_reduce, backend, backend.vector(size // 4)), repeats=9)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The count of calls is fixed, because every process must make as many exchanges."""
    return median_ms(work, repeats, least_ms=0) / 1000


def measure_on_the_cpu(comm: Any, rows: int) -> dict[str, Any]:
    """What each process of a job does. A single one trains without `comm`, which is fastest."""
    net, x, y = problem(WIDTHS, rows)
    x, y = (np.array_split(each, comm.size)[comm.rank] for each in (x, y))
    shared = comm if comm.size > 1 else None
    history = net.run_epochs(
        x, y, None, UPDATES, minibatch_size=None, print_period=None, comm=shared
    )
    group, backend = ProcessGroup(comm), NumpyBackend(np.float32)
    comm.Barrier()
    return {
        "update": float(np.mean([b - a for a, b in pairwise(history.seconds)])),
        "error": history.train_error[-1],
        "weights": net.W.size,
        "row": max(comm.allgather(product_seconds(net, x, y, Precision.FULL, 1) / len(x))),
        "exchanges": [exchange_seconds(group, backend, size) for size in EXCHANGED_BYTES],
    }


def measure_on_the_gpu(comm: Any, rows: int, widths: tuple[int, ...]) -> dict[str, Any]:
    """A product at two sizes of batch, and its way to the host and back."""
    net, x, y = problem(widths, rows, use_gpu=True)
    counts = rows // 8, rows
    times = [product_seconds(net, x[:n], y[:n], Precision.TF32, 7) for n in counts]
    row, fixed = np.polyfit(counts, times, 1)
    is_aware = is_cuda_aware()
    os.environ["HESSIANFREE_CUDA_AWARE_MPI"] = "0"
    return {
        "weights": net.W.size,
        "row": row,
        "fixed": max(fixed, 0),
        "staging": exchange_seconds(ProcessGroup(comm), net._learner.backend, net.W.nbytes),
        "is CUDA-aware": is_aware,
    }


def launched(count: int, device: str, options: tuple[str, ...]) -> dict[str, Any]:
    """Run a job with this command's arguments, and return what it measured."""
    job = mpiexec(count, "-m", __spec__.name, *sys.argv[1:], "--measure", device, options=options)
    if job.returncode:
        raise SystemExit(job.stdout + job.stderr)
    return json.loads(job.stdout.splitlines()[-1])


def show_speed_up(one: dict[str, Any], many: dict[str, Any], count: int, rows: int) -> Link:
    """Print what the CPU did, and return the link that fits its exchanges."""
    times = dict(zip(EXCHANGED_BYTES, many["exchanges"], strict=True))
    link = Link.fit(count, times)
    exchange = link.seconds(count, 4 * one["weights"])
    expected = rows * one["row"] / (rows * many["row"] / count + exchange)
    print(
        f"{one['weights']:,} weights, {rows:,} rows: an update takes {one['update']:.3f} s in 1 "
        f"process and {many['update']:.3f} s in {count}, a speed-up of "
        f"{one['update'] / many['update']:.2f}; the model has {expected:.2f} for a product\n"
        f"errors after {UPDATES} updates: {one['error']:.4f} and {many['error']:.4f}\n"
        f"a row of a product: {1e6 * one['row']:.2f} us alone, {1e6 * many['row']:.2f} us beside "
        f"{count - 1} more processes\nexchanges, measured (and fitted):",
        ", ".join(
            f"{size:,} B {1e6 * t:.0f} ({1e6 * link.seconds(count, size):.0f}) us"
            for size, t in times.items()
        ),
        f"\nlatency {1e6 * link.latency:.2f} us, bandwidth {link.bandwidth / 1e9:.2f} GB/s",
    )
    return link


def show_projection(gpu: dict[str, Any], shared_memory: Link) -> None:
    """Print how a product would fare on many GPUs."""
    print(
        f"\nGPU, {gpu['weights']:,} weights in TF32: {1e6 * gpu['row']:.3f} us a row, "
        f"{1e3 * gpu['fixed']:.2f} ms fixed, {1e3 * gpu['staging']:.2f} ms through pinned memory; "
        f"MPI is {'' if gpu['is CUDA-aware'] else 'not '}CUDA-aware\n\n"
        "| Link | GPUs | Rows for half the ideal speed-up | Speed-up at 60,000 rows "
        "| At 1,000,000 |\n|---|---|---|---|---|"
    )
    for name, link, staging, count in [
        ("Shared memory, as measured, through pinned memory", shared_memory, gpu["staging"], 8),
        ("NVLink, CUDA-aware", NVLINK, 0, 8),
        ("Network, through pinned memory", NETWORK, gpu["staging"], 8),
        ("Network, through pinned memory", NETWORK, gpu["staging"], 64),
        ("Network, CUDA-aware", NETWORK, 0, 64),
    ]:
        overhead = gpu["fixed"] + staging + link.seconds(count, 4 * gpu["weights"])
        half = (count * overhead - 2 * gpu["fixed"]) / gpu["row"]
        gains = (
            (work + gpu["fixed"]) / (work / count + overhead)
            for work in (60_000 * gpu["row"], 1e6 * gpu["row"])
        )
        cells = name, count, f"{float(f'{half:.2g}'):,.0f}", *(f"{gain:.1f}" for gain in gains)
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--placements", nargs="+", choices=PLACEMENTS, default=["cores"])
    parser.add_argument("--gpu", action="store_true", help="also project to many GPUs")
    parser.add_argument("--gpu-widths", type=int, nargs="+", default=AUTOENCODER)
    parser.add_argument("--json", type=Path, default=Path("results/process_scaling.json"))
    parser.add_argument("--measure", choices=["cpu", "gpu"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        from mpi4py import MPI

        if args.measure == "gpu":
            found = measure_on_the_gpu(MPI.COMM_WORLD, args.rows, tuple(args.gpu_widths))
        else:
            found = measure_on_the_cpu(MPI.COMM_WORLD, args.rows)
        if MPI.COMM_WORLD.rank == 0:
            print(json.dumps(found))
        raise SystemExit
    if args.processes < 2:
        parser.error("--processes must be at least 2")

    started = time.perf_counter()
    results = {"one": launched(1, "cpu", PLACEMENTS[args.placements[0]])}
    links = {}
    for name in args.placements:
        results[name] = launched(args.processes, "cpu", PLACEMENTS[name])
        print(f"\nPlacement: {name}")
        links[name] = show_speed_up(results["one"], results[name], args.processes, args.rows)
    shared_memory = links[min(links, key=lambda name: results[name]["update"])]
    if args.gpu:
        results["gpu"] = launched(1, "gpu", CROWDED)
        show_projection(results["gpu"], shared_memory)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text(json.dumps(results, indent=1))
    print(f"\n{time.perf_counter() - started:.0f} s; also in {args.json}")
