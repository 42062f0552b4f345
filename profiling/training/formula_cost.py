"""Time training on the GPU with ``Formula("tanh(x)")``, beside the built-in tanh.

Each net trains with both in turn, and a figure is the median of the pairs' ratios. The formula's
first compile is timed apart.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np

import hessianfree as hf
from profiling.curvature.workloads import WORKLOADS, Problem
from profiling.support.measuring import report, spread


def train(problem: Problem, units: hf.nl.Nonlinearity, epochs: int) -> tuple[float, float]:
    """The seconds that a new net's run with the default optimizer takes, and its last loss."""
    layers = ["linear", *[units] * (len(problem.widths) - 2), "linear"]
    kind = hf.RNNet if problem.steps else hf.FFNet
    net = kind(problem.widths, layers=layers, load_weights=problem.weights, use_gpu=True, rng=0)
    targets = np.sin(3 * problem.inputs[..., : problem.widths[-1]])
    started = time.perf_counter()
    net.run_epochs(problem.inputs, targets, None, epochs, minibatch_size=None, print_period=None)
    seconds = time.perf_counter() - started
    return seconds, float(net.error(None, problem.inputs, targets))


def compare(name: str, batch: int | None, epochs: int, repeats: int) -> dict[str, object]:
    """Train with the two in turn, after a run of each that compiles."""
    problem = Problem(WORKLOADS[name]._replace(batch=batch) if batch else WORKLOADS[name])
    built_in, formula = hf.nl.Tanh(), hf.nl.Formula("tanh(x)")
    for units in (built_in, formula):
        train(problem, units, epochs)
    runs = [
        [train(problem, units, epochs) for units in (built_in, formula)] for _ in range(repeats)
    ]
    # No earlier run has had this formula, so it cannot be in the cache on disk.
    unseen = hf.nl.Formula(f"tanh({1 + int.from_bytes(os.urandom(4)) / 2**42} * x)")
    first, second = (train(problem, unseen, 1)[0] for _ in range(2))
    return {
        "net": name,
        "built-in, s": statistics.median(peer[0] for peer, _ in runs),
        "formula, s": statistics.median(own[0] for _, own in runs),
        "formula / built-in": spread([own[0] / peer[0] for peer, own in runs]),
        "losses": f"{runs[0][0][1]:.4g}, {runs[0][1][1]:.4g}",
        "first compile, s": first - second,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--nets", nargs="+", choices=WORKLOADS, default=["autoencoder", "small", "rnn"]
    )
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batch", type=int, help="instead of each net's own")
    parser.add_argument("--json", type=Path, default=Path("results/formula_cost.json"))
    args = parser.parse_args()
    rows = [compare(name, args.batch, args.epochs, args.repeats) for name in args.nets]
    report(rows, True, args.json)
