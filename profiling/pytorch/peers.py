"""The methods that hold the records on physics-informed nets, beside ours.

Each takes an equation, and gives a function that makes some steps when a share of the time is used.
"""

import math
import warnings
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from scipy.optimize import line_search
from torch import Tensor

from hessianfree.pytorch import HessianFree, cuda_graphs
from profiling.optimizers.matrix_rules import Soap
from profiling.pytorch.equations import Equation

Advance = Callable[[float], object]


def ours(equation: Equation) -> Advance:
    """With the default settings."""
    optimizer = HessianFree(equation.parameters)
    return lambda _: optimizer.step(equation.residuals)


def lbfgs(equation: Equation, history: int) -> Advance:
    """With a line search. The loss is magnified, or PyTorch's absolute thresholds would stop it."""
    optimizer = torch.optim.LBFGS(
        equation.parameters,
        max_iter=10,
        max_eval=100,
        tolerance_grad=0,
        tolerance_change=0,
        history_size=history,
        line_search_fn="strong_wolfe",
    )
    evaluate = _replayed(_evaluator(equation), equation)

    def closure() -> Tensor:
        loss, *gradients = evaluate()
        for parameter, gradient in zip(equation.parameters, gradients, strict=True):
            parameter.grad = 1e10 * gradient.contiguous()
        return 1e10 * loss

    return lambda _: optimizer.step(closure)


def soap(equation: Equation, rate: float, period: int = 10) -> Advance:
    """On all parameters, with a rate that warms up and then falls to zero along a cosine."""
    matrices = [p.detach().view(len(p) if p.ndim else 1, -1) for p in equation.parameters]
    rules, evaluate, steps = [Soap(matrix) for matrix in matrices], _evaluator(equation), count(1)

    def directions() -> list[Tensor]:
        pairs = zip(matrices, rules, evaluate()[1:], strict=True)
        return [rule.direction(gradient.reshape(matrix.shape)) for matrix, rule, gradient in pairs]

    directions = _replayed(directions, equation)

    def advance(used: float) -> None:
        size = rate * min(1, 0.05 + 30 * used) * math.cos(math.pi * used / 2) ** 2
        torch._foreach_sub_(matrices, directions(), alpha=size)
        if next(steps) % period == 0:
            for rule in rules:
                rule.refresh()

    return advance


class SelfScaledBroyden:
    """The dense quasi-Newton method of Urbán, Stefanou and Pons (2025), with a Wolfe search."""

    def __init__(self, equation: Equation) -> None:
        self._weights = torch.nn.utils.parameters_to_vector(equation.parameters).detach()
        torch.nn.utils.vector_to_parameters(self._weights, equation.parameters)  # now views of it
        self._evaluate = _replayed(_evaluator(equation), equation)
        self._inverse = torch.diag(torch.ones_like(self._weights))
        self._loss, self._gradient = self._at(self._weights)

    def __call__(self, _: float) -> None:
        start, gradient = self._weights.clone(), self._gradient
        direction = -(self._inverse @ gradient)
        tried = {0.0: (self._loss, gradient)}

        def along(point: np.ndarray) -> tuple[float, Tensor]:
            if (length := float(point[0])) not in tried:
                tried[length] = self._at(start + length * direction)
            return tried[length]

        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            length, *_ = line_search(
                lambda point: along(point)[0],
                lambda point: np.array([(along(point)[1] @ direction).item()]),
                np.zeros(1),
                np.ones(1),
                maxiter=30,
            )
        if length is None:  # start again from a cautious multiple of the identity
            self._weights.copy_(start)
            least = self._inverse.diagonal().abs().min()
            self._inverse.zero_().diagonal().add_(least)
            return
        self._loss, self._gradient = along(np.array([length]))
        step = float(length) * direction
        self._weights.copy_(start + step)
        self._learn(step, self._gradient - gradient, -length * (step @ gradient).item())

    def _at(self, weights: Tensor) -> tuple[float, Tensor]:
        self._weights.copy_(weights)
        loss, *gradients = self._evaluate()
        return loss.item(), torch.cat([gradient.ravel() for gradient in gradients])

    def _learn(self, step: Tensor, change: Tensor, modelled: float) -> None:
        """In the paper's letters. `modelled` is the curvature that was expected along the step."""
        image = self._inverse @ change
        measured, spread = (torch.stack([step, image]) @ change).tolist()
        b, h = modelled / measured, spread / measured
        a = max(b * h - 1, 1e-12)
        rho = max(min(1, h * (1 - math.sqrt(a / (1 + a)))), 1e-12)
        theta = max((rho - 1) / a, min(1 / rho, 1 / b - 1))
        sigma = 1 + a * theta
        tau = min(1, 1 / b) * (root := abs(sigma) ** (-1 / (len(step) - 1)))
        tau = min(tau, sigma) if theta <= 0 else tau * min(1, 1 / (theta * root))
        vectors = torch.stack([image, step / measured - image / spread, step])
        shares = [-1 / (spread * tau), (1 - theta) * spread / (sigma * tau), 1 / measured]
        self._inverse.addmm_(vectors.T * vectors.new_tensor(shares), vectors, beta=1 / tau)


def _evaluator(equation: Equation) -> Callable[[], tuple[Tensor, ...]]:
    """A function for the sum of squares, and then its gradient by each parameter."""

    def evaluate() -> tuple[Tensor, ...]:
        loss = sum(part.square().sum() for part in equation.residuals())
        return loss.detach(), *torch.autograd.grad(loss, equation.parameters)

    return evaluate


def _replayed(work: Callable[[], Any], equation: Equation) -> Callable[[], Any]:
    device = equation.parameters[0].device
    return cuda_graphs.record(work, device) if cuda_graphs.can_record(device) else work
