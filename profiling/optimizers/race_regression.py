"""Race a default HessianFree against SciPy's Levenberg-Marquardt and scikit-learn's L-BFGS.

The problems are small, smooth regressions in float64, on one thread, from the same weights.

A 2-16-16-1 tanh net fits 1,000 points, and a 1-12-1 recurrent net 100 sequences of 20 steps. SciPy
has ``least_squares(method="lm", x_scale=1)`` with an analytic Jacobian. Errors are the RMSE on
fresh points, and a share is the time that we need for SciPy's error, over SciPy's time.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

import hessianfree as hf
from hessianfree import nn
from profiling.support.measuring import report, spread

POINTS, STEPS = 1000, 20


def franke(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Franke's (1979) function on the unit square."""
    x, y = 9 * x, 9 * y
    return (
        0.75 * np.exp(-((x - 2) ** 2 + (y - 2) ** 2) / 4)
        + 0.75 * np.exp(-((x + 1) ** 2) / 49 - (y + 1) / 10)
        + 0.5 * np.exp(-((x - 7) ** 2 + (y - 3) ** 2) / 4)
        - 0.2 * np.exp(-((x - 4) ** 2) - (y - 7) ** 2)
    )


FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "franke": franke,
    "waves": lambda x, y: np.sin(2 * np.pi * x) * np.cos(3 * np.pi * y) / 2,
    "runge": lambda x, y: 1 / (1 + 25 * ((x - 0.5) ** 2 + (y - 0.5) ** 2)),
    "sinc": lambda x, y: np.sinc(4 * np.hypot(x - 0.5, y - 0.5)),
}


class Point(NamedTuple):
    """A moment of a run."""

    seconds: float
    weights: np.ndarray


