"""Compare "auto" with the named preconditioners at equal time, over many shapes of problem.

Nets fit smooth functions and filters on all rows, in float64, from one seed and on one thread. A
cell is the test RMSE over the targets' deviation, after a quarter of the time and after all of it.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import hessianfree as hf
from hessianfree import nn
from profiling.support.measuring import report

#: The layers, and the shape of the examples before their features.
SHAPES: dict[str, tuple[list[nn.Layer], tuple[int, ...]]] = {
    name: ([nn.Input(inputs), *hidden, nn.Dense(outputs)], examples)
    for name, inputs, hidden, outputs, examples in [
        ("2-16-16-1", 2, [nn.Dense(16, "tanh")] * 2, 1, (1000,)),
        ("2-32-32-1", 2, [nn.Dense(32, "tanh")] * 2, 1, (2000,)),
        ("8-48-1", 8, [nn.Dense(48, "tanh")], 1, (20_000,)),
        ("6-40-8", 6, [nn.Dense(40, "tanh")], 8, (500,)),
        ("4-64-64-1", 4, [nn.Dense(64, "tanh")] * 2, 1, (400,)),
        ("4-100-100-1", 4, [nn.Dense(100, "tanh")] * 2, 1, (1500,)),
        ("Recurrent-12", 1, [nn.Recurrent(12)], 1, (100, 20)),
        ("Recurrent-8", 1, [nn.Recurrent(8)], 1, (30, 300)),
        ("Recurrent-16", 1, [nn.Recurrent(16)], 1, (247, 500)),
        ("LSTM-6", 1, [nn.LSTM(6)], 1, (50, 50)),
        # These had no part in setting the model of costs.
        ("5-24-24-2", 5, [nn.Dense(24, "tanh")] * 2, 2, (3000,)),
        ("1-200-1", 1, [nn.Dense(200, "tanh")], 1, (300,)),
        ("GRU-10", 2, [nn.GRU(10)], 2, (80, 60)),
        ("Recurrent-32", 1, [nn.Recurrent(32)], 1, (200, 30)),
    ]
}


def examples_for(layers: list[nn.Layer], shape: tuple[int, ...], seed: int) -> list[np.ndarray]:
    """Inputs, and a smooth function of them; for sequences, through a nonlinear filter."""
    rng, inputs, outputs = np.random.default_rng(0), layers[0].size, layers[-1].size
    first, second = rng.standard_normal((2, inputs, outputs)) / np.sqrt(inputs)
    x = np.random.default_rng(seed).uniform(-1, 1, (*shape, inputs))
    y = np.sin(2 * x @ first + 1) * np.cos(2 * x @ second)
    if len(shape) == 2:
        for step in range(2, shape[1]):
            y[:, step] = y[:, step] / 2 + 0.8 * y[:, step - 1] - 0.3 * np.tanh(y[:, step - 2])
    return [x, y]


def measure(name: str, seconds: float) -> dict[str, Any]:
    """One row: the test RMSE over the targets' deviation, after a quarter of the time and all."""
    layers, shape = SHAPES[name]
    train, (x, y) = (examples_for(layers, shape, seed) for seed in (1, 2))
    row: dict[str, Any] = {"net": name, "examples": " x ".join(map(str, shape))}
    for preconditioner in ("auto", "kronecker", "exact"):
        net = (hf.RNNet if len(shape) == 2 else hf.FFNet)(layers, rng=0, dtype=np.float64)
        path = []
        net.run_epochs(
            *(*train, hf.opt.HessianFree(preconditioner=preconditioner)),
            minibatch_size=None,
            target_err=0,
            print_period=None,
            max_time=seconds,
            callback=lambda net, history: path.append((history.seconds[-1], net.W.copy())),  # noqa: B023
        )
        errors = []
        for budget in (seconds / 4, seconds):
            in_time = [weights for when, weights in path if when <= budget]
            outputs = net.forward(x, in_time[-1])[-1] if in_time else y.mean()
            errors.append(f"{np.sqrt(np.mean((outputs - y) ** 2)) / y.std():.1e}")
        row[preconditioner] = ", ".join(errors)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--json", type=Path, default=Path("results/preconditioner_choice.json"))
    args = parser.parse_args()
    with threadpool_limits(1):
        report([measure(name, args.seconds) for name in args.nets], False, args.json)
