"""The Hessian-free optimizer for PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hessianfree.optimizers.strategies import UpdateReport
from hessianfree.pytorch.bounds import checked_bounds
from hessianfree.pytorch.calls.closure import Closure
from hessianfree.pytorch.calls.problem import Callables, WholeProblem
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.calls.split import Verdicts
from hessianfree.pytorch.covariance import covariance
from hessianfree.pytorch.decay import Decay, Penalty, checked_decay
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.parts import linearized, problem_of
from hessianfree.pytorch.evidence import Trainee
from hessianfree.pytorch.ranks import Ranks
from hessianfree.pytorch.settings import Group, Settings, StepChoice, require_known_keys, trainable
from hessianfree.pytorch.solves.solver import Solver
from hessianfree.pytorch.whitening.batches import Batch
from hessianfree.pytorch.whitening.minibatches import Minibatches
from hessianfree.support import validation

_NEEDS_CLOSURE = (
    "step needs one closure that computes the loss, as in step(lambda: F.mse_loss(model(x), y)). "
    "There is no learning rate to apply to grad, so neither a GradScaler nor "
    "torch.distributed.checkpoint can make a step: for the latter, use state_dict and torch.save"
)


class HessianFree(torch.optim.Optimizer):
    """Takes damped Gauss-Newton steps on any PyTorch model.

    Parameters
    ----------
    params : iterable of Tensor or of dict
        In float32 or float64, real or complex, on one device. One step moves all groups, so they
        share the settings, except for the last two.
    CG_iter : int
        The most CG iterations per step.
    init_damping : float
        The damping at first. It adapts.
    preconditioner : {"auto", "exact", "sketch", "kronecker", "diagonal", "whitening", None}
        "auto" chooses from the sizes of the problem, and from whether its batches change. With any
        but the last two, each weight's damping is scaled, so that its units do not matter.
    CG_tol : float
        A long solve stops when its relative progress per iteration is below this; 0 turns the test
        off.
    bounds : (low, high), optional
        Each is a number, an array that broadcasts to every parameter, or None. A group may have its
        own. The parameters must start within them. Complex ones take no bounds.
    weight_decay : float or "auto"
        Steps lower the loss plus ``weight_decay / 2 * |parameter|²``. A group may have its own.
        `step` returns the loss without it. A number counts once for each rank, as in PyTorch.

    Attributes
    ----------
    last_choice : StepChoice or None
        The `preconditioner`, the most CG `iterations` and the `curvature` of the last step. That is
        "gauss-newton"; "hessian" for a loss in which no split was found; or else "gradients".
    last_update : UpdateReport or None
        The loss after the last step, its length and its CG iterations. A whitened step knows only
        the loss before it.
    """

    last_choice: StepChoice | None = None
    last_update: UpdateReport | None = None
    _solver: Solver | None = None  # which copies and pickles leave out

    def __init__(
        self,
        params: ParamsT,
        CG_iter: int = 250,
        init_damping: float = 1,
        *,
        preconditioner: str | None = "auto",
        CG_tol: float = 5e-6,
        bounds: tuple[Any, Any] | None = None,
        weight_decay: float | str = 0,
    ) -> None:
        validation.non_negative("init_damping", init_damping)
        settings = Settings(CG_iter, init_damping, preconditioner, CG_tol).checked()
        self._minibatches = Minibatches()
        super().__init__(
            params, settings._asdict() | {"bounds": bounds, "weight_decay": weight_decay}
        )

    @property
    def damping(self) -> float:
        """The current damping, which is also ``"damping"`` in every parameter group."""
        return self.param_groups[0]["damping"]

    @damping.setter
    def damping(self, value: float) -> None:
        for group in self.param_groups:
            group["damping"] = validation.non_negative("damping", value)

    @property
    def automatic_decay(self) -> float:
        """The strength that ``weight_decay="auto"`` has chosen for the present parameters."""
        return Decay(self).state.shown

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, which take the current settings of the others."""
        if self.param_groups and isinstance(param_group, dict):
            param_group = Settings.of(self.param_groups)._asdict() | param_group
        super().add_param_group(param_group)
        try:
            param_group["bounds"] = checked_bounds(param_group)
            param_group["weight_decay"] = checked_decay(param_group)
            require_known_keys(param_group)
            Settings.of(self.param_groups)
            trainable(self.param_groups)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self.param_groups[-1] = Group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups = [Group(group) for group in self.param_groups]
        self._minibatches = Minibatches()

    def __getstate__(self) -> dict[str, Any]:
        self._minibatches.save(self)
        return super().__getstate__()

    def state_dict(self) -> dict[str, Any]:
        """The settings, and all else that a run needs to go on exactly."""
        self._minibatches.save(self)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what ``state_dict`` returned, with its settings."""
        if not all(group.keys() >= set(Settings._fields) for group in state_dict["param_groups"]):
            raise ValueError("this state_dict is not a HessianFree's: is it another optimizer's?")
        super().load_state_dict(state_dict)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | Iterable[Callable[[], Any]] | None = None,
        loss: Callable[..., Tensor] | Iterable[Callable[..., Tensor]] | None = None,
        *,
        forward: Callable[[], Any] | None = None,
    ) -> Tensor:
        """Take one step. On a batch that stays the same, it does not increase the loss.

        Parameters
        ----------
        closure : callable, or list of them
            Computes the loss from the parameters and returns it, as for ``torch.optim.LBFGS``. It
            may call ``zero_grad`` and ``backward``, and is called several times. It may instead
            return residuals, as a tensor with axes or a tuple, for half the sum of their squares.
            A list holds the parts of a batch, whose losses are summed, as are those of the ranks
            under ``DistributedDataParallel``.
        loss : callable, or list of them, optional
            If given, `closure` returns a model's outputs, and this a scalar that is convex in them.
        forward : callable
            Another name for `closure`.

        Returns
        -------
        Tensor
            The loss before the step.

        Raises
        ------
        ValueError
            If the outputs do not depend on the parameters, the loss is not a finite scalar, or the
            parameters are on several devices. After any exception, they are as they were.

        Notes
        -----
        - It follows the loss that ``backward`` is called on, and leaves no ``grad`` in its
          parameters. Only whitened steps notice a clipped norm, and only the first two of those
          check the closure.
        - Frozen and unused parameters stay as they are, and shared ones count once.
        - Buffers advance once a step. In training mode a batch norm normalises by the batch, and
          the derivatives follow that.
        - "auto" knows a batch by the inputs of the first module that is called. It whitens once
          several in a row have been new, and checks steps again when one comes twice in a row. A
          model without modules, or wholly inside a compiled function, stays with whitened steps
          once they have begun.
        - Weights that you edit or load between whitened steps replace both the average and the
          noisy weights.
        """
        if (closure is None) == (forward is None):
            raise TypeError(_NEEDS_CLOSURE)
        # To hand a pass to autograd's thread for the GPU takes about as long as a small pass.
        with torch.autograd.set_multithreading_enabled(False):
            return self._step(_parts_of(forward if closure is None else closure, loss))

    def covariance(
        self,
        forward: Callable[[], Any],
        loss: Callable[..., Tensor] | None = None,
        *,
        absolute_sigma: bool = False,
    ) -> Tensor:
        """Estimate the covariance of fitted parameters, as ``scipy.optimize.curve_fit`` does.

        Parameters
        ----------
        forward, loss : callable
            As for `step`.
        absolute_sigma : bool
            Whether the loss is a negative log-likelihood, as it is for residuals that have been
            divided by their known deviations. Otherwise they show the level of noise themselves.

        Returns
        -------
        Tensor
            In float64, with a row for each entry of each parameter that is not frozen, and two for
            a complex one. It is infinite for those that the data leave open. Bounds do not count.
        """
        candidates, parts = self._candidates(), _parts_of(forward, loss)
        # A likelihood needs its own curvature.
        with _linearized(candidates, parts, may_reweight=not absolute_sigma, is_joint=False) as (
            _,
            linear,
        ):
            if not isinstance(linear, Linearization):
                raise ValueError("a covariance needs all the data in one piece, in one process")
            return covariance(linear, candidates, absolute_sigma)

    def _step(self, parts: list[Callables]) -> Tensor:
        settings, candidates = Settings.of(self.param_groups), self._candidates()
        decay = Decay(self)
        if (found := self._minibatches.step(self, settings, candidates, parts, decay)) is not None:
            self._solver = None  # whose graphs would keep their memory for the rest of the run
            return found
        if not decay.automatic:
            return self._solve(settings, candidates, parts, decay)[0]
        trainee = Trainee(self, decay, partial(_linearized, candidates, parts))
        with trainee.on_trial():
            before, after = self._solve(settings, candidates, parts, decay)
            trainee.advance(after, self._solver is not None and self._solver.is_full_batch)
        return before

    def _solve(
        self, settings: Settings, candidates: list[Tensor], parts: list[Callables], decay: Decay
    ) -> tuple[Tensor, float]:
        """Take a step that is not whitened. Return the loss before and after, without any decay."""
        solver = self._solver = self._solver or Solver()
        penalty = Penalty(decay, ranks := Ranks(candidates))
        may_trace = parts[0][1] is None and penalty.is_zero
        trace = solver.captures.trace(candidates, solver.planner) if may_trace else None
        parts = penalty.added_to(_with_closures(parts, candidates, solver.verdicts))
        with Replay(candidates[0].device) as replay, ranks:
            with Batch() as batch:
                problem = problem_of(candidates, parts, replay, ranks, trace)
            batch.extend(len(parts), ranks)
            before = problem.returned - penalty.value()
            with torch.no_grad():
                solver.step(self, problem, settings, trace)
        self._minibatches.review(self, problem, batch, solver.suits_whitening)
        assert self.last_choice is not None and self.last_update is not None
        curvature = "gauss-newton" if problem.has_split else "hessian"
        self.last_choice = StepChoice(*self.last_choice[:3], curvature)
        return before, self.last_update.loss - penalty.value()

    def _candidates(self) -> list[Tensor]:
        if not (candidates := trainable(self.param_groups)):
            raise ValueError("all the optimizer's parameters are frozen: none requires_grad")
        return candidates


def _parts_of(forward: Any, loss: Any) -> list[Callables]:
    """The callables of each part of a batch. One loss may serve them all."""
    forwards, losses = (
        list(x) if isinstance(x, list | tuple | Iterator) else [x] for x in (forward, loss)
    )
    for each in [*forwards, *([] if loss is None else losses)]:
        if not callable(each):
            raise TypeError(
                "step takes callables, as in step(lambda: F.mse_loss(model(x), y)), not "
                + type(each).__name__
            )
    if not forwards or len(losses) not in (1, len(forwards)):
        raise ValueError(f"a batch has {len(forwards)} parts, and {len(losses)} losses for them")
    return list(zip(forwards, cycle(losses)))


@contextmanager
def _linearized(
    candidates: Sequence[Tensor],
    parts: Sequence[Callables],
    may_reweight: bool = True,
    is_joint: bool = True,
) -> Iterator[tuple[WholeProblem, WholeLinearization]]:
    """The user's own problem, outside a step."""
    parts = _with_closures(parts, candidates, {}, may_reweight)
    with (
        Replay(candidates[0].device, only_looks=True) as replay,
        Ranks(candidates, is_joint) as ranks,
    ):
        problem = problem_of(candidates, parts, replay, ranks)
        with torch.no_grad():
            yield problem, linearized(problem)


def _with_closures(
    parts: Sequence[Callables],
    candidates: Sequence[Tensor],
    verdicts: Verdicts,
    may_reweight: bool = True,
) -> list[Callables]:
    return [
        (Closure(forward, candidates, verdicts, may_reweight) if loss is None else forward, loss)
        for forward, loss in parts
    ]
