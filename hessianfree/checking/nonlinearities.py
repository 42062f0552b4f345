"""Checks of ``d_activation``. Inputs are (steps, batch, n) here, with one step if stateless."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from hessianfree.checking.differences import (
    Accuracy,
    Expected,
    compare,
    derivative,
    first_fit,
    region,
)
from hessianfree.checking.report import Finding
from hessianfree.checking.trials import WIDTHS, Fault, call, first_accepted, numbers
from hessianfree.nn.activation import in_full
from hessianfree.nonlinearities import Nonlinearity
from hessianfree.support import validation

STEPS = 4
_ROWS = 13
_MOST_UNITS = 16  # of a wider layer, a sample of the inputs is moved
_PARTS = "the state by the input", "the state by the previous state", "the output by the state"
_ADVICE = "if it only needs another size or range, pass inputs"


def check_nonlinearity(f: Nonlinearity, inputs: Any, rng: np.random.Generator) -> list[Finding]:
    """Check a nonlinearity at `inputs`, or at points that it accepts."""
    try:
        return check_at(f, choose_points(f, inputs, rng), rng)
    except Fault as fault:
        return [fault.finding]


def choose_points(
    f: Nonlinearity,
    inputs: Any,
    rng: np.random.Generator,
    rows: int | None = None,
    steps: int = STEPS,
    widths: Sequence[int] = WIDTHS,
) -> np.ndarray:
    """The user's inputs as sequences, or else random ones at which `f` is finite."""
    steps = steps if f.stateful else 1

    def attempt(x: np.ndarray) -> None:
        for output in _run(f, x, differentiate=False).outputs:
            if not np.isfinite(output).all():
                index = np.argwhere(~np.isfinite(output))[0].tolist()
                raise Fault("activation", f"returned {output[tuple(index)]} at {index}")

    def candidates() -> Iterator[np.ndarray]:
        for n in widths:
            # Never square, so that a transposed result shows in its shape.
            shape = steps, rows or _ROWS + (n == _ROWS), n
            # From near 0 to far out, to meet each branch of a piecewise function.
            x = rng.standard_normal(shape) * np.geomspace(0.3, 6, shape[1])[:, None]
            yield from (x, abs(x) + 0.05, 0.5 + 0.45 * np.tanh(x))

    if inputs is None:
        return first_accepted(candidates(), attempt, _ADVICE)
    x = np.atleast_2d(validation.real_array("inputs", inputs, np.float64))
    if x.ndim > 3 or not x.size:
        raise ValueError(f"inputs must have shape (batch, n) or (batch, steps, n), not {x.shape}")
    validation.require_finite("inputs", x)
    x = np.stack([x] * steps) if x.ndim == 2 else x.swapaxes(0, 1)
    return first_accepted([x if f.stateful else x.reshape(1, -1, x.shape[-1])], attempt, "")


def check_at(f: Nonlinearity, x: np.ndarray, rng: np.random.Generator) -> list[Finding]:
    """Check a nonlinearity on the sequences `x`."""
    run = _run(f, x)
    accuracy = Accuracy.of([run.outputs])
    _require_a_function_of_rows(f, x, run.outputs, accuracy)
    units = np.sort(rng.permutation(x.shape[-1])[:_MOST_UNITS])
    scope = f"for {x.shape[-1]} units at inputs from {x.min():.2g} to {x.max():.2g}"
    comparison = _Comparison(f, x, run, units, accuracy, scope)
    return comparison.with_state() if f.stateful else [comparison.without_state()]


class _Run(NamedTuple):
    outputs: np.ndarray
    derivatives: list[np.ndarray]
    states: list[Any]


def _run(f: Nonlinearity, x: np.ndarray, differentiate: bool = True, init: Any = None) -> _Run:
    """Call `f` in the order that a net does."""
    call(f, "reset", copy.deepcopy(init))
    outputs, derivatives, states = [], [], []
    for step in x.copy():
        a = call(f, "activation", step)
        outputs.append(numbers("activation", a))
        if outputs[-1].shape != step.shape:
            raise Fault("activation", f"has shape {outputs[-1].shape}, expected {step.shape}")
        if differentiate:
            derivative = numbers("d_activation", call(f, "d_activation", step, a))
            derivatives.append(_in_full(derivative, step.shape, f.stateful))
        states.append(copy.deepcopy(getattr(f, "state", None)) if f.stateful else None)
    if len({each.ndim for each in derivatives}) > 1:
        raise Fault("d_activation", "must return diagonals always, or whole matrices always")
    return _Run(np.stack(outputs), derivatives, states)


