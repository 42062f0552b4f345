"""Train controllers round the loop: hf.StepPlant beside hessianfree.pytorch.HessianFree.

All have their defaults, float64, 16 tanh units with the same first weights, the same 64 starts and
the same seconds of one CPU thread. The miss is the largest distance of an output from its goal,
after the time to settle, over 200 other starts. The defaults were chosen on the pendulum, and on
neither of the other two.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import hessianfree as hf
from hessianfree import nn
from hessianfree.pytorch import HessianFree
from profiling.support.measuring import report, spread

STARTS, NEW_STARTS, UNITS = 64, 200, 16


class Problem(NamedTuple):
    """A plant twice: as formulas, and as a function ``step(x, u, xp)`` for NumPy or PyTorch."""

    formulas: dict[str, str]
    step: Callable[..., Any]
    #: Starts are uniform within these of 0.
    spread: list[float]
    steps: int
    settle: int
    goal: Any = 0.0
    define: dict[str, str] | None = None
    #: Whether the first state is to follow a sine wave, whose value and rate the net sees too.
    tracks: bool = False

    def plant(self, rng: np.random.Generator, count: int, in_numpy: bool = False) -> hf.StepPlant:
        """With so many random starts."""
        starts = rng.uniform(-1, 1, (count, len(self.spread))) * self.spread
        task = {"goal": self.goal, "settle": self.settle}
        if self.tracks:
            sizes, phases = rng.random((2, count, 1))
            angles = 0.1 * np.arange(self.steps) + 2 * np.pi * phases
            signals = {"r": sizes * np.sin(angles), "dr": sizes * np.cos(angles)}
            goal = np.stack([signals["r"], np.full_like(angles, np.nan)], axis=-1)
            task |= {"signals": signals, "goal": goal}
        if in_numpy:
            return hf.StepPlant(lambda x, u, *_: self.step(x, u, np), starts, self.steps, **task)
        return hf.StepPlant(self.formulas, starts, self.steps, define=self.define, **task)


def pendulum(x: Any, u: Any, xp: Any) -> Any:
    """It hangs at an angle of 0."""
    angle, rate = x.T
    return angle + 0.1 * rate, rate + 0.1 * (u[:, 0] - xp.sin(angle) - 0.2 * rate)


def cart_pole(x: Any, u: Any, xp: Any) -> Any:
    """That of Barto, Sutton and Anderson (1983), without friction. It stands at an angle of 0."""
    place, speed, angle, rate = x.T
    push = (10 * u[:, 0] + 0.05 * rate**2 * xp.sin(angle)) / 1.1
    turn = (9.8 * xp.sin(angle) - xp.cos(angle) * push) / (2 / 3 - xp.cos(angle) ** 2 / 22)
    speed_up = push - turn * xp.cos(angle) / 22
    return place + 0.05 * speed, speed + 0.05 * speed_up, angle + 0.05 * rate, rate + 0.05 * turn


def duffing(x: Any, u: Any, xp: Any) -> Any:
    """A mass on a spring that stiffens."""
    place, speed = x.T
    return place + 0.1 * speed, speed + 0.1 * (u[:, 0] - place - place**3 - 0.1 * speed)


PROBLEMS = {
    "pendulum": Problem(
        {"a": "a + 0.1 * w", "w": "w + 0.1 * (u - sin(a) - 0.2 * w)"},
        pendulum,
        spread=[1, 1],
        steps=40,
        settle=25,
        goal=[math.pi, 0],
    ),
    "cart-pole": Problem(
        {
            "x": "x + 0.05 * v",
            "v": "v + 0.05 * (push - turn * cos(a) / 22)",
            "a": "a + 0.05 * w",
            "w": "w + 0.05 * turn",
        },
        cart_pole,
        spread=[1, 0.3, 0.3, 0.3],
        steps=80,
        settle=60,
        define={
            "push": "(10 * u + 0.05 * w**2 * sin(a)) / 1.1",
            "turn": "(9.8 * sin(a) - cos(a) * push) / (2 / 3 - cos(a)**2 / 22)",
        },
    ),
    "tracking": Problem(
        {"x": "x + 0.1 * v", "v": "v + 0.1 * (u - x - x**3 - 0.1 * v)"},
        duffing,
        spread=[1, 1],
        steps=50,
        settle=25,
        tracks=True,
    ),
}
CONTESTANTS = "formulas", "numpy", "pytorch", "recurrent"


def goals_of(plant: hf.StepPlant) -> np.ndarray:
    """Those of the steps that count."""
    shape = len(plant.starts), plant.steps, plant.starts.shape[1]
    return np.broadcast_to(plant.goal, shape)[:, plant.settle :]


def train_natively(net: hf.FFNet, plant: hf.StepPlant, seconds: float) -> None:
    """Leave the weights of the last update that ended in time."""
    weights, deadline = net.W.copy(), time.process_time() + seconds

    def is_late(net: hf.FFNet, history: hf.History) -> bool:
        if time.process_time() > deadline:
            return True
        weights[...] = net.W
        return False

    net.run_epochs(plant, None, max_epochs=10**9, print_period=None, callback=is_late)
    net.W = weights


def train_in_pytorch(net: hf.FFNet, plant: hf.StepPlant, problem: Problem, seconds: float) -> None:
    """The same for the same loss, through autograd."""
    parts = [part for link in [(0, 1), (1, 2)] for part in net.get_weights(net.W, link)]
    w, b, v, c = parameters = [torch.tensor(part, requires_grad=True) for part in parts]
    signals = [torch.tensor(values) for values in plant.signals.values()]
    goals = torch.tensor(goals_of(plant))
    counted = ~goals[0, 0].isnan()

    def residuals() -> torch.Tensor:
        x, states = torch.tensor(plant.starts), []
        for step in range(plant.steps):
            seen = torch.column_stack([x, *(values[:, step] for values in signals)])
            x = torch.stack(problem.step(x, torch.tanh(seen @ w + b) @ v + c, torch), 1)
            states.append(x)
        return torch.stack(states[plant.settle :], 1)[..., counted] - goals[..., counted]

    optimizer, deadline = HessianFree(parameters), time.process_time() + seconds
    while time.process_time() <= deadline:
        for part, parameter in zip(parts, parameters, strict=True):
            part[...] = parameter.detach().numpy()
        optimizer.step(residuals)


def race(problem: Problem, contestant: str, seed: int, seconds: float, use_gpu: bool) -> Any:
    """The loss and the miss, on new starts."""
    rng = np.random.default_rng(seed)
    plant, new = problem.plant(rng, STARTS, contestant == "numpy"), problem.plant(rng, NEW_STARTS)
    kind, hidden = (hf.RNNet, nn.Recurrent) if contestant == "recurrent" else (hf.FFNet, nn.Dense)
    layers = [
        nn.Input(len(problem.spread) + len(plant.signals)),
        hidden(UNITS, "tanh"),
        nn.Dense(1),
    ]
    net = kind(layers, rng=seed, dtype=np.float64, use_gpu=use_gpu)
    if contestant == "pytorch":
        train_in_pytorch(net, plant, problem, seconds)
    else:
        train_natively(net, plant, seconds)
    misses = new.simulate(net).states[:, new.settle :] - goals_of(new)
    return net.error(inputs=new), np.nanmax(abs(misses))


def main() -> None:
    """Run the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--gpu", action="store_true", help="for the nets; PyTorch stays on the CPU")
    parser.add_argument("--out", type=Path, default=Path("results/race_plants.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)

    rows = []
    for name in args.problems:
        for contestant in args.contestants:
            race(PROBLEMS[name], contestant, 0, 1e-3, args.gpu)  # imports, and compiles
            seeds = range(1, 1 + args.seeds)
            runs = [race(PROBLEMS[name], contestant, i, args.seconds, args.gpu) for i in seeds]
            losses, misses = map(spread, map(list, zip(*runs, strict=True)))
            rows.append({"plant": name, "trained by": contestant, "loss": losses, "miss": misses})
    report(rows, args.gpu, args.out)


if __name__ == "__main__":
    main()
