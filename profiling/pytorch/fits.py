"""Classic least-squares problems, written for NumPy and PyTorch alike.

``data/nist_strd.json`` has the data, starts and certified results of the 27 nonlinear regressions
in NIST's Statistical Reference Datasets. The others are from Moré, Garbow and Hillstrom (1981).
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: Takes the module (NumPy or PyTorch), the parameters and the columns of the inputs.
Model = Callable[..., Any]


class Fit(NamedTuple):
    """A model, its data, its least sum of squares and where to start."""

    name: str
    model: Model
    x: np.ndarray
    y: np.ndarray
    least: float
    published_starts: list[np.ndarray]
    solution: np.ndarray
    deviations: np.ndarray | None = None

    def random_starts(self, count: int, seed: int) -> list[np.ndarray]:
        """Starts at which each parameter is off by a factor of up to ten, either way."""
        rng = np.random.default_rng([seed, *self.name.encode()])
        return list(self.solution * 10 ** rng.uniform(-1, 1, (count, self.solution.size)))


def _decays(m: Any, b: Any, x: Any) -> Any:
    return b[0] * m.exp(-b[1] * x) + b[2] * m.exp(-b[3] * x) + b[4] * m.exp(-b[5] * x)


def _peaks(m: Any, b: Any, x: Any) -> Any:
    peaks = sum(b[i] * m.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * m.exp(-b[1] * x) + peaks


def _cubics(m: Any, b: Any, x: Any) -> Any:
    return (b[0] + x * (b[1] + x * (b[2] + x * b[3]))) / (1 + x * (b[4] + x * (b[5] + x * b[6])))


def _cycles(m: Any, b: Any, x: Any) -> Any:
    angles = ((2 * math.pi * x / period, i) for period, i in [(12, 1), (b[3], 4), (b[6], 7)])
    return b[0] + sum(b[i] * m.cos(angle) + b[i + 1] * m.sin(angle) for angle, i in angles)


def _saturation(m: Any, b: Any, x: Any) -> Any:
    return b[0] * (1 - m.exp(-b[1] * x))


def _damped_ratio(m: Any, b: Any, x: Any) -> Any:
    return m.exp(-b[0] * x) / (b[1] + b[2] * x)


_NIST: dict[str, Model] = {
    "Bennett5": lambda m, b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _damped_ratio,
    "Chwirut2": _damped_ratio,
    "DanWood": lambda m, b, x: b[0] * x ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda m, b, x: b[0] / b[1] * m.exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _peaks,
    "Gauss2": _peaks,
    "Gauss3": _peaks,
    "Hahn1": _cubics,
    "Kirby2": lambda m, b, x: (b[0] + x * (b[1] + x * b[2])) / (1 + x * (b[3] + x * b[4])),
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "Lanczos3": _decays,
    "MGH09": lambda m, b, x: b[0] * x * (x + b[1]) / (x * (x + b[2]) + b[3]),
    "MGH10": lambda m, b, x: b[0] * m.exp(b[1] / (x + b[2])),
    "MGH17": lambda m, b, x: b[0] + b[1] * m.exp(-x * b[3]) + b[2] * m.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda m, b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda m, b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda m, b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda m, b, x, z: b[0] - b[1] * x * m.exp(-b[2] * z),
    "Rat42": lambda m, b, x: b[0] / (1 + m.exp(b[1] - b[2] * x)),
    "Rat43": lambda m, b, x: b[0] / (1 + m.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda m, b, x: b[0] - b[1] * x - m.arctan(b[2] / (x - b[3])) / math.pi,
    "Thurber": _cubics,
}


def nist() -> Iterator[Fit]:
    """NIST's regressions, with both of their starts."""
    table = json.loads((Path(__file__).parent / "data" / "nist_strd.json").read_text())
    for name, row in table.items():
        x, y, starts, solution = (np.array(row[k]) for k in ("x", "y", "starts", "certified"))
        y = np.log(y) if name == "Nelson" else y  # as its model is stated
        yield Fit(
            name,
            _NIST[name],
            x,
            y,
            row["squares"],
            list(starts),
            solution,
            np.array(row["deviations"]),
        )


def more_garbow_hillstrom() -> Iterator[Fit]:
    """Their exponential and badly scaled problems that have an exact fit, from 1, 10 and 100 x₀."""
    tenths, hundredths = np.arange(1, 14) / 10, np.arange(1, 100) / 100
    problems: list[tuple[str, Model, np.ndarray, list[float], list[float]]] = [
        (
            "Powell badly scaled",
            lambda m, b, x: m.stack([1e4 * b[0] * b[1], m.exp(-b[0]) + m.exp(-b[1])]),
            tenths,
            [0, 1],
            [1.0981593296998e-5, 9.1061467398665],
        ),
        (
            "Brown badly scaled",
            lambda m, b, x: m.stack([b[0], b[1], b[0] * b[1]]),
            tenths,
            [1, 1],
            [1e6, 2e-6],
        ),
        (
            "Box 3D",
            lambda m, b, x: (
                m.exp(-x * b[0]) - m.exp(-x * b[1]) - b[2] * (m.exp(-x) - m.exp(-10 * x))
            ),
            tenths[:10],
            [0, 10, 20],
            [1, 10, 1],
        ),
        (
            "Biggs EXP6",
            lambda m, b, x: (
                b[2] * m.exp(-x * b[0]) - b[3] * m.exp(-x * b[1]) + b[5] * m.exp(-x * b[4])
            ),
            tenths,
            [1, 2, 1, 1, 1, 1],
            [1, 10, 1, 5, 4, 3],
        ),
        (
            "Gulf",
            lambda m, b, x: m.exp(-(((x - b[1]) ** 2) ** (b[2] / 2)) / b[0]),
            25 + (-50 * np.log(hundredths)) ** (2 / 3),
            [5, 2.5, 0.15],
            [50, 25, 1.5],
        ),
    ]
    for name, model, x, start, solution in problems:
        starts = [np.array(start, float) * factor for factor in (1, 10, 100)]
        exact = np.array(solution, float)
        yield Fit(name, model, x[None], model(np, exact, x), 0.0, starts, exact)
