"""A physics-informed net in PyTorch: Burgers' equation, whose solution steepens to a shock."""

import math
from itertools import pairwise
from typing import Any

from hessianfree.demos.physics import PhysicsProblem, drawn, train
from hessianfree.support import extras, pictures

VISCOSITY = 0.01 / math.pi


class Burgers(PhysicsProblem):
    """``u_t + u u_x = ν u_xx`` for t in [0, 1], from u = -sin(πx) and with u = 0 at x = ±1."""

    def __init__(
        self,
        seed: int = 0,
        device: str = "cpu",
        points: int = 8000,
        width: int = 20,
        viscosity: float = VISCOSITY,
    ) -> None:
        import torch

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = tanh_net(2, *[width] * 4, 1).to(device)
            t, x = torch.rand(2, points, dtype=torch.float64).to(device)
        x = 2 * x - 1
        x[::2] = 0.3 * x[::2] ** 3  # half of the points crowd round the shock
        self._inside, self._viscosity = torch.stack([t, x], 1).requires_grad_(), viscosity
        s = torch.linspace(0, 1, max(points // 40, 2), dtype=torch.float64, device=device)
        sides = (0 * s, -s), (0 * s, s), (s, 0 * s - 1), (s, 0 * s + 1)
        self._edge = torch.cat([torch.stack(side, 1) for side in sides])
        self._known = -(math.pi * self._edge[:, 1]).sin()
        self._grid = space_and_time(device)
        self._true = cole_hopf(self._grid, viscosity)

    def residuals(self) -> tuple[Any, Any]:
        u = self.model(self._inside)[:, 0]
        u_t, u_x = gradient(u, self._inside).unbind(1)
        inside = u_t + u * u_x - self._viscosity * gradient(u_x, self._inside)[:, 1]
        edge = self.model(self._edge)[:, 0] - self._known
        return inside / len(inside) ** 0.5, edge * (10 / len(edge) ** 0.5)

    def on_grid(self) -> tuple[Any, Any]:
        values = self.model(self._grid).detach(), self._true
        found, true = (v.reshape(101, 256).cpu().numpy() for v in values)
        return found, true


def burgers(
    steps: int = 100,
    plots: pictures.Destination = True,
    use_gpu: bool = False,
    seed: int = 0,
    points: int = 4000,
    width: int = 14,
) -> float:
    """Solve Burgers' equation with ν = 0.01 / π, with a net of four tanh layers.

    Parameters
    ----------
    steps : int
    plots : bool or path
        Whether to show the picture, or where to save it.
    use_gpu : bool
    seed : int
        Of the first weights and the points.
    points : int
        Inside the domain. There are a tenth as many on its edge.
    width : int
        Of each layer.

    Returns
    -------
    float
        The relative L2 error.
    """
    pictures.require(plots)
    extras.require("torch", "this demo")
    problem = Burgers(seed, "cuda" if use_gpu else "cpu", points, width)
    errors = train(problem, steps)
    if plots:
        pictures.present(drawn(problem, errors, "tx", (0, 1, -1, 1)), plots, "burgers")
    return errors[-1]


def tanh_net(*sizes: int) -> Any:
    """In float64, with Glorot's first weights."""
    import torch
    from torch import nn

    modules: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        modules += [layer := nn.Linear(inputs, outputs, dtype=torch.float64), nn.Tanh()]
        nn.init.xavier_normal_(layer.weight)
    return nn.Sequential(*modules[:-1])


def gradient(values: Any, points: Any) -> Any:
    """That of each value by its own point."""
    import torch

    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def space_and_time(device: str) -> Any:
    """The rows (t, x) of a grid of 101 by 256 on [0, 1] × [-1, 1]."""
    import torch

    kind: Any = {"dtype": torch.float64, "device": device}
    return torch.cartesian_prod(
        torch.linspace(0, 1, 101, **kind), torch.linspace(-1, 1, 256, **kind)
    )


def cole_hopf(points: Any, viscosity: float) -> Any:
    """The true solution at rows (t, x): a mean of the first values, weighted by the heat kernel."""
    import torch

    # The trapezoidal rule is exact to rounding here. The kernel must outweigh exp(1 / (π ν)).
    reach = math.sqrt(1 / (math.pi * viscosity) + 40)
    nodes = torch.linspace(-reach, reach, 401, dtype=points.dtype, device=points.device)
    means = []
    for rows in points.split(1024):
        angles = math.pi * (rows[:, 1:] - (4 * viscosity * rows[:, :1]).sqrt() * nodes)
        weights = (-angles.cos() / (2 * math.pi * viscosity) - nodes**2).softmax(1)
        means.append(-(weights * angles.sin()).sum(1))
    return torch.cat(means)
