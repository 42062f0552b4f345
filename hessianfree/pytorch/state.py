"""What one step leaves for the next, in the form that ``state_dict`` saves."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from hessianfree.backend import VectorBackend
from hessianfree.optimizers.carried import Carried
from hessianfree.optimizers.gauss_newton import GaussNewtonState
from hessianfree.optimizers.kinks import Kinks
from hessianfree.optimizers.safeguards import Safeguards, UnitFreeSafeguards
from hessianfree.pytorch.calls.problem import WholeProblem
from hessianfree.pytorch.flat import joined, parted


class State:
    """A working copy of an optimizer's state, which changes only at `keep`.

    Vectors are stored by parameter, so parameters may come and go. The first holds the numbers.

    Attributes
    ----------
    updates : int
    loss : float or None
        After the last step.
    rest : list of float, or None
        If that found a minimum, the fingerprint of the problem there.
    sensitivity : Tensor
        Zero for parameters that have had no step.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, problem: WholeProblem) -> None:
        self._stored, self._problem = optimizer.state, problem
        self._first = _first(optimizer)
        numbers = self._of(self._first)
        self.updates: int = numbers.get("updates", 0)
        self.loss: float | None = numbers.get("loss")
        self.rest: list[float] | None = numbers.get("rest")
        self._last_solution = self._vector("last_solution")
        self.sensitivity = self._vector("sensitivity")

    def in_units(self, units: Tensor, backend: VectorBackend, is_scaled: bool) -> GaussNewtonState:
        """The stepper's share of it, for a step that is measured in `units`."""
        numbers = self._of(self._first)
        kinks = Kinks(**numbers.get("kinks", {}) | {"vectors": None})
        vectors = numbers.get("kinks", {}).get("vectors")
        if vectors is None or vectors.shape[1] != len(units):
            kinks.patience = 0
        else:
            kinks.vectors = Carried((vectors.to(units) * units).view(-1), backend)
        solution = Carried(_divided(self._last_solution, units), backend)
        kind, stored = (
            UnitFreeSafeguards if is_scaled else Safeguards,
            numbers.get("safeguards", {}),
        )
        stored = stored | {"taper": numbers.get("taper", 1.0)}
        safeguards = kind(**{f.name: stored[f.name] for f in fields(kind) if f.name in stored})
        return GaussNewtonState(self.updates, solution, safeguards, kinks)

    def keep(
        self, state: GaussNewtonState, loss: float, units: Tensor, backend: VectorBackend
    ) -> None:
        """Store it with the stepper's, after a step in `units` that has ended at this loss."""
        assert state.last_solution is not None
        parameters, solution = self._problem.parameters, state.last_solution.on(backend) * units
        for name, vector in [("last_solution", solution), ("sensitivity", self.sensitivity)]:
            for parameter, part in zip(parameters, parted(vector, parameters), strict=True):
                self._stored[parameter] = self._of(parameter) | {name: part.to(parameter.dtype)}
        kinks = vars(state.kinks).copy()
        if vectors := state.kinks.vectors:
            kinks["vectors"] = _divided(vectors.on(backend).view(-1, len(units)), units)
        self._stored[self._first] = self._of(self._first) | {
            "updates": state.updates,
            "loss": loss,
            "rest": self.rest,
            "safeguards": vars(state.safeguards).copy(),
            "kinks": kinks,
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


def numbers_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What is stored of no parameter in particular, for reading only."""
    return optimizer.state.get(_first(optimizer), {})


def note(optimizer: torch.optim.Optimizer, **numbers: Any) -> None:
    """Store some more of that."""
    optimizer.state[_first(optimizer)] = numbers_of(optimizer) | numbers


def _first(optimizer: torch.optim.Optimizer) -> Tensor:
    return next(p for group in optimizer.param_groups for p in group["params"])


def _divided(vectors: Tensor, units: Tensor) -> Tensor:
    return torch.where(units > 0, vectors / units, 0)