def _in_full(derivative: np.ndarray, shape: tuple[int, ...], stateful: bool) -> np.ndarray:
    """The derivative, broadcast as a net would."""
    with suppress(ValueError):
        return in_full(derivative, shape, stateful, "d_activation")
    last, found = (3,) if stateful else (), derivative.shape
    diagonals, matrices = (*shape, *last), (*shape, shape[1], *last)
    if stateful and found in (shape, matrices[:-1]):
        hint = f"a missing last axis of three: {', '.join(_PARTS)}"
    elif stateful and found[:1] == last:
        hint = "the three parts are on the first axis; stack them with axis=-1"
    elif not stateful and found in ((*shape, 3), (*matrices, 3)):
        hint = "it has a state, but stateful=True was not passed to Nonlinearity.__init__"
    elif sorted(found) in (sorted(diagonals), sorted(matrices)):
        hint = "it is transposed; the batch comes first"
    elif found == (shape[1], shape[1], *last):
        hint = "a matrix needs a first axis for the batch, if only of size 1"
    else:
        hint = ""
    raise Fault("d_activation", f"has shape {found}, expected {diagonals} or {matrices}", hint)


def _require_a_function_of_rows(
    f: Nonlinearity, x: np.ndarray, outputs: np.ndarray, accuracy: Accuracy
) -> None:
    def differ(a: np.ndarray, b: np.ndarray) -> bool:
        return not np.allclose(a, b, 100 * accuracy.rounding, accuracy.rounding)

    if differ(_run(f, x).outputs, outputs):
        raise Fault(
            "activation",
            "gives other outputs for the same inputs after reset, which misleads a line search",
            "it draws random numbers, or reset does not clear its whole state",
        )
    if differ(_run(f, x, differentiate=False).outputs, outputs):
        raise Fault("d_activation", "changes later outputs", "it changes the state")
    moved = x.copy()
    moved[:, 0] *= 0.99
    if differ(_run(f, moved, differentiate=False).outputs[:, 1:], outputs[:, 1:]):
        raise Fault(
            "activation",
            "mixes the examples of a batch, which d_activation cannot describe",
            "a sum, mean or maximum over the wrong axis; the units are axis 1",
        )
    if not f.stateful:
        call(f, "activation", moved[0])
        if differ(numbers("activation", call(f, "activation", x[0].copy())), outputs[0]):
            raise Fault(
                "activation",
                "depends on earlier calls",
                "it has a state, but stateful=True was not passed to Nonlinearity.__init__",
            )


