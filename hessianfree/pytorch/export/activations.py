"""The nonlinearities without a state, as modules."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hessianfree import nonlinearities as nl
from hessianfree.backend.activations import SILENT
from hessianfree.formulas.graph import Step
from hessianfree.nonlinearities.base import is_plain


def activation_module(activation: Any, dtype: np.dtype, on_images: bool) -> torch.nn.Module | None:
    """The module of a built-in nonlinearity; None for a user's."""

    def constant(name: str) -> Tensor:
        values = torch.tensor(np.asarray(getattr(activation, name), dtype))
        return values.reshape(-1, 1, 1) if on_images else values

    def relu() -> torch.nn.Module:
        is_free = np.all(np.asarray(activation.max) >= nl.ReLU().max)
        return torch.nn.ReLU() if is_free else ClippedReLU(max=constant("max"))

    units = 1 if on_images else -1
    builders: dict[type[nl.Nonlinearity], Any] = {
        nl.Linear: torch.nn.Identity,
        nl.Tanh: torch.nn.Tanh,
        nl.Logistic: torch.nn.Sigmoid,
        nl.ReLU: relu,
        nl.Gaussian: Gaussian,
        nl.SoftLIF: lambda: SoftLIF(**{name: constant(name) for name in activation._constants}),
        nl.Softmax: lambda: torch.nn.Softmax(units),
        nl.LogSoftmax: lambda: torch.nn.LogSoftmax(units),
        nl.Formula: lambda: Formula(activation._translated().functions[0].steps),
    }
    return next((build() for kind, build in builders.items() if is_plain(activation, kind)), None)


class WithConstants(torch.nn.Module):
    """A module whose constants are buffers, so that they follow it to other devices and types."""

    def __init__(self, **constants: Tensor) -> None:
        super().__init__()
        for name, values in constants.items():
            self.register_buffer(name, values)


class ClippedReLU(WithConstants):
    """`nl.ReLU` with a ``max``."""

    max: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return torch.minimum(x.relu(), self.max)


class Gaussian(torch.nn.Module):
    """`nl.Gaussian`."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(-x * x)


class SoftLIF(WithConstants):
    """`nl.SoftLIF`."""

    sigma: Tensor
    tau_rc: Tensor
    tau_ref: Tensor
    amp: Tensor

    def forward(self, x: Tensor) -> Tensor:
        scaled = (x / self.sigma).clamp(min=SILENT)
        current = torch.nn.functional.softplus(scaled, threshold=-SILENT) * self.sigma
        period = torch.log1p(1 / current) * self.tau_rc + self.tau_ref
        return (scaled > SILENT) * (period.reciprocal() * self.amp)


class Formula(torch.nn.Module):
    """`nl.Formula`, an operation at a time."""

    def __init__(self, steps: list[Step]) -> None:
        super().__init__()
        self.steps = [
            (step.operation, [steps.index(each) for each in step.operands], step.value)
            for step in steps
        ]

    def forward(self, x: Tensor) -> Tensor:
        values: list[Tensor] = []
        for operation, places, number in self.steps:
            operands = [values[place] for place in places]
            if operation == "variable":
                values.append(x)
            elif operation == "number":
                values.append(x.new_full((), number))
            elif operation == "if_negative":
                values.append(torch.where(operands[0] < 0, operands[1], operands[2]))
            else:
                values.append(getattr(torch, operation.replace("power", "pow"))(*operands))
        return values[-1]
