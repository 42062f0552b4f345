"""Race a default HessianFree against Adam on the shapes of Pelt and Sethian (2018).

Adam runs twice: in PyTorch, and on the library's own kernels, which shows what the method adds.

There are 256 training and 32 test images, under noise of deviation 1. All start from the same
weights. Adam takes one image a step, with a rate that follows a cosine. In PyTorch it runs plain
`Conv2d`s in TF32 as a CUDA graph, with cuDNN's default algorithms.
"""

import argparse
import json
import math
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree import nn, pytorch
from hessianfree.backend import Array, Precision, VectorBackend
from hessianfree.demos import noisy_images
from hessianfree.optimizers.base import BuiltInOptimizer
from hessianfree.optimizers.precision import available
from hessianfree.optimizers.stepper import NetStepper, Stepper, StepPlan, Traits
from hessianfree.support import pictures
from profiling.optimizers.descent import DEVICE, Setting, Trainer
from profiling.support.measuring import report

OURS, IN_TORCH, ON_OURS = "HessianFree", "Adam in PyTorch", "Adam on our kernels"
MEASURES = {"denoise": "mean squared error", "segment": "cross-entropy per pixel"}
TRAIN_IMAGES, TEST_IMAGES, LOOKS = 256, 32, 12
#: Seconds, and the weights then.
Snapshots = list[tuple[float, np.ndarray]]


class OwnStepper(BuiltInOptimizer):
    """An optimizer for any stepper, whose updates stay on the device."""

    def __init__(self, stepper: NetStepper) -> None:
        super().__init__(plotting=False)
        self._given = stepper

    @property
    def _stepper(self) -> NetStepper:
        return self._given


class Adam(Stepper[Any, StepPlan]):
    """Like `descent.Trainer`: its decays, and a rate that follows a cosine over `seconds`."""

    def __init__(self, rate: float, seconds: float) -> None:
        self._rate, self._seconds, self._steps = rate, seconds, 0
        self._started = time.perf_counter()

    def plan(self, sizes: Any, backend: VectorBackend) -> StepPlan:
        return StepPlan(available(Precision.BF16, backend))

    def step(self, plan: StepPlan, objective: Any, free: Array | None) -> Array:
        backend, gradient = objective.backend, objective.gradient()
        if not self._steps:
            self._vectors = [backend.vector(gradient.shape[0]) for _ in range(3)]
        (mean, square, step), self._steps = self._vectors, self._steps + 1
        backend.combine(0.9, mean, 0.1, gradient, mean)
        backend.multiply(gradient, gradient, step)
        backend.combine(0.99, square, 0.01, step, square)
        backend.power(square, 1e-16, -0.5, step)
        backend.multiply(step, mean, step)
        share = min(1, (time.perf_counter() - self._started) / self._seconds)
        rate = self._rate * min(1, 0.05 + 30 * share) * math.cos(math.pi * share / 2) ** 2
        unbiased = math.sqrt(1 - 0.99**self._steps) / (1 - 0.9**self._steps)
        backend.combine(-rate * unbiased, step, 0, step, step)
        return step

    def traits(self) -> Traits:
        return Traits(guards_itself=True)  # so that nothing waits for the device


