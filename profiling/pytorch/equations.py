"""Physics-informed problems in float64, each with a reference that is computed here."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hessianfree.demos.shock import Burgers, cole_hopf, gradient, space_and_time, tanh_net


class Equation(NamedTuple):
    """What a method trains, and the relative L2 error of the solution that it has so far."""

    parameters: list[Tensor]
    residuals: Callable[[], tuple[Tensor, ...]]
    error: Callable[[], float]


def burgers(seed: int, device: str, points: int, width: int) -> Equation:
    """That of the demo, with ν = 0.01 / π."""
    problem = Burgers(seed, device, points, width)
    return Equation(list(problem.model.parameters()), problem.residuals, problem.error)


def allen_cahn(seed: int, device: str, points: int, width: int) -> Equation:
    """``u_t = 1e-4 u_xx + 5u - 5u³`` from u = x² cos(πx). The net's inputs make it periodic."""
    net = _net(seed, device, 3, width)

    def u_at(rows: Tensor) -> Tensor:
        t, angle = rows[:, 0], math.pi * rows[:, 1]
        return net(torch.stack([t, angle.cos(), angle.sin()], 1))[:, 0]

    inside = _uniform(points, [0, -1], [1, 1], device).requires_grad_()
    x = torch.linspace(-1, 1, max(points // 10, 2), dtype=torch.float64, device=device)
    start, known = torch.stack([0 * x, x], 1), x**2 * (math.pi * x).cos()

    def residuals() -> tuple[Tensor, ...]:
        u = u_at(inside)
        u_t, u_x = gradient(u, inside).unbind(1)
        equation = u_t - 1e-4 * gradient(u_x, inside)[:, 1] + 5 * u * (u * u - 1)
        return _mean(equation), _mean(u_at(start) - known, 10)

    true = torch.tensor(allen_cahn_reference(), device=device).ravel()
    return Equation(list(net.parameters()), residuals, _error(u_at, space_and_time(device), true))


@cache
def allen_cahn_reference(refinement: int = 1) -> np.ndarray:
    """On `space_and_time`, by Strang's splitting into a reaction and a diffusion, each exact."""
    every, substeps = 64 * refinement, 20 * refinement
    x = np.linspace(-1, 1, 255 * every, endpoint=False)
    interval, u = 0.01 / substeps, x**2 * np.cos(np.pi * x)
    decay = np.exp(-1e-4 * interval * (np.pi * np.arange(len(x) // 2 + 1)) ** 2)

    def reacted(u: np.ndarray) -> np.ndarray:
        return u / np.sqrt(u * u + (1 - u * u) * math.exp(-5 * interval))

    rows = []
    for _ in range(101):
        rows.append(np.append(u[::every], u[0]))
        for _ in range(substeps):
            u = reacted(np.fft.irfft(decay * np.fft.rfft(reacted(u))))
    return np.array(rows)


def helmholtz(seed: int, device: str, points: int, width: int) -> Equation:
    """``Δu + u = f`` on [-1, 1]², for u = sin(πx) sin(4πy)."""

    def solution(rows: Tensor) -> Tensor:
        return (math.pi * rows[:, 0]).sin() * (4 * math.pi * rows[:, 1]).sin()

    return _elliptic(_net(seed, device, 2, width), solution, 17 * math.pi**2, 1, -1, points)


def poisson(seed: int, device: str, points: int, width: int) -> Equation:
    """``Δu = f`` on [0, 1]⁵, for u = Σ cos(πxᵢ)."""

    def solution(rows: Tensor) -> Tensor:
        return (math.pi * rows).cos().sum(1)

    return _elliptic(_net(seed, device, 5, width), solution, math.pi**2, 0, 0, points)


def inverse(seed: int, device: str, points: int, width: int) -> Equation:
    """``u_t + a u u_x = ν u_xx`` for unknown a = 1 and ν = 0.1 / π, from u with 0.1% of noise."""
    net, viscosity = _net(seed, device, 2, width), 0.1 / math.pi
    speed, log_viscosity = (
        torch.tensor(guess, dtype=torch.float64, device=device, requires_grad=True)
        for guess in (0.0, -6.0)
    )
    inside = _uniform(points, [0, -1], [1, 1], device).requires_grad_()
    sensors = _uniform(max(points // 4, 2), [0, -1], [1, 1], device)
    measured = cole_hopf(sensors, viscosity)
    measured += 1e-3 * measured.std() * torch.randn(len(sensors), dtype=torch.float64).to(device)

    def residuals() -> tuple[Tensor, ...]:
        u = net(inside)[:, 0]
        u_t, u_x = gradient(u, inside).unbind(1)
        equation = u_t + speed * u * u_x - log_viscosity.exp() * gradient(u_x, inside)[:, 1]
        return _mean(equation), _mean(net(sensors)[:, 0] - measured)

    grid = space_and_time(device)
    error = _error(lambda rows: net(rows)[:, 0], grid, cole_hopf(grid, viscosity))
    return Equation([*net.parameters(), speed, log_viscosity], residuals, error)


EQUATIONS = {f.__name__: f for f in (burgers, allen_cahn, helmholtz, poisson, inverse)}


def _elliptic(
    net: torch.nn.Sequential,
    solution: Callable[[Tensor], Tensor],
    eigenvalue: float,
    shift: float,
    low: float,
    points: int,
) -> Equation:
    """``Δu + shift u = f`` on a cube from `low` to 1, for a solution with -Δu = eigenvalue u."""
    axes, device = net[0].in_features, str(net[0].weight.device)
    inside, faces, test = (
        _uniform(count, [low] * axes, [1] * axes, device)
        for count in (points, max(points * axes // 20, 2), 20_000)
    )
    rows = torch.arange(len(faces), device=device)
    faces[rows, rows % axes] = (low + (1 - low) * (rows // axes % 2)).double()
    source, known = (shift - eigenvalue) * solution(inside), solution(faces)
    inside.requires_grad_()

    def residuals() -> tuple[Tensor, ...]:
        u = net(inside)[:, 0]
        first = gradient(u, inside)
        laplacian = sum(gradient(first[:, i], inside)[:, i] for i in range(axes))
        return _mean(laplacian + shift * u - source), _mean(net(faces)[:, 0] - known, 10)

    error = _error(lambda rows: net(rows)[:, 0], test, solution(test))
    return Equation(list(net.parameters()), residuals, error)


def _net(seed: int, device: str, inputs: int, width: int) -> torch.nn.Sequential:
    torch.manual_seed(seed)
    return tanh_net(inputs, *[width] * 4, 1).to(device)


def _uniform(count: int, low: list[float], high: list[float], device: str) -> Tensor:
    shares = torch.rand(count, len(low), dtype=torch.float64)
    return torch.tensor(low).to(shares).lerp(torch.tensor(high).to(shares), shares).to(device)


def _mean(residuals: Tensor, weight: float = 1) -> Tensor:
    """Scaled so that their squares sum to their mean, times the square of a weight."""
    return residuals * (weight / len(residuals) ** 0.5)


def _error(u_at: Callable[[Tensor], Tensor], rows: Tensor, true: Tensor) -> Callable[[], float]:
    return lambda: ((u_at(rows).detach() - true).norm() / true.norm()).item()
