"""What one step leaves for the next, in the form that ``state_dict`` saves."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from hessianfree.backend import VectorBackend
from hessianfree.optimizers.kinks import Kinks
from hessianfree.optimizers.safeguards import Safeguards
from hessianfree.pytorch.flat import joined, parted
from hessianfree.pytorch.problem import Problem


class State:
    """A working copy of an optimizer's state, which changes only at `keep`.

    Vectors are stored by parameter, so parameters may come and go. The first holds the numbers.

    Attributes
    ----------
    updates : int
    loss : float or None
        After the last step.
    safeguards : Safeguards
    last_solution, sensitivity : Tensor
        Zero for parameters that have had no step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, problem: Problem) -> None:
        self._stored, self._problem = optimizer.state, problem
        self._first = next(p for group in optimizer.param_groups for p in group["params"])
        numbers = self._of(self._first)
        self.updates: int = numbers.get("updates", 0)
        self.loss: float | None = numbers.get("loss")
        self.safeguards = Safeguards(**numbers.get("safeguards", {}))
        self.last_solution = self._vector("last_solution")
        self.sensitivity = self._vector("sensitivity")

    def kinks_in(self, units: Tensor, backend: VectorBackend) -> Kinks:
        """What is known of kinks, for a step that is measured in `units`."""
        kinks = Kinks(**self._of(self._first).get("kinks", {}), backend=backend)
        if kinks.vectors is None or kinks.vectors.shape[1] != len(units):
            kinks.patience = 0
        else:
            kinks.vectors = (kinks.vectors.to(units) * units).view(-1)
        return kinks

    def keep(self, loss: float, kinks: Kinks, units: Tensor) -> None:
        """Store it, after a step in `units` that has ended at this loss."""
        known = {name: value for name, value in vars(kinks).items() if name != "backend"}
        if kinks.vectors is not None:
            known["vectors"] = torch.where(units > 0, kinks.vectors.view(-1, len(units)) / units, 0)
        parameters = self._problem.parameters
        for name in ("last_solution", "sensitivity"):
            parts = parted(getattr(self, name), parameters)
            for parameter, part in zip(parameters, parts, strict=True):
                self._stored[parameter] = self._of(parameter) | {name: part}
        self._stored[self._first] = self._of(self._first) | {
            "updates": self.updates + 1,
            "loss": loss,
            "safeguards": dataclasses.asdict(self.safeguards),
            "kinks": known,
        }

    def _of(self, parameter: Tensor) -> dict[str, Any]:
        """Its entry, which an earlier ``state_dict`` may share, and so is replaced, not edited."""
        return self._stored.get(parameter, {})

    def _vector(self, name: str) -> Tensor:
        parts = []
        for parameter in self._problem.parameters:
            part = self._of(parameter).get(name)
            if part is not None and part.shape != parameter.shape:
                raise ValueError(
                    f"the optimizer's state is for a parameter of shape {tuple(part.shape)}, not "
                    f"{tuple(parameter.shape)}: is it from another model?"
                )
            parts.append(torch.zeros_like(parameter) if part is None else part)
        return joined(parts, self._problem.weights)
