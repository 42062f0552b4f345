"""A formula as single operations, in which whatever occurs twice is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hessianfree.formulas import plain

#: Of a formula and its derivatives together. It bounds the time that compiling them takes.
MOST_STEPS = 500
_LARGEST_EXPONENT = 1000  # a mantissa to this power is still a float64
_EXPONENTIALS = {"exp", "expm1", "sinh", "cosh"}
_ALGEBRAIC = {"add", "subtract", "multiply", "divide", "power", "sqrt"}


class FormulaError(ValueError):
    """Why a formula is refused."""


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """An operation of `plain.OPERATIONS`, or a "number", or the "variable" at the place `value`."""

    operation: str
    operands: tuple["Step", ...]
    value: float
    #: Its place in its graph, which is after its operands.
    place: int
    #: Whether it may grow or decay exponentially.
    grows: bool

    @property
    def constant(self) -> float | None:
        """Its value, if it is a number."""
        return self.value if self.operation == "number" else None


def steps_to(results: Iterable[Step]) -> list[Step]:
    """The steps that some results need, in an order in which they can be taken."""
    found: set[Step] = set()
    waiting = list(results)
    while waiting:
        if (step := waiting.pop()) not in found:
            found.add(step)
            waiting += step.operands
    return sorted(found, key=lambda step: step.place)


class Graph:
    """Makes steps. Numbers are combined at once, as floats, so that none can become huge."""

    def __init__(self, most_steps: int = MOST_STEPS) -> None:
        self._most_steps = most_steps
        self._steps: dict[tuple[str, tuple[Step, ...], float], Step] = {}

    def variable(self, index: int) -> Step:
        """The formula's argument at `index`."""
        return self._step("variable", (), index)

    def number(self, value: float) -> Step:
        """A constant."""
        if not np.isfinite(value):
            raise FormulaError(f"a constant in it, or in a derivative, comes to {value}")
        return self._step("number", (), float(value) + 0.0)

    def negative(self, step: Step) -> Step:
        """``-step``."""
        return self.apply("subtract", self.number(0), step)

    def apply(self, operation: str, *operands: Step) -> Step:
        """An operation, or something simpler or more accurate that equals it."""
        if all(each.constant is not None for each in operands):
            with np.errstate(all="ignore"):
                return self.number(plain.OPERATIONS[operation](*(x.value for x in operands)))
        if operation in ("add", "multiply"):  # one order for both, with any number first
            operands = tuple(sorted(operands, key=lambda x: (x.constant is None, x.place)))
        return (
            self._simpler(operation, operands)
            or self._without_cancellation(operation, operands)
            or self._step(operation, operands)
        )

    def _simpler(self, operation: str, operands: tuple[Step, ...]) -> Step | None:
        first, last = operands[0], operands[-1]
        match operation, first.constant, last.constant:
            case ("add", 0, _) | ("multiply", 1, _):
                return last
            case ("subtract", _, 0) | ("divide" | "power", _, 1) | ("multiply" | "divide", 0, _):
                return first
            case "multiply", -1, _:
                return self.negative(last)
            case "divide", _, 0:
                raise FormulaError("it divides by zero")
            case "if_negative", _, _ if operands[1] is last:
                return last
            case "power", _, _:
                return self._simpler_power(first, last)
        return None

    def _simpler_power(self, base: Step, exponent: Step) -> Step | None:
        if exponent.constant is None:
            return self.apply("exp", self.apply("multiply", exponent, self.apply("log", base)))
        if abs(exponent.value) > _LARGEST_EXPONENT:
            raise FormulaError(f"an exponent must lie within ±{_LARGEST_EXPONENT}")
        if exponent.value == 0:
            return self.number(1)
        if exponent.value < 0:
            inverse = self.apply("power", base, self.negative(exponent))
            return self.apply("divide", self.number(1), inverse)
        if exponent.value in (2, 3, 4):
            lower = self.apply("power", base, self.number(exponent.value - 1))
            return self.apply("multiply", base, lower)
        return self.apply("sqrt", base) if exponent.value == 0.5 else None

    def _without_cancellation(self, operation: str, operands: tuple[Step, ...]) -> Step | None:
        """The usual forms in which a 1 would swallow a small number."""
        match operation, *operands:
            case "log", Step("add", (Step(constant=1), u)):
                return self.apply("log1p", u)
            case "log", Step("subtract", (Step(constant=1), u)):
                return self.apply("log1p", self.negative(u))
            case "log", Step("cosh", (u,)):  # cosh(u) = 1 + 2 sinh(u / 2)²
                sine = self.apply("sinh", self.apply("multiply", self.number(0.5), u))
                square = self.apply("multiply", sine, sine)
                return self.apply("log1p", self.apply("multiply", self.number(2), square))
            case "subtract", Step("exp", (u,)), Step(constant=1):
                return self.apply("expm1", u)
            case "subtract", Step(constant=1), Step("exp", (u,)):
                return self.negative(self.apply("expm1", u))
            case "subtract", Step(constant=1), Step("divide", (part, Step("add", (a, b)) as whole)):
                if part in (a, b):
                    return self.apply("divide", b if part is a else a, whole)
        return None

    def _step(self, operation: str, operands: tuple[Step, ...], value: float = 0.0) -> Step:
        key = operation, operands, value
        if key not in self._steps:
            if len(self._steps) == (most := self._most_steps):
                raise FormulaError(f"with its derivatives, it takes over {most} operations")
            inherits = operation in _ALGEBRAIC and any(each.grows for each in operands)
            self._steps[key] = Step(*key, len(self._steps), inherits or operation in _EXPONENTIALS)
        return self._steps[key]
