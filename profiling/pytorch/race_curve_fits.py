"""Count the hard curve fits that a default hessianfree.pytorch.HessianFree and SciPy's "lm" solve.

Both start from the same points, in float64, and stop without knowing the answer. A run succeeds if
its sum of squares is within a millionth of the least, plus 1e-20 of the data's (of 1, if more).

Each problem has its published starts, and ten at which each parameter is off by a random factor of
up to ten. We step until the loss has stood still for 10 steps, or for 1,000. SciPy runs with its
defaults, and "tight": with exact Jacobians, tolerances of 1e-15 and 20,000 evaluations.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from hessianfree.pytorch import HessianFree
from profiling.pytorch import fits
from profiling.support.measuring import report

STEPS, PATIENCE, EVALUATIONS = 1000, 10, 20_000
#: The scaling of the damping was chosen on these, with seed 0. All others are held out.
TUNED_ON = {"Bennett5", "BoxBOD", "Gauss2", "Hahn1", "Lanczos2", "MGH09", "MGH17", "Rat42"}
TUNED_ON |= {"Chwirut1", "MGH10", "Misra1b", "Nelson"}


def ours(fit: fits.Fit, start: np.ndarray) -> np.ndarray:
    """Step until the loss has stood still for a while."""
    b = torch.tensor(start, requires_grad=True)
    x, y = torch.tensor(fit.x), torch.tensor(fit.y)
    optimizer, losses = HessianFree([b]), []
    for _ in range(STEPS):
        try:
            losses.append(optimizer.step(lambda: fit.model(torch, b, *x) - y).item())
        except (ValueError, OverflowError):  # something is not finite, so the run ends here
            break
        if len(losses) > PATIENCE and losses[-1] >= losses[-1 - PATIENCE] * (1 - 1e-12):
            break
    return b.detach().numpy()


def scipy_lm(fit: fits.Fit, start: np.ndarray, x_scale: str | float | None = None) -> np.ndarray:
    """With its defaults; or, given a scale, with exact Jacobians and the tightest tolerances."""

    def residuals(b: np.ndarray) -> np.ndarray:
        return fit.model(np, b, *fit.x) - fit.y

    def jacobian(b: np.ndarray) -> np.ndarray:
        return np.array([residuals(b + 1e-100j * e).imag * 1e100 for e in np.eye(b.size)]).T

    tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15) | {"max_nfev": EVALUATIONS}
    options = {} if x_scale is None else tight | {"jac": jacobian, "x_scale": x_scale}
    try:
        return least_squares(residuals, start, method="lm", **options).x
    except ValueError:  # the start is not finite
        return start


SOLVERS: dict[str, Callable[[fits.Fit, np.ndarray], np.ndarray]] = {
    "ours": ours,
    "lm, defaults": scipy_lm,
    "lm, tight, scaled": partial(scipy_lm, x_scale="jac"),
    "lm, tight, unscaled": partial(scipy_lm, x_scale=1.0),
}


def succeeds(solver: str, fit: fits.Fit, start: np.ndarray) -> bool:
    """Whether a run ends at the least sum of squares."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        squares = np.sum((fit.model(np, SOLVERS[solver](fit, start), *fit.x) - fit.y) ** 2)
    allowed = fit.least * (1 + 1e-6) + 1e-20 * max(fit.y @ fit.y, 1)
    return math.isfinite(squares) and bool(squares <= allowed)


def main() -> None:
    """Run the race."""
    problems = {fit.name: fit for fit in (*fits.nist(), *fits.more_garbow_hillstrom())}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=problems, default=list(problems))
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--random", type=int, default=10, help="random starts for each problem")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("results/race_curve_fits.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)

    rows, totals, seconds = [], {}, dict.fromkeys(args.solvers, 0.0)
    for fit in (problems[name] for name in args.problems):
        drawn = fit.random_starts(args.random, args.seed)
        for kind, starts in [("published", fit.published_starts), ("random", drawn)]:
            counts = {"runs": len(starts)}
            for solver in args.solvers:
                began = time.process_time()
                counts[solver] = sum(succeeds(solver, fit, start) for start in starts)
                seconds[solver] += time.process_time() - began
            rows.append({"problem": fit.name, "starts": kind, **counts})
            group = "all tuned on" if fit.name in TUNED_ON else "all held out"
            total = totals.setdefault((group, kind), dict.fromkeys(counts, 0))
            total.update({key: total[key] + count for key, count in counts.items()})
    rows += [{"problem": group, "starts": kind, **n} for (group, kind), n in totals.items()]
    report([*rows, {"problem": "CPU seconds", **seconds}], False, args.out)


if __name__ == "__main__":
    main()
