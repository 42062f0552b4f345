"""What measured gradients gain the regressor, on simulators in their physical units.

Values and derivatives get noise, as a share of their sizes. A cell has the RMSE against the
noiseless function, the cover of 95% intervals, and the CPU time of a fit, as means of three draws.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hessianfree as hf
from profiling.support.measuring import report
from profiling.training import tables

#: A simulator, its rows, and the noise of values and of derivatives, as shares of their sizes.
PROBLEMS = {
    "borehole": (tables.borehole, 400, 0.01, 0.01),
    "borehole-few": (tables.borehole, 30, 0.01, 0.01),
    "wing": (tables.wing, 40, 0.05, 0.05),
    "piston": (tables.piston, 100, 0.02, 0.2),
    "friedman": (tables.friedman, 100, 0.05, 1.0),
}


def gradients(function: Callable[..., np.ndarray], x: np.ndarray) -> np.ndarray:
    """By central differences."""
    steps = 1e-5 * np.ptp(x, axis=0)
    changes = [function((x + h).T) - function((x - h).T) for h in np.diag(steps)]
    return np.transpose(changes) / (2 * steps)


def measure(name: str, seed: int, use_gpu: bool, most_rows: int | None) -> dict[str, Any]:
    """The means over several draws of the data, without gradients and with them."""
    function, rows, noise, gradient_noise = PROBLEMS[name]
    rng, scores = np.random.default_rng(seed), []
    for split in tables.simulated(function, most_rows or rows, noise, 0, seed):
        exact = gradients(function, split.x)
        size = np.sqrt(np.mean(exact**2, axis=0))
        for dy in None, exact + gradient_noise * size * rng.standard_normal(exact.shape):
            started = time.process_time()
            model = hf.HFRegressor(random_state=seed, use_gpu=use_gpu).fit(split.x, split.y, dy=dy)
            seconds = time.process_time() - started
            mean, std = model.predict(split.x_test, return_std=True)
            covered = np.mean(abs(mean - split.y_test) < 1.96 * std)
            scores.append([np.sqrt(np.mean((mean - split.truth) ** 2)), covered, seconds])
    row = {"Problem": name, "Rows": len(split.x), "Noise": f"{noise:.0%}, {gradient_noise:.0%}"}
    for index, column in enumerate(["Values alone", "With gradients"]):
        error, covered, seconds = np.mean(scores[index::2], axis=0)
        row[column] = f"{error:.2g} ({covered:.0%}, {seconds:.1f} s)"
    return row


def main() -> None:
    """Print the RMSE against the truth, the cover of 95% intervals, and the time of a fit."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=list(PROBLEMS), default=list(PROBLEMS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rows", type=int, help="instead of each problem's own")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/gradients.json"))
    options = parser.parse_args()
    rows = [measure(name, options.seed, options.gpu, options.rows) for name in options.problems]
    report(rows, options.gpu, options.out)


if __name__ == "__main__":
    main()