class Race:
    """The data, and the contestants. All start from the same weights, and have one judge."""

    def __init__(self, task: str, depth: int, side: int) -> None:
        self.task, self._segments = task, task == "segment"
        sets = (noisy_images.shapes(n, side, seed=n) for n in (TRAIN_IMAGES, TEST_IMAGES))
        self._train, self._test = ((s.noisy, s.labels if self._segments else s.clean) for s in sets)
        last = nn.Conv(self._train[1].shape[1], 1, "softmax" if self._segments else "linear")
        loss = hf.loss_funcs.CrossEntropy() if self._segments else hf.loss_funcs.SquaredError()
        layers = [nn.Input(1, side, side), nn.MixedScaleDense(depth), last]
        self._net = hf.FFNet(layers, loss_type=loss, rng=0, use_gpu=DEVICE == "cuda")
        self._start = self._net.W.copy()
        self._scale = (1 if self._segments else 2) / side**2  # SquaredError has a factor 1/2

    def ours(self, optimizer: Any, seconds: float, batch: int | str) -> Snapshots:
        """The clock covers checks, uploads, graph capture and the loss after every epoch."""
        snapshots: Snapshots = []
        self._net.W = self._start.copy()
        self._net.run_epochs(
            *(*self._train, optimizer, 10**6, batch),
            print_period=None,
            max_time=seconds,
            callback=lambda net, history: snapshots.append((history.seconds[-1], net.W.copy())),
        )
        return snapshots

    def in_torch(self, rate: float, seconds: float) -> Snapshots:
        """One image a step, in TF32, replayed as a graph. The clock covers the steps alone."""
        torch.manual_seed(0)
        net = self._net
        net.W = self._start.copy()
        hidden, last = (pytorch.to_torch(net, index).to(DEVICE) for index in (1, 2))
        inputs, targets = (torch.tensor(x, device=DEVICE) for x in self._train)

        def loss(batch: int) -> torch.Tensor:
            chosen = torch.randint(len(inputs), (batch,), device=DEVICE)
            x = inputs[chosen]
            for member in hidden:
                x = torch.cat([x, member(x).relu()], 1)
            measure = functional.cross_entropy if self._segments else functional.mse_loss
            return measure(last(x), targets[chosen])

        parameters, snapshots = [*hidden.parameters(), *last.parameters()], []
        for spent in Trainer(parameters, loss, Setting("Adam", 1, rate)).train(seconds, LOOKS, 2):
            pytorch.from_torch(net, 1, hidden)
            pytorch.from_torch(net, 2, last)
            snapshots.append((spent, net.W.copy()))
        return snapshots

    def judged(self, method: str, setting: str, snapshots: Snapshots) -> dict[str, Any]:
        """One row of the table, with the curve of the test error for the picture."""
        looks = np.unique(np.linspace(0, len(snapshots) - 1, LOOKS).round().astype(int))
        curve = [
            (seconds, self._scale * self._net.error(weights, *self._test))
            for seconds, weights in (snapshots[look] for look in looks)
        ]
        train_error = self._scale * self._net.error(snapshots[-1][1], *self._train)
        row = {"task": self.task, "method": method, "setting": setting, "seconds": curve[-1][0]}
        row |= {"train error": train_error, "test error": curve[-1][1]}
        print(*row.values(), flush=True)
        return row | {"_curve": curve}

    def run(self, seconds: float, rates: list[float], peers: list[str]) -> list[dict[str, Any]]:
        """Every contestant's row."""
        self.ours(hf.opt.HessianFree(), 0, "auto")  # compiles
        rows = [self.judged(OURS, "defaults", self.ours(hf.opt.HessianFree(), seconds, "auto"))]
        for rate in rates:
            if "torch" in peers:
                rows.append(self.judged(IN_TORCH, f"rate {rate}", self.in_torch(rate, seconds)))
            if "ours" in peers:
                snapshots = self.ours(OwnStepper(Adam(rate, seconds)), seconds, 1)
                rows.append(self.judged(ON_OURS, f"rate {rate}", snapshots))
        return rows


def draw(results: Path, picture: Path) -> None:
    """Plot the test error of every run, with a panel for each task."""
    rows = json.loads(results.read_text())["results"]
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    figure = pictures.new_figure(max(8, 4.6 * len(tasks)), 4.6)
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for method, colour in {OURS: "C0", ON_OURS: "C1", IN_TORCH: "C7"}.items():
            runs = [row for row in rows if (row["task"], row["method"]) == (task, method)]
            runs.sort(key=lambda row: row["setting"])
            for row, style in zip(runs, cycle(["-", "--", ":"])):
                label = f"{method}, {row['setting']}"
                axes.semilogy(*np.transpose(row["_curve"]), style, color=colour, label=label)
        axes.set(title=task, xlabel="seconds", ylabel=f"test {MEASURES[task]}", xlim=(0, None))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.grid(which="both", alpha=0.3)
    figure.legend(handles=figure.axes[0].lines, loc="outside lower center", ncols=3, frameon=False)
    pictures.present(figure, picture, "race_mixed_scale")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--seconds", type=float, default=4, help="the budget of each run")
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--peers", nargs="*", choices=["torch", "ours"], default=["torch", "ours"])
    parser.add_argument("--depth", type=int, default=100)
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--json", type=Path, default=Path("results/race_mixed_scale.json"))
    args = parser.parse_args()
    races = (Race(task, args.depth, args.side) for task in args.tasks)
    rows = [row for race in races for row in race.run(args.seconds, args.rates, args.peers)]
    report(rows, DEVICE == "cuda", args.json)
    draw(args.json, args.json.with_suffix(".png"))
