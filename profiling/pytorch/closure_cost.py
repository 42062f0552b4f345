"""Time steps on a closure that returns the loss, as a ratio to steps on the explicit form.

Both train the same model from the same weights, and take their steps in turn. The explicit form is
the residuals, or two callables. The closure calls zero_grad and backward.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hessianfree.demos.shock import Burgers
from hessianfree.pytorch import HessianFree
from profiling.pytorch.race_physics import clock
from profiling.support.measuring import report


class Forms(NamedTuple):
    """One problem, written in two ways."""

    parameters: list[Tensor]
    explicit: tuple[Callable[..., Any], ...]
    loss: Callable[[], Tensor]


def burgers(device: str, rows: int) -> Forms:
    """A physics-informed net, whose loss is a weighted sum of two mean squares."""
    problem = Burgers(0, device, rows, width=12)

    def loss() -> Tensor:
        inside, edge = problem.residuals()
        return (len(inside) * inside.square().mean() + len(edge) * edge.square().mean()) / 2

    return Forms(list(problem.model.parameters()), (problem.residuals,), loss)


def classifier(device: str, rows: int) -> Forms:
    """A small net with a cross-entropy."""
    x = torch.randn(rows, 8).to(device)
    labels = (x[:, :4] * x[:, 4:]).argmax(1)
    net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
    explicit = lambda: net(x), lambda out: F.cross_entropy(out, labels)
    return Forms(list(net.parameters()), explicit, lambda: F.cross_entropy(net(x), labels))


def curve(device: str, rows: int) -> Forms:
    """Three parameters and 50 rows, where Python takes all the time."""
    t = torch.linspace(0, 4, 50, dtype=torch.float64, device=device)
    y, b = 2 * (-t).exp() + 0.01 * torch.randn_like(t), t.new_tensor([50, 4, 1], requires_grad=True)

    def residuals() -> Tensor:
        return b[0] * (-b[1] * t).exp() + b[2] - y

    return Forms([b], (residuals,), lambda: residuals().square().sum() / 2)


PROBLEMS = {"burgers": burgers, "classifier": classifier, "curve": curve}


def compared(name: str, device: str, rows: int, steps: int) -> dict[str, Any]:
    """The seconds and the last loss of each form."""
    forms = []
    for _ in range(2):
        torch.manual_seed(0)
        forms.append(PROBLEMS[name](device, rows))
    plain, usual = (HessianFree(form.parameters) for form in forms)

    def closure() -> Tensor:
        usual.zero_grad()
        (loss := forms[1].loss()).backward()
        return loss

    seconds, losses = [0.0, 0.0], [0.0, 0.0]
    for _ in range(steps):
        for which, (optimizer, callables) in enumerate(
            [(plain, forms[0].explicit), (usual, [closure])]
        ):
            began = clock(device)
            losses[which] = optimizer.step(*callables).item()
            seconds[which] += clock(device) - began
    return {
        "problem": name,
        "ms a step": 1000 * seconds[0] / steps,
        "closure's time, as a ratio": seconds[1] / seconds[0],
        "loss": losses[0],
        "closure's loss": losses[1],
    }


def main() -> None:
    """Time them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2400)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/closure_cost.json"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = "cuda" if args.gpu else "cpu"
    compared("curve", device, args.rows, 1)  # the first step of any kind imports much of PyTorch
    report([compared(name, device, args.rows, args.steps) for name in PROBLEMS], args.gpu, args.out)


if __name__ == "__main__":
    main()
