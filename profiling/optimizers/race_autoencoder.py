"""Race a default HessianFree against tuned Adam and Muon on Martens' MNIST autoencoder.

The goal is the lowest training error, so all have the same fixed weight decay and first weights. A
peer has the best of eight settings for that error, which `--tune` searches again. Our clock covers
checks, uploads, graph capture and the error after every epoch, and a peer's only its steps.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

import hessianfree as hf
from hessianfree.demos import autoencoders
from hessianfree.support import pictures
from profiling.optimizers.descent import DEVICE, Setting, Trainer
from profiling.support.measuring import report, spread

OURS = "HessianFree"
GOALS = 1.75, 1.69, 0.96, 0.69
GRID = [
    Setting(method, batch, rate, bf16)
    for method, batch, rate, bf16 in [
        ("Adam", 2048, 0.008, False),
        ("Adam", 1024, 0.008, True),
        *[("Adam", 2048, rate, True) for rate in (0.004, 0.008, 0.016)],
        *[("Adam", 4096, rate, True) for rate in (0.008, 0.016, 0.032)],
        ("Muon", 4096, 0.02, False),
        ("Muon", 2048, 0.02, True),
        *[("Muon", batch, rate, True) for batch in (4096, 8192) for rate in (0.01, 0.02, 0.04)],
    ]
]
#: The best of the grid for each method and budget, on an H100.
TUNED = {
    ("Adam", 1.4): Setting("Adam", 1024, 0.008, True),
    ("Adam", 6): Setting("Adam", 2048, 0.016, True),
    ("Muon", 1.4): Setting("Muon", 4096, 0.02, True),
    ("Muon", 6): Setting("Muon", 4096, 0.02, True),
}
Layers = list[tuple[torch.Tensor, torch.Tensor]]


class Run(NamedTuple):
    """The training error against time, and both errors at the end."""

    seconds: list[float]
    curve: list[float]
    train_error: float
    test_error: float
    warm_up: float = 0.0


class Race:
    """The data, and the contestants. All start from the same weights, and have one judge."""

    def __init__(self, task: autoencoders.Task, peer_batch: int | None) -> None:
        self._task, self._peer_batch = task, peer_batch
        self.images, test = (part.pixels for part in self._task.load())
        self._train, self._test = (torch.tensor(x, device=DEVICE) for x in (self.images, test))

    def ours(self, seconds: float, seed: int) -> Run:
        """The clock covers checks, uploads, graph capture and the error after every epoch."""
        net = self._task.new_net(DEVICE == "cuda", seed)
        history = net.run_epochs(
            *(self.images, self.images, hf.opt.HessianFree(weight_decay=self._task.weight_decay)),
            test_err=hf.loss_funcs.SquaredError(),
            print_period=None,
            max_time=seconds,
        )
        curve = [2 * error for error in history.test_error]  # SquaredError has a factor 1/2
        return Run(history.seconds, curve, *self._errors(_layers_of(net)))

    def peer(self, seconds: float, seed: int, setting: Setting) -> Run:
        """The clock covers the steps alone."""
        torch.manual_seed(seed)
        layers = _layers_of(self._task.new_net(False, seed))

        def loss(batch: int) -> torch.Tensor:
            x = self._train[torch.randint(len(self._train), (batch,), device=DEVICE)]
            total = functional.binary_cross_entropy_with_logits(
                _logits(layers, x), x, reduction="sum"
            )
            return total / batch

        parameters = [tensor.requires_grad_() for layer in layers for tensor in layer]
        trainer = Trainer(parameters, loss, setting, self._task.weight_decay)
        looks = [(spent, *self._errors(layers)) for spent in trainer.train(seconds, 30)]
        times, curve, tests = map(list, zip(*looks, strict=True))
        return Run(times, curve, curve[-1], tests[-1], trainer.warm_up)

    def tuned_peer(
        self, method: str, seconds: float, seeds: int, tune: bool
    ) -> tuple[Setting, list[Run]]:
        """Every seed's run at the setting that is best for the first."""
        known = None if tune else TUNED.get((method, seconds))
        grid = [known] if known else [setting for setting in GRID if setting.method == method]
        grid = [setting._replace(batch=self._peer_batch or setting.batch) for setting in grid]
        trials = {setting: self.peer(seconds, 0, setting) for setting in grid}
        for setting, run in trials.items():
            print(f"{method}, {seconds} s, {setting}: {run.train_error:.3f}", flush=True)
        best = min(trials, key=lambda s: np.nan_to_num(trials[s].train_error, nan=np.inf))
        return best, [
            trials[best],
            *map(partial(self.peer, seconds, setting=best), range(1, seeds)),
        ]

    @torch.no_grad()
    def _errors(self, layers: Layers) -> tuple[float, float]:
        torch.backends.cuda.matmul.allow_tf32 = False
        train, test = (
            (_logits(layers, x).sigmoid() - x).square().sum(1).mean().item()
            for x in (self._train, self._test)
        )
        return train, test