class Surface:
    """A function of two variables, and a 2-16-16-1 net with its Jacobian written out by hand."""

    def __init__(self, name: str, seed: int) -> None:
        self.x, self.test_x = np.random.default_rng(seed).random((2, POINTS, 2))
        self.y, self.test_y = (FUNCTIONS[name](*x.T)[:, None] for x in (self.x, self.test_x))
        layers = [nn.Input(2), nn.Dense(16, "tanh"), nn.Dense(16, "tanh"), nn.Dense(1)]
        self.net = hf.FFNet(layers, rng=seed, dtype=np.float64)
        self.start = self.net.W.copy()

    def outputs(self, weights: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """Those of every layer."""
        outputs = [x]
        for layer in range(3):
            matrix, bias = self.net.get_weights(weights, (layer, layer + 1))
            total = outputs[-1] @ matrix + bias
            outputs.append(np.tanh(total) if layer < 2 else total)
        return outputs

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        """Of the outputs on the training rows."""
        outputs, slopes, parts = self.outputs(weights, self.x), np.ones((POINTS, 1)), []
        for layer in reversed(range(3)):
            parts[:0] = [(outputs[layer][:, :, None] * slopes[:, None]).reshape(POINTS, -1), slopes]
            matrix, _ = self.net.get_weights(weights, (layer, layer + 1))
            slopes = slopes @ matrix.T * (1 - outputs[layer] ** 2)
        return np.hstack(parts)

    def test_rmse(self, weights: np.ndarray) -> float:
        """On fresh examples."""
        return math.sqrt(np.mean((self.outputs(weights, self.test_x)[-1] - self.test_y) ** 2))


class Filter(Surface):
    """A nonlinear filter of noise, and a 1-12-1 recurrent net with its forward sensitivities."""

    def __init__(self, name: str, seed: int) -> None:
        inputs = np.random.default_rng(seed).uniform(-1, 1, (2, 2 * POINTS // STEPS, STEPS, 1))
        levels = np.zeros_like(inputs)
        for step in range(STEPS):  # before the first step lies the last, which is still 0
            levels[:, :, step] = 0.7 * np.sin(levels[:, :, step - 1]) + 0.5 * inputs[:, :, step]
        (self.x, self.test_x), (self.y, self.test_y) = inputs, levels
        self.net = hf.RNNet(
            [nn.Input(1), nn.Recurrent(12), nn.Dense(1)], rng=seed, dtype=np.float64
        )
        self.start = self.net.W.copy()

    def outputs(self, weights: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        (feed, bias), (loop, first), (head, offset) = self._split(weights)
        hidden = x @ feed + bias
        for step in range(STEPS):
            hidden[:, step] = np.tanh(
                hidden[:, step] + (hidden[:, step - 1] @ loop if step else first)
            )
        return [x, hidden, hidden @ head + offset]

    def jacobian(self, weights: np.ndarray) -> np.ndarray:
        (feed, bias), (loop, first), (head, offset) = self._split(np.arange(weights.size))
        hidden, units = self.outputs(weights, self.x)[1], np.arange(len(bias))
        tangents = np.zeros((len(self.x), len(units), weights.size))
        rows = np.empty((len(self.x), STEPS, weights.size))
        for step in range(STEPS):
            tangents = weights[loop].T @ tangents
            tangents[:, units, feed[0]] += self.x[:, step]
            tangents[:, units, bias] += 1
            if step:
                tangents[:, units, loop] += hidden[:, step - 1, :, None]
            else:
                tangents[:, units, first] += 1
            tangents *= 1 - hidden[:, step, :, None] ** 2
            rows[:, step] = weights[head[:, 0]] @ tangents
        rows[..., head[:, 0]], rows[..., offset] = hidden, 1
        return rows.reshape(-1, weights.size)

    def _split(self, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.net.get_weights(weights, link) for link in [(0, 1), (1, 1), (1, 2)]]


def check_derivatives(problem: Surface) -> None:
    """Make sure that SciPy is given the same problem, with a right Jacobian."""
    errors = (problem.outputs(problem.start, problem.x)[-1] - problem.y).ravel()
    problem.net.cache_minibatch(problem.x, problem.y)
    gradient = errors @ problem.jacobian(problem.start) / len(problem.x)
    np.testing.assert_allclose(gradient, problem.net.calc_grad(), atol=1e-10)


def levenberg_marquardt(problem: Surface, evaluations: int) -> list[Point]:
    """The best point so far, after each evaluation."""
    points: list[Point] = []
    least, started = math.inf, time.perf_counter()

    def residuals(weights: np.ndarray) -> np.ndarray:
        nonlocal least
        errors = (problem.outputs(weights, problem.x)[-1] - problem.y).ravel()
        best = weights.copy() if errors @ errors < least else points[-1].weights
        least = min(least, errors @ errors)
        points.append(Point(time.perf_counter() - started, best))
        return errors

    never = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    options = {"method": "lm", "x_scale": 1.0, "max_nfev": evaluations}
    least_squares(residuals, problem.start, problem.jacobian, **options, **never)
    return points


def lbfgs(problem: Surface, scale: float, iterations: int) -> Point:
    """Where it ends. Scaling the targets up puts off a stopping test that cannot be set."""
    model = MLPRegressor(
        hidden_layer_sizes=(16, 16), activation="tanh", solver="lbfgs", alpha=0, tol=0, max_iter=1
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(problem.x, problem.y.ravel())
        layers = [problem.net.get_weights(problem.start.copy(), (i, i + 1)) for i in range(3)]
        model.coefs_, model.intercepts_ = map(list, zip(*layers, strict=True))
        model.set_params(warm_start=True, max_iter=iterations, max_fun=10**6)
        started = time.perf_counter()
        model.fit(problem.x, scale * problem.y.ravel())
    seconds = time.perf_counter() - started
    model.coefs_[-1] /= scale
    model.intercepts_[-1] /= scale
    pairs = zip(model.coefs_, model.intercepts_, strict=True)
    return Point(seconds, np.concatenate([part.ravel() for pair in pairs for part in pair]))


def ours(problem: Surface, seconds: float) -> list[Point]:
    """The point after each update."""
    points: list[Point] = []
    problem.net.run_epochs(
        *(problem.x, problem.y, hf.opt.HessianFree()),
        target_err=0,
        print_period=None,
        max_time=seconds,
        callback=lambda net, history: points.append(Point(history.seconds[-1], net.W.copy())),
    )
    return points


def race(name: str, seed: int, evaluations: list[int], iterations: int) -> dict[str, float]:
    """One seed's figures."""
    problem = (Filter if name == "rnn" else Surface)(name, seed)
    check_derivatives(problem)
    theirs = levenberg_marquardt(problem, max(evaluations))
    curve = [
        (p.seconds, problem.test_rmse(p.weights)) for p in ours(problem, theirs[-1].seconds / 3)
    ]
    figures = {}
    for count in evaluations:
        seconds, weights = theirs[:count][-1]
        goal = problem.test_rmse(weights)
        needed = min((when for when, rmse in curve if rmse <= goal), default=math.inf)
        figures |= {f"LM {count}: s": seconds, f"LM {count}: RMSE": goal}
        figures[f"our time / LM {count}"] = needed / seconds
    figures["our RMSE in a third of that"] = curve[-1][1]
    if name != "rnn":
        ends = [lbfgs(problem, scale, iterations) for scale in (1, 30)]
        best = min(ends, key=lambda end: problem.test_rmse(end.weights))
        figures |= {"L-BFGS: s": best.seconds, "L-BFGS: RMSE": problem.test_rmse(best.weights)}
    print(name, seed, *(f"{value:.3g}" for value in figures.values()), flush=True)
    return figures


if __name__ == "__main__":
    names = [*FUNCTIONS, "rnn"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--evaluations", type=int, nargs="+", default=[100, 500], help="SciPy's")
    parser.add_argument("--iterations", type=int, default=10_000, help="the most of L-BFGS")
    parser.add_argument("--json", type=Path, default=Path("results/race_regression.json"))
    args = parser.parse_args()

    rows: list[dict[str, Any]] = []
    with threadpool_limits(1):
        for name in args.problems:
            runs = [
                race(name, seed, args.evaluations, args.iterations) for seed in range(args.seeds)
            ]
            rows.append(
                {"problem": name} | {key: spread([r[key] for r in runs]) for key in runs[0]}
            )
    report(rows, False, args.json)
