"""Simulated systems are identified at the defaults. Errors are on other inputs, without noise."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import signal

import hessianfree as hf


def linear(poles, gain=1.0, delay=0):
    """Complex poles come with their conjugates."""
    poles = [*poles, *(np.conj(pole) for pole in poles if np.imag(pole))]
    return lambda u: signal.lfilter([0] * (1 + delay) + [gain], np.poly(poles).real, u)


def resonances(*angles):
    return lambda u: sum(linear([0.9 * np.exp(1j * angle)], np.sin(angle))(u) for angle in angles)


def pendulum(u):
    angles, speed = np.zeros(len(u)), 0
    for step in range(1, len(u)):
        speed += 0.4 * (0.45 * u[step - 1] - 0.3 * speed - np.sin(angles[step - 1]))
        angles[step] = angles[step - 1] + 0.4 * speed
    return angles


class Case(NamedTuple):
    system: object
    steps: int
    #: As shares of the output's spread.
    noise: float
    most_error: float
    #: For how many steps the input is held.
    hold: int = 1
    #: What has to be found, if the system is linear.
    order: int | None = None


SYSTEMS = {
    "first order": Case(linear([0.9]), 300, 0.1, 0.05, order=1),
    "third order, short": Case(linear([0.7, 0.6 + 0.6j]), 150, 0.1, 0.1, order=3),
    "dead time": Case(linear([0.75 + 0.3j], delay=20), 600, 0.03, 0.03, hold=5, order=2),
    "light damping": Case(linear([0.998 * np.exp(0.3j)]), 1500, 0.05, 0.03, order=2),
    "integrator": Case(linear([1, 0.8]), 1000, 0.01, 0.05, order=2),
    "slow": Case(linear([0.995, 0.98]), 3000, 0.05, 0.04, hold=150, order=2),
    "eighth order": Case(resonances(0.2, 0.7, 1.3, 2.1), 800, 0.03, 0.03, order=8),
    "saturating sensor": Case(lambda u: linear([0.8])(u).clip(-1, 1.5), 500, 0.03, 0.06),
    "saturating input": Case(lambda u: linear([0.6 + 0.5j])(u.clip(-1, 0.7)), 600, 0.03, 0.06),
    "pendulum": Case(pendulum, 800, 0.02, 0.12),
    "mostly noise": Case(lambda u: np.tanh(linear([0.8])(u)), 500, 0.7, 0.4),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_a_system_is_identified(name, seed=0):
    case, rng = SYSTEMS[name], np.random.default_rng(seed)

    def record(steps):
        u = np.repeat(rng.standard_normal(steps + 100), case.hold)[: steps + 100]
        return 5 + 1e3 * u[100:], case.system(u)[100:] - 40

    (u, y), (u_test, y_test) = record(case.steps), record(1000)
    spread = y.std()
    y, y_init = (x + rng.normal(0, case.noise * spread, len(x)) for x in (y, y_test[:100]))
    model = hf.StateSpaceModel(random_state=seed).fit(u, y)
    errors = (model.simulate(u_test, y_init) - y_test)[100:]
    assert np.sqrt(np.mean(errors**2)) < case.most_error * spread
    assert model.rmse_[0] < 1.3 * case.noise * spread
    if case.order:
        assert case.order <= model.order_ <= case.order + 1
