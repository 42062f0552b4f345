"""Estimating initial states from the first measurements."""

import numpy as np

from hessianfree.backend import Backend
from hessianfree.identification import tuning
from hessianfree.identification.records import Windows
from hessianfree.identification.simulator import Simulator
from hessianfree.identification.system import System


def initial_states(
    device: Backend, system: System, windows: Windows, noise: np.ndarray, guesses: np.ndarray
) -> np.ndarray:
    """The most probable state of each window, searched for from each of some guesses."""
    count, steps = windows.inputs.shape[1], len(windows.inputs)
    each = Windows(*(np.repeat(part, len(guesses), axis=1) for part in windows))
    states = np.tile(guesses, (count, 1))
    # A long nonlinear simulation has many local minima, so the first steps lead the way.
    for head in sorted({min(tuning.FIT.head, steps) if system.hidden else steps, steps}):
        states, costs = _refined(device, system, each.head(head), noise, states)
    best = costs.reshape(count, -1).argmin(axis=1)
    return states.reshape(count, len(guesses), -1)[np.arange(count), best]


def _refined(
    device: Backend, system: System, windows: Windows, noise: np.ndarray, guesses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Better states, and their costs in nats. Each takes Gauss-Newton steps of its own length."""
    tuned, simulator = tuning.FIT, Simulator(device, system, windows.inputs)
    factors, precision = windows.known / noise, tuned.state_spread**-2

    def costs_at(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = windows.errors_of(simulator.run(system, states)) * factors
        costs = (np.square(errors).sum(axis=(0, 2)) + precision * np.vecdot(states, states)) / 2
        return np.nan_to_num(costs, nan=np.inf, posinf=np.inf), errors

    states, shares = guesses.copy(), np.ones((len(guesses), 1))
    with np.errstate(all="ignore"):
        for _ in range(tuned.state_updates):
            costs, errors = costs_at(states)
            jacobian = simulator.by_first() * factors[..., None]
            gram = np.einsum("twoi,twoj->wij", jacobian, jacobian) + precision * np.eye(
                system.order
            )
            gradient = np.einsum("twoi,two->wi", jacobian, errors) + precision * states
            inverses = np.linalg.pinv(np.nan_to_num(gram, posinf=0, neginf=0), hermitian=True)
            steps = shares * np.vecdot(inverses, gradient[:, None])
            after = costs_at(states - steps)[0]
            is_better = after < costs
            states[is_better] -= steps[is_better]
            shares = np.where(is_better[:, None], np.minimum(2 * shares, 1), shares / 4)
            costs = np.minimum(costs, after)
            if not (np.vecdot(steps, gradient) > tuned.state_tolerance).any():
                break
    return states, costs
