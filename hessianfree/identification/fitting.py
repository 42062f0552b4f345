"""Fitting one system, with the noise and the weight decay that the evidence suggests."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np

from hessianfree.backend import Backend
from hessianfree.identification import tuning
from hessianfree.identification.records import Windows
from hessianfree.identification.shooting import Prior, Shooting
from hessianfree.identification.states import initial_states
from hessianfree.identification.system import System

# The groups of weights that share a spread.
_LINEAR, _INTO_NET, _TO_STATE, _TO_OUTPUT = range(4)
# The least variance of a state, or of its change in a step, that counts as one.
_STILL = 1e-6
# A start with larger errors is beyond help.
_RUNAWAY = 1e6


class Errors(NamedTuple):
    """Of each output."""

    rms: np.ndarray
    #: How many in a row say as much as one that is independent.
    span: np.ndarray
    count: np.ndarray  # type: ignore[assignment]

    @classmethod
    def of(cls, errors: np.ndarray, known: np.ndarray) -> "Errors":
        """The span is Bartlett's sum of squared autocorrelations."""
        count = known.sum(axis=(0, 1))
        power = np.square(abs(np.fft.rfft(errors, 2 * len(errors), axis=0))).sum(axis=1)
        lags = min(len(errors), count.max() // 20 + 1)
        covariance = np.fft.irfft(power, axis=0)[:lags] / np.maximum(count, 1)
        variance = covariance[0] + tuning.FIT.least_noise**2
        return cls(np.sqrt(variance), 1 + 2 * np.square(covariance[1:] / variance).sum(0), count)

    @property
    def noise(self) -> np.ndarray:
        """The size of independent errors that would say as much."""
        return self.rms * np.sqrt(self.span)

    @property
    def are_noise(self) -> bool:
        """Whether they are so white, or so small, that a better model is unlikely."""
        tuned = tuning.FIT
        return bool(((self.span < tuned.white_span) | (self.rms < 2 * tuned.least_noise)).all())


class Fit(NamedTuple):
    """A system with standardised states, and what fitting it has shown."""

    system: System
    errors: Errors
    #: The nats that it takes to specify the weights; infinite if they are of no use.
    complexity: float = np.inf
    #: For each group of weights, a factor on its family's spread.
    factors: np.ndarray = np.ones(4)
    #: Whether it is a first guess, or has come straight from one.
    is_rough: bool = False

    def gain_over(self, other: "Fit") -> float:
        """The logarithm of how many times as probable it makes the data as the other does."""
        if np.isinf([self.complexity, other.complexity]).any():
            return np.inf if self.complexity < other.complexity else -np.inf
        own, others = self.errors, other.errors
        closer = np.log(others.rms / own.rms)
        span = np.where(
            abs(closer) > tuning.FIT.beyond_doubt,
            np.where(closer > 0, own.span, others.span),
            1 + tuning.FIT.doubt * (np.maximum(own.span, others.span) - 1),
        )
        independent = np.minimum(own.count, others.count) / span
        return independent @ closer - self.complexity + other.complexity


def fitted(
    device: Backend, start: Fit, windows: Windows, rounds: int, is_late: Callable[[], bool]
) -> Fit:
    """Minimise the simulation error. After each round the noise and the priors are estimated."""
    tuned, system, factors = tuning.FIT, start.system, start.factors
    first = initial_states(device, system, windows, start.errors.noise, np.zeros((1, system.order)))
    shooting = Shooting(device, windows, system, first)
    if not abs(shooting.errors).max() < _RUNAWAY:
        raise OverflowError("the simulation runs away from the start")
    groups, spreads = _groups_and_spreads(system, shooting.simulator.states(), windows)
    centre, updates = system.vector * (groups == _LINEAR), shooting.updates()
    # A double integrator's poles must have room to pass the unit circle on their way to it.
    complexity, radius = start.complexity, 1 + (start.is_rough / len(windows.inputs))
    for _ in range(rounds):
        errors = Errors.of(shooting.errors, windows.known)
        # The errors that new units are to remove are correlated, and would pass for much noise.
        has_new_units = not shooting.system.from_hidden.any(axis=1).all()
        prior = Prior(centre, (factors[groups] * spreads) ** -2, radius)
        shooting.weigh(errors.rms if has_new_units else errors.noise, prior)
        values = [shooting.value()]
        for value in islice(updates, tuned.updates):
            values.append(value)
            if is_late() or 0 < values[-2] - value < tuned.least_gain / tuned.updates**2:
                break
        determined, complexity = shooting.posterior()
        if is_late() or values[0] - values[-1] < tuned.least_gain:
            break
        squares = np.bincount(groups, (shooting.system.vector / spreads) ** 2, len(factors))
        counts = np.bincount(groups, determined, len(factors))
        factors = np.sqrt((squares + tuned.conviction) / (counts + tuned.conviction))
        factors[_LINEAR] = 1
    states = shooting.simulator.states()[windows.known.any(axis=2)]
    errors = Errors.of(shooting.errors, windows.known)
    return Fit(_standardised(shooting.system, states), errors, complexity, factors, start.is_rough)


def _groups_and_spreads(
    system: System, states: np.ndarray, windows: Windows
) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of the system's `vector`."""
    tuned, n, results = tuning.FIT, system.order, system.results
    family = tuning.SEARCH.families[system.activation]
    groups = system.with_vector(np.full(len(system.vector), _LINEAR))
    groups.matrix[:, results:] = _INTO_NET
    groups.from_hidden[:, :n], groups.from_hidden[:, n:] = _TO_STATE, _TO_OUTPUT
    usual = np.array(
        [tuned.linear_spread, family.into, family.out, family.out * tuned.sensor_share]
    )
    spreads = system.with_vector(usual[groups.vector])
    changes = np.diff(states, axis=0)[windows.known[1:].any(axis=2)]
    rates = np.sqrt(np.square(changes).sum(axis=0) / max(len(changes), 1) + _STILL)
    spreads.matrix[:, :n] *= rates
    spreads.from_hidden[:, :n] *= rates
    spreads.matrix[: -n - 1, results:] *= tuned.input_share
    spreads.matrix[-n - 1, results:] *= tuned.bias_share
    return groups.vector, spreads.vector


def _standardised(system: System, states: np.ndarray) -> System:
    """In coordinates in which these states have no mean, and the identity as covariance."""
    centred = states - (mean := states.mean(axis=0))
    values, vectors = np.linalg.eigh(centred.T @ centred / len(states))
    return system.in_coordinates(mean, vectors * np.sqrt(values.clip(_STILL)) @ vectors.T)
