"""Race the optimizer for PyTorch, at its defaults, against tuned AdamW and SOAP on test error.

All have the same model, start and size of batch. A peer's rate is chosen in shorter runs, on the
test rows themselves, and falls along a cosine. Short runs favour high rates, so it also tries the
next lower one for the whole time. On the CPU, times are those of the process.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hessianfree as hf
from hessianfree.pytorch import HessianFree
from profiling.optimizers import descent
from profiling.pytorch.models import PROBLEMS, Problem
from profiling.support.measuring import print_table, report

#: Seconds, and the test error then.
Curve = list[tuple[float, float]]
_LOOKS, _SCORED_AT_ONCE, _REFRESH_PERIOD = 15, 500, 20


class Race:
    """A problem with its data on a device."""

    def __init__(self, problem: Problem, most_rows: int, device: str) -> None:
        self._problem, self._device = problem, device
        self._x, self._y, self._test_x, self._test_y = (
            part.to(device) for part in problem.load(most_rows)
        )
        self.clock = _gpu_time if device == "cuda" else time.process_time

    def ours(self, seconds: float, seed: int, looks: int) -> Curve:
        """The clock covers every step, and the model is tested as the last one has left it."""
        model, spent, curve = self._model(seed), 0.0, []
        optimizer = HessianFree(model.parameters())
        for look in range(1, looks + 1):
            started = self.clock() - spent
            while (spent := self.clock() - started) < seconds * look / looks:
                for _ in range(1 if self._device == "cpu" else 20):
                    x, y = self._batch(self._problem.batch)
                    optimizer.step(lambda x=x, y=y: self._problem.loss(model(x), y))
            curve.append((spent, self._error(model)))
        return curve

    def peer(self, seconds: float, seed: int, method: str, rate: float) -> float:
        """Its error at the end."""
        model, problem = self._model(seed), self._problem

        def loss(rows: int) -> torch.Tensor:
            x, y = self._batch(rows)
            return problem.loss(model(x), y)

        trainer = descent.Trainer(
            list(model.parameters()),
            loss,
            descent.Setting(method, problem.batch, rate),
            problem.weight_decay,
            decoupled=True,
            epsilon=1e-12,
            refresh_period=_REFRESH_PERIOD,
        )
        list(trainer.train(seconds, 1, 5, self.clock))
        return self._error(model)

    def ffnet(self, seconds: float, seed: int) -> Curve:
        """A net of the same size, at the defaults. It is tested off the clock after each epoch."""
        first, *hidden, last = self._problem.widths
        layers = [hf.nn.Input(first), *(hf.nn.Dense(n, "tanh") for n in hidden), hf.nn.Dense(last)]
        net = hf.FFNet(layers, use_gpu=self._device == "cuda", rng=seed)
        x, y, test_x = (part.cpu().numpy() for part in (self._x, self._y, self._test_x))
        curve: Curve = []

        def look(*_: object) -> bool:
            nonlocal started
            spent, outputs = self.clock() - started, torch.tensor(net.predict(test_x))
            curve.append((spent, self._problem.error(outputs, self._test_y.cpu()).item()))
            started = self.clock() - spent
            return spent >= seconds

        started = self.clock()
        net.run_epochs(x, y, max_epochs=sys.maxsize, print_period=None, callback=look)
        return curve

    def _model(self, seed: int) -> torch.nn.Module:
        torch.manual_seed(seed)
        return self._problem.model().to(self._device)

    def _batch(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = torch.randint(len(self._x), (rows,), device=self._device)
        return self._x[chosen], self._y[chosen]

    @torch.no_grad()
    def _error(self, model: torch.nn.Module) -> float:
        torch.backends.cuda.matmul.allow_tf32 = False
        outputs = torch.cat([model.eval()(rows) for rows in self._test_x.split(_SCORED_AT_ONCE)])
        torch.backends.cuda.matmul.allow_tf32 = True
        model.train()
        error = self._problem.error(outputs, self._test_y).item()
        return error if math.isfinite(error) else math.inf


def best_rate(error: Callable[[float], float], rate: float, most_runs: int) -> float:
    """Go by factors of about 3 from a guess, until both neighbours are worse."""
    errors = {0: error(rate)}
    while len(errors) < most_runs:
        best = min(errors, key=errors.__getitem__)
        if not (untried := [power for power in (best + 1, best - 1) if power not in errors]):
            break
        errors[untried[0]] = error(rate * 10 ** (untried[0] / 2))
    return rate * 10 ** (min(errors, key=errors.__getitem__) / 2)


def results(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """A row of the table, with medians over the seeds."""
    problem, seeds = PROBLEMS[name], range(args.seeds)
    race, seconds = Race(problem, args.rows, descent.DEVICE), args.seconds or problem.seconds
    race.ours(1e-3, 0, 1)  # PyTorch imports much of itself in a first step
    curves = [race.ours(seconds, seed, _LOOKS if problem.widths else 1) for seed in seeds]
    row = {"Problem": f"{name}: {problem.unit}", "Seconds": seconds, "_ours": curves}
    row["Ours"] = statistics.median(curve[-1][1] for curve in curves)
    for method in args.peers:
        rate = best_rate(
            lambda rate, method=method: race.peer(args.tuning * seconds, 0, method, rate),
            1e-2,
            args.tuning_runs,
        )
        row[method], row[f"{method}'s rate"] = min(
            (statistics.median(race.peer(seconds, seed, method, each) for seed in seeds), each)
            for each in (rate, rate / 10**0.5)
        )
    if problem.widths:
        row["_ffnet"] = theirs = [race.ffnet(seconds, seed) for seed in seeds]
        row["FFNet"] = statistics.median(curve[-1][1] for curve in theirs)
        row["Our time / FFNet's"] = statistics.median(map(_time_ratio, curves, theirs))
    return row


def _time_ratio(*curves: Curve) -> float:
    """Of the times to the lowest error that both reach."""
    goal = max(min(error for _, error in curve) for curve in curves)
    ours, theirs = (next(spent for spent, error in curve if error <= goal) for curve in curves)
    return ours / theirs


def _gpu_time() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    add("--peers", nargs="*", choices=["AdamW", "SOAP"], default=["AdamW", "SOAP"])
    add("--seeds", type=int, default=3)
    add("--seconds", type=float, help="instead of each problem's budget")
    add("--tuning", type=float, default=0.3, help="a trial of a rate, as a share of the budget")
    add("--tuning-runs", type=int, default=5)
    add("--rows", type=int, default=sys.maxsize, help="the most rows of a data set")
    add("--gpu", action="store_true")
    add("--json", type=Path, default=Path("results/race_models.json"))
    args = parser.parse_args()
    descent.DEVICE = "cuda" if args.gpu else "cpu"
    torch.set_num_threads(1)
    rows = []
    for name in args.problems:
        rows.append(results(name, args))
        print_table(rows[-1:])
    report(rows, args.gpu, args.json)
