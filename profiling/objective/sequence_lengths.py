"""Show that sequences cost their steps: one long one among many short ones adds little.

It compares the time and the memory of training, scoring and predicting, with and without the long
one. "auto" may choose another method for each.
"""

import argparse
import gc
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hessianfree as hf
from hessianfree import nn
from hessianfree.cuda.driver.device import current_device
from profiling.support.measuring import report

WORK: dict[str, Callable[[hf.RNNet, Any, Any], object]] = {
    "training": lambda net, x, y: net.run_epochs(x, y, max_epochs=5, print_period=None),
    "scoring": lambda net, x, y: net.error(inputs=x, targets=y),
    "predict": lambda net, x, y: net.predict(x),
}


def cost(work: str, lengths: list[int], units: int, use_gpu: bool, repeats: int) -> list[float]:
    """The seconds and the MB of a new net's work: at its peak on the CPU, or what the GPU holds."""
    rng, clock = np.random.default_rng(0), time.perf_counter if use_gpu else time.process_time
    x = [rng.standard_normal((steps, 3), np.float32) for steps in lengths]
    y = [np.tanh(each[:, :1] + np.roll(each[:, 1:2], 1, axis=0)) for each in x]

    def run() -> tuple[float, int]:
        net = hf.RNNet([nn.Input(3), nn.Recurrent(units), nn.Dense(1)], rng=0, use_gpu=use_gpu)
        gc.collect()
        started = clock()
        WORK[work](net, x, y)
        return clock() - started, current_device().pool.active_bytes if use_gpu else 0

    run()  # which may compile
    seconds = np.median([run()[0] for _ in range(repeats)])
    tracemalloc.start()
    size = run()[1] or tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [float(seconds), size / 1e6]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=500)
    parser.add_argument("--steps", type=int, nargs=2, default=[20, 2000], help="short, and long")
    parser.add_argument("--units", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--json", type=Path, default=Path("results/sequence_lengths.json"))
    args = parser.parse_args()
    short, rows = [args.steps[0]] * (args.sequences - 1), []
    for units in args.units:
        for work in WORK:
            even, uneven = (
                cost(work, [*short, n], units, args.gpu, args.repeats) for n in args.steps
            )
            row = {"units": units, "work": work, "seconds": even[0], "MB": even[1]}
            rows.append(row | {"time ×": uneven[0] / even[0], "memory ×": uneven[1] / even[1]})
    report(rows, args.gpu, args.json)
