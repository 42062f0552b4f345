"""A physics-informed net in PyTorch: the Poisson equation on the unit square."""

import math
import time
from abc import ABC, abstractmethod
from typing import Any

from hessianfree.support import extras, pictures


class PhysicsProblem(ABC):
    """An equation in two variables whose solution is known, and a ``torch.nn.Module`` for that."""

    model: Any

    @abstractmethod
    def residuals(self) -> tuple[Any, Any]:
        """Those of the equation and of the boundary, scaled so that their squares sum to means."""

    @abstractmethod
    def on_grid(self) -> tuple[Any, Any]:
        """The net's values and the true ones, at other points than it is trained on."""

    def error(self) -> float:
        """The relative L2 error on that grid."""
        found, true = self.on_grid()
        return math.sqrt(((found - true) ** 2).sum() / (true**2).sum())


class Poisson(PhysicsProblem):
    """``-Δu = 2π² sin(πx) sin(πy)`` with u = 0 on the boundary, and a 2-32-1 net for u."""

    def __init__(self, seed: int = 0, device: str = "cpu", side: int = 20) -> None:
        import torch
        from torch import nn

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)
        self.model = nn.Sequential(*layers).to(device, torch.float64)
        ticks = torch.linspace(0, 1, side + 2, dtype=torch.float64, device=device)
        points = torch.cartesian_prod(ticks, ticks)
        is_inside = ((points > 0) & (points < 1)).all(1)
        self._inside, self._boundary = points[is_inside].requires_grad_(), points[~is_inside]
        self._source = 2 * math.pi**2 * _solution(points[is_inside])
        ticks = torch.linspace(0, 1, 101, dtype=torch.float64, device=device)
        self._test_points = torch.cartesian_prod(ticks, ticks)

    def residuals(self) -> tuple[Any, Any]:
        from torch.autograd import grad

        x = self._inside
        (gradients,) = grad(self.model(x).sum(), x, create_graph=True)
        laplacian = sum(grad(gradients[:, i].sum(), x, create_graph=True)[0][:, i] for i in (0, 1))
        inside, boundary = laplacian + self._source, self.model(self._boundary)[:, 0]
        return inside / len(inside) ** 0.5, boundary / len(boundary) ** 0.5

    def on_grid(self) -> tuple[Any, Any]:
        values = self.model(self._test_points).detach(), _solution(self._test_points)
        found, true = (v.reshape(101, 101).cpu().numpy() for v in values)
        return found, true


def poisson(
    steps: int = 100, plots: pictures.Destination = True, use_gpu: bool = False, seed: int = 0
) -> float:
    """Solve the Poisson equation whose solution is sin(πx) sin(πy), with a net of 129 weights.

    Parameters
    ----------
    steps : int
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    seed : int
        Of the first weights.

    Returns
    -------
    float
        The relative L2 error.
    """
    pictures.require(plots)
    extras.require("torch", "this demo")
    problem = Poisson(seed, "cuda" if use_gpu else "cpu")
    errors = train(problem, steps)
    if plots:
        pictures.present(drawn(problem, errors, "xy", (0, 1, 0, 1)), plots, "poisson")
    return errors[-1]


def train(problem: PhysicsProblem, steps: int) -> list[float]:
    """Take steps with the default settings; return the error at first, and after each."""
    from hessianfree.pytorch import HessianFree

    optimizer = HessianFree(problem.model.parameters())
    began, errors = time.perf_counter(), [problem.error()]
    for step in range(1, steps + 1):
        loss = optimizer.step(problem.residuals)
        errors.append(problem.error())
        if step % 25 == 0 or step == steps:
            seconds = time.perf_counter() - began
            print(f"step {step}, {seconds:.1f} s: loss {loss:.2e}, relative error {errors[-1]:.2e}")
    return errors


def drawn(problem: PhysicsProblem, errors: list[float], names: str, extent: Any) -> Any:
    """A figure of the solution and its error, over two named axes, and of the training."""
    found, true = problem.on_grid()
    figure = pictures.new_figure(13, 3.8)
    left, middle, right = figure.subplots(1, 3)
    worst = abs(found - true).max()
    for axes, values, title, colours in [
        (left, found, "The net's solution", {"cmap": "viridis"}),
        (middle, found - true, "Its error", {"cmap": "RdBu_r", "vmin": -worst, "vmax": worst}),
    ]:
        image = axes.imshow(values.T, origin="lower", extent=extent, aspect="auto", **colours)
        figure.colorbar(image)
        axes.set(xlabel=names[0], ylabel=names[1], title=title)
    right.semilogy(errors)
    right.set(xlabel="step", title=f"Relative L2 error, at last {errors[-1]:.1e}")
    right.grid(alpha=0.3)
    return figure


def _solution(points: Any) -> Any:
    return (math.pi * points).sin().prod(1)
