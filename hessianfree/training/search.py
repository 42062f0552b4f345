"""Choosing the decay without held-out rows, by the evidence.

A run starts without decay, so data without noise trains as if there were none. When the evidence
falls although the loss does too, the net is fitting noise. The search then raises the decay in
stages while the evidence rises, and refines it by MacKay's re-estimate. That estimate alone would
end in a net that fits the noise, wherever weights outnumber rows.

A plateau looks like noise until it has been crossed. So the run without decay then gets another
chance, and takes over if it finds what the decay would have hidden.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from hessianfree.training import tuning
from hessianfree.training.evidence import Evidence, Observations


class Fit(NamedTuple):
    """Weights that training can go on from, on the host."""

    weights: np.ndarray
    damping: float
    evidence: Evidence


class Trainee(Protocol):
    """A net after an epoch."""

    data: Observations
    size: int
    #: The decay, which the search sets for the next epoch.
    strength: float

    @property
    def loss(self) -> float:
        """The training loss, in standard scale."""

    def objective(self) -> float:
        """That with the decay's penalty."""

    def evidence(self) -> Evidence:
        """Measure it, which costs several updates."""

    def keep(self, evidence: Evidence) -> Fit:
        """A copy of it."""

    def go_back(self, fit: Fit) -> None:
        """Train on from there."""


