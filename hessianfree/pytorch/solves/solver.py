"""What makes an optimizer's steps, and keeps what is dear to find from one to the next."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hessianfree.backend import Precision
from hessianfree.optimizers import tuning
from hessianfree.optimizers.choice import Choice, Method
from hessianfree.optimizers.coordinates import GivenCoordinates
from hessianfree.optimizers.gauss_newton import GaussNewtonStepper, SolvePlan
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.preconditioners import DiagonalPower, GivenInverse
from hessianfree.optimizers.stepper import Stepper
from hessianfree.optimizers.strategies import LongSolves, ShortSolves, UpdateReport
from hessianfree.pytorch.backend import TorchBackend
from hessianfree.pytorch.bounds import Box
from hessianfree.pytorch.calls.problem import Problem, WholeProblem
from hessianfree.pytorch.calls.split import Verdicts
from hessianfree.pytorch.calls.trace import Trace
from hessianfree.pytorch.derivatives.capture import Capture, Captures
from hessianfree.pytorch.derivatives.differences import warn_of_hidden_slope
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.parts import SummedLinearization, SummedProblem
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.settings import Settings
from hessianfree.pytorch.solves import scaling
from hessianfree.pytorch.solves.choice import choose, choose_for_hessian, sizes_of, suits_whitening
from hessianfree.pytorch.solves.gram import Sketch, TorchGram, sampled_diagonal
from hessianfree.pytorch.solves.kfac import TorchKFAC
from hessianfree.pytorch.solves.levenberg_marquardt import LevenbergMarquardt
from hessianfree.pytorch.solves.newton import Hessian, SaddleFreeNewton
from hessianfree.pytorch.solves.objective import TorchObjective
from hessianfree.pytorch.solves.projections import Projections
from hessianfree.pytorch.state import State

# Noise and routes follow from how a model is built, but weights of zero may hide that at first.
_PROBED_STEPS = 1, 2, 8


class Solver:
    """It holds nothing that a new one could not find again, so it is never saved."""

    def __init__(self) -> None:
        self.planner, self.captures = Planner(), Captures()
        self._planners = defaultdict(Planner, {0: self.planner})  # one for each part of a batch
        self._projections = Projections()
        self.verdicts: Verdicts = {}
        self.is_full_batch = self.suits_whitening = False  # of the last step
        self._has_checked = self._has_noise = self._has_halted = self._has_checked_halt = False

    def step(
        self, optimizer: Any, problem: WholeProblem, settings: Settings, trace: Trace | None
    ) -> None:
        """Move the parameters, and bring the optimizer's state and its readouts up to date."""
        state = State(optimizer, problem)
        linear, capture = self._linearized(problem, trace, state.updates in _PROBED_STEPS)
        sizes = sizes_of(problem, linear, state.loss)
        choice = (
            choose(settings, sizes, linear)
            if problem.has_split
            else choose_for_hessian(settings, sizes)
        )
        self.is_full_batch = sizes.is_full_batch
        self.suits_whitening = suits_whitening(choice, sizes, problem)
        box = Box.of(optimizer.param_groups, problem.parameters, problem.weights)
        if clamps := self._projections.clamps(problem.weights):
            box = clamps.within(box)
        is_held = box and box.blocks(problem.weights, -linear.gradient)
        if self._has_halted and sizes.is_full_batch and not self._has_checked_halt:
            self._has_checked_halt = True
            if problem.has_split and not (problem.has_kinks or box):
                warn_of_hidden_slope(problem, linear)

        def fingerprint() -> list[float]:
            return linear.fingerprint() + ([] if is_held is None else [is_held.sum().item()])

        if state.rest and choice.preconditioner == "exact" and state.rest == fingerprint():
            optimizer.last_choice = choice
            optimizer.last_update = UpdateReport(problem.loss, 0.0, 0, 0, Precision.FULL)
            return
        method, units = self._method_and_units(
            choice, sizes.is_full_batch, problem, linear, state, is_held
        )
        is_scaled = choice.preconditioner is not None
        backend = TorchBackend(linear.dtype, linear.device, is_scaled)
        objective = TorchObjective(backend, problem, linear, units, capture, box)
        options = Options(choice.preconditioner, settings.CG_iter, settings.CG_tol)
        carried = state.in_units(units, backend, is_scaled)
        stepper: Stepper[TorchObjective, SolvePlan[TorchObjective]] = GaussNewtonStepper(
            optimizer, lambda: options, lambda *_: method, GivenCoordinates(), carried
        )
        update = stepper.step(stepper.plan(sizes, backend), objective, None)
        state.rest = fingerprint() if objective.is_at_minimum and not clamps else None

        # None of the user's code is left to fail, so the step can be kept.
        reached, loss = objective.parameters_at(update), optimizer.last_update.loss
        has_gained = not math.isclose(
            loss, problem.loss, rel_tol=torch.finfo(linear.dtype).eps ** 0.5
        )
        problem.move_to(self._projections.leave(problem.weights, reached, clamps, has_gained))
        state.keep(carried, loss, units, backend)
        self._has_checked, self._has_halted = True, not has_gained

    def _linearized(
        self, problem: WholeProblem, trace: Trace | None, reconsiders: bool
    ) -> tuple[WholeLinearization, Capture | None]:
        """With the capture for the step's trials, if there is one."""
        for planner in self._planners.values() if reconsiders else ():
            planner.reconsider()
        if isinstance(problem, SummedProblem):
            summed = SummedLinearization(problem, self._planners)
            if not self._has_checked:
                summed.sum(Linearization.require_sound)
            return summed, None
        assert isinstance(problem, Problem)
        linear = Linearization(problem, self.planner)
        if not self._has_checked:
            linear.require_sound()
        elif linear.is_new:
            linear.require_gradient()
        return linear, self.captures.serve(trace, problem, linear, self.planner)

    def _method_and_units(
        self,
        choice: Choice,
        is_full_batch: bool,
        problem: WholeProblem,
        linear: WholeLinearization,
        state: State,
        is_held: Tensor | None,
    ) -> tuple[Method[TorchObjective], Tensor]:
        """What carries out a choice, and the units that it works in. A held weight's is zero."""
        free = torch.ones_like(problem.weights) if is_held is None else (~is_held).to(linear.dtype)
        if not problem.has_split:
            hessian = Hessian(linear, choice.preconditioner == "exact", state.updates)
            if choice.preconditioner is not None:
                free *= self._units(hessian.equilibrate(), problem, linear, state)
            hessian.rescale(free)
            return Method(choice, partial(SaddleFreeNewton, hessian=hessian), lambda _: None), free

        if choice.preconditioner is None:
            return Method(choice, LongSolves, lambda _: None), free

        if choice.preconditioner == "diagonal":
            diagonal = sampled_diagonal(linear, state.updates)
            units = self._units(diagonal, problem, linear, state) * free
            scaled = (diagonal * units * units).clamp(min=0)
            return Method(
                choice,
                partial(LongSolves, schedule=tuning.STEP.after_scaled if is_full_batch else None),
                lambda on: DiagonalPower(on.backend, scaled, scaled.clone()),
            ), units

        if choice.preconditioner == "kronecker":
            kfac = TorchKFAC(problem, linear, state.updates)
            units = kfac.rescale(self._units(kfac.diagonal, problem, linear, state) * free)
            return Method(choice, ShortSolves, lambda _: kfac), units

        is_exact = choice.preconditioner == "exact"
        factored = TorchGram(linear) if is_exact else Sketch(linear, state.updates)
        factored.rescale(units := self._units(factored.diagonal, problem, linear, state) * free)
        return Method(
            choice,
            partial(LevenbergMarquardt, factored=factored),
            lambda on: GivenInverse(on.backend, linear.size, factored),
        ), units

    def _units(
        self, diagonal: Tensor, problem: WholeProblem, linear: WholeLinearization, state: State
    ) -> Tensor:
        """They are zero for weights that move no output."""
        is_live = (linear.gradient != 0) | (diagonal > 0)
        problem.require_finite(diagonal, "curvature")
        if self._has_noise or linear.is_new or state.updates in _PROBED_STEPS:
            is_noise = linear.noise(state.updates)
            self._has_noise = bool(is_noise.any())
            is_live &= ~is_noise
        state.sensitivity = scaling.sensitivities(diagonal * is_live, state.sensitivity)
        return scaling.units_for(state.sensitivity, problem) * is_live
