"""Time a whitened update beside a fused AdamW step, on the nets of the race on test error.

Both have the same batch. Our time is that of whole epochs after the first, with their shuffles and
scoring. It runs on a GPU if PyTorch finds one, where AdamW is replayed as a CUDA graph. For the
scaling of an idle CPU, set CUDA_VISIBLE_DEVICES to nothing, and give --threads and fewer --rows.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from profiling.optimizers.descent import DEVICE
from profiling.optimizers.generalization.runs import Runs
from profiling.optimizers.generalization.tasks import TASKS
from profiling.support.measuring import report


def costs(runs: Runs, batch: int, epochs: int) -> dict[str, Any]:
    """Of our epochs and updates, and of AdamW's steps in as long."""
    seconds, updates = runs.our_epochs(batch, 1 + epochs)
    later = (seconds[-1] - seconds[0]) / epochs
    ours, peer = later / updates, runs.adamw_step(batch, epochs * later)
    found = {"first epoch, s": seconds[0], "later, s": later}
    return found | {"ours, ms": 1000 * ours, "AdamW, ms": 1000 * peer, "ours / AdamW": ours / peer}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["surrogate", "autoencoder", "classifier", "convnet"]
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=usual)
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument("--batch", type=int, help="instead of each task's")
    parser.add_argument("--epochs", type=int, default=20, help="after the first")
    parser.add_argument("--rows", type=int, default=sys.maxsize, help="the most rows of a data set")
    parser.add_argument("--json", type=Path, default=Path("results/update_cost.json"))
    args, rows = parser.parse_args(), []
    for name in args.tasks:
        runs, batch = Runs(TASKS[name], args.rows), args.batch or TASKS[name].peers.batch
        if DEVICE == "cuda":
            runs.our_epochs(batch, 1)  # compiles
        for threads in args.threads:
            torch.set_num_threads(threads)
            with threadpool_limits(threads):
                row = {"task": name, "batch": batch, "threads": threads}
                rows.append(row | costs(runs, batch, args.epochs))
    report(rows, DEVICE == "cuda", args.json)
