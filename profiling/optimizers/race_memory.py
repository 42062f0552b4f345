"""Race a default HessianFree against Adam and Muon on tasks that need a long memory.

The tasks are those of Martens and Sutskever (2011). One is solved when under 1% of fresh sequences
get a wrong answer. It runs on a GPU if PyTorch finds one.

A sum or a product is wrong if it is off by more than 0.04. That test is on our clock alone. The
peers have cuDNN, clipping, the best of four settings, and the start that our defaults take for long
memories. `--ours short-damped` has the usual start, and structural damping of 1/30 by hand.
"""

import argparse
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import hessianfree as hf
from hessianfree.demos.sequences import addition_task
from hessianfree.nn import start
from hessianfree.training import tuning
from profiling.optimizers.descent import DEVICE, Setting, Trainer
from profiling.support.measuring import report, spread

Examples = tuple[np.ndarray, np.ndarray]
FRESH, SOLVED = 5000, 0.01
#: Ours with no settings; and from the start for short memories, with structural damping or none.
OURS = "defaults", "short-damped", "short-undamped"
MEMORY = tuning.MEMORY
GRID = [
    Setting(method, batch, rate)
    for method in ("Adam", "Muon")
    for batch, rate in [(256, 3e-4), (256, 1e-3), (1024, 1e-3), (1024, 3e-3)]
]


def multiplication_task(rng: np.random.Generator, count: int, steps: int) -> Examples:
    """The addition task, with the product of the two marked values."""
    inputs, targets = addition_task(rng, count, steps)
    targets[:, -1, 0] = np.where(inputs[..., 1], inputs[..., 0], 1).prod(axis=1)
    return inputs, targets


