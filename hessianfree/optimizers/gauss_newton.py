"""The Gauss-Newton stepper: a strategy, a preconditioner and damping."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, Protocol

import numpy as np

from hessianfree.backend import Array, Backend, Precision, VectorBackend
from hessianfree.curvature.spectrum import LANCZOS_VECTORS
from hessianfree.objective import AnyObjective
from hessianfree.objective.memory.costs import MemoryRequirement
from hessianfree.objective.sizes import Capabilities, Sizes
from hessianfree.optimizers import memory
from hessianfree.optimizers.carried import Carried
from hessianfree.optimizers.cg import ConjugateGradient
from hessianfree.optimizers.choice import Choice, Method
from hessianfree.optimizers.coordinates import Decay, Frame, GivenCoordinates, StandardCoordinates
from hessianfree.optimizers.decay import AutomaticDecay, DecayState
from hessianfree.optimizers.kinks import Kinks
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.precision import AutoPrecision, available, parse_precision
from hessianfree.optimizers.preconditioners import Point
from hessianfree.optimizers.safeguards import Safeguards
from hessianfree.optimizers.stepper import StepPlan, Summary, Traits
from hessianfree.optimizers.strategies import Outcome, Routine, Strategy, Task, UpdateReport
from hessianfree.support import validation


class Readout(Protocol):
    """The attributes of an optimizer that its stepper keeps up to date."""

    damping: float
    last_choice: Choice | None
    last_update: UpdateReport | None


@dataclass
class GaussNewtonState:
    """What an update leaves for the next, beside the damping and the strategy's own."""

    updates: int = 0
    last_solution: Carried | None = None
    safeguards: Safeguards = field(default_factory=Safeguards)
    kinks: Kinks = field(default_factory=Kinks)
    precision: AutoPrecision = field(default_factory=AutoPrecision)
    decay: DecayState = field(default_factory=DecayState)
    #: `Options.model` in the last update.
    model: Callable[[], object] | None = None


@dataclass(frozen=True, kw_only=True)
class SolvePlan(StepPlan, Generic[AnyObjective]):
    """The problem as the stepper sees it, and how it will solve that."""

    options: Options
    sizes: Sizes
    method: Method[AnyObjective]