def _times(jacobian: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A diagonal or a matrix per row, times some columns."""
    return jacobian[..., None] * columns if jacobian.ndim == 2 else jacobian @ columns


def _transposed(jacobian: np.ndarray) -> np.ndarray:
    return jacobian if jacobian.ndim == 2 else jacobian.swapaxes(1, 2)


_CHANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "has the wrong sign": np.negative,
    "is transposed": _transposed,
}


@dataclass
class _Comparison:
    """Claims against differences. Their last axes are the example, the output and a moved unit."""

    _TRANSPOSED = "it is transposed; the axes are (batch, outputs, inputs)"
    _COUPLED = "outputs depend on other units' inputs, so it must return a matrix per example"

    f: Nonlinearity
    x: np.ndarray
    run: _Run
    units: np.ndarray
    accuracy: Accuracy
    scope: str

    def __post_init__(self) -> None:
        self.axes = np.eye(self.x.shape[-1])[:, self.units]

    def without_state(self) -> Finding:
        (x,), (a,), (claim,) = self.x, self.run.outputs, self.run.derivatives
        expected = self._differences(lambda x: _run(self.f, x[None], False).outputs[0], x)
        found = _times(claim, self.axes)

        def place(row: int, output: int, column: int) -> str:
            unit = self.units[column]
            return f"output {output} by input {unit} of example {row}, at x = {x[row, unit]:.4g}"

        def suspect() -> str:
            repairs: dict[str, np.ndarray] = {}
            for hint, arguments in [
                ("activation overwrites its input, which d_activation then gets", (x, a)),
                ("it uses x where it needs a, the output", (a, a)),
                ("it uses a where it needs x, the input", (x, x)),
                ("x and a are swapped; it gets (x, a)", (a, x)),
            ]:
                with suppress(Fault):
                    other = call(self.f, "d_activation", *(each.copy() for each in arguments))
                    other = _in_full(numbers("", other), x.shape, False)
                    repairs[hint] = _times(other, self.axes)
            misses = np.asarray(expected.misses(found).any(axis=1))
            return (
                self._arrangement(expected, claim)
                or first_fit(expected, repairs)
                or region("x", x[:, self.units], misses)
            )

        if claim.ndim == 2 and not expected.misses(found)[:, self.axes == 0].any():
            # Count the diagonal alone, and let a constant term show.
            diagonal = Expected(*(part[:, self.axes == 1] for part in expected))
            return compare(
                "d_activation",
                diagonal,
                claim[:, self.units],
                lambda row, column: place(row, self.units[column], column),
                self.scope,
                suspect,
            )
        return compare("d_activation", expected, found, place, self.scope, suspect)

    def with_state(self) -> list[Finding]:
        """Judge the chain of the three parts, which is all that training uses; then find blame."""
        steps = len(self.x)
        expected = Expected.of(
            [
                derivative(
                    self._outputs, self.x, self.run.outputs, (step, ..., unit), self.accuracy
                )
                for step in range(steps)
                for unit in self.units
            ],
            self.accuracy,
        )
        parts = [list(np.moveaxis(each, -1, 0)) for each in self.run.derivatives]
        found = self._chain(parts)

        def place(step: int, row: int, output: int, column: int) -> str:
            source, unit = divmod(column, len(self.units))
            return (
                f"output {output} at step {step} by input {self.units[unit]} at step {source}, "
                f"of example {row}"
            )

        def suspect() -> str:
            repairs = {
                f"the parts are out of order; they must be {', '.join(_PARTS)}": reordered
                for order in permutations(range(3))
                if expected.fits(reordered := self._chain([[p[i] for i in order] for p in parts]))
            }
            repairs[self._TRANSPOSED] = self._chain([[*map(_transposed, p)] for p in parts])
            for index, name in enumerate(_PARTS):
                for words, change in _CHANGES.items():
                    changed = [[*p[:index], change(p[index]), *p[index + 1 :]] for p in parts]
                    repairs[f"part {index}, {name}, {words}"] = self._chain(changed)
            misses = expected.misses(found).reshape(steps, -1, steps, len(self.units))
            within_a_step = np.diagonal(misses, axis1=0, axis2=2).any()
            return first_fit(expected, repairs) or (
                f"part 0, {_PARTS[0]}, or part 2, {_PARTS[2]}: it is wrong within a step"
                if within_a_step
                else f"part 1, {_PARTS[1]}: it is right within each step"
            )

        scope = f"over {steps} steps, {self.scope}"
        findings = [compare("d_activation", expected, found, place, scope, suspect)]
        if not self._resumes():
            detail = "reset(state) does not continue a sequence, which step and init_state need"
            return [*findings, Finding("note", "state", detail)]
        state = self.run.states[0]
        if findings[0].verdict == "wrong" and getattr(state, "shape", None) == self.x.shape[1:]:
            findings += self._parts(parts[1])
        return findings

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        return _run(self.f, x, differentiate=False).outputs

    def _differences(self, function: Callable[..., np.ndarray], point: np.ndarray) -> Expected:
        centre = function(point)
        derivatives = [
            derivative(function, point, centre, (..., u), self.accuracy) for u in self.units
        ]
        return Expected.of(derivatives, self.accuracy)

    def _chain(self, parts: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """Each step's outputs by each step's inputs, as a net multiplies them out."""
        steps, rows, n = self.x.shape
        tangent, results = np.zeros((rows, n, steps * len(self.units))), []
        for when, (into, keep, readout) in zip(np.eye(steps), parts, strict=True):
            tangent = _times(keep, tangent) + _times(into, np.kron(when, self.axes))
            results.append(_times(readout, tangent))
        return np.stack(results)

    def _arrangement(self, expected: Expected, claim: np.ndarray) -> str:
        if claim.ndim == 2 and expected.misses(0 * expected.value)[:, self.axes == 0].any():
            return self._COUPLED
        return first_fit(expected, {self._TRANSPOSED: _times(_transposed(claim), self.axes)})

    def _resumes(self) -> bool:
        if len(self.x) < 2 or self.run.states[0] is None:
            return False
        try:
            resumed = _run(self.f, self.x[1:], False, self.run.states[0]).outputs
        except Fault:
            return False
        return np.allclose(resumed, self.run.outputs[1:])

    def _parts(self, claims: Sequence[np.ndarray]) -> list[Finding]:
        """Each part by itself at step 1, for a nonlinearity whose state can be read and set."""
        x, state = self.x[1], numbers("state", self.run.states[0])

        def step(x: np.ndarray, state: np.ndarray) -> np.ndarray:
            run = _run(self.f, x[None], False, state)
            return np.stack([run.states[0], run.outputs[0]])

        by_input = self._differences(lambda x: step(x, state), x)
        by_state = self._differences(lambda state: step(x, state), state)
        expected = [Expected(each.value[0], each.margin[0]) for each in (by_input, by_state)]
        if len(self.units) == x.shape[1]:
            # The new state cannot be set, so the output's part is solved for from both routes.
            moves, margins = np.concatenate([by_input, by_state], axis=-1)
            if (np.linalg.cond(moves[0]) < 1e4).all():
                inverse = np.linalg.pinv(moves[0])
                value = moves[1] @ inverse
                expected += [Expected(value, (margins[1] + abs(value) @ margins[0]) @ abs(inverse))]
        return [self._part(index, each, claims[index]) for index, each in enumerate(expected)]

    def _part(self, index: int, expected: Expected, claim: np.ndarray) -> Finding:
        return compare(
            f"d_activation[..., {index}], {_PARTS[index]}",
            expected,
            _times(claim, self.axes),
            lambda row, output, column: f"unit {output} by {self.units[column]} of example {row}",
            "at step 1",
            lambda: self._arrangement(expected, claim),
        )
