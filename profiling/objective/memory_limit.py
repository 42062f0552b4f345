"""The memory that training takes under a limit, and what chunks and streaming cost.

The MNIST autoencoder trains on a full batch, with the default optimizer. A peak is both the net's
own count and the fall in the driver's free memory; with `--cpu`, a smaller net's is by tracemalloc.
"""

import argparse
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

import hessianfree as hf
from hessianfree.cuda.driver.device import current_device
from hessianfree.cuda.driver.libraries import cuda
from hessianfree.cuda.driver.memory import Pool
from hessianfree.demos import autoencoders
from profiling.support.measuring import median_ms

MIB = 2**20
FULL_BATCH: dict[str, Any] = {"minibatch_size": None, "print_period": None, "target_err": None}


def with_peak(train: Callable[[], hf.FFNet], use_gpu: bool) -> str:
    """The most memory that `train` takes, in words."""
    gc.collect()
    if not use_gpu:
        tracemalloc.start()
        train()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return f"{peak / MIB:.1f} MiB by tracemalloc"

    hf.gpu.free_memory()
    free, allocate = [cuda().driver.mem_get_info()[0]], Pool.allocate_alone

    def watched(pool: Pool, size: int) -> Any:
        memory = allocate(pool, size)
        free.append(cuda().driver.mem_get_info()[0])
        return memory

    with mock.patch.object(Pool, "allocate_alone", watched):
        net = train()
    fall = free[0] - min(*free, cuda().driver.mem_get_info()[0])
    pool = net._learner.backend.own_pool
    counted = f", {pool.peak / MIB:.0f} by the net's count" if pool else ""
    return f"{fall / MIB:.0f} MiB by the driver's free memory{counted}"


def new_autoencoder(limit: int | None) -> hf.FFNet:
    """The demo's, on the GPU."""
    net = autoencoders.TASKS[args.data].new_net(use_gpu=True, seed=0)
    net.memory_limit = limit
    return net


def train_autoencoder(images: np.ndarray, limit: int | None, updates: int) -> list[float]:
    """Report on the default optimizer on the full batch; return the seconds of each update."""
    losses, seconds, plans = [], [], []

    def train() -> hf.FFNet:
        net = new_autoencoder(limit)
        losses.append(net.error(None, images, images))
        history = net.run_epochs(images, images, None, updates, max_time=args.seconds, **FULL_BATCH)
        losses.extend(history.train_error)
        seconds.extend(np.diff([0, *history.seconds]))
        plans.append(net._learner.engine().holdings.plan)
        return net

    peak = with_peak(train, use_gpu=True)
    layout, streams = plans[0][:2]
    print(
        f"{len(images):,} rows, {f'limit {limit / MIB:.0f} MiB' if limit else 'no limit'}: {peak}\n"
        f"  {layout or 'whole'}, {'streamed' if streams else 'resident'}; "
        f"{statistics.median(seconds):.3f} s an update\n"
        f"  loss: {' '.join(f'{loss:.1f}' for loss in losses)}",
        flush=True,
    )
    return seconds


def compare_limits(images: np.ndarray, limit: int) -> None:
    """The autoencoder with a tenth of the rows, with all, and without a limit."""
    few = images[: len(images) // 10]
    # The code that the driver loads at first use belongs to the context.
    new_autoencoder(limit).run_epochs(few, few, None, 2, **FULL_BATCH)
    train_autoencoder(few, limit, 3)
    chunked = train_autoencoder(images, limit, args.updates)
    whole = train_autoencoder(images, None, len(chunked))
    ratio = statistics.median(chunked) / statistics.median(whole)
    print(f"an update takes {ratio:.1f} times as long with the limit", flush=True)


def compare_products(images: np.ndarray, limit: int) -> None:
    """A product at full precision over the same chunks, with the data streamed and resident."""
    net = new_autoencoder(limit)
    net.optimizer = hf.opt.HessianFree()  # whose memory the plan leaves free
    net.cache_minibatch(images, images)
    objective, backend = net._learner.own_objective(), net._learner.backend
    v, out = backend.to_device(net.W), backend.vector(net.W.size)
    backend.own_pool.limit += images.nbytes + 2 * MIB  # for the resident copy

    def product() -> None:
        objective.curvature(hf.backend.Precision.FULL).apply(v, out)
        backend.inner(out, out)

    times = []
    for streams in (True, False):
        objective.rows.data.streams = streams
        times.append(median_ms(product, repeats=3))
    print(
        f"a product, {objective.layout}: streamed {times[0]:.1f} ms, resident {times[1]:.1f} ms, "
        f"ratio {times[0] / times[1]:.2f}",
        flush=True,
    )


def compare_rows_on_the_cpu(rows: int) -> None:
    """A smaller net, with some rows and with ten times as many."""
    for count in (rows // 10, rows):
        x = np.random.default_rng(0).standard_normal((count, 20), np.float32)
        y = np.sin(x[:, :1]) ** 2

        def train(x: np.ndarray = x, y: np.ndarray = y) -> hf.FFNet:
            net = hf.FFNet([20, 256, 256, 1], rng=0, memory_limit=32 * MIB)
            net.run_epochs(x, y, None, 1, **FULL_BATCH)
            return net

        print(f"20-256-256-1, {count:,} rows, limit 32 MiB: {with_peak(train, use_gpu=False)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="only compare rows, on the CPU")
    parser.add_argument("--data", choices=autoencoders.TASKS, default="mnist")
    parser.add_argument("--rows", type=int, default=60_000)
    parser.add_argument("--limit", type=int, default=512, help="in MiB")
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=5, help="the most to train for")
    args = parser.parse_args()
    started = time.perf_counter()
    if args.cpu:
        compare_rows_on_the_cpu(args.rows)
    else:
        print(f"the {args.data} autoencoder on the {current_device().name}")
        train, _ = autoencoders.TASKS[args.data].load()
        pixels = np.ascontiguousarray(train.pixels[: args.rows], np.float32)
        compare_limits(pixels, args.limit * MIB)
        compare_products(pixels, args.limit * MIB)
    print(f"{time.perf_counter() - started:.0f} s in all")
