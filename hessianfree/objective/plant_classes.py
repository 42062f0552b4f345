"""Closing the loop of a `Plant` subclass, which does not say how its inputs follow the net.

Experiments show that. If each input is the net's last output times one matrix, plus anything that
the net cannot change, then the recording of a rollout makes a closed loop. Any other is refused.
No trial can go everywhere, so each batch is also tried where the net itself takes the plant.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from hessianfree.control.loop import Dynamics
from hessianfree.control.maps import MatrixMap
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import Plant
from hessianfree.objective.data import Dataset
from hessianfree.objective.episodes import Episodes
from hessianfree.support.borrowing import borrowed

# The share of a change in the inputs that may go unexplained. A plant may compute in float32.
_ROUNDING = 1e-5
# An entry of the matrix is rounded to so many digits, so that a plain copy stays exact.
_DIGITS = 10
# Besides small noise, the trials hold the net's values at about these sizes, to meet any limit.
_FAR = 30, 1e4
# A batch is tried with weights that differ by this share, and may then be off by a smaller one.
_NUDGE, _BATCH_ROUNDING = 0.03, 1e-4

_NONLINEAR = "its inputs are not a linear function of the net's last output"
_MOVING_TARGETS = "its targets depend on the net's outputs, or on chance during a rollout"


class LinearFeedback:
    """The loop in which a net's next input is its output times `matrix`, plus an offset."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._matrix = matrix
        outputs, inputs = matrix.shape
        # The state is the last output, and the offsets are the signals.
        step, observe = MatrixMap(None, np.eye(outputs)), MatrixMap(matrix, np.eye(inputs))
        self._dynamics = Dynamics(step, observe, None, inputs)

    def episodes(self, recording: Dataset, outputs: np.ndarray) -> Episodes:
        """Those that repeat a rollout in which the net gave these outputs."""
        offsets = np.array(recording.inputs)
        offsets[:, 1:] -= outputs[:, :-1] @ self._matrix
        inputs = np.concatenate([np.zeros_like(outputs), offsets], axis=-1)
        return Episodes(inputs, recording.targets, self._dynamics)

    def confirm(
        self, plant: Plant, model: Model, weights: np.ndarray, roll_out: Callable[[Any], Any]
    ) -> None:
        """Refuse a plant that is not linear where these weights take it, and leave it as it is.

        ``roll_out(weights)`` gives the inputs, the outputs and the targets.
        """
        trial, noise = _Trial(plant, model), np.random.default_rng(0).standard_normal(len(weights))
        nudged = weights + (_NUDGE * noise * (abs(weights) + _NUDGE)).astype(weights.dtype)
        with borrowed(*trial.parts), suppress(OverflowError):  # the batch itself will report it
            trial.reset()
            found = []
            for each in weights, nudged:
                with borrowed(*trial.parts):
                    for part in trial.parts:  # both have the same start, even if it is drawn
                        vars(part)["reset"] = lambda *_: None
                    found.append(roll_out(each))
            inputs, outputs, targets = zip(*found, strict=True)
            fed = [each[:, :-1] @ self._matrix for each in outputs]
            misses = (inputs[1][:, 1:] - fed[1]) - (inputs[0][:, 1:] - fed[0])
            sizes = abs(inputs[0]).max(axis=1, keepdims=True) + abs(inputs[1][:, 1:])
            sizes += (abs(outputs[0]) + abs(outputs[1]))[:, :-1] @ abs(self._matrix)
            if (abs(misses) > _BATCH_ROUNDING * sizes).any():
                _refuse(plant, f"{_NONLINEAR} where this net takes it")
            if not _are_same(*map(np.asarray, targets)):
                _refuse(plant, _MOVING_TARGETS)


