"""Time one CG iteration beside JAX and PyTorch, after checking that all compute the same.

An iteration is a Gauss-Newton product and the vector updates, with the activations cached. A time
is the median of at least 7 solves of 50 iterations, and ours includes a solve's start, snapshots
and convergence checks. JAX has the whole loop under ``jit``, in the faster of its forms. The floor
is the count of operations over cuBLAS's best rate.
"""

import argparse
import importlib
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from hessianfree.cuda.backend import GpuBackend
from profiling.curvature.contestants import arithmetic, jax_peer, library, torch_peer
from profiling.curvature.workloads import ITERATIONS, OTHER_WORKLOADS, WORKLOADS, Problem
from profiling.support.measuring import median_ms, report

PEERS = {"jax": jax_peer, "jax-unrolled": partial(jax_peer, unroll=10), "torch": torch_peer}
PLAIN_WORKLOADS = WORKLOADS | OTHER_WORKLOADS
#: These have their own peers.
LAYER_WORKLOADS = "lenet", "lstm", "mixed-scale"
#: The relative error of a product, against float64, that each precision may have.
TOLERANCE = {"float64": 1e-12, "full": 1e-4, "tf32": 5e-3, "bf16": 5e-2}


@cache
def best_rate(precision: str, side: int, repeats: int = 3) -> float:
    """Operations per millisecond of cuBLAS on large random matrices, in its fastest layout."""
    dtype, level = arithmetic(precision)
    backend = GpuBackend(dtype)
    values, out = (backend.matrix(side, side, level) for _ in range(2))
    backend.copy(backend.to_device(np.random.default_rng(0).random((side, side), dtype)), values)

    def multiply() -> None:
        for _ in range(repeats):
            backend.matmul(values, values.T, out, precision=level)
        backend.stream.raw.synchronize()

    rate = repeats * 2 * side**3 / median_ms(multiply, 3)
    print(f"cuBLAS in {precision}: {rate / 1e9:.0f} TFLOP/s", flush=True)
    return rate


def race(
    name: str, precisions: list[str], peers: list[str], use_gpu: bool, tiny: bool
) -> list[dict[str, Any]]:
    """One row of results per precision."""
    problem: Any
    if name in PLAIN_WORKLOADS:
        problem, rivals = Problem(PLAIN_WORKLOADS[name]), {peer: PEERS[peer] for peer in peers}
    else:
        module = importlib.import_module(
            f"profiling.curvature.layer_workloads.{name.replace('-', '_')}"
        )
        problem = module.problem(**module.TINY) if tiny else module.problem()
        rivals = problem.peers if peers else {}
    exact = library(problem, "float64", use_gpu).product
    rows = []
    for precision in precisions:
        row: dict[str, Any] = {"workload": name, "precision": precision}
        for label, build in [("ours", library), *rivals.items()]:
            if (contestant := build(problem, precision, use_gpu)) is None:
                continue
            error = float(np.linalg.norm(contestant.product - exact) / np.linalg.norm(exact))
            if not error < TOLERANCE[precision]:
                raise SystemExit(f"{label} is off by {error:.2g} on {name} in {precision}")
            row[f"{label} ms"] = median_ms(contestant.solve) / ITERATIONS
            print(f"{name} {precision} {label}: {row[f'{label} ms']:.3g} ms", flush=True)
            if label == "ours":
                row["our error"] = error
            else:
                row[f"{label} / ours"] = row[f"{label} ms"] / row["ours ms"]
        rows.append(row)
    return rows


def with_floor(row: dict[str, Any], side: int) -> dict[str, Any]:
    """A row, with our time over that of its arithmetic at cuBLAS's best rate."""
    if (workload := PLAIN_WORKLOADS.get(row["workload"])) is None:
        return row
    return row | {
        "ours / floor": row["ours ms"] * best_rate(row["precision"], side) / workload.operations
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*PLAIN_WORKLOADS, *LAYER_WORKLOADS],
        default=list(WORKLOADS),
    )
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCE, default=["tf32", "bf16"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, at full precision")
    parser.add_argument("--floor-side", type=int, default=8192, help="of the matrices for cuBLAS")
    parser.add_argument("--tiny-layers", action="store_true", help=f"shrink {LAYER_WORKLOADS}")
    parser.add_argument("--json", type=Path, default=Path("results/cg_iteration.json"))
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    chosen = ["full"] if args.cpu else args.precisions
    results = [
        row
        for name in args.workloads
        for row in race(name, chosen, args.peers, not args.cpu, args.tiny_layers)
    ]
    results = results if args.cpu else [with_floor(row, args.floor_side) for row in results]
    report(results, not args.cpu, args.json)