class GaussNewtonStepper(Generic[AnyObjective]):
    """A `Stepper` for any kind of objective that `choose` has preconditioners for.

    Parameters
    ----------
    readout : Readout
    options : callable
        Gives the `Options` as they are now.
    choose : callable
        Gives the `Method` for options, sizes and a dtype, after so many updates.
    coordinates : GivenCoordinates
    state : GaussNewtonState
    """

    def __init__(
        self,
        readout: Readout,
        options: Callable[[], Options],
        choose: Callable[[Options, Sizes, np.dtype, float], Method[AnyObjective]],
        coordinates: GivenCoordinates[AnyObjective],
        state: GaussNewtonState,
    ) -> None:
        self.state = state
        self._readout, self._options = readout, options
        self._choose, self._coordinates = choose, coordinates
        self._solver: ConjugateGradient | None = None
        self._strategy: Strategy | None = None
        self._method: Method[AnyObjective] | None = None  # that the strategy was built for
        self._stored: dict[str, Any] | None = None  # a strategy's state, until one is built again
        self._last_plan: tuple[object, SolvePlan[AnyObjective]] | None = None

    def plan(self, sizes: Sizes, backend: VectorBackend) -> SolvePlan[AnyObjective]:
        options, last = self._options(), self._last_plan
        # Whitened steps are so quick that planning would show, and depend on nothing else.
        occasion = options, sizes, backend, self.state.precision.least
        if not (last and last[1].method.choice.is_whitened and last[0] == occasion):
            self._last_plan = last = occasion, self._plan(options, sizes, backend)
        return last[1]

    def step(
        self, plan: SolvePlan[AnyObjective], objective: AnyObjective, free: Array | None
    ) -> Array:
        options, state, choice = plan.options, self.state, plan.method.choice
        validation.non_negative("damping", self._readout.damping)
        has_moved = self._solver is not None and self._solver.backend is not objective.backend
        if has_moved and choice.is_whitened and state.model is options.model:
            self.release()  # what took many updates to learn goes along to the other device
        strategy = self._strategy_for(plan.method, objective)
        backend, size = strategy.backend, strategy.solver.size
        if state.last_solution is None or state.last_solution.size != size:
            state.last_solution = Carried(backend.vector(size), backend)
        is_plain = options.preconditioner is None
        if state.model is not None and state.model is not options.model:
            state.decay = DecayState()  # like the damping, it was right for another model
            state.safeguards = state.safeguards if is_plain else Safeguards()
        state.model = options.model

        frame, task = self._task(plan, objective, free)
        if not strategy.needs_safeguards:
            outcome = strategy.update(task)
        elif along_kink := state.kinks.update(strategy, task):
            outcome = along_kink
        else:
            outcome = state.safeguards.update(strategy, task, is_plain)
            state.kinks.watch(task, outcome)

        state.updates += 1
        self._readout.damping, self._readout.last_choice = outcome.damping, choice
        if report := outcome.report:
            self._review_precision(strategy.solver, task, outcome)
            self._readout.last_update = report = report._replace(
                loss=report.loss * frame.loss_scale
            )
            options.on_report(report)
        return frame.to_update(outcome.update)

    def routine(
        self, plan: SolvePlan[AnyObjective], objective: AnyObjective, free: Array | None
    ) -> Routine | None:
        if self._strategy is None or self._strategy.needs_safeguards:
            return None
        frame, task = self._task(plan, objective, free)
        if (own := self._strategy.routine(task)) is None:
            return None

        def advance() -> tuple[tuple[np.ndarray, ...], Any]:
            self.state.updates += 1
            return own.advance()

        def step(variant: Any) -> None:
            frame.follow()
            own.step(variant)
            frame.to_update(own.update)

        key = own.key, frame.transform, bool(frame.weight_decay), plan.options.weight_decay
        update = frame.transform.update if frame.transform else own.update
        return own._replace(key=key, advance=advance, step=step, update=update)

    def memory(self, sizes: Sizes, backend: Backend) -> MemoryRequirement:
        try:
            options = self._options()
            sizes, method, precision = self._final_plan(options, sizes, backend)
        except ValueError:  # which the update will raise, if it comes to these sizes
            return memory.OF_SOLVER
        found = memory.required(method.choice, sizes, precision, backend, bool(options.solve))
        return found._replace(vectors=found.vectors + LANCZOS_VECTORS * options.has_automatic_decay)

    def final_choice(self, sizes: Sizes, backend: Backend) -> Choice:
        return self._final_plan(self._options(), sizes, backend)[1].choice

    def state_dict(self) -> dict[str, Any]:
        state = self.state
        return {
            "damping": self._readout.damping,
            "updates": state.updates,
            "safeguards": asdict(state.safeguards),
            "kinks": state.kinks.state_dict(),
            "last_solution": state.last_solution and state.last_solution.copy(),
            "precision": state.precision.state(),
            "decay": asdict(state.decay),
            "recipe": self._strategy_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readout.damping = validation.non_negative("damping", state["damping"])
        solution = state["last_solution"]
        self.state = GaussNewtonState(
            state["updates"],
            None if solution is None else Carried(np.array(solution)),
            Safeguards(**state["safeguards"]),
            Kinks.from_state_dict(state["kinks"]),
            decay=DecayState(**state.get("decay", {})),  # older optimizers had only a number
        )
        self.state.precision.restore(state["precision"])
        self._strategy, self._stored = None, state["recipe"]

    def release(self, keep_state: bool = True) -> None:
        state = self.state
        if keep_state:
            self._stored = self._strategy_state()
            state.last_solution = state.last_solution and Carried(state.last_solution.copy())
        state.kinks = Kinks.from_state_dict(state.kinks.state_dict() if keep_state else {})
        self._solver = self._strategy = self._last_plan = None
        self._coordinates.release()

    def traits(self) -> Traits:
        options = self._options()
        calls_user_code = options.preconditioner == "user" or options.solve is not None
        return Traits(
            guards_itself=True,
            calls_user_code=calls_user_code,
            replaced_method="conjugate_gradient" if options.solve else None,
            takes_coordinates=not calls_user_code,  # which works on the weights themselves
            is_damped=True,
            is_preconditioned=options.preconditioner is not None,
            weight_decay=options.weight_decay,
        )

    def summary(self) -> Summary:
        words, choice = f"damping {self._readout.damping:.3g}", self._readout.last_choice
        if (report := self._readout.last_update) and choice and choice.is_whitened:
            words = f"step size {report.rate:.3g} (whitening, {report.precision})"
        elif report:
            name = choice and choice.preconditioner
            plural = "s" * (report.iterations != 1)
            how = f"{name}, {report.precision}" if name else report.precision
            words += f", {report.iterations} CG iteration{plural} ({how})"
        return Summary(words, choice)

    def calm(self) -> None:
        if self._strategy is not None:
            self._strategy.calm()

    def automatic_decay(self) -> AutomaticDecay | None:
        coordinates = self._coordinates
        if self._options().has_automatic_decay and isinstance(coordinates, StandardCoordinates):
            return AutomaticDecay(self.state.decay, coordinates)
        return None

    def solver_for(self, objective: AnyObjective) -> ConjugateGradient:
        """Its CG, which serves solves by hand too."""
        if self._solver is None or self._solver.backend is not objective.backend:
            self._solver = ConjugateGradient(objective.backend, objective.weights.shape[0])
        return self._solver

    def _task(
        self, plan: SolvePlan[AnyObjective], objective: AnyObjective, free: Array | None
    ) -> tuple[Frame[AnyObjective], Task]:
        options, state, choice = plan.options, self.state, plan.method.choice
        is_automatic = options.has_automatic_decay and plan.sizes.is_standard
        decay = Decay(options.weight_decay, state.decay.strength if is_automatic else 0.0)
        frame = self._coordinates.frame(
            objective, plan.sizes, decay, choice.curvature_batch, state.updates
        )
        point = Point(
            frame.sample,
            plan.product_precision,
            free,
            state.updates,
            ridge=frame.ridge,
            period=choice.inversion_period,
            worth=plan.sizes.worth,
        )
        assert state.last_solution is not None
        return frame, Task(
            objective=frame.objective,
            point=point,
            sizes=plan.sizes,
            last_solution=state.last_solution.on(objective.backend),
            damping=float(self._readout.damping),
            weight_decay=frame.weight_decay,
            iterations=choice.iterations,
            options=options,
            shrinkage=state.decay.shrinkage if decay.standard else 0.0,
        )

    def _plan(
        self, options: Options, sizes: Sizes, backend: VectorBackend
    ) -> SolvePlan[AnyObjective]:
        sizes, method, precision = self._final_plan(options, sizes, backend)
        if method.choice.preconditioner == "exact" and self._preconditioner_name() != "exact":
            method = self._choose(options, sizes, backend.dtype, self.state.updates)
        # The sampling noise of a minibatch dwarfs rounding, until a trial must tell a precise
        # fit from the next.
        is_noisy = not sizes.is_full_batch and not self.state.precision.needs_exact_loss
        is_brief = method.choice.is_whitened or (is_noisy and method.choice.has_short_solves)
        may_round = is_brief and sizes.can.round
        return SolvePlan(
            gradient_precision=precision if may_round else Precision.FULL,
            product_precision=precision,
            starts_with_gradient=method.choice.is_whitened,
            options=options,
            sizes=sizes,
            method=method,
        )

    def _final_plan(
        self, options: Options, sizes: Sizes, backend: VectorBackend
    ) -> tuple[Sizes, Method[AnyObjective], Precision]:
        """The sizes, the method and the products' precision once any lead-in is over."""
        if options.solve:
            sizes = sizes._replace(can=Capabilities.none())
        if sizes.coordinates and options.weight_decay:  # as `Standardized` will be
            sizes = sizes._replace(is_split=True)
        method = self._choose(options, sizes, backend.dtype, math.inf)
        if method.choice.preconditioner == "exact":
            return sizes, method, Precision.FULL
        if named := parse_precision(options.precision):
            return sizes, method, available(named, backend)
        return sizes, method, self.state.precision.choose(sizes, backend)

    def _strategy_for(self, method: Method[AnyObjective], objective: AnyObjective) -> Strategy:
        """The last one, with all that it knows, if that carries out the method."""
        solver = self.solver_for(objective)
        is_alike = self._method is not None and self._method.key == method.key
        if self._strategy is None or self._strategy.solver is not solver or not is_alike:
            self._strategy = method.strategy(solver, method.preconditioner(objective))
            self._method, stored, self._stored = method, self._stored, None
            if stored and stored["for"] == [method.choice.preconditioner, solver.size]:
                self._strategy.load_state_dict(stored)
        return self._strategy

    def _preconditioner_name(self) -> str | None:
        if self._stored:
            return self._stored["for"][0]
        return self._method.choice.preconditioner if self._method else None

    def _strategy_state(self) -> dict[str, Any] | None:
        if (strategy := self._strategy) is None:
            return self._stored
        with strategy.backend.lock():
            purpose = [self._preconditioner_name(), strategy.solver.size]
            return strategy.state_dict() | {"for": purpose}

    def _review_precision(self, solver: ConjugateGradient, task: Task, outcome: Outcome) -> None:
        assert outcome.report is not None
        auto, used = self.state.precision, task.point.precision
        auto.observe(outcome.report.loss)
        if task.options.precision != "auto" or outcome.claim is None or outcome.ratio is None:
            return
        if auto.wants_check(used, outcome.ratio, is_short=task.iterations == 1):
            system, vector, believed = outcome.claim
            exact = system._replace(curvature=task.point.objective.curvature(Precision.FULL))
            auto.review(used, believed, solver.model_value(exact, vector))