def feedback_of(plant: Plant, model: Model) -> LinearFeedback | None:
    """That of a plant which feeds a model; None if it has none, or its loop is to stay open."""
    if plant.open_loop or not model.sequential:
        return None
    trial, width = _Trial(plant, model), model.shapes[-1].width
    rows = plant.shape[0] * (plant.shape[1] - 1)
    with borrowed(*trial.parts):
        trial.reset()
        first = trial.run(0)
        if first is None or not rows:  # the rollout itself will say what is wrong with the plant
            return None
        others = [trial.run(seed) for seed in range(1, 2 + 4 * width // rows)]
        others += filter(None, map(trial.run_far, _FAR))
        trial.reset()
        again = trial.run(0)
    inputs, outputs = (
        np.concatenate([other[index] - first[index] for other in others]) for index in range(2)
    )
    if not all(_are_same(other[2], first[2]) for other in others):
        _refuse(plant, _MOVING_TARGETS)
    if not inputs.any():
        return None
    if trial.layers and not _are_same(again[1], first[1]):
        _refuse(plant, "as a layer it does not repeat a rollout after reset(), as a trial needs")
    matrix = _fitted(*(x.reshape(-1, x.shape[-1]) for x in (outputs[:, :-1], inputs[:, 1:])))
    if matrix is None or inputs[:, 0].any():
        _refuse(plant, _NONLINEAR)
    return LinearFeedback(matrix)


class _Trial:
    """Rollouts in which random numbers stand in for the net."""

    def __init__(self, plant: Plant, model: Model) -> None:
        self._plant, self._model = plant, model
        self.layers = {i: f for i, f in enumerate(model.activations) if isinstance(f, Plant)}
        self.parts = list({id(each): each for each in [plant, *self.layers.values()]}.values())

    def reset(self) -> None:
        for part in self.parts:
            part.reset()

    def run_far(self, size: float) -> Any:
        """Like `run`; None if the plant cannot take values of that size."""
        with suppress(Exception):
            found = self.run(int(size), size)
            return found if np.isfinite(found[0]).all() and np.isfinite(found[1]).all() else None

    def run(self, seed: int, held: float = 0) -> Any:
        """The inputs, outputs and targets, from the state after `reset`; None for wrong shapes."""
        plant, model, rng = self._plant, self._model, np.random.default_rng(seed)
        count, steps = plant.shape[:2]
        inputs, outputs = [], [np.zeros((count, model.shapes[-1].width))]
        indices = sorted({*self.layers, model.last})
        means = {i: held * rng.standard_normal((count, model.shapes[i].width)) for i in indices}
        with borrowed(*self.parts):
            for _ in range(steps):
                inputs.append(np.array(plant(outputs[-1].copy()), float))
                for index, mean in means.items():
                    values = rng.normal(mean, 1 + held)
                    if index in self.layers or not model.activations[index].stateful:
                        values = np.array(model.activations[index].activation(values), float)
                outputs.append(values)
                shapes = inputs[-1].shape, values.shape
                if shapes != ((count, model.shapes[0].width), outputs[0].shape):
                    return None
            targets = np.array(plant.get_vecs()[1])
        return np.stack(inputs, axis=1), np.stack(outputs[1:], axis=1), targets


def _are_same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _fitted(causes: np.ndarray, effects: np.ndarray) -> np.ndarray | None:
    """The matrix from rows of one to those of the other, if there is one."""
    both = np.hstack([causes, effects])
    sizes = abs(both).max(axis=1, keepdims=True)
    counts = (np.isfinite(sizes) & (sizes > 0))[:, 0]  # random commands may blow a plant up
    causes, effects = np.hsplit(both[counts] / sizes[counts], [causes.shape[1]])
    matrix = np.linalg.lstsq(causes, effects)[0]
    misses = abs(causes @ matrix - effects).max(axis=0, initial=0)
    is_linear = counts.any() and (misses <= _ROUNDING * abs(effects).max(axis=0)).all()
    if not is_linear:
        return None
    unit = 10 ** np.ceil(np.log10(abs(matrix).max()))
    return (matrix / unit).round(_DIGITS) * unit


def _refuse(plant: Plant, reason: str) -> NoReturn:
    raise ValueError(
        f"derivatives cannot go round the loop of {type(plant).__name__}, because {reason}. Give "
        "its step function to hf.StepPlant instead, or set its attribute open_loop = True to "
        "treat the recorded inputs as fixed"
    )
