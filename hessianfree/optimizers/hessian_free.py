"""The Hessian-free optimizer."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Array, Backend, Mirror, Precision
from hessianfree.objective import Objective
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import choice, step_control
from hessianfree.optimizers.base import DeviceOptimizer, LossNotFiniteError
from hessianfree.optimizers.cg import ConjugateGradient, Iterate, LinearSystem
from hessianfree.optimizers.plane import PlaneSearch
from hessianfree.optimizers.precision import AutoPrecision, available, parse_precision
from hessianfree.optimizers.preconditioners.base import Point
from hessianfree.support import validation
from hessianfree.support.overrides import built_in, is_overridden

_WARM_START = 0.95
_UNSET = object()
_TRUSTED_ROWS = 256
_RETRIES = 8
UNDAMPED = 0
TRACE = None


class UpdateReport(NamedTuple):
    """What one update did."""

    loss: float
    rate: float
    iterations: int
    backtracked: int
    precision: Precision


@built_in
class HessianFree(DeviceOptimizer):
    """Takes damped Gauss-Newton steps, found by conjugate gradient (Martens 2010).

    Parameters
    ----------
    CG_iter : int
        The most CG iterations per update.
    init_damping : float
        The multiple of the identity that is added to the curvature at first. It adapts.
    plotting : bool
        Whether to keep figures of each update in ``plots``.
    preconditioner : None
        None, which is plain CG.
    weight_decay : float
        Adds ``weight_decay / 2 * |W|²`` to the objective. Reported errors leave it out.
    CG_tol : float
        CG stops when its relative progress per iteration is below this; 0 turns the test off.
    precision : {"auto", "full", "tf32", "bf16"}
        The least precision that curvature products may use on a GPU. "auto" starts with the
        fastest and moves up as the fit needs it. float64 and the CPU are always "full".

    Attributes
    ----------
    damping : float
        The current damping, which carries over from one run to the next.
    last_update : UpdateReport or None
        The objective after the last update, its step length, CG iterations and precision.
    """

    guards_itself = True

    def __init__(
        self,
        CG_iter: int | None = None,
        init_damping: float = 1,
        plotting: bool = True,
        *,
        preconditioner: Any = _UNSET,
        curvature_batch: int | None = None,
        weight_decay: float = 0.0,
        CG_tol: float = 5e-6,
        precision: str = "auto",
    ) -> None:
        super().__init__(plotting)
        if preconditioner is _UNSET:
            preconditioner = "auto" if CG_iter is None else None
        choice.check_preconditioner(preconditioner)
        parse_precision(precision)
        self.CG_iter = validation.whole_number("CG_iter", 250 if CG_iter is None else CG_iter, 1)
        self.damping = validation.non_negative("init_damping", init_damping)
        self.preconditioner = preconditioner
        self.curvature_batch = curvature_batch
        self.weight_decay = validation.non_negative("weight_decay", weight_decay)
        self.CG_tol = validation.non_negative("CG_tol", CG_tol)
        self.precision = precision
        self.last_update: UpdateReport | None = None
        self._last_solution: Mirror | None = None
        self._auto_precision = AutoPrecision()
        self._cg: ConjugateGradient | None = None
        self._updates = 0
        self._key = None

    @property
    def calls_user_code(self) -> bool:
        """Whether a solve runs a user's code."""
        is_named = self.preconditioner is None or isinstance(self.preconditioner, str)
        return not is_named or is_overridden(self, "conjugate_gradient")

    @property
    def init_delta(self) -> np.ndarray | None:
        """CG's last solution, from which the next solve starts; None before the first."""
        return None if self._last_solution is None else self._last_solution.host()

    @init_delta.setter
    def init_delta(self, value: ArrayLike | None) -> None:
        self._last_solution = (
            None if value is None else Mirror(np.array(value) * 1.0, watched=False)
        )

    def conjugate_gradient(
        self, init_delta: ArrayLike, grad: ArrayLike, iters: int = 250, printing: bool = False
    ) -> list[tuple[int, np.ndarray]]:
        """Solve ``(G + (damping + weight_decay) I) delta = -grad`` on the net's cached batch.

        Parameters
        ----------
        init_delta : array_like
            Where to start.
        grad : array_like
        iters : int
            The most iterations.
        printing : bool
            Whether to print the quadratic model's value at each result.

        Returns
        -------
        list of (int, ndarray)
            Iterations, counted from 0, and the solution after each: iteration 5, then each
            1.3 times the last, and always the final one.
        """
        objective, free = self._problem()
        self.calc_G = self.net.calc_G  # for subclasses that go on from the result
        backend, size = objective.backend, objective.weights.shape[0]
        start, gradient = (
            backend.to_device(validation.flat_vector(name, vector, size, backend.dtype))
            for name, vector in [("init_delta", init_delta), ("grad", grad)]
        )
        precision = self._choose_precision(0, backend, by_hand=True)
        system = self._system(objective, gradient, free, precision)
        iters = validation.whole_number("iters", iters, 1)
        iterates = self._solver(objective).solve(system, start, iters, self.CG_tol)
        if printing:
            for iterate in iterates:
                print(f"CG iteration {iterate.iteration}: model {iterate.model_value:.6g}")
        return [(iterate.iteration, backend.download(iterate.vector)) for iterate in iterates]

    def prepare(self, sizes: Sizes, backend: Backend) -> Precision:
        if is_overridden(self, "conjugate_gradient"):
            sizes = sizes._replace(foreign=True)
        self.choice = choice.choose(self.preconditioner, self.CG_iter, self.curvature_batch, sizes, backend.dtype)
        self._sizes = sizes
        self._precision = self._choose_precision(sizes.product_flops, backend, sizes.foreign)
        exact = not self.choice.steps_in_plane or sizes.is_full_batch or sizes.foreign or self._auto_precision.needs_exact_loss
        return Precision.FULL if exact else self._precision

    def device_update(self, objective: Objective, free: Array | None) -> Array:
        backend = objective.backend
        solver = self._solver(objective)
        if self._key != (solver, self.choice.preconditioner):
            self._key = solver, self.choice.preconditioner
            self._pre = choice.build(self.choice, self.preconditioner, backend, solver.size)
            self._plane = PlaneSearch(solver)
        if self._last_solution is None or self._last_solution.size != solver.size:
            self._last_solution = Mirror(np.zeros(solver.size, backend.dtype), watched=False)
        point = Point(objective.part(self.choice.curvature_batch, self._updates), self._precision, free, self._updates)
        self._updates += 1
        if self.choice.steps_in_plane:
            return self._plane_update(objective, point)
        return self._martens(objective, point)

    def _plane_update(self, objective, point):
        backend, pre, plane = objective.backend, self._pre, self._plane
        pre.period = choice.inversion_period(self.choice)
        schedule = step_control.SCHEDULES[self.choice.preconditioner]
        self.damping = step_control.bounded(self.damping, backend.dtype)
        curvature = point.objective.curvature(point.precision)
        pre.fit(point, self.damping + self.weight_decay)
        last = self._last_solution.device(backend)
        rate = 1.0 if self._sizes.is_full_batch else min(1.0, math.sqrt(objective.count * self._sizes.steps / min(self._sizes.examples, _TRUSTED_ROWS)))
        for attempt in range(_RETRIES if pre.redamps_cheaply else 1):
            shift = self.damping + self.weight_decay
            if attempt:
                pre.damp(shift)
            system = LinearSystem(curvature, plane.gradient, shift, point.free, pre)
            proposal = plane.propose(objective, system, last, self.choice.iterations, self.weight_decay, rate)
            if not math.isfinite(proposal.before):
                raise LossNotFiniteError
            predicted = proposal.predicted(rate, self.weight_decay if UNDAMPED else shift)
            ratio = step_control.reduction_ratio(proposal.before, proposal.after, predicted, backend.dtype)
            along = proposal.curvature / proposal.squared_length + self.weight_decay if proposal.squared_length else 0
            self.damping = schedule.adapt(self.damping, ratio, along, backend.dtype)
            if ratio > 0:
                break
        after = proposal.after
        if TRACE is not None:
            TRACE.append((self.damping, ratio, along, proposal.before, after))
        if not after <= proposal.before:
            for _ in range(4 if ratio <= 0 and math.isfinite(proposal.slope) else 0):
                rate *= 0.4
                after = plane.loss_along(objective, proposal, rate)
                if after < proposal.before:
                    break
            if not after < proposal.before:
                rate, after = 0, proposal.before
        self._auto_precision.observe(after)
        pre.look_ahead(point, self.damping + self.weight_decay, ratio > 0)
        if rate:
            backend.combine(rate, plane.step, 0, plane.step, plane.step)
        else:
            backend.fill(plane.step, 0)
        self._last_solution.assign(backend, plane.step)
        self._record(UpdateReport(after, rate, self.choice.iterations, 0, point.precision))
        return plane.step

    def _martens(self, objective, point):
        backend, free, precision = objective.backend, point.free, point.precision
        before = objective.value() + self.weight_penalty(backend, objective.weights)
        if not math.isfinite(before):
            raise LossNotFiniteError
        self._auto_precision.observe(before)
        gradient = self._gradient(objective)
        system = self._system(point.objective, gradient, free, precision)._replace(preconditioner=self._pre)
        if self._pre:
            self._pre.fit(point, system.shift)
        iterates = self._solve(objective, system)

        trial = backend.vector(gradient.shape[0])

        def loss_after(iterate: Iterate, rate: float = 1) -> float:
            backend.combine(1, objective.weights, rate, iterate.vector, trial)
            return objective.value_at(trial) + self.weight_penalty(backend, trial)

        index, after = step_control.backtrack(len(iterates), lambda i: loss_after(iterates[i]))
        chosen, final = iterates[index], iterates[-1]
        ratio = step_control.reduction_ratio(before, after, chosen.model_value, backend.dtype)
        if self.precision == "auto" and self._auto_precision.wants_check(precision, ratio, False):
            exact = system._replace(curvature=point.objective.curvature(Precision.FULL))
            measured = self._solver(objective).model_value(exact, final.vector)
            self._auto_precision.review(precision, final.model_value, measured)
        self.damping = step_control.SCHEDULES[None].adapt(self.damping, ratio, 0, backend.dtype)

        slope = backend.inner(gradient, chosen.vector)
        rate, after = step_control.line_search(
            before, after, slope, lambda rate: loss_after(chosen, rate)
        )
        backtracked = len({iterate.iteration for iterate in iterates[index:]}) - 1
        self._record(UpdateReport(after, rate, final.iteration + 1, backtracked, precision))
        update = backend.vector(gradient.shape[0])
        if rate:
            backend.combine(rate, chosen.vector, 0, update, update)
        return update

    def describe_update(self) -> str:
        report = self.last_update
        solve = f", {report.iterations} CG iterations ({report.precision})" if report else ""
        return f"damping {self.damping:.3g}{solve}"

    def weight_penalty(self, backend: Backend, weights: Array) -> float:
        if not self.weight_decay:
            return 0.0
        squared_norm = backend.inner(weights, weights)
        return self.weight_decay / 2 * squared_norm if math.isfinite(squared_norm) else math.inf

    def _gradient(self, objective: Objective) -> Array:
        backend = objective.backend
        gradient = backend.vector(objective.weights.shape[0])
        backend.combine(1, objective.gradient(), self.weight_decay, objective.weights, gradient)
        if not math.isfinite(backend.inner(gradient, gradient)):
            raise OverflowError("the gradient is not finite, although the loss is")
        return gradient

    def _choose_precision(self, flops, backend, by_hand: bool) -> Precision:
        if named := parse_precision(self.precision):
            return available(named, backend)
        return Precision.FULL if by_hand else self._auto_precision.choose(flops, backend)

    def _system(
        self, objective: Objective, gradient: Array, free: Array | None, precision: Precision
    ) -> LinearSystem:
        shift = validation.non_negative("damping", self.damping) + self.weight_decay
        return LinearSystem(objective.curvature(precision), gradient, shift, free)

    def _solver(self, objective: Objective) -> ConjugateGradient:
        if self._cg is None or self._cg.backend is not objective.backend:
            self._cg = ConjugateGradient(objective.backend, objective.weights.shape[0])
        return self._cg

    def _solve(self, objective: Objective, system: LinearSystem) -> list[Iterate]:
        """Solve from a shrunken copy of the last solution, and keep the new one."""
        backend, solver = objective.backend, self._solver(objective)
        if self._last_solution is None or self._last_solution.size != solver.size:
            self._last_solution = Mirror(np.zeros(solver.size, backend.dtype), watched=False)
        start = backend.vector(solver.size)
        backend.combine(_WARM_START, self._last_solution.device(backend), 0, start, start)
        iters = validation.whole_number("CG_iter", self.CG_iter, 1)
        if is_overridden(self, "conjugate_gradient"):
            iterates = self._solve_with_override(solver, system, start, iters)
        else:
            iterates = solver.solve(system, start, iters, self.CG_tol)
        self._last_solution.assign(backend, iterates[-1].vector)
        return iterates

    def _solve_with_override(
        self, solver: ConjugateGradient, system: LinearSystem, start: Array, iters: int
    ) -> list[Iterate]:
        backend = solver.backend
        results = self.conjugate_gradient(
            backend.download(start), backend.download(system.gradient), iters=iters, printing=False
        )
        iterates = []
        for iteration, delta in results:
            values = validation.flat_vector("a solution of CG", delta, solver.size, backend.dtype)
            vector = backend.to_device(values.copy())
            if system.free is not None:
                backend.multiply(vector, system.free, vector)
            iterates.append(Iterate(iteration, vector, solver.model_value(system, vector)))
        return iterates

    def _record(self, report: UpdateReport) -> None:
        self.last_update = report
        if self.plotting:
            self.plots["training error (log)"].append(report.loss)
            self.plots["learning rate"].append(report.rate)
            self.plots["damping (log)"].append(self.damping)
            self.plots["CG iterations"].append(report.iterations - 1)  # counted from 0
            self.plots["backtracked steps"].append(report.backtracked)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cg": None}
