"""Race a default HessianFree against Adam, on the convolutional MNIST classifier of the demos.

The net has two convolutions with pooling, and dropout. All start from the same weights. Adam runs
in BF16 with cuDNN, and its clock covers only its steps. Ours also covers the test after each epoch.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hessianfree as hf
from hessianfree.demos import datasets
from hessianfree.demos.convolutions import LAYERS
from hessianfree.pytorch import to_torch
from profiling.optimizers.descent import DEVICE, Setting, Trainer
from profiling.support.measuring import report, spread

#: Seconds, and the share of wrong test digits then.
Curve = list[tuple[float, float]]
GOAL, LOOKS = 0.01, 40


class Race:
    """The data, and the contestants, which start from the same weights."""

    def __init__(self, seconds: float) -> None:
        self._train, self._test = datasets.mnist()
        self.seconds = seconds

    def ours(self, seed: int, seconds: float | None = None) -> Curve:
        """The clock covers checks, uploads, graph capture, and both errors after every epoch."""
        train, test = ((x, np.eye(10, dtype=np.float32)[y]) for x, y in (self._train, self._test))
        history = _new_net(seed, DEVICE == "cuda").run_epochs(
            *train,
            test=test,
            test_err=hf.loss_funcs.ClassificationError(),
            print_period=None,
            max_time=seconds or self.seconds,
            patience=10**6,
        )
        return list(zip(history.seconds, history.test_error, strict=True))

    def adam(self, seed: int, setting: Setting) -> Curve:
        """With cuDNN's fastest convolutions. The clock covers the steps alone."""
        torch.manual_seed(seed)
        torch.backends.cudnn.benchmark = True
        net, parts = _new_net(seed, False), torch.nn
        model = parts.Sequential(
            *(to_torch(net, 1), parts.ReLU(), parts.MaxPool2d(2)),
            *(to_torch(net, 3), parts.ReLU(), parts.MaxPool2d(2)),
            *(parts.Dropout(LAYERS[-2].p), parts.Flatten(), to_torch(net, -1)),
        ).to(DEVICE, memory_format=torch.channels_last)
        (x, y), (test_x, test_y) = (
            (
                torch.tensor(pixels, device=DEVICE).view(-1, 1, 28, 28),
                torch.tensor(labels, device=DEVICE).long(),
            )
            for pixels, labels in (self._train, self._test)
        )

        def loss(batch: int) -> torch.Tensor:
            rows = torch.randint(len(x), (batch,), device=DEVICE)
            return parts.functional.cross_entropy(model(x[rows]), y[rows])

        curve, trainer = [], Trainer(list(model.parameters()), loss, setting)
        for spent in trainer.train(self.seconds, LOOKS):
            with torch.no_grad():
                curve.append(
                    (spent, (model.eval()(test_x).argmax(1) != test_y).double().mean().item())
                )
            model.train()
        return curve


def _new_net(seed: int, use_gpu: bool) -> hf.FFNet:
    return hf.FFNet(LAYERS, loss_type=hf.loss_funcs.CrossEntropy(), use_gpu=use_gpu, rng=seed)


def row(method: str, curves: list[Curve]) -> dict[str, Any]:
    """When 99% was first reached, and the accuracy at the end."""
    reached = [next((t for t, wrong in curve if wrong < GOAL + 1e-9), math.inf) for curve in curves]
    wrong = [100 * curve[-1][1] for curve in curves]
    found = {
        "method": method,
        "seconds to 99%": spread(reached),
        "% wrong at the end": spread(wrong),
    }
    print(found, flush=True)
    return found | {"_curves": curves}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="*", default=[1e-3, 3e-3, 1e-2], help="Adam's")
    parser.add_argument("--batch", type=int, default=512, help="Adam's")
    parser.add_argument("--json", type=Path, default=Path("results/race_convolution.json"))
    args = parser.parse_args()
    race, seeds = Race(args.seconds), range(args.seeds)
    started = time.perf_counter()
    race.ours(0, seconds=1e-3)
    print(f"compiling and starting up took {time.perf_counter() - started:.1f} s")
    rows = [row("Ours", [race.ours(seed) for seed in seeds])]
    for setting in (
        Setting("Adam", args.batch, rate, bf16=DEVICE == "cuda") for rate in args.rates
    ):
        rows.append(row(f"Adam, {setting}", [race.adam(seed, setting) for seed in seeds]))
    report(rows, DEVICE == "cuda", args.json)
