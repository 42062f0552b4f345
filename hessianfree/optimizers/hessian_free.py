"""The Hessian-free optimizer."""

import weakref
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.backend import Precision
from hessianfree.objective import Objective
from hessianfree.optimizers.base import BuiltInOptimizer
from hessianfree.optimizers.carried import Carried
from hessianfree.optimizers.cg import LinearSystem
from hessianfree.optimizers.choice import Choice, method_for
from hessianfree.optimizers.coordinates import StandardCoordinates
from hessianfree.optimizers.gauss_newton import GaussNewtonState, GaussNewtonStepper
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.pickling import PlainPickles
from hessianfree.optimizers.precision import available, parse_precision
from hessianfree.optimizers.preconditioners.supplied import as_function
from hessianfree.optimizers.strategies import UpdateReport
from hessianfree.support import validation
from hessianfree.support.overrides import built_in, is_overridden

_NAMES = "auto", "diagonal", "kronecker", "exact"


@built_in
class HessianFree(BuiltInOptimizer, PlainPickles):
    """Takes damped Gauss-Newton steps, found by preconditioned conjugate gradient (CG).

    On many small batches, it instead steps along a running mean of whitened gradients.

    Parameters
    ----------
    CG_iter : int
        The most CG iterations per update. A good preconditioner takes far fewer.
    init_damping : float
        The multiple of the identity that is added to the curvature at first. It adapts.
    plotting : bool
        Whether to keep figures of the updates in ``plots``.
    preconditioner : {"auto", "kronecker", "exact", "diagonal", None} or operator
        "auto" chooses from the sizes of the problem, and alone may take whitened steps.
        "kronecker" is K-FAC, and None is plain CG (Martens 2010). An operator is a function, a
        ``LinearOperator`` or a matrix that approximates the damped Gauss-Newton matrix's inverse.
    curvature_batch : int, optional
        How many of a batch's examples the curvature is measured on; the gradient and the loss use
        all. By default that is chosen with the preconditioner.
    weight_decay : "auto" or float
        A number adds ``weight_decay / 2 * |W|²`` to the objective. With "auto", ``run_epochs``
        chooses a decay that suits the noise in the data, whatever its units. Reported errors leave
        either out.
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
        Of the last update whose loss was measured: the objective after it (or before a whitened
        step), its step length, CG iterations and precision.

    Notes
    -----
    "auto" takes None for a plant with ``open_loop``, and for a subclass that replaces the net's
    derivatives or CG. It takes neither "exact" with dropout or convolutions, nor whitened steps
    with recurrence, images as targets or a `curvature_batch`. Where "exact" is dear it starts with
    "kronecker", which gains as much far from a minimum.
    """

    _SETTINGS = (
        "CG_iter",
        "preconditioner",
        "curvature_batch",
        "weight_decay",
        "CG_tol",
        "precision",
        "plotting",
    )
    _USUAL = "net", "plots", "damping", "last_choice", "last_update", "_stepper"

    def __init__(
        self,
        CG_iter: int | None = 250,
        init_damping: float = 1,
        plotting: bool = True,
        *,
        preconditioner: Any = "auto",
        curvature_batch: int | None = None,
        weight_decay: float | str = "auto",
        CG_tol: float = 5e-6,
        precision: str = "auto",
    ) -> None:
        super().__init__(plotting)
        parse_precision(precision)
        self.CG_iter = validation.whole_number("CG_iter", 250 if CG_iter is None else CG_iter, 1)
        self.damping = validation.non_negative("init_damping", init_damping)
        self.preconditioner = preconditioner
        self.curvature_batch = curvature_batch
        self.weight_decay = _checked_decay(weight_decay)
        self.CG_tol = validation.non_negative("CG_tol", CG_tol)
        self.precision = precision
        is_named = self._checked_preconditioner() not in ((None, None), ("auto", None))
        if is_named and is_overridden(self, "conjugate_gradient"):
            raise ValueError(
                f"{type(self).__name__} replaces conjugate_gradient, so it can have neither a "
                "preconditioner nor a curvature_batch"
            )
        self.last_choice: Choice | None = None
        self.last_update: UpdateReport | None = None

    @property
    def init_delta(self) -> np.ndarray | None:
        """CG's last solution, or the last step, which the next update goes on from."""
        solution = self._stepper.state.last_solution
        return None if solution is None else solution.host()

    @init_delta.setter
    def init_delta(self, value: ArrayLike | None) -> None:
        solution = None if value is None else Carried(np.ravel(value) * 1.0)
        self._stepper.state.last_solution = solution

    def conjugate_gradient(
        self, init_delta: ArrayLike, grad: ArrayLike, iters: int = 250, printing: bool = False
    ) -> list[tuple[int, np.ndarray]]:
        """Solve ``(G + (damping + weight_decay) I) delta = -grad`` on the net's cached batch.

        This is plain CG on the whole batch, whatever the preconditioner. A decay of "auto" is 0.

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
        with self._cached_batch() as batch:
            objective, free = batch.problem()
            backend, size = objective.backend, objective.weights.shape[0]
            start, gradient = (
                backend.to_device(validation.flat_vector(name, vector, size, backend.dtype))
                for name, vector in [("init_delta", init_delta), ("grad", grad)]
            )
            precision = available(parse_precision(self.precision) or Precision.FULL, backend)
            shift = validation.non_negative("damping", self.damping) + self._given_decay()
            system = LinearSystem(objective.curvature(precision), gradient, shift, free)
            iters = validation.whole_number("iters", iters, 1)
            iterates = self._stepper.solver_for(objective).solve(system, start, iters, self.CG_tol)
            if printing:
                for iterate in iterates:
                    print(f"CG iteration {iterate.iteration}: model {iterate.model_value:.6g}")
            return [(iterate.iteration, backend.download(iterate.vector)) for iterate in iterates]

    @cached_property
    def _stepper(self) -> GaussNewtonStepper[Objective]:
        return GaussNewtonStepper(
            self, self._options, method_for, StandardCoordinates(), GaussNewtonState()
        )

    def _options(self) -> Options:
        name, curvature_batch, solve = None, None, None
        if is_overridden(self, "conjugate_gradient"):  # then attributes of those names are its own
            solve = partial(self.conjugate_gradient, iters=self.CG_iter, printing=False)
        else:
            name, curvature_batch = self._checked_preconditioner()
        return Options(
            preconditioner=name,
            iterations=validation.whole_number("CG_iter", self.CG_iter, 1),
            tolerance=self.CG_tol,
            operator=self.preconditioner if name == "user" else None,
            curvature_batch=curvature_batch,
            weight_decay=self._given_decay(),
            has_automatic_decay=isinstance(self.weight_decay, str),
            precision=self.precision,
            solve=solve,
            model=None if self.net is None else weakref.ref(self.net),
            on_report=self._plot,
        )

    def _given_decay(self) -> float:
        decay = _checked_decay(self.weight_decay)
        return 0.0 if isinstance(decay, str) else decay

    def _checked_preconditioner(self) -> tuple[str | None, int | None]:
        """Its name, and its curvature batch."""
        name, count = self.preconditioner, self.curvature_batch
        if isinstance(name, str) and name not in _NAMES:
            raise ValueError(
                f"preconditioner must be None, {', '.join(map(repr, _NAMES))} or an operator, "
                f"not {name!r}"
            )
        if not isinstance(name, str | None):
            as_function(name)
            name = "user"
        return name, None if count is None else validation.whole_number("curvature_batch", count, 1)

    def _starting_point(self) -> dict[str, Any]:
        state = self._stepper.state
        return {
            "init_damping": self.damping,
            "has_started": state.safeguards.has_started,
            "strength": state.decay.shown,
        }

    def _plot(self, report: UpdateReport) -> None:
        if self.plotting:
            self.plots["training error (log)"].append(report.loss)
            self.plots["learning rate"].append(report.rate)
            self.plots["damping (log)"].append(self.damping)
            self.plots["CG iterations"].append(max(report.iterations - 1, 0))  # counted from 0
            self.plots["backtracked steps"].append(report.backtracked)

    def _private_names(self) -> set[str]:
        return {"_stepper", "last_choice", "last_update"}

    def _to_store(self) -> dict[str, Any]:
        chosen, report, model = self.last_choice, self.last_update, self._stepper.state.model
        return {
            "learnt": self._stepper.state_dict(),
            "last_net": model and (model() or False),  # False for one that no longer exists
            "last_choice": chosen and chosen._asdict(),
            "last_update": report and report._asdict() | {"precision": str(report.precision)},
        }

    def _open_stored(self, stored: dict[str, Any]) -> None:
        vars(self).update(vars(HessianFree()) | vars(self))
        self._stepper.load_state_dict(stored["learnt"] | {"damping": self.damping})
        if (net := stored["last_net"]) is not None:
            self._stepper.state.model = (lambda: None) if net is False else weakref.ref(net)
        if chosen := stored["last_choice"]:
            self.last_choice = Choice(**chosen)
        if report := stored["last_update"]:
            precision = Precision(report["precision"])
            self.last_update = UpdateReport(**report | {"precision": precision})


def _checked_decay(decay: Any) -> float | str:
    if not isinstance(decay, str):
        return validation.non_negative("weight_decay", decay)
    if decay != "auto":
        raise ValueError(f"weight_decay must be 'auto' or a number, not {decay!r}")
    return decay
