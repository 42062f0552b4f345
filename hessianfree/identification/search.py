"""The search for the most probable system: dead times, the order, and the kind and size of net."""

import time
from collections.abc import Iterable
from functools import reduce
from itertools import cycle, islice, product

import numpy as np

from hessianfree.backend import Backend
from hessianfree.identification import linear, tuning
from hessianfree.identification.consensus import Consensus
from hessianfree.identification.fitting import Errors, Fit, fitted
from hessianfree.identification.records import Records, Windows
from hessianfree.identification.simulator import Simulator
from hessianfree.identification.system import System


class Search:
    """One identification. An `order` or `hidden` of None is chosen.

    Attributes
    ----------
    delays : ndarray
        After `run`, the dead time of each input.
    """

    def __init__(
        self,
        device: Backend,
        order: int | None,
        hidden: int | None,
        seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self._device, self._order, self._hidden, self._rng = device, order, hidden, rng
        self._started, self._seconds, self._share = time.perf_counter(), seconds, 1.0
        self._candidates: list[Fit] = []

    def run(self, records: Records) -> Fit:
        """The best system for the records, once their inputs have been delayed."""
        tuned = tuning.SEARCH
        self._share = tuned.search_time if self._hidden == 0 else tuned.linear_time
        best = self._linear_with_delays(records)
        self._share = tuned.search_time
        if self._hidden or (self._hidden is None and not self._is_late()):
            nonlinear = self._nonlinear(best)
            if self._hidden or nonlinear.gain_over(best) > 0:
                if consensus := self._consensus(nonlinear):
                    return self._taught(consensus)
                best = self._grown(nonlinear)
        self._share = 1.0
        windows = (
            records.sample(tuned.most_steps, tuned.window)
            .delayed(self.delays)
            .windows(tuned.window)
        )
        last = self._fit(best, windows, tuned.final_rounds)
        return last if np.isfinite(last.complexity) else best

    def _linear_with_delays(self, records: Records) -> Fit:
        self._use(records, np.zeros(records.inputs[0].shape[1], int))
        found = linear.dead_times(self._sample)
        # From the longest, which need the fewest states and so are the quickest.
        options = [tuple(np.maximum(found - k, 0)) for k in (*tuning.LINEAR.shortenings, found)]
        tried: list[tuple[Fit, np.ndarray]] = []
        for delays in map(np.array, dict.fromkeys(options)):
            self._use(records, delays)
            orders = [self._order] if self._order else range(1, 1 + tuning.LINEAR.most_order)
            if tried and not self._order:  # others only have to show that they can do as well
                usual = tried[0][0].system.order
                orders = range(max(usual - 1, 1), usual + 2)
            tried.append((self._best_linear(orders), delays))
            if self._is_late():
                break
        best = _best(fit for fit, _ in tried)
        # Too short a delay costs a state, but too long a one cannot be made up for.
        best, delays = [
            pair for pair in tried if not best.gain_over(pair[0]) > tuning.LINEAR.clear_gain
        ][-1]
        self._use(records, delays)
        self._linear[best.system.order] = best
        return best

    def _use(self, records: Records, delays: np.ndarray) -> None:
        """Compare systems on a sample of the records, with these delays."""
        tuned, self.delays = tuning.SEARCH, delays
        self._sample = records.sample(tuned.sample, tuned.piece).delayed(delays)
        self._windows = self._sample.windows(tuned.window)
        settings = tuning.LINEAR.horizons_and_ridges
        self._subspaces = [linear.Subspace(self._sample, *each) for each in settings]
        self._linear: dict[int, Fit] = {}

    def _best_linear(self, orders: Iterable[int]) -> Fit:
        fits: list[Fit] = []
        for order in orders:
            fits.append(self._linear_of(order))
            if self._is_late() or order >= _best(fits).system.order + tuning.LINEAR.patience:
                break
        return _best(fits)

    def _linear_of(self, order: int) -> Fit:
        """From whichever start is ahead after one round."""
        if order not in self._linear:
            systems = [subspace.system(order, self._rng) for subspace in self._subspaces]
            if order - 1 in self._linear:
                systems.append(self._with_another_state(self._linear[order - 1].system))
            ones = np.ones(self._windows.known.shape[2])
            starts = (
                Fit(system, Errors(ones / 10, ones, ones), is_rough=True) for system in systems
            )
            ahead = _best(self._fit(start, self._windows, 1) for start in starts)
            fit = self._fit(ahead, self._windows, tuning.LINEAR.rounds)
            self._linear[order] = fit._replace(is_rough=False)
        return self._linear[order]

    def _nonlinear(self, start: Fit) -> Fit:
        """From the best linear system's order, up or else down."""
        order = start.system.order
        best = self._best_family(order)
        if start.errors.are_noise and start.gain_over(best) > 0:
            return best
        best = self._restarted(best)
        for direction in () if self._order else (1, -1):
            while not self._is_late() and 0 < order + direction <= tuning.LINEAR.most_order:
                other = self._best_family(order + direction)
                if not other.gain_over(best) > 0:
                    break
                best, order = self._restarted(other), order + direction
            if order != start.system.order:
                break
        return best

    def _grown(self, best: Fit) -> Fit:
        """With more units and states, for as long as they pay."""
        while not self._is_late():
            larger = _best([best, *map(self._continued, self._larger(best))])
            if (larger.errors.rms > tuning.SEARCH.worthwhile * best.errors.rms).all():
                break
            best = larger
        return best

    def _consensus(self, best: Fit) -> Consensus | None:
        """That of the fits which are nearly as close as the best, if they disagree."""
        tuned = tuning.SEARCH
        most = tuned.voters_error * best.errors.rms
        voters = [fit for fit in self._candidates if (fit.errors.rms < most).all()]
        if self._sample.steps > tuned.made_up_steps or len(voters) < tuned.least_voters:
            return None
        consensus = Consensus.of(self._device, voters, self._sample, self._rng)
        return consensus if tuned.disagreement < consensus.disagreement < 1 else None

    def _taught(self, consensus: Consensus) -> Fit:
        """One system for the records and the made-up ones, with its errors on the former."""
        tuned, start, self._share = tuning.SEARCH, consensus.nearest, 1.0
        if self._hidden is None:
            start = start._replace(system=self._with_units(start.system, tuned.hidden))
        both = Records(*(a + b for a, b in zip(self._sample, consensus.records, strict=True)))
        taught = self._fit(start, both.windows(tuned.window), tuned.rounds)
        return self._fit(taught, self._windows, 0)

    def _best_family(self, order: int) -> Fit:
        return _best(self._start(order, name, False) for name in tuning.SEARCH.families)

    def _restarted(self, best: Fit) -> Fit:
        """The best of this fit and others of its order, so that no larger one wins by luck."""
        tuned = tuning.SEARCH
        names = sorted(tuned.families, key=lambda name: name != best.system.activation)
        restarts = min(tuned.restart_steps // self._sample.steps, tuned.most_restarts)
        for name, leads_in in islice(cycle(product(names, [True, False])), restarts):
            if self._is_late():
                break
            best = _best([best, self._start(best.system.order, name, leads_in)])
            if best.errors.are_noise:
                break
        return best

    def _start(self, order: int, activation: str, leads_in: bool) -> Fit:
        """A new net beside the linear system."""
        tuned, start = tuning.SEARCH, self._linear_of(order)
        system = start.system._replace(activation=activation)
        start = start._replace(system=self._with_units(system, self._hidden or tuned.hidden))
        if leads_in:
            start = self._fit(start, self._sample.windows(tuned.short_window), 1)
        self._candidates.append(fit := self._continued(start))
        return fit

    def _larger(self, fit: Fit) -> Iterable[Fit]:
        system, tuned = fit.system, tuning.SEARCH
        if self._hidden is None and system.hidden < tuned.most_hidden:
            yield fit._replace(system=self._with_units(system, tuned.hidden))
        if self._order is None and system.order < tuning.LINEAR.most_order and not self._is_late():
            yield fit._replace(system=self._with_another_state(system))

    def _with_units(self, system: System, count: int) -> System:
        spread = tuning.SEARCH.families[system.activation].into
        return system.with_more_hidden(count, spread, self._rng)

    def _with_another_state(self, system: System) -> System:
        """It is somewhat quicker than the others."""
        slowest = min(abs(np.linalg.eigvals(system.transition)).max(), 0.99)
        return system.with_another_state(slowest ** self._rng.uniform(2, 20), self._rng)

    def _continued(self, start: Fit) -> Fit:
        """Fitted in full. If it is fragile, its errors are raised."""
        tuned, fit = tuning.SEARCH, self._fit(start, self._windows, tuning.SEARCH.rounds)
        inputs = tuned.stress * np.concatenate(self._sample.inputs)
        both_ways = np.stack([inputs, inputs[::-1]], axis=1)
        simulator = Simulator(self._device, fit.system, both_ways)
        outputs = simulator.run(fit.system, np.zeros((2, fit.system.order)))
        if abs(outputs).max() <= tuned.runaway * abs(self._windows.targets).max():
            return fit
        return fit._replace(errors=fit.errors._replace(rms=tuned.fragility * fit.errors.rms))

    def _fit(self, start: Fit, windows: Windows, rounds: int) -> Fit:
        try:
            with np.errstate(all="ignore"):
                return fitted(self._device, start, windows, rounds, self._is_late)
        except (OverflowError, np.linalg.LinAlgError):  # as from a chaotic system
            return start._replace(complexity=np.inf)

    def _is_late(self) -> bool:
        return time.perf_counter() - self._started >= self._share * self._seconds


def _best(fits: Iterable[Fit]) -> Fit:
    return reduce(lambda best, other: other if other.gain_over(best) > 0 else best, fits)
