"""Choosing the precision of the curvature products."""

from typing import Any

from hessianfree.backend import Precision, VectorBackend
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import tuning
from hessianfree.optimizers.step_control import POOR_RATIO

_LADDER = tuple(Precision)


def parse_precision(name: object) -> Precision | None:
    """The precision that the argument names; None for "auto"."""
    if name == "auto":
        return None
    if name not in _LADDER:
        raise ValueError(f'precision must be "auto", "full", "tf32" or "bf16", not {name!r}')
    return Precision(str(name))


def available(wanted: Precision, backend: VectorBackend) -> Precision:
    """`wanted`, or the next more exact precision that the device has."""
    return next(p for p in _LADDER[_LADDER.index(wanted) :] if p in backend.precisions())


class AutoPrecision:
    """Starts at the fastest precision, and moves up for good when rounding misleads CG.

    The sign of that is a solution whose value in the quadratic model, measured at full precision,
    is not the value that CG believes it reached. A very precise fit moves up regardless.
    """

    def __init__(self) -> None:
        #: The lowest that is still trusted.
        self.least = Precision.BF16
        self._solves = self._checks = 0
        self._first_loss: float | None = None
        self._loss: float | None = None

    def state(self) -> list[Any]:
        """All that it has noted."""
        return [str(self.least), self._solves, self._checks, self._first_loss, self._loss]

    def restore(self, state: list[Any]) -> None:
        """The inverse of `state`."""
        least, self._solves, self._checks, self._first_loss, self._loss = state
        self.least = Precision(least)

    def observe(self, loss: float) -> None:
        """Take note of the loss."""
        self._loss = abs(loss)
        self._first_loss = self._first_loss or self._loss
        reach = {Precision.BF16: tuning.SOLVER.bf16_reach, Precision.TF32: tuning.SOLVER.tf32_reach}
        while self._loss < reach.get(self.least, 0) * self._first_loss:
            self._move_above(self.least)

    @property
    def needs_exact_loss(self) -> bool:
        """Whether the fit is so precise that rounding in the forward pass would show."""
        return self._loss is not None and self._loss < tuning.SOLVER.forward_reach * (
            self._first_loss or 0
        )

    def choose(self, sizes: Sizes, backend: VectorBackend) -> Precision:
        """The precision for the next solve."""
        is_off_centre = sizes.coordinates and sizes.coordinates.offset > tuning.SOLVER.most_offset
        is_small = sizes.product_flops < tuning.SOLVER.rounding_flops
        if not sizes.can.round or is_off_centre or is_small:
            return Precision.FULL
        return available(self.least, backend)

    def wants_check(self, used: Precision, reduction_ratio: float, is_short: bool) -> bool:
        """Whether to measure the solution of the solve that has just ended.

        A check costs more than a short solve does, so those are checked ever more rarely.
        """
        self._solves += 1
        if is_short:
            due = self._solves == tuning.SOLVER.check_every * 4**self._checks
        else:
            due = self._solves % tuning.SOLVER.check_every == 1 or reduction_ratio < POOR_RATIO
        self._checks += due and is_short
        return due and used is not Precision.FULL

    def review(self, used: Precision, believed: float, measured: float) -> None:
        """Take note of a check."""
        if not abs(believed - measured) <= tuning.SOLVER.tolerated_mismatch * abs(measured):
            self._move_above(used)

    def _move_above(self, precision: Precision) -> None:
        self.least = _LADDER[_LADDER.index(precision) + 1]
        self._solves = self._checks = 0
