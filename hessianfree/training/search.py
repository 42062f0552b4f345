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

from hessianfree.optimizers.decay import DecayState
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

    def underfits(self) -> bool:
        """Whether the targets' nearest neighbours explain more of them than the net does."""

    def objective(self) -> float:
        """The loss with the decay's penalty."""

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
    #: Of the run without decay: its loss at the first check, and the best and last evidence.
    first_loss: float = 0.0
    peak: Evidence | None = None
    last: Evidence | None = None
    #: The age at which its second chance ends, unless it is on a plateau.
    deadline: int = 0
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
        return cls("climb", last=found, deadline=tuning.SEARCH.retry * tuning.SEARCH.first_check)

    def state(self) -> dict[str, Any]:
        """As plain data."""
        return {name: _plain(value) for name, value in vars(self).items()}

    @classmethod
    def of(cls, decay: DecayState) -> Self:
        """That whose `state` a stepper has, or a new one."""
        if decay.search is None:
            return cls()
        state = dict(decay.search)
        for name in ("peak", "last"):
            state[name] = (terms := state[name]) and Evidence(*terms)
        for name in ("free", "best"):
            state[name] = (fit := state[name]) and Fit(fit[0], fit[1], Evidence(*fit[2]))
        return cls(**state)

    def _watch(self, net: Trainee) -> None:
        """Train without decay, until that fits noise."""
        tuned, data = tuning.SEARCH, net.data
        if not tuned.least_values <= data.values <= net.size / tuned.least_weights:
            return
        if not self._is_due(net):
            return
        self.first_loss = self.first_loss or net.loss
        if net.underfits():
            return
        found = self._measured(net)
        if self.peak is None or found.loss > self.peak.loss or self._fall(found, net) < 0:
            self.peak = found
        tolerated = tuned.plateau_fall if self._is_on_plateau(found) else tuned.fall
        if self._overfits(found, net, tolerated):
            self.free, self.deadline = net.keep(found), tuned.retry * self.age
            start = tuned.stride * max(self.peak.suggestion, found.suggestion)
            if data.are_labels:  # for which the re-estimate is too high, and not too low
                start = found.suggestion / tuned.stride
            self._begin("climb", net, start)

    def _climb(self, net: Trainee) -> None:
        """Raise the decay, until the evidence is clearly past its highest."""
        if (found := self._after_stage(net)) is None:
            return
        tuned, gain = tuning.SEARCH, self._gain(found, net)
        if self.best and 2 * found.determined < self.best.evidence.determined:
            gain += tuned.parameter_credit * (found.determined - self.best.evidence.determined)
        if gain > 0 and self.free and net.underfits():
            self._give_up(self.free, net)
            return
        if gain > 0:
            self.best = net.keep(found)
        is_past = gain < -_margin(found) or _lowered(found) < found.strength
        if not is_past and found.determined > tuned.least_determined:
            self._begin("climb", net, tuned.stride * found.strength)
            return
        assert self.best is not None
        net.go_back(self.best)
        self._begin("settle", net, _lowered(self.best.evidence))

    def _settle(self, net: Trainee) -> None:
        """Train on while the evidence clearly gains, with less decay if the fit gets closer."""
        if (found := self._after_stage(net)) is None:
            return
        gain, self.best = self._gain(found, net), net.keep(found)
        if gain > _margin(found):
            self._begin("settle", net, _lowered(found))
        elif self.free and self._is_hopeless(self.free.evidence, net):
            self._finish(net)
        else:
            self.peak, self.first_loss = self.peak or found, self.first_loss or found.loss
            self._resume("retry", self.free or self.best, net)

    def _retry(self, net: Trainee) -> None:
        """Go on without decay, until that wins or has no hope left."""
        if not self._is_due(net):
            return
        found = self._measured(net)
        if self._gain(found, net) > _margin(found) and not self._memorises(found, net):
            self.phase, self.peak, self.best = "watch", found, None
        elif self._is_hopeless(found, net):
            self._finish(net)

    def _is_due(self, net: Trainee) -> bool:
        """Count an epoch without decay; return whether it is time to measure the evidence."""
        tuned, last = tuning.SEARCH, self.last
        self.age += 1
        # A net that can memorise the data may do so, and end the run, within a few epochs.
        is_sudden = last is not None and (
            self._memorises(last._replace(loss=net.loss), net)
            or (net.size >= net.data.values and net.loss < last.loss / tuned.sudden_fall)
        )
        return self.age >= self.due or is_sudden

    def _measured(self, net: Trainee) -> Evidence:
        """The evidence of the run without decay, which also says when that is next due."""
        tuned, last = tuning.SEARCH, self.last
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

    def _fall(self, found: Evidence, net: Trainee) -> float:
        return self.peak.gain_over(found, net.data) if self.peak else 0.0

    def _overfits(self, found: Evidence, net: Trainee, tolerated: float) -> bool:
        """Whether the run without decay has lost more than so much evidence per target."""
        most = tuning.SEARCH.least_fall + tolerated * net.data.values
        return self._memorises(found, net) or self._fall(found, net) > most

    def _memorises(self, found: Evidence, net: Trainee) -> bool:
        """Whether a fit is so close that the Gaussian posterior, or its estimate, says nothing."""
        tuned, data = tuning.SEARCH, net.data
        if data.are_labels:
            return data.examples * found.loss < tuned.separated * found.determined
        if tuned.exact_side < data.values <= net.size:
            return found.determined > tuned.countable and not self._is_on_plateau(found)
        return found.determined > tuned.interpolated * data.values

    def _is_on_plateau(self, found: Evidence) -> bool:
        return found.loss > tuning.SEARCH.plateau * self.first_loss

    def _is_hopeless(self, found: Evidence, net: Trainee) -> bool:
        is_late = self.age >= self.deadline and not self._is_on_plateau(found)
        return is_late or self._overfits(found, net, tuning.SEARCH.hopeless_fall)

    def _give_up(self, free: Fit, net: Trainee) -> None:
        """The evidence prefers a net that is known to miss something, as it does for parity."""
        self.peak = self.best = None
        self._resume("done" if self._memorises(free.evidence, net) else "watch", free, net)

    def _resume(self, phase: str, fit: Fit, net: Trainee) -> None:
        """Train on from there without decay."""
        net.go_back(fit)
        self.free, self.last, self.due = None, fit.evidence, self.age + tuning.SEARCH.first_check
        self._begin(phase, net, 0.0)

    def _begin(self, phase: str, net: Trainee, strength: float) -> None:
        self.phase, self.stage, net.strength = phase, 0, strength

    def _finish(self, net: Trainee) -> None:
        assert self.best is not None
        net.go_back(self.best)
        self._begin("done", net, self.best.evidence.strength)
        self.free = self.best = None


def _lowered(found: Evidence) -> float:
    """Its strength, or less if that is far above MacKay's re-estimate."""
    suited = tuning.SEARCH.over_estimate * found.suggestion
    return suited if 2 * suited < found.strength else found.strength


def _margin(found: Evidence) -> float:
    return tuning.SEARCH.margin + tuning.SEARCH.margin_per_parameter * found.determined


def _plain(value: Any) -> Any:
    return [_plain(part) for part in value] if isinstance(value, tuple) else value
