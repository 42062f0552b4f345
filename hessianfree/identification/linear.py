"""Linear starts from least squares: dead times, and systems by subspace identification."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hessianfree.identification import tuning
from hessianfree.identification.records import Records, interpolated
from hessianfree.identification.system import System

# It keeps a covariance positive where inputs do not excite every frequency.
_ROUNDING = 1e-10


def dead_times(records: Records) -> np.ndarray:
    """For each input, the steps that a long ARX model can do without, but for the usual one."""
    tuned, width = tuning.LINEAR, records.inputs[0].shape[1]
    lags = min(tuned.longest_delay, _longest_span(records) * 2 // 3)
    if lags < 4:
        return np.zeros(width, int)
    u, y = _stretches(records, lags + 1)
    past = y[:, -1 - min(tuned.output_lags, lags) : -1].reshape(len(y), -1)
    delays = []
    for index in range(width):
        others = np.delete(u, index, axis=2).reshape(len(u), -1)
        # With the latest values last, each column of the factor shows what one more step adds.
        sources = np.hstack([np.ones((len(u), 1)), past, others, u[:, :, index], y[:, -1]])
        covariance = sources.T @ sources
        root = np.linalg.cholesky(covariance + _ROUNDING * len(u) * np.eye(len(covariance)))
        outputs = y.shape[2]
        squares = root[-outputs:, -outputs - lags - 1 :] ** 2
        errors = np.cumsum(squares[:, ::-1], axis=1)[:, outputs - 1 : -1]
        cost = len(u) * np.log(errors) - np.log(len(u)) * np.arange(lags + 1)
        best = int(cost.sum(axis=0).argmin())
        delays.append(max(best - 1, 0) if best < lags else 0)
    return np.array(delays)


class Subspace:
    """States as what the past says of the future (Van Overschee and De Moor 1994)."""

    def __init__(self, records: Records, horizon: int, ridge: float) -> None:
        self._regression = partial(_regression, ridge=ridge)
        horizon = max(1, min(horizon, _longest_span(records) // 2))
        u, y = _stretches(records, 2 * horizon)
        both, rows = np.concatenate([u, y], axis=2), len(u)
        self._past, self._next_past = (both[:, t : t + horizon].reshape(rows, -1) for t in (0, 1))
        self._input, self._output = np.column_stack([u[:, horizon], np.ones(rows)]), y[:, horizon]
        coming = np.column_stack([u[:, horizon:].reshape(rows, -1), np.ones(rows)])
        past = self._past - coming @ self._regression(coming, self._past)
        to_future = self._regression(past, y[:, horizon:].reshape(rows, -1))
        predicted = past @ to_future
        self._to_states = to_future @ np.linalg.eigh(predicted.T @ predicted)[1][:, ::-1]

    def system(self, order: int, rng: np.random.Generator) -> System:
        """A stable one. States beyond those that the horizon shows have no effect yet."""
        to_states = self._to_states[:, :order]
        to_states = to_states / np.sqrt(np.square(self._past @ to_states).mean(axis=0) + 1e-100)
        sources = np.hstack([self._input, self._past @ to_states])
        matrix = self._regression(sources, np.hstack([self._next_past @ to_states, self._output]))
        system = System(matrix, np.zeros((0, matrix.shape[1])), to_states.shape[1])
        poles, vectors = np.linalg.eig(system.transition)
        if abs(poles).max() > 1:
            mirrored = poles / np.maximum(abs(poles), 1) ** 2
            system.transition[...] = (vectors * mirrored @ np.linalg.pinv(vectors)).real
        while system.order < order:
            system = system.with_another_state(rng.uniform(0, 0.9), rng)
        return system


def _longest_span(records: Records) -> int:
    """The most steps with which there are still several stretches for each of their values."""
    lengths = np.array([len(u) for u in records.inputs])
    columns = records.inputs[0].shape[1] + records.outputs[0].shape[1]
    spans = np.arange(2, tuning.LINEAR.most_columns // columns + 3)
    rows = np.maximum(lengths - spans[:, None] + 1, 0).sum(axis=1)
    return int(spans[rows >= tuning.LINEAR.rows_per_column * columns * spans].max(initial=2))


def _stretches(records: Records, span: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and outputs as (stretches, steps, columns). Those with unusual gaps are left out."""

    def cut(arrays: list[np.ndarray]) -> np.ndarray:
        views = [sliding_window_view(x, span, axis=0) for x in arrays if len(x) >= span]
        return np.concatenate(views).swapaxes(1, 2)

    gaps = cut([np.isnan(y) for y in records.outputs]).mean(axis=(1, 2))
    kept = gaps <= np.median(gaps)
    return cut(records.inputs)[kept], cut([*map(interpolated, records.outputs)])[kept]


def _regression(sources: np.ndarray, targets: np.ndarray, ridge: float) -> np.ndarray:
    diagonal = ridge * len(sources) * np.eye(sources.shape[1])
    return np.linalg.solve(sources.T @ sources + diagonal, sources.T @ targets)
