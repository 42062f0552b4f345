"""Multiple shooting: the simulation error over windows, each from an initial state of its own.

The objective is in nats, and is minimised by the library's exact Gauss-Newton steps. Its vectors
and matrices are small, and stay on the host.
"""

from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hessianfree.backend import Backend, NumpyBackend, Precision
from hessianfree.identification import tuning
from hessianfree.identification.records import Windows
from hessianfree.identification.simulator import Simulator
from hessianfree.identification.system import System
from hessianfree.objective.contract import Curvature
from hessianfree.objective.sizes import Capabilities, Sizes
from hessianfree.optimizers.choice import Choice, Method
from hessianfree.optimizers.coordinates import GivenCoordinates
from hessianfree.optimizers.gauss_newton import GaussNewtonState, GaussNewtonStepper
from hessianfree.optimizers.options import Options
from hessianfree.optimizers.preconditioners import Point, Preconditioner
from hessianfree.optimizers.strategies import ShortSolves

# The share of its diagonal that keeps a matrix positive despite rounding.
_ROUNDING = 1e-14


class Prior(NamedTuple):
    """Independent Gaussians, and the radius beyond which the linear part's poles are penalised."""

    centre: np.ndarray
    precision: np.ndarray
    radius: float = 1


class Arrow(NamedTuple):
    """A symmetric matrix in which each window's initial state meets only the system's weights."""

    shared: np.ndarray
    #: For each window, its state by the weights, and by itself.
    across: np.ndarray
    own: np.ndarray

    def apply(self, v: np.ndarray, out: np.ndarray) -> None:
        """Multiply a vector."""
        weights, states = self.split(v)
        out[: len(weights)] = self.shared @ weights + np.tensordot(states, self.across)
        out[len(weights) :] = (self.across @ weights + np.vecdot(self.own, states[:, None])).ravel()

    def split(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of a vector's weights and states."""
        return v[: len(self.shared)], v[len(self.shared) :].reshape(len(self.own), -1)

    def without_states(self, shift: float) -> tuple[np.ndarray, np.ndarray]:
        """With a shift: the Schur complement, and the inverses of the states' own blocks."""
        own = self.own + shift * np.eye(self.own.shape[1])
        inverses = np.linalg.inv(own + _ROUNDING * own * np.eye(own.shape[1]))
        flat = (-1, len(self.shared))
        rest = self.shared - self.across.reshape(flat).T @ (inverses @ self.across).reshape(flat)
        return rest + np.diag(shift + _ROUNDING * np.diag(self.shared)), inverses


class Shooting:
    """A `VectorObjective` of a system's `vector` and the windows' initial states.

    Attributes
    ----------
    errors : ndarray
        Of the outputs at the current weights, and zeros where there is no measurement.
    """

    backend = NumpyBackend(np.float64)

    def __init__(
        self, device: Backend, windows: Windows, system: System, first: np.ndarray
    ) -> None:
        self.windows, self.count, self._shape = windows, len(first), system
        # In this unit a window's state has about a weight's curvature, and so suits its damping.
        self._unit = np.sqrt(self.count)
        self.weights = np.concatenate([system.vector, first.ravel() / self._unit])
        self._size = len(system.vector)
        self.simulator, self._trial = (Simulator(device, system, windows.inputs) for _ in range(2))
        self._move()

    @property
    def system(self) -> System:
        """A copy of the current one."""
        return self._shape.with_vector(self.weights[: self._size].copy())

    @property
    def first(self) -> np.ndarray:
        """The windows' current initial states."""
        return self._first_in(self.weights)

    def weigh(self, noise: np.ndarray, prior: Prior) -> None:
        """Set the size of each output's errors, and the prior of the system's `vector`."""
        self._factors, self._radius = self.windows.known / noise, prior.radius
        states = np.zeros(len(self.weights) - self._size)
        self._centre = np.concatenate([prior.centre, states])
        of_states = (self._unit / tuning.FIT.state_spread) ** 2
        self._precision = np.concatenate([prior.precision, states + of_states])
        vars(self).pop("gram", None)

    def updates(self) -> Iterator[float]:
        """Move downhill for as long as the caller goes on; give the value after each step."""
        method: Method[Any] = Method(Choice("exact", 1, self.count), ShortSolves, _Inverse)
        readout: Any = SimpleNamespace(damping=tuning.FIT.first_damping * (self._factors**2).sum())
        stepper = GaussNewtonStepper(
            readout,
            lambda: Options("exact", 1, 0),
            lambda *_: method,
            GivenCoordinates(),
            GaussNewtonState(),
        )
        steps, count, outputs = self.errors.shape
        sizes = Sizes(
            len(self.weights), 0, count, count, steps, steps * outputs, True, Capabilities.none()
        )
        while True:
            with np.errstate(all="ignore"):
                self.weights += stepper.step(stepper.plan(sizes, self.backend), self, None)
            self._move()
            yield self.value()

    @cached_property
    def gram(self) -> Arrow:
        """The Gauss-Newton matrix."""
        size, (_, slopes) = self._size, self._instability(self.weights)
        shared, by_state = slopes.T @ slopes + np.diag(self._precision[:size]), []
        for chunk in self.simulator.jacobians(self._factors):
            rows = chunk.reshape(-1, chunk.shape[2])
            shared += (rows.T @ rows)[:size, :size]
            by_state.append(chunk[:, :, size:].swapaxes(1, 2) @ chunk)
        across, own = np.split(self._unit * np.concatenate(by_state), [size], axis=2)
        return Arrow(
            shared, across.copy(), self._unit * own + self._precision[-1] * np.eye(own.shape[1])
        )

    def posterior(self) -> tuple[np.ndarray, float]:
        """How far the data determine each weight, from 0 to 1; and the nats that all of them cost.

        The cost is that of Occam's factor (MacKay 1992), and includes the initial states.
        """
        rest, inverses = self.gram.without_states(0)
        of_weights, of_states = self._precision[: self._size], self._precision[-1]
        values, vectors = np.linalg.eigh(rest / np.sqrt(np.outer(of_weights, of_weights)))
        values = values.clip(1)  # only rounding can leave less curvature than the prior's
        shrinkage = np.log(values).sum() - np.linalg.slogdet(of_states * inverses)[1].sum()
        distance = self._precision @ (self.weights - self._centre) ** 2
        return vectors**2 @ (1 - 1 / values), float(distance + shrinkage) / 2

    def value(self) -> float:
        return self._value(self.weights, self.errors)

    def value_at(self, weights: np.ndarray) -> float:
        self._tried = weights.copy(), self._errors(self._trial, weights)
        return self._value(*self._tried)

    def write_value(self, out: np.ndarray, weights: np.ndarray | None = None) -> None:
        out[0] = self.value() if weights is None else self.value_at(weights)

    def gradient(self) -> np.ndarray:
        return self._pulled_back(self.weights, self.errors)

    def gradient_after_trial(self) -> np.ndarray:
        return self._pulled_back(*self._tried)

    def curvature(self, precision: Precision) -> Curvature:
        return Curvature(self.gram.apply, recordable=False)

    def replay_key(self) -> None:
        return None

    def _move(self) -> None:
        self.errors = self._errors(self.simulator, self.weights)
        vars(self).pop("gram", None)

    def _first_in(self, weights: np.ndarray) -> np.ndarray:
        return self._unit * weights[self._size :].reshape(self.count, -1)

    def _errors(self, simulator: Simulator, weights: np.ndarray) -> np.ndarray:
        outputs = simulator.run(self._shape.with_vector(weights), self._first_in(weights))
        return self.windows.errors_of(outputs)

    def _value(self, weights: np.ndarray, errors: np.ndarray) -> float:
        total = (
            np.square(errors * self._factors).sum()
            + self._precision @ (weights - self._centre) ** 2
        )
        if not np.isfinite(total):
            return np.inf
        return float(total + np.square(self._instability(weights)[0]).sum()) / 2

    def _pulled_back(self, weights: np.ndarray, errors: np.ndarray) -> np.ndarray:
        by_system, by_first = self.simulator.pull_back(errors * self._factors**2)
        excess, slopes = self._instability(weights)
        gradient = np.concatenate([by_system + excess @ slopes, self._unit * by_first.ravel()])
        return gradient + self._precision * (weights - self._centre)

    def _instability(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Residuals for the linear part's poles beyond the radius, and their Jacobian.

        Such a pole can fit a drift within a window, and blows up in a longer simulation.
        """
        transition = self._shape.with_vector(weights).transition
        if abs(np.linalg.eigvals(transition)).max() <= self._radius:
            return np.zeros(0), np.zeros((0, self._size))
        poles, vectors = np.linalg.eig(transition)
        (outside,) = np.nonzero(abs(poles) > self._radius)
        slopes = np.zeros((len(outside), self._size))
        for row, index in zip(slopes, outside, strict=True):
            by_entry = np.outer(np.linalg.pinv(vectors)[index], vectors[:, index])
            self._shape.with_vector(row).transition[...] = (by_entry / np.sign(poles[index])).real
        stiffness = np.sqrt(self.windows.known.sum()) / tuning.FIT.instability
        return stiffness * (abs(poles[outside]) - self._radius), stiffness * slopes


class _Inverse(Preconditioner[Shooting]):
    """That of the damped `Arrow`. Eliminating the states leaves a matrix of the weights alone."""

    is_exact = True

    def __init__(self, objective: Shooting) -> None:
        super().__init__(objective.backend, len(objective.weights))

    def fit(self, point: Point[Shooting], shift: float) -> None:
        self._gram = point.objective.gram
        self.damp(shift)

    def damp(self, shift: float) -> None:
        rest, self._inverses = self._gram.without_states(shift)
        self._root = np.zeros_like(rest)
        Shooting.backend.inverse_root(rest, self._root)

    def apply(self, residual: np.ndarray, out: np.ndarray) -> None:
        across, (weights, states) = self._gram.across, self._gram.split(residual)
        reduced = weights - np.tensordot(np.vecdot(self._inverses, states[:, None]), across)
        weights = self._root.T @ (self._root @ reduced)
        states = np.vecdot(self._inverses, (states - across @ weights)[:, None])
        out[:] = np.concatenate([weights, states.ravel()])

    def replay_key(self) -> None:
        return None
