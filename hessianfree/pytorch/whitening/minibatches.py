"""Deciding when steps are whitened: for as long as a net with layers keeps getting new batches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hessianfree.pytorch import tuning
from hessianfree.pytorch.calls.problem import Callables, WholeProblem
from hessianfree.pytorch.decay import Decay
from hessianfree.pytorch.derivatives.parts import has_labels
from hessianfree.pytorch.flat import joined, real, widest
from hessianfree.pytorch.settings import Settings, StepChoice
from hessianfree.pytorch.state import note, numbers_of
from hessianfree.pytorch.whitening.batches import Batch
from hessianfree.pytorch.whitening.lead_in import LeadIn
from hessianfree.pytorch.whitening.step_sizes import StepSizes
from hessianfree.pytorch.whitening.whitened import WhitenedSteps


class Minibatches:
    """An optimizer's whitened steps. They change their arrays in place, so `save` makes a copy.

    Its numbers are in the state of the optimizer's first parameter, like those of a `State`.
    """

    def __init__(self) -> None:
        self._steps: WhitenedSteps | None = None
        self._left: Tensor | None = None

    def step(
        self,
        optimizer: Any,
        settings: Settings,
        candidates: Sequence[Tensor],
        parts: Sequence[Callables],
        decay: Decay,
    ) -> Tensor | None:
        """Take a whitened step if one is due, and return the loss before it."""
        is_automatic = settings.preconditioner == "auto"
        numbers = numbers_of(optimizer)
        is_due = is_automatic and numbers.get("whitens")
        if not (is_due or settings.preconditioner == "whitening"):
            return None
        steps = self._steps_for(optimizer, candidates)
        earlier = numbers.get("fingerprint", steps.fingerprint) if is_automatic else None
        if (loss := steps.step(parts, optimizer.param_groups, decay, earlier)) is None:
            note(optimizer, whitens=False, changes=0, fingerprint=float(earlier or 0))
            return None
        if "fingerprint" in numbers:  # the steps have a later one now
            _forget(optimizer, "fingerprint")
        optimizer.last_choice = StepChoice("whitening", 0, steps.rows, "gradients")
        optimizer.last_update = steps.report
        return loss

    def review(self, optimizer: Any, problem: WholeProblem, batch: Batch, is_noisy: bool) -> None:
        """Take in another kind of step. `is_noisy` says that its loss and its sizes suit whitening.

        A loss also differs from the last step's under dropout, or if the user has edited a weight.
        """
        numbers, tuned = numbers_of(optimizer), tuning.WHITENED
        if batch.fingerprint is None:
            left = problem.weights if self._left is None else self._left.to(problem.weights)
            is_new = is_noisy and left.equal(problem.weights)
            self._left = joined([p.data for p in problem.parameters], problem.weights).clone()
        else:
            is_new = not batch.repeats(numbers.get("fingerprint"))
        changes = numbers.get("changes", 0) + is_noisy if is_new else 0
        rows = batch.rows or problem.count
        for_rows = min(rows // tuned.rows_per_lead_in, tuned.longest_lead_in)
        # A whitened step declines a batch that it knows, so it can look for the last change itself.
        needed = max(tuned.least_changes, for_rows) - (batch.fingerprint is not None)
        lead_in = _lead_in(optimizer).after(problem.loss) if changes else LeadIn.at(problem.loss)
        are_labels = is_noisy and has_labels(problem)
        # On images and sequences a solve costs most, and a classifier gains nothing by it.
        has_places = problem.count > rows or any(p.ndim > 2 for p in problem.parameters)
        is_over = (are_labels and has_places) or changes + 1 >= tuned.most_solves
        steps_left = max(needed - changes, 0 if is_over else lead_in.steps_left)
        is_automatic = Settings.of(optimizer.param_groups).preconditioner == "auto"
        note(
            optimizer,
            whitens=is_noisy and not steps_left,
            has_labels=are_labels,
            lead_in=list(lead_in),
            taper=lead_in.taper(steps_left) if is_automatic else 1.0,
            changes=changes,
            fingerprint=None if batch.fingerprint is None else batch.fingerprint.item(),
        )

    def save(self, optimizer: Any) -> None:
        """Bring the optimizer's state up to date."""
        if steps := self._steps:
            places = {parameter: place for place, parameter in enumerate(_all(optimizer))}
            stored = steps.state_dict() | {"places": [places[p] for p in steps.parameters]}
            _forget(optimizer, "whitened")
            # PyTorch loads a parameter's state in that parameter's type.
            holder = widest(steps.parameters)
            optimizer.state[holder] = optimizer.state[holder] | {"whitened": stored}

    def _steps_for(self, optimizer: Any, candidates: Sequence[Tensor]) -> WhitenedSteps:
        """The last ones, unless a parameter is new to them. A frozen one keeps its place."""
        if self._steps and not self._steps.suits_types():
            self.save(optimizer)
            self._steps = None
        stored = None if self._steps else _stored(optimizer)
        if stored:
            parameters = list(map(_all(optimizer).__getitem__, stored["places"]))
            steps = WhitenedSteps(parameters, StepSizes(), stored["has_labels"])
            steps.load_state_dict(stored)
            self._steps = steps
            _forget(optimizer, "whitened")
        known = set(self._steps.parameters if self._steps else ())
        if self._steps is None or not known.issuperset(candidates):
            known.update(candidates)
            parameters = [p for p in _all(optimizer) if p in known]
            sizes = StepSizes.of(_curvature(optimizer), _lead_in(optimizer).first_loss)
            self._steps = WhitenedSteps(
                parameters, sizes, numbers_of(optimizer).get("has_labels", False)
            )
        return self._steps


def _all(optimizer: Any) -> list[Tensor]:
    return list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"]))


def _lead_in(optimizer: Any) -> LeadIn:
    return LeadIn(*numbers_of(optimizer).get("lead_in", ()))


def _curvature(optimizer: Any) -> float:
    """The trace of G, as other kinds of step have lately found it; 0 if there were none."""
    parts = (each["sensitivity"] for each in optimizer.state.values() if "sensitivity" in each)
    return float(sum(real(part).double().square().sum() for part in parts))


def _stored(optimizer: Any) -> dict[str, Any] | None:
    return next((each["whitened"] for each in optimizer.state.values() if "whitened" in each), None)


def _forget(optimizer: Any, name: str) -> None:
    """An earlier ``state_dict`` may share an entry, which is therefore replaced, not edited."""
    for parameter, entry in optimizer.state.items():
        optimizer.state[parameter] = {key: x for key, x in entry.items() if key != name}
