"""Show that an RNNet's time and memory grow in proportion to the length of its sequences.

It measures a CG iteration of a 2-100-1 net, and the memory that the net and the solver hold.
"""

import argparse
import gc
import tracemalloc
from pathlib import Path
from typing import Any

from hessianfree.cuda.driver.device import current_device
from profiling.curvature.contestants import library
from profiling.curvature.workloads import ITERATIONS, Problem, Workload
from profiling.support.measuring import median_ms, report


def measure(workload: Workload, precision: str, use_gpu: bool) -> dict[str, Any]:
    """The time of a CG iteration, and the memory that the net and the solver hold."""
    problem = Problem(workload)
    problem.weights *= 0.7  # contracting, so that a long sequence is as well posed as a short one
    gc.collect()
    tracemalloc.start()
    contestant = library(problem, precision, use_gpu)
    held = current_device().pool.active_bytes if use_gpu else tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    time = median_ms(contestant.solve, repeats=3) / ITERATIONS
    return {"steps": workload.steps, "ms": time, "MiB": held / 2**20}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--steps", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--batch", type=int, help="1,000 by default, or 32 on the CPU")
    parser.add_argument("--json", type=Path, default=Path("results/sequence_length.json"))
    args = parser.parse_args()
    batch, precision = (32, "full") if args.cpu else (1000, "tf32")
    workloads = (Workload((2, 100, 1), args.batch or batch, steps) for steps in args.steps)
    rows = [measure(workload, precision, not args.cpu) for workload in workloads]
    rows.append({"steps": "ratio"} | {key: rows[1][key] / rows[0][key] for key in ("ms", "MiB")})
    report(rows, not args.cpu, args.json)