def _layers_of(net: hf.FFNet) -> Layers:
    pairs = (net.get_weights(net.W, (index, index + 1)) for index in range(net.n_layers - 1))
    return [(torch.tensor(w, device=DEVICE), torch.tensor(b, device=DEVICE)) for w, b in pairs]


def _logits(layers: Layers, x: torch.Tensor) -> torch.Tensor:
    for number, (matrix, bias) in enumerate(layers, 1):
        x = torch.addmm(bias, x, matrix)
        x = x if number % (len(layers) // 2) == 0 else x.sigmoid()
    return x


def summary(method: str, setting: object, seconds: float, runs: list[Run]) -> dict[str, Any]:
    """One row of the table, with the runs themselves for the picture."""
    row = {"method": method, "setting": str(setting), "budget": seconds}
    row["train error"] = spread([run.train_error for run in runs])
    row["test error"] = spread([run.test_error for run in runs])
    for goal in GOALS if method == OURS else ():
        reached = [[t for t, e in zip(*run[:2], strict=True) if e <= goal] for run in runs]
        row[f"seconds to {goal}"] = spread([min(times, default=np.inf) for times in reached])
    return row | {"warm-up": float(np.median([run.warm_up for run in runs])), "_runs": runs}


def draw(results: Path, picture: Path, data: str) -> None:
    """Plot every seed of the longest budget, and where the peers end on the shorter ones."""
    rows = [row for row in json.loads(results.read_text())["results"] if "_runs" in row]
    longest = max(row["budget"] for row in rows)
    figure = pictures.new_figure(7.5, 4.2)
    axes = figure.subplots()
    for row in sorted(rows, key=lambda row: -row["budget"]):
        method, runs = row["method"], [Run(*run) for run in row["_runs"]]
        colour = {OURS: "C0", "Muon": "C1", "Adam": "C7"}[method]
        if row["budget"] == longest:
            lines = [axes.plot(*run[:2], color=colour, linewidth=1)[0] for run in runs]
            test_error = np.median([run.test_error for run in runs])
            how = "defaults" if method == OURS else "tuned"
            lines[0].set_label(f"{method}, {how} (test error {test_error:.2f})")
        elif method != OURS:
            ends = [(run.seconds[-1], run.train_error) for run in runs]
            label = f"{method}, tuned for {row['budget']:g} s"
            axes.plot(*zip(*ends, strict=True), "o", color=colour, markersize=4, label=label)
    axes.set(
        xlabel="seconds", ylabel="training error", yscale="log", xlim=(0, None), ylim=(0.7, 12)
    )
    axes.set_yticks([0.7, 1, 1.5, 2, 3, 5, 10], labels=["0.7", "1", "1.5", "2", "3", "5", "10"])
    axes.minorticks_off()
    axes.set_title(f"{data.upper()} autoencoder, {len(runs)} seeds")
    axes.grid(alpha=0.3)
    axes.legend()
    pictures.present(figure, picture, "race")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="*", default=[1.4, 6], help="the budgets")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=["Adam", "Muon"], default=["Muon", "Adam"])
    parser.add_argument("--tune", action="store_true", help="search the peers' grid again")
    parser.add_argument("--data", choices=autoencoders.TASKS, default="mnist")
    parser.add_argument("--peer-batch", type=int, help="instead of the batches of the grid")
    parser.add_argument("--json", type=Path, default=Path("results/race_autoencoder.json"))
    args = parser.parse_args()

    race, rows = Race(autoencoders.TASKS[args.data], args.peer_batch), []
    started = time.perf_counter()
    race.ours(0, 0)
    print(f"our first use, with any compiling: {time.perf_counter() - started:.1f} s", flush=True)
    for budget in args.seconds:
        runs = [race.ours(budget, seed) for seed in range(args.seeds)]
        rows.append(summary(OURS, "defaults", budget, runs))
        for peer in args.peers:
            setting, runs = race.tuned_peer(peer, budget, args.seeds, args.tune)
            rows.append(summary(peer, setting, budget, runs))
    report(rows, DEVICE == "cuda", args.json)
    draw(args.json, args.json.with_suffix(".png"), args.data)
