"""The automatic decay on a batch that stays the same: our own nets' `Search`, by the evidence."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from hessianfree.curvature.spectrum import Spectrum
from hessianfree.pytorch.backend import TorchMatrices
from hessianfree.pytorch.calls.labels import cross_entropies
from hessianfree.pytorch.calls.problem import WholeProblem
from hessianfree.pytorch.decay import Decay
from hessianfree.pytorch.derivatives.linearization import Linearization, WholeLinearization
from hessianfree.pytorch.derivatives.parts import has_labels
from hessianfree.pytorch.flat import joined, length, parted, real, widest
from hessianfree.pytorch.settings import trainable
from hessianfree.pytorch.solves.gram import TorchGram
from hessianfree.pytorch.solves.objective import TorchObjective
from hessianfree.pytorch.state import note, numbers_of
from hessianfree.training.evidence import Evidence, Observations
from hessianfree.training.search import Fit, Search
from hessianfree.training.tuning import SEARCH

#: Gives the user's problem, without any decay, at the current weights.
Linearizer = Callable[[], AbstractContextManager[tuple[WholeProblem, WholeLinearization]]]
# PyTorch cannot load a string into an optimizer's state.
_PHASES = "watch", "climb", "settle", "retry", "done"
_SUM = 2  # as autograd stores a reduction


class Trainee:
    """A model as a `Search` sees it, for which a step is an epoch."""

    data: Observations
    loss: float

    def __init__(self, optimizer: Any, decay: Decay, linearize: Linearizer) -> None:
        self._optimizer, self._decay, self._linearize = optimizer, decay, linearize
        self._parameters = trainable(optimizer.param_groups)
        self.size = sum(map(length, self._parameters))
        if stored := decay.state.search:
            decay.state.search = stored | {"phase": _PHASES[stored["phase"]]}

    @property
    def strength(self) -> float:
        return self._decay.state.strength

    @strength.setter
    def strength(self, value: float) -> None:
        self._decay.state.strength = float(value)
        note(self._optimizer, loss=None, rest=None)  # another loss is no sign of another batch

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Inside, the model has the weights that are being tried, and not the best so far."""
        state, shown = self._decay.state, self._weights()
        search = Search.of(state)
        fits, stand_in = (fit.weights for fit in (search.best, search.free) if fit), search.stand_in
        is_edited = stand_in is not None and not shown.equal(stand_in.weights.to(shown))  # type: ignore[attr-defined]
        if is_edited or any(len(weights) != len(shown) for weights in fits):
            state.search, state.trial, state.strength = None, None, state.shown
        if state.trial is not None:
            self._assign(state.trial)
        try:
            yield
        except BaseException:
            self._assign(shown)
            raise

    def advance(self, loss: float, is_full_batch: bool) -> None:
        """Take in a step that has ended at this loss, without the penalty."""
        state, self.loss = self._decay.state, loss
        search = self._advanced() if is_full_batch else None
        state.search, state.trial, state.shown = None, None, state.strength
        if search:
            state.search = search.state() | {"phase": _PHASES.index(search.phase)}
            if stand_in := search.stand_in:
                state.trial, state.shown = self._weights(), stand_in.evidence.strength  # type: ignore[assignment]
                self._assign(stand_in.weights)
        self._decay.keep()

    def underfits(self) -> bool:
        return False  # only the data could tell

    def objective(self) -> float:
        return self.loss + self.strength / 2 * self._decay.squared_norm()

    def evidence(self) -> Evidence:
        terms = self.loss, self.loss, self._decay.squared_norm(), self.strength
        with self._linearize() as (problem, linear):
            automatic = set(self._decay.automatic)
            masks = [torch.full_like(real(p), p in automatic) for p in problem.parameters]
            spectra = _spectra(problem, linear, joined(masks, problem.weights))
            return Evidence.settled((Evidence.of(self.data, x, *terms) for x in spectra), self.data)

    def keep(self, evidence: Evidence) -> Fit:
        return Fit(self._weights(), self._optimizer.damping, evidence)  # type: ignore[arg-type]

    def go_back(self, fit: Fit) -> None:
        self._assign(fit.weights)
        self._optimizer.damping = fit.damping
        note(self._optimizer, loss=None, rest=None)

    def _advanced(self) -> Search:
        state = self._decay.state
        if state.search is None:
            with self._linearize() as (problem, linear):
                note(self._optimizer, observations=list(_observations(problem, linear)))
        self.data = Observations(*numbers_of(self._optimizer)["observations"])
        if state.search is None and state.strength:
            return Search.afresh(self)
        (search := Search.of(state)).advance(self)
        return search

    def _weights(self) -> Tensor:
        values = [parameter.data for parameter in self._parameters]
        return joined(values, widest(values).real).clone()

    def _assign(self, weights: Any) -> None:
        with torch.no_grad():
            torch._foreach_copy_(self._parameters, parted(weights, self._parameters))


def _observations(problem: WholeProblem, linear: WholeLinearization) -> Observations:
    """Only the loss of labels has a unit, so there it matters whether it is a sum or a mean."""
    if not has_labels(problem):
        return Observations(problem.count, linear.residuals * problem.has_split, False)

    def share(part: Linearization) -> Tensor:
        is_sum = any(
            getattr(x, "_saved_reduction", 0) == _SUM for x in cross_entropies(part.problem)
        )
        return part.gradient.new_tensor(part.problem.count if is_sum else 1)

    return Observations(problem.count / linear.sum(share).item(), problem.count, True)


def _spectra(problem: WholeProblem, linear: WholeLinearization, free: Tensor) -> Iterable[Spectrum]:
    """That of G, or ever better estimates of it, for the weights where `free` is 1."""
    if linear.side > SEARCH.exact_side:
        backend = TorchMatrices(linear.dtype, linear.device)
        objective: Any = TorchObjective(backend, problem, linear, free, None, None)
        return Spectrum.estimates(objective, free, SEARCH.products)
    (gram := TorchGram(linear)).rescale(free)
    return [Spectrum.of(gram.matrix.to("cpu", linear.dtype).numpy())]
