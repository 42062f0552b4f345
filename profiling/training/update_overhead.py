"""Measure how much of training the GPU spends outside kernels, on the MNIST autoencoder."""

import argparse
import math
import statistics
from bisect import bisect
from collections.abc import Iterable
from itertools import pairwise, starmap
from pathlib import Path

import numpy as np
import torch

import hessianfree as hf
from hessianfree.demos.autoencoders import TASKS, Task
from profiling.support.measuring import report


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union of some intervals."""
    total, reached = 0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def traced(task: Task, images: np.ndarray, epochs: int, batch: int) -> list[tuple[int, int, str]]:
    """The start and end, in ns, and the name of all that the GPU does in a run."""
    net, optimizer = task.new_net(True, 0), hf.opt.HessianFree(weight_decay=task.weight_decay)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as tracer:
        net.run_epochs(images, images, optimizer, epochs, batch, print_period=None)
    events = tracer.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    return sorted((e.start_ns(), e.start_ns() + e.duration_ns(), e.name()) for e in on_gpu)


def shares(task: Task, images: np.ndarray, batch: int, updates: int) -> dict[str, float]:
    """Outside kernels: of the median update, and of whole epochs, in the second half of a run."""
    per_epoch = math.ceil(len(images) / batch)
    epochs = 2 * math.ceil(updates / per_epoch / 2)
    events = traced(task, images, epochs, batch)
    kernels = [(a, b) for a, b, name in events if not name.startswith(("Memcpy", "Memset"))]
    # Each update ends in as many of these: one after a solve, or one for each whitened tile.
    marks = [start for start, _, name in events if name in ("plane_step", "add_momentum")]
    steps = marks[:: len(marks) // (epochs * per_epoch)][-epochs // 2 * per_epoch - 1 :]

    def outside(first: int, last: int) -> float:
        # None lasts a millisecond.
        nearby = kernels[bisect(kernels, (first - 10**6,)) : bisect(kernels, (last,))]
        within = ((max(a, first), min(b, last)) for a, b in nearby if b > first)
        return 1 - covered(within) / (last - first)

    return {
        "batch": batch,
        "median update, ms": statistics.median(b - a for a, b in pairwise(steps)) / 1e6,
        "its share outside kernels": statistics.median(starmap(outside, pairwise(steps))),
        "that of whole epochs": outside(steps[0], steps[-1]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[2500, 7500])
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--data", choices=TASKS, default="mnist")
    parser.add_argument("--rows", type=int, help="use only so many images")
    parser.add_argument("--json", type=Path, default=Path("results/update_overhead.json"))
    args = parser.parse_args()
    task = TASKS[args.data]
    images = task.load()[0].pixels[: args.rows]
    report([shares(task, images, batch, args.updates) for batch in args.batches], True, args.json)
