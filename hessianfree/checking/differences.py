"""Finite differences, and how a claimed derivative departs from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hessianfree.checking.report import Finding
from hessianfree.training.finite_differences import Derivative


class Accuracy(NamedTuple):
    """The step of a difference, the relative error allowed, and that of the function's values."""

    step: float
    tolerance: float
    rounding: float

    @staticmethod
    def of(results: Iterable[np.ndarray]) -> "Accuracy":
        """What suits a function with these results: it may compute in float32, whatever it gets."""
        single = any(
            # Round numbers, such as 0 or a limit, fit float32 without having been computed in it.
            np.array_equal(x.astype(np.float32), x) and np.any(x * 256 % 1)
            for x in results
        )
        return Accuracy(1e-3, 1e-2, 1e-6) if single else Accuracy(1e-6, 1e-4, 2e-15)


class Expected(NamedTuple):
    """Derivatives from differences, and by how much a claim may miss each."""

    value: np.ndarray
    margin: np.ndarray

    @staticmethod
    def of(derivatives: Sequence[Derivative], accuracy: Accuracy) -> "Expected":
        """Put derivatives side by side, on a last axis."""
        value, doubt = (np.stack(part, axis=-1) for part in zip(*derivatives, strict=True))
        # A step out of the function's domain says nothing about the derivative.
        unknown = ~np.isfinite(value + doubt)
        value, doubt = np.where(unknown, 0, value), np.where(unknown, np.inf, doubt)
        typical = np.median(abs(value[value != 0])) if value.any() else 0
        return Expected(value, doubt + accuracy.tolerance * (abs(value) + 0.01 * typical) + 1e-12)

    def misses(self, found: np.ndarray) -> np.ndarray:
        """Where `found` is wrong."""
        return ~(abs(found - self.value) <= self.margin)

    def fits(self, found: np.ndarray) -> bool:
        """Whether `found` is right everywhere."""
        return not self.misses(found).any()

    def factor(self, found: np.ndarray) -> float | None:
        """The one number by which `found` is too large, if there is such a number."""
        clear = abs(self.value) > 10 * self.margin
        if clear.sum() < 2:
            return None
        ratio = float(np.median(found[clear] / self.value[clear]))
        return ratio if ratio and np.isfinite(ratio) and self.fits(found / ratio) else None


def derivative(
    function: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    centre: np.ndarray,
    index: Any,
    accuracy: Accuracy,
) -> Derivative:
    """The derivative of `function`, which is `centre` at `point`, as ``point[index]`` moves.

    The second difference is the doubt, so either side's derivative passes at a kink.
    """
    step = np.zeros_like(point)
    step[index] = accuracy.step
    up, down = function(point + step), function(point - step)
    noise = abs(up - 2 * centre + down) + accuracy.rounding * abs(centre)
    value = (up - down) / (2 * accuracy.step)
    # Far from 0, the step itself is rounded.
    noise += accuracy.rounding * abs(point[step != 0]).max() * abs(value)
    return Derivative(value, noise / accuracy.step)


def compare(
    subject: str,
    expected: Expected,
    found: np.ndarray,
    place: Callable[..., str],
    scope: str,
    suspect: Callable[[], str] = str,
) -> Finding:
    """Judge a claim. `place` words an index, and `suspect` may name a mistake of its own kind."""
    misses = expected.misses(found)
    if not misses.any():
        if not np.isfinite(expected.margin).any():
            return Finding("wrong", subject, f"cannot be checked {scope}: no difference is finite")
        return Finding("ok", subject, f"{found.size} values match finite differences, {scope}")
    gaps = np.where(misses, np.nan_to_num(abs(found - expected.value), nan=np.inf), -1)
    worst = np.unravel_index(gaps.argmax(), gaps.shape)
    detail = (
        f"{misses.sum()} of {found.size} values differ from finite differences, {scope}. "
        f"The worst is {place(*worst)}: expected {expected.value[worst]:.6g}, "
        f"found {found[worst] + 0:.6g}"
    )
    return Finding("wrong", subject, detail, _pattern(expected, found) or suspect())


def first_fit(expected: Expected, repairs: Mapping[str, np.ndarray]) -> str:
    """The name of the first repaired claim that is right, or an empty string."""
    return next((name for name, found in repairs.items() if expected.fits(found)), "")


def region(name: str, points: np.ndarray, misses: np.ndarray) -> str:
    """Say so if the misses all lie to one side, or both sides, of the points that are right."""
    wrong, right = points[misses], points[~misses]
    if min(wrong.size, right.size) < 2:
        return ""
    if wrong.max() < right.min():
        return f"one branch: it is wrong only where {name} ≤ {wrong.max():.3g}"
    if wrong.min() > right.max():
        return f"one branch: it is wrong only where {name} ≥ {wrong.min():.3g}"
    if abs(wrong).min() > abs(right).max():
        return f"one branch: it is wrong only where |{name}| ≥ {abs(wrong).min():.3g}"
    return ""


def _pattern(expected: Expected, found: np.ndarray) -> str:
    if not np.isfinite(found).all():
        return "an overflow, a division by 0, or a NaN that is not masked"
    if not found.any():
        return "a derivative that was left out: it is 0 or None everywhere"
    if expected.fits(0 * found):
        return "the function is flat here, so the derivative belongs to another"
    if expected.fits(-found):
        return "the wrong sign"
    if ratio := expected.factor(found):
        times = f"{ratio:.4g}" if abs(ratio) > 0.9 else f"{ratio:.4g} = 1 / {1 / ratio:.4g}"
        return f"a constant factor: it is {times} times what it should be"
    offset = float(np.median(found - expected.value))
    if found.size > 1 and expected.fits(found - offset):
        return f"a constant term: it is off by {offset:.4g} everywhere"
    return ""