def temporal_order_task(rng: np.random.Generator, count: int, steps: int) -> Examples:
    """Four kinds of noise symbol, and twice one of two others. The class is that pair, in order."""
    symbols, pair = rng.integers(2, 6, (count, steps)), rng.integers(0, 2, (2, count))
    for tenth, symbol in zip((1, 5), pair, strict=True):
        when = rng.integers(tenth * steps // 10, (tenth + 1) * steps // 10, count)
        symbols[np.arange(count), when] = symbol
    targets = np.full((count, steps, 4), np.nan, np.float32)
    targets[:, -1] = np.eye(4)[2 * pair[0] + pair[1]]
    return np.eye(6, dtype=np.float32)[symbols], targets


TASKS: dict[str, Callable[[np.random.Generator, int, int], Examples]] = {
    "addition": addition_task,
    "multiplication": multiplication_task,
    "order": temporal_order_task,
}


class Run(NamedTuple):
    """When the task was solved, or infinity; and the share of wrong answers at the end."""

    seconds: float
    wrong: float
    #: Ours, until it was solved or given up.
    updates: int = 0
    sequences: int = 0


class Race:
    """One task's data, and the contestants, which start from the same weights."""

    def __init__(self, task: str, steps: int, count: int, fresh: int, units: int) -> None:
        rng = np.random.default_rng(0)
        self._inputs, self._targets = TASKS[task](rng, count, steps)
        self._fresh, self._answers = TASKS[task](rng, fresh, steps)
        self._units, self.seconds = units, 0.0

    def ours(self, seed: int, setting: str = "defaults", epochs: int | None = None) -> Run:
        """The clock covers checks, uploads, graph capture, and the test after every epoch."""
        net, optimizer, losses = (
            self._new_net(seed, DEVICE == "cuda"),
            hf.opt.HessianFree(),
            hf.loss_funcs,
        )
        if setting == "short-damped":
            net.init_loss([net.loss, losses.StructuralDamping(1 / 30, optimizer=optimizer)])
        is_default = setting == "defaults"
        tuning.MEMORY = MEMORY if is_default else dataclasses.replace(MEMORY, least_lag=2**62)
        started = time.perf_counter()
        history = net.run_epochs(
            *(self._inputs, self._targets, optimizer, epochs),
            target_err=0,
            print_period=None,
            max_time=self.seconds,
            callback=lambda net, _: self._wrong(net.predict(self._fresh)[:, -1]) < SOLVED,
        )
        seconds = time.perf_counter() - started if history.stop_reason == "callback" else math.inf
        wrong, updates = (
            self._wrong(net.predict(self._fresh)[:, -1]),
            optimizer._stepper.state.updates,
        )
        return Run(seconds, wrong, updates, len(history.train_error) * len(self._inputs))

    def peer(self, seed: int, setting: Setting) -> Run:
        """With cuDNN's recurrence and clipping. The clock covers the steps alone."""
        torch.manual_seed(seed)
        net, steps = self._new_net(seed, False), self._inputs.shape[1]
        if steps >= MEMORY.least_lag:  # as our first run does
            scales = steps, MEMORY.summed_gain, MEMORY.fading
            net.W = start.with_long_memory(net._learner.model, net.W, [1], *scales)
        rnn = torch.nn.RNN(net.shape[0], self._units, batch_first=True, device=DEVICE)
        head = torch.nn.Linear(self._units, net.shape[2], device=DEVICE)
        starts = {
            (0, 1): (rnn.weight_ih_l0, rnn.bias_ih_l0),
            (1, 1): (rnn.weight_hh_l0, rnn.bias_hh_l0),
            (1, 2): (head.weight, head.bias),
        }
        with torch.no_grad():
            for link, tensors in starts.items():
                for tensor, values in zip(tensors, net.get_weights(net.W, link), strict=True):
                    tensor.copy_(torch.tensor(values.T))
        inputs, answers, fresh = (
            torch.tensor(x, device=DEVICE)
            for x in (self._inputs, self._targets[:, -1], self._fresh)
        )

        def loss(batch: int) -> torch.Tensor:
            rows = torch.randint(len(inputs), (batch,), device=DEVICE)
            return (head(rnn(inputs[rows])[1][0]) - answers[rows]).square().sum(1).mean() / 2

        trainer = Trainer([*rnn.parameters(), *head.parameters()], loss, setting, clip=0.1)
        for spent in trainer.train(self.seconds, 40):
            with torch.no_grad():
                wrong = self._wrong(head(rnn(fresh)[1][0]).cpu().numpy())
            if wrong < SOLVED:
                return Run(spent, wrong)
        return Run(math.inf, wrong)

    def _new_net(self, seed: int, use_gpu: bool) -> hf.RNNet:
        sizes = [self._inputs.shape[2], self._units, self._targets.shape[2]]
        return hf.RNNet(sizes, layers=["linear", "tanh", "linear"], use_gpu=use_gpu, rng=seed)

    def _wrong(self, outputs: np.ndarray) -> float:
        answers = self._answers[:, -1]
        if answers.shape[1] > 1:
            return float(np.mean(outputs.argmax(1) != answers.argmax(1)))
        return float(np.mean(~(abs(outputs - answers) <= 0.04)))


def summary(task: str, method: str, setting: object, runs: list[Run]) -> dict[str, Any]:
    """One row of the table."""
    print(task, method, setting, *runs, sep="\n  ", flush=True)
    counts = {
        name: spread([getattr(run, name) for run in runs]) for name in ("updates", "sequences")
    }
    return {
        "task": task,
        "method": method,
        "setting": str(setting),
        "solved": f"{sum(math.isfinite(run.seconds) for run in runs)} of {len(runs)}",
        "seconds": spread([run.seconds for run in runs]),
        "% wrong": spread([100 * run.wrong for run in runs]),
    } | (counts if runs[0].updates else {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["addition"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sequences", type=int, default=50_000)
    parser.add_argument("--units", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=30, help="when we give up")
    parser.add_argument("--epochs", type=int, help="likewise, by a count that suits any machine")
    parser.add_argument("--fresh", type=int, default=FRESH, help="the sequences to test on")
    parser.add_argument("--ours", nargs="+", choices=OURS, default=OURS[:1])
    parser.add_argument("--peer-seconds", type=float, default=5, help="the peers' budget")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=["Adam", "Muon"], default=["Adam", "Muon"])
    parser.add_argument("--json", type=Path, default=Path("results/race_memory.json"))
    args = parser.parse_args()

    rows = []
    for task in args.tasks:
        race = Race(task, args.steps, args.sequences, args.fresh, args.units)
        started = time.perf_counter()
        race.ours(0)
        print(f"our first use, with any compiling: {time.perf_counter() - started:.1f} s")
        race.seconds = args.seconds
        for setting in args.ours:
            runs = [race.ours(seed, setting, args.epochs) for seed in range(args.seeds)]
            rows.append(summary(task, "HessianFree", setting, runs))
        race.seconds = args.peer_seconds
        for peer in args.peers:
            trials = {setting: race.peer(0, setting) for setting in GRID if setting.method == peer}
            best = min(trials, key=trials.__getitem__)
            others = [race.peer(seed, best) for seed in range(1, args.seeds)]
            rows.append(summary(task, peer, best, [trials[best], *others]))
    report(rows, DEVICE == "cuda", args.json)
