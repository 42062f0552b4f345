"""A batch in parts, in this process or in several. Its loss is the sum of theirs.

Of several parts in one process, only one has a graph at a time, so each pass calls them all anew.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from hessianfree.pytorch.calls.labels import cross_entropies
from hessianfree.pytorch.calls.problem import Callables, Evaluation, Problem, WholeProblem
from hessianfree.pytorch.calls.replay import Replay
from hessianfree.pytorch.calls.trace import Trace
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.planner import Planner
from hessianfree.pytorch.ranks import Ranks

T = TypeVar("T")
# In one process. It only keeps the random numbers of one rank apart from the next one's.
_MOST_PARTS = 1009


def problem_of(
    candidates: Sequence[Tensor],
    parts: Sequence[Callables],
    replay: Replay,
    ranks: Ranks,
    trace: Trace | None = None,
) -> WholeProblem:
    """That of a step. Only a call shows whether other ranks have parts of it."""
    if len(parts) > 1:
        return SummedProblem(candidates, parts, replay, ranks)
    with ranks.together():
        own = Problem(candidates, *parts[0], replay, trace, keeps_unused=ranks.may_be_several)
        if ranks.group:
            _require_fresh(own)
    return SummedProblem(candidates, parts, replay, ranks, own) if ranks.group else own


def linearized(problem: WholeProblem) -> WholeLinearization:
    """Its linearization, with nothing known from earlier steps."""
    if isinstance(problem, SummedProblem):
        return SummedLinearization(problem, defaultdict(Planner))
    assert isinstance(problem, Problem)
    return Linearization(problem, Planner())


def has_labels(problem: WholeProblem) -> bool:
    """Whether the loss holds a cross-entropy."""
    if isinstance(problem, SummedProblem):
        return problem.has_labels
    assert isinstance(problem, Problem)
    return bool(cross_entropies(problem))


def _require_fresh(part: Problem) -> None:
    """It takes a second call beside the first one's graph, which a sum's trials do not have."""
    part.evaluate(part.weights, lambda _: None)


class SummedProblem(WholeProblem):
    """It has all the parameters, for each part may use others.

    Attributes
    ----------
    only : Problem or None
        This process's part, if it has no other.
    has_labels : bool
    """

    def __init__(
        self,
        candidates: Sequence[Tensor],
        parts: Sequence[Callables],
        replay: Replay,
        ranks: Ranks,
        only: Problem | None = None,
    ) -> None:
        self.parameters, self.ranks, self.only = list(candidates), ranks, only
        self._parts, self._replay = parts, replay

        def facts(_: int, part: Problem) -> list[float]:
            if not only:
                _require_fresh(part)
            self.returned = part.returned
            return [part.loss, part.count, part.has_kinks, not part.has_split, has_labels(part)]

        if only:  # whose call has met the other ranks, which may have several parts
            found = self._each(facts)
        else:
            with ranks.together(), replay.first():
                found = self._each(facts)
        sums = map(sum, zip(*found, strict=True))
        self.loss, count, kinked, unsplit, labelled = ranks.totals(*sums)
        self.returned = self.returned.new_tensor(self.loss)
        self.count, self.has_kinks, self.has_split = int(count), bool(kinked), not unsplit
        self.has_labels = bool(labelled)
        self._take_weights()
        ranks.require_alike(self.weights)

    def visit(self, read: Callable[[int, Problem], object]) -> None:
        """Show `read` each part of this process, with its number."""
        with self.ranks.together(), nullcontext() if self.only else self._replay.again():
            self._each(read)

    def visit_trials(self, weights: Tensor, read: Callable[[int, Evaluation], object]) -> None:
        """As `visit`, with each part's evaluation at other weights."""
        with self.ranks.together(), self._at(weights), self._replay.again():
            for number, callables in enumerate(self._parts):
                read(number, Evaluation(*callables))

    def _each(self, read: Callable[[int, Problem], T]) -> list[T]:
        def of_part(number: int) -> T:
            with Replay(self.parameters[0].device) as own:
                part = Problem(self.parameters, *self._parts[number], own, keeps_unused=True)
                with torch.no_grad():
                    return read(number, part)

        return [read(0, self.only)] if self.only else list(map(of_part, range(len(self._parts))))


class SummedLinearization(WholeLinearization):
    """Vectors like the outputs hold those of this process's parts, one after another."""

    def __init__(self, problem: SummedProblem, planners: defaultdict[int, Planner]) -> None:
        super().__init__(problem)
        self._summed, self._planners, self._ranks = problem, planners, problem.ranks
        self._kept: Linearization | None = None
        self._readers: list[Callable[[Evaluation], Tensor | None]] = []
        self._loss_gradients: list[Tensor] = []
        is_new = is_other_loss = False

        def start(part: Linearization) -> Tensor:
            nonlocal is_new, is_other_loss
            is_new |= part.is_new
            is_other_loss |= not part.is_sum_of_squares
            self._readers.append(part.trial_reader())
            self._loss_gradients.append(part.loss_gradient)
            return part.require_gradient()

        self.gradient = self.sum(start)
        self.loss_gradient = torch.cat(self._loss_gradients)
        residuals, new, others = self._ranks.totals(len(self.loss_gradient), is_new, is_other_loss)
        self.residuals, self.is_new, self.is_sum_of_squares = int(residuals), bool(new), not others
        self.side = self.size  # one part's rows never meet another's

    @cached_property
    def has_factors(self) -> bool:  # type: ignore[override]
        return not self.any(lambda part: not part.has_factors)

    def sum(self, read: Callable[[Linearization], Tensor]) -> Tensor:
        total: Tensor | None = None

        def add(number: int, problem: Problem) -> None:
            nonlocal total
            place = number + self._ranks.rank * _MOST_PARTS
            part = self._kept or Linearization(problem, self._planners[number], place)
            self._kept = part if problem is self._summed.only else None
            total = read(part).clone() if total is None else total.add_(read(part))

        self._summed.visit(add)
        assert total is not None
        return self._ranks.sum(total)

    def all_reduce(self, tensor: Tensor) -> None:
        self._ranks.sum(tensor)

    def any(self, test: Callable[[Linearization], bool]) -> bool:
        return bool(self.sum(lambda part: torch.tensor(float(test(part)), device=self.device)))

    def vjp(self, u: Tensor) -> Tensor:
        shares = iter(u.split([len(each) for each in self._loss_gradients]))
        return self.sum(lambda part: part.vjp(next(shares)))

    def product(self, v: Tensor) -> Tensor:
        return self.sum(lambda part: part.product(v))

    def trial(self, weights: Tensor) -> tuple[float, Tensor | None]:
        losses: list[float] = []
        found: list[Any] = []

        def read(number: int, trial: Evaluation) -> None:
            losses.append(trial.loss.item())
            found.append(self._readers[number](trial))

        self._summed.visit_trials(weights, read)
        loss, others = self._ranks.totals(sum(losses), sum(each is None for each in found))
        return loss, None if others else torch.cat(found)
