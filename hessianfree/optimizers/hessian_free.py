"""The Hessian-free optimizer."""

import dataclasses
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Array, Backend, Mirror, Precision
from hessianfree.objective import Objective
from hessianfree.objective.memory.costs import Demand
from hessianfree.objective.sizes import Sizes
from hessianfree.objective.standardized import Standardized
from hessianfree.objective.transform import Transform
from hessianfree.optimizers import choice, demand
from hessianfree.optimizers.base import DeviceOptimizer
from hessianfree.optimizers.cg import ConjugateGradient, Iterate, LinearSystem
from hessianfree.optimizers.kinks import Kinks
from hessianfree.optimizers.pickling import PlainPickles
from hessianfree.optimizers.precision import AutoPrecision, available, parse_precision
from hessianfree.optimizers.preconditioners import Point
from hessianfree.optimizers.recipes import Outcome, Recipe, Task, UpdateReport
from hessianfree.optimizers.recipes.base import weight_penalty
from hessianfree.optimizers.safeguards import Safeguards
from hessianfree.support import validation
from hessianfree.support.overrides import built_in, is_overridden


@built_in
class HessianFree(DeviceOptimizer, PlainPickles):
    """Takes damped Gauss-Newton steps, found by preconditioned conjugate gradient (CG).

    Parameters
    ----------
    CG_iter : int
        The most CG iterations per update. A good preconditioner takes far fewer.
    init_damping : float
        The multiple of the identity that is added to the curvature at first. It adapts.
    plotting : bool
        Whether to keep figures of the updates in ``plots``.
    preconditioner : {"auto", "kronecker", "exact", "diagonal", None} or operator
        "auto" chooses from the sizes of the problem. None is plain CG (Martens
        2010). An operator is a function, a ``LinearOperator`` or a matrix that approximates the
        inverse of the damped Gauss-Newton matrix.
    curvature_batch : int, optional
        How many of a batch's examples the curvature is measured on; the gradient and the loss use
        all. By default that is chosen with the preconditioner.
    weight_decay : float
        Adds ``weight_decay / 2 * |W|²`` to the objective. Reported errors leave it out.
    CG_tol : float
        A long solve stops when its relative progress per iteration is below this; 0 turns the test
        off.
    precision : {"auto", "full", "tf32", "bf16"}
        The least precision that products may use on a GPU. "auto" starts with the fastest and
        moves up as the fit needs it. float64 and the CPU are always "full".

    Attributes
    ----------
    damping : float
        The current damping, which carries over from one run to the next.
    last_choice : Choice or None
        The preconditioner, CG iterations and curvature batch of the last update.
    last_update : UpdateReport or None
        Of the last update whose loss was measured: the objective after it, its step length, CG
        iterations and precision.
    """

    _guards_itself = True

    def __init__(
        self,
        CG_iter: int | None = 250,
        init_damping: float = 1,
        plotting: bool = True,
        *,
        preconditioner: Any = "auto",
        curvature_batch: int | None = None,
        weight_decay: float = 0.0,
        CG_tol: float = 5e-6,
        precision: str = "auto",
    ) -> None:
        super().__init__(plotting)
        parse_precision(precision)
        self.CG_iter = validation.whole_number("CG_iter", 250 if CG_iter is None else CG_iter, 1)
        self.damping = validation.non_negative("init_damping", init_damping)
        self.preconditioner = preconditioner
        self.curvature_batch = curvature_batch
        self.weight_decay = validation.non_negative("weight_decay", weight_decay)
        self.CG_tol = validation.non_negative("CG_tol", CG_tol)
        self.precision = precision
        wishes = choice.Wishes.of(self.preconditioner, self.CG_iter, curvature_batch)
        if self._solves_itself and (wishes.name not in (None, "auto") or curvature_batch):
            raise ValueError(
                f"{type(self).__name__} replaces conjugate_gradient, so it can have neither a "
                "preconditioner nor a curvature_batch"
            )
        self.last_choice: choice.Choice | None = None
        self.last_update: UpdateReport | None = None
        self._last_solution: Mirror | None = None
        self._auto_precision = AutoPrecision()
        self._precision = Precision.FULL
        self._sizes: Sizes | None = None
        self._is_plain = False
        self._updates = 0
        self._safeguards, self._kinks = Safeguards(), Kinks()
        self._last_net: Any = None
        self._cg: ConjugateGradient | None = None
        self._transform: Transform | None = None
        self._recipe: Recipe | None = None
        # Its preconditioner's name. `last_choice` is ahead of it once an update has been announced.
        self._recipe_name: str | None = None
        self._learnt: dict[str, Any] | None = None  # by a recipe that a copy has left behind

    @property
    def init_delta(self) -> np.ndarray | None:
        """CG's last solution, or the last step, which the next update goes on from."""
        return None if self._last_solution is None else self._last_solution.host()

    @init_delta.setter
    def init_delta(self, value: ArrayLike | None) -> None:
        self._last_solution = (
            None if value is None else Mirror(np.array(value) * 1.0, watched=False)
        )

    @property
    def _solves_itself(self) -> bool:
        return is_overridden(self, "conjugate_gradient")

    @property
    def _calls_user_code(self) -> bool:
        return self._wishes().name == "user" or self._solves_itself

    def conjugate_gradient(
        self, init_delta: ArrayLike, grad: ArrayLike, iters: int = 250, printing: bool = False
    ) -> list[tuple[int, np.ndarray]]:
        """Solve ``(G + (damping + weight_decay) I) delta = -grad`` on the net's cached batch.

        This is plain CG on the whole batch, whatever the preconditioner.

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
        with self._problem() as (objective, free):
            self.calc_G = self.net.calc_G  # for subclasses that go on from the result
            backend, size = objective.backend, objective.weights.shape[0]
            start, gradient = (
                backend.to_device(validation.flat_vector(name, vector, size, backend.dtype))
                for name, vector in [("init_delta", init_delta), ("grad", grad)]
            )
            precision = available(parse_precision(self.precision) or Precision.FULL, backend)
            shift = validation.non_negative("damping", self.damping) + self.weight_decay
            system = LinearSystem(objective.curvature(precision), gradient, shift, free)
            iters = validation.whole_number("iters", iters, 1)
            iterates = self._solver(objective).solve(system, start, iters, self.CG_tol)
            if printing:
                for iterate in iterates:
                    print(f"CG iteration {iterate.iteration}: model {iterate.model_value:.6g}")
            return [(iterate.iteration, backend.download(iterate.vector)) for iterate in iterates]

    def _prepare_update(self, sizes: Sizes, backend: Backend) -> Precision:
        sizes, self.last_choice, self._precision = self._choose_methods(sizes, backend)
        if self.last_choice.preconditioner == "exact":  # memory and precision are planned for that
            was_exact = (self._learnt["for"][0] if self._learnt else self._recipe_name) == "exact"
            updates = math.inf if was_exact else self._updates
            self.last_choice = choice.choose(self._wishes(), sizes, backend.dtype, updates)
        self._sizes, self._is_plain = sizes, self._wishes().name is None
        # The sampling noise of a minibatch dwarfs rounding, until the fit is precise.
        is_noisy = not sizes.is_full_batch and not self._auto_precision.needs_exact_loss
        may_round = is_noisy and self.last_choice.has_short_solves and not sizes.foreign
        return self._precision if may_round else Precision.FULL

    def device_update(self, objective: Objective, free: Array | None) -> Array:
        assert self.last_choice is not None and self._sizes is not None
        backend, solver = objective.backend, self._solver(objective)
        self._recipe = choice.recipe_for(
            self.last_choice, self.preconditioner, solver, self._recipe
        )
        self._recipe_name = self.last_choice.preconditioner
        learnt, self._learnt = self._learnt, None
        if learnt and learnt["for"] == [self._recipe_name, solver.size]:
            self._recipe.recall(learnt)
        if self._last_solution is None or self._last_solution.size != solver.size:
            self._last_solution = Mirror(np.zeros(solver.size, backend.dtype), watched=False)
        decay, ridge, transform = self.weight_decay, None, self._transform_for(backend)
        loss_scale = transform.coordinates.loss_scale if transform else 1
        if transform is not None:
            standard = Standardized(
                objective, transform, decay / loss_scale / transform.loss_factor
            )
            objective, decay, ridge = standard, 0.0, standard.ridge
        curved = objective.part(self.last_choice.curvature_batch, self._updates)
        period, worth = self.last_choice.inversion_period, self._sizes.worth
        task = Task(
            objective,
            Point(
                curved,
                self._precision,
                free,
                self._updates,
                ridge=ridge,
                period=period,
                worth=worth,
            ),
            self._sizes,
            self._last_solution.for_writing(backend),
            validation.non_negative("damping", self.damping),
            decay,
            self.last_choice.iterations,
            self.CG_iter,
            self.CG_tol,
            self._solve_with_override if self._solves_itself else None,
        )
        if self._last_net is not None and self._last_net is not self.net and not self._is_plain:
            self._safeguards = Safeguards()  # the damping that it brings was right for another net
        self._last_net = self.net
        ordinary = partial(self._safeguards.update, self._recipe, task, self._is_plain)
        outcome = self._kinks.update(self._recipe, task, ordinary)
        self._updates += 1
        self.damping = outcome.damping
        if outcome.report is not None:
            self._review_precision(task, outcome)
            self._record(outcome.report._replace(loss=outcome.report.loss * loss_scale))
        return transform.apply(outcome.update, transform.update) if transform else outcome.update

    def describe_update(self) -> str:
        words = f"damping {self.damping:.3g}"
        if report := self.last_update:
            name = self.last_choice and self.last_choice.preconditioner
            plural = "s" * (report.iterations != 1)
            how = f"{name}, {report.precision}" if name else report.precision
            words += f", {report.iterations} CG iteration{plural} ({how})"
        return words

    def weight_penalty(self, backend: Backend, weights: Array) -> float:
        return weight_penalty(backend, weights, self.weight_decay)

    def _wishes(self) -> choice.Wishes:
        """The settings as they are now, checked."""
        if self._solves_itself:  # attributes of these names are then its own
            return choice.Wishes.of(None, self.CG_iter, None)
        return choice.Wishes.of(self.preconditioner, self.CG_iter, self.curvature_batch)

    def _choose_methods(
        self, sizes: Sizes, backend: Backend
    ) -> tuple[Sizes, choice.Choice, Precision]:
        """The problem as it sees it, how it solves that in the end, and the products' precision."""
        if self._solves_itself:
            sizes = sizes._replace(foreign=True)
        if sizes.coordinates and self.weight_decay:  # as `Standardized` will be
            sizes = sizes._replace(is_split=True)
        chosen = choice.choose(self._wishes(), sizes, backend.dtype)
        if chosen.preconditioner == "exact":
            return sizes, chosen, Precision.FULL
        if named := parse_precision(self.precision):
            return sizes, chosen, available(named, backend)
        return sizes, chosen, self._auto_precision.choose(sizes, backend)

    def _memory_demand(self, sizes: Sizes, backend: Backend) -> Demand:
        try:
            sizes, chosen, precision = self._choose_methods(sizes, backend)
        except ValueError:  # which the update will raise, if it comes to these sizes
            return demand.OF_SOLVER
        return demand.of_choice(chosen, sizes, precision, backend, self._solves_itself)

    def _transform_for(self, backend: Backend) -> Transform | None:
        assert self._sizes is not None
        wanted, last = self._sizes.coordinates, self._transform
        if last is None or (last.backend, last.coordinates) != (backend, wanted):
            self._transform = last = None  # first, so that its memory is free
            self._transform = Transform(backend, wanted) if wanted else None
        return self._transform

    def _solver(self, objective: Objective) -> ConjugateGradient:
        if self._cg is None or self._cg.backend is not objective.backend:
            self._cg = ConjugateGradient(objective.backend, objective.weights.shape[0])
        return self._cg

    def _solve_with_override(self, system: LinearSystem, start: Array) -> list[Iterate]:
        assert self._cg is not None
        solver, backend = self._cg, self._cg.backend
        arguments = backend.download(start), backend.download(system.gradient)
        iterates = []
        for iteration, delta in self.conjugate_gradient(
            *arguments, iters=self.CG_iter, printing=False
        ):
            values = validation.flat_vector("a solution of CG", delta, solver.size, backend.dtype)
            vector = backend.to_device(values.copy())
            if system.free is not None:
                backend.multiply(vector, system.free, vector)
            iterates.append(Iterate(iteration, vector, solver.model_value(system, vector)))
        return iterates

    def _review_precision(self, task: Task, outcome: Outcome) -> None:
        assert outcome.report is not None and outcome.ratio is not None
        auto, used = self._auto_precision, task.point.precision
        auto.observe(outcome.report.loss)
        if self.precision != "auto" or outcome.claim is None:
            return
        if auto.wants_check(used, outcome.ratio, is_short=task.iterations == 1):
            system, vector, believed = outcome.claim
            exact = system._replace(curvature=task.point.objective.curvature(Precision.FULL))
            auto.review(used, believed, self._solver(task.objective).model_value(exact, vector))

    def _record(self, report: UpdateReport) -> None:
        self.last_update = report
        if self.plotting:
            self.plots["training error (log)"].append(report.loss)
            self.plots["learning rate"].append(report.rate)
            self.plots["damping (log)"].append(self.damping)
            self.plots["CG iterations"].append(report.iterations - 1)  # counted from 0
            self.plots["backtracked steps"].append(report.backtracked)

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments as they stand now, but for the damping, which is state."""
        names = ["CG_iter", "preconditioner", "curvature_batch", "weight_decay", "CG_tol"]
        names += ["precision", "plotting"]
        return {name: getattr(self, name) for name in names}

    def _learnt_so_far(self) -> dict[str, Any]:
        return {
            "damping": self.damping,
            "updates": self._updates,
            "safeguards": dataclasses.asdict(self._safeguards),
            "kinks": self._kinks.state(),
            "last_solution": self._last_solution and self._last_solution.copy(),
            "precision": self._auto_precision.state(),
            "recipe": self._learnt_by_recipe(),
        }

    def _go_on_from(self, learnt: dict[str, Any]) -> None:
        self.damping = validation.non_negative("damping", learnt["damping"])
        self._updates, self._last_net = learnt["updates"], None
        self._safeguards = Safeguards(**learnt["safeguards"])
        self._kinks = Kinks(**learnt["kinks"])
        self.init_delta = learnt["last_solution"]
        self._auto_precision.restore(learnt["precision"])
        self._recipe, self._learnt = None, learnt["recipe"]

    def _learnt_by_recipe(self) -> dict[str, Any] | None:
        if self._recipe is None:
            return self._learnt
        with self._recipe.backend.turn():
            return self._recipe.learnt() | {"for": [self._recipe_name, self._recipe.solver.size]}

    def _move_to_host(self) -> None:
        self._learnt, kinks = self._learnt_by_recipe(), Kinks(**self._kinks.state())
        self._let_go()
        self._kinks = kinks
        self.init_delta = self.init_delta

    def _let_go(self) -> None:
        self._cg = self._recipe = self._transform = None
        self._kinks = Kinks()

    def _private_names(self) -> set[str]:
        private = {name for name in vars(HessianFree()) if name.startswith("_")}
        return private | {"last_choice", "last_update"}

    def _to_store(self) -> dict[str, Any]:
        chosen, report = self.last_choice, self.last_update
        return {
            "learnt": self._learnt_so_far(),
            "last_net": self._last_net,
            "last_choice": chosen and chosen._asdict(),
            "last_update": report and report._asdict() | {"precision": str(report.precision)},
        }

    def _open_stored(self, stored: dict[str, Any]) -> None:
        vars(self).update(vars(HessianFree()) | vars(self))
        self._go_on_from(stored["learnt"] | {"damping": self.damping})
        self._last_net = stored["last_net"]
        if chosen := stored["last_choice"]:
            self.last_choice = choice.Choice(**chosen)
        if report := stored["last_update"]:
            precision = Precision(report["precision"])
            self.last_update = UpdateReport(**report | {"precision": precision})