@dataclass
class Search:
    """Where the search stands. Each phase is the method of that name."""

    phase: str = "watch"
    #: The epochs without decay so far, and after how many the evidence is next measured.
    age: int = 0
    due: int = tuning.SEARCH.first_check
    #: Of the run without decay: the first loss that was measured, and the best and last evidence.
    first_loss: float | None = None
    peak: Evidence | None = None
    last: Evidence | None = None
    #: That run, while it waits for its second chance; and the best fit with a decay.
    free: Fit | None = None
    best: Fit | None = None
    #: The epochs with the current strength, and the objective after the last.
    stage: int = 0
    objective: float = 0.0

    @property
    def is_under_way(self) -> bool:
        """Whether the loss may rise or stand still for the search's own reasons."""
        return self.phase not in ("watch", "done")

    @property
    def stand_in(self) -> Fit | None:
        """What users are to get instead of weights that are only on trial."""
        return self.best if self.phase in ("climb", "retry") else None

    def advance(self, net: Trainee) -> None:
        """Take in an epoch."""
        if self.phase != "done":
            getattr(self, f"_{self.phase}")(net)

    @classmethod
    def afresh(cls, net: Trainee) -> Self:
        """For a net whose weights, data or loss are not those that a search left."""
        if not net.strength or net.data.values < tuning.SEARCH.least_values:
            net.strength = 0.0
            return cls()
        found, stride = net.evidence(), tuning.SEARCH.stride
        net.strength = min(max(found.suggestion, net.strength / stride), net.strength * stride)
        return cls("climb", last=found)

    def state(self) -> dict[str, Any]:
        """As plain data."""
        return {name: _plain(value) for name, value in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """The inverse of `state`."""
        state = dict(state)
        for name in ("peak", "last"):
            state[name] = (terms := state[name]) and Evidence(*terms)
        for name in ("free", "best"):
            state[name] = (fit := state[name]) and Fit(fit[0], fit[1], Evidence(*fit[2]))
        return cls(**state)

    def _watch(self, net: Trainee) -> None:
        """Train without decay, until that fits noise."""
        tuned, values = tuning.SEARCH, net.data.values
        if not tuned.least_values <= values <= net.size / tuned.least_weights:
            return
        if (found := self._checked(net)) is None:
            return
        peak, self.first_loss = self.peak or found, self.first_loss or found.loss
        fall = peak.gain_over(found, net.data)
        if fall <= 0 or found.loss > peak.loss:
            self.peak = peak = found
        is_on_plateau = found.loss > tuned.plateau * self.first_loss
        tolerated = tuned.least_fall + values * (
            tuned.plateau_fall if is_on_plateau else tuned.fall
        )
        if _memorises(found, net.data) or (peak is not found and fall > tolerated):
            self.free = net.keep(found)
            self._begin("climb", net, tuned.stride * max(peak.suggestion, found.suggestion))

    def _climb(self, net: Trainee) -> None:
        """Raise the decay, until the evidence is clearly past its highest."""
        if (found := self._after_stage(net)) is None:
            return
        tuned, gain = tuning.SEARCH, self._gain(found, net)
        if gain > 0:
            self.best = net.keep(found)
        is_past = gain < -_margin(found) or found.suggestion < found.strength / tuned.stride
        if not is_past and found.determined > tuned.least_determined:
            stride = np.clip(found.suggestion / found.strength, tuned.stride, tuned.long_stride)
            self._begin("climb", net, float(stride) * found.strength)
            return
        assert self.best is not None
        net.go_back(self.best)
        self._lower(net)

    def _descend(self, net: Trainee) -> None:
        """Follow MacKay's re-estimate downwards, while the evidence clearly gains."""
        if (found := self._after_stage(net)) is None:
            return
        assert self.best is not None
        gain, margin = self._gain(found, net), _margin(found)
        if gain > -margin:
            self.best = net.keep(found)
        if gain > margin:
            self._lower(net)
            return
        free = self.free or self.best
        if self.free and self._is_hopeless(free.evidence, net):
            self._finish(net)
        else:
            net.go_back(free)
            self.free, self.last, self.due = (
                None,
                free.evidence,
                self.age + tuning.SEARCH.first_check,
            )
            self._begin("retry", net, 0.0)

    def _retry(self, net: Trainee) -> None:
        """Go on without decay, until that wins or has no hope left."""
        if (found := self._checked(net)) is None:
            return
        if self._is_hopeless(found, net):
            self._finish(net)
        elif self._gain(found, net) > _margin(found):
            self.phase, self.peak, self.best = "watch", found, None

    def _checked(self, net: Trainee) -> Evidence | None:
        """The evidence of the run without decay, if it is time to measure that."""
        tuned, last = tuning.SEARCH, self.last
        self.age += 1
        # A net that can memorise the data may do so, and end the run, within a few epochs.
        is_sudden = last is not None and (
            _memorises(last._replace(loss=net.loss), net.data)
            or (net.size >= net.data.values and net.loss < last.loss / tuned.sudden_fall)
        )
        if self.age < self.due and not is_sudden:
            return None
        self.last = found = net.evidence()
        is_brisk = last and found.gain_over(last, net.data) > tuned.brisk_gain * net.data.values
        spacing = tuned.brisk_spacing if is_brisk else tuned.spacing
        self.due = max(self.age + 2, round(self.age * spacing))
        return found

    def _after_stage(self, net: Trainee) -> Evidence | None:
        """The evidence of the current strength, once training with it has settled."""
        assert self.last is not None
        tuned, before, self.objective = tuning.SEARCH, self.objective, net.objective()
        self.stage += 1
        least = self.last.nat(net.data) * max(1, tuned.settled_gain * net.data.values)
        shortest, longest = tuned.stage_epochs
        if self.stage < (shortest if before - self.objective < least else longest):
            return None
        self.last = net.evidence()
        return self.last

    def _gain(self, found: Evidence, net: Trainee) -> float:
        return found.gain_over(self.best.evidence, net.data) if self.best else np.inf

    def _is_hopeless(self, found: Evidence, net: Trainee) -> bool:
        tuned = tuning.SEARCH
        deficit = tuned.least_fall + tuned.hopeless_fall * net.data.values
        return _memorises(found, net.data) or self._gain(found, net) < -deficit

    def _lower(self, net: Trainee) -> None:
        assert self.best is not None
        strength, suggestion = self.best.evidence.strength, self.best.evidence.suggestion
        least = strength / tuning.SEARCH.long_stride
        self._begin("descend", net, min(max(suggestion, least), strength))

    def _begin(self, phase: str, net: Trainee, strength: float) -> None:
        self.phase, self.stage, net.strength = phase, 0, strength

    def _finish(self, net: Trainee) -> None:
        assert self.best is not None
        net.go_back(self.best)
        self._begin("done", net, self.best.evidence.strength)
        self.free = self.best = None


def _memorises(found: Evidence, data: Observations) -> bool:
    """Whether a fit is so close that the Gaussian posterior, and so its evidence, says nothing."""
    if data.are_labels:
        return data.examples * found.loss < tuning.SEARCH.separated * found.determined
    return found.determined > tuning.SEARCH.interpolated * data.values


def _margin(found: Evidence) -> float:
    """The least difference of evidence that is no accident of training or of an estimate."""
    return tuning.SEARCH.margin + tuning.SEARCH.margin_per_parameter * found.determined


def _plain(value: Any) -> Any:
    return [_plain(part) for part in value] if isinstance(value, tuple) else value
