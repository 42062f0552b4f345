"""Checks of ``d_loss`` against the loss that training measures, and of ``d2_loss`` against that."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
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
from hessianfree.checking.trials import WIDTHS, Fault, Undefined, call, first_accepted, numbers
from hessianfree.loss_funcs import LossFunction
from hessianfree.support import validation

_ROWS, _STEPS = 7, 5
_DEPTHS = 4, 3, 2, *range(5, 17)
_MOST_ENTRIES = 200  # of a larger layer, a sample is moved
_ADVICE = "if it only needs other sizes or ranges, pass inputs (an array per layer) and targets"


class _Point(NamedTuple):
    """Arguments for a loss, and what to call them."""

    layers: list[np.ndarray]
    targets: Any
    scope: str

    def replacing(self, layer: int, values: np.ndarray) -> "_Point":
        return self._replace(layers=[*self.layers[:layer], values, *self.layers[layer + 1 :]])

    @property
    def is_dense(self) -> bool:
        """Whether there is a target for each output."""
        return np.shape(self.targets) == self.layers[-1].shape


def check_loss(
    loss: LossFunction, inputs: Any, targets: Any, rng: np.random.Generator
) -> list[Finding]:
    """Check a loss at `inputs` and `targets`, or at points that it accepts."""
    findings: list[Finding] = []
    try:
        if inputs is not None:
            points, has_pole = [_given(inputs, targets)], False
            first_accepted(points, lambda point: _require_finite_loss(loss, point), "")
        elif targets is not None:
            raise TypeError("targets must come with inputs, the layers' values")
        else:
            point = first_accepted(
                _candidates(rng), lambda p: _require_finite_loss(loss, p), _ADVICE
            )
            has_pole = _has_pole(loss, point)
            points = [point] if has_pole else [point, *_beyond_probabilities(loss, point, rng)]
        probes = [_Probe(loss, point, rng) for point in points]
        findings += _merged([probe.derivatives() for probe in probes])
        if any(finding.verdict == "wrong" for finding in findings):
            return [*findings, Finding("note", "d2_loss", "is not checked until d_loss is right")]
        findings += _merged([probe.curvatures(has_pole) for probe in probes])
        if inputs is None:
            findings += _missing_targets(loss, points[0], rng)
    except Undefined as missing:
        uses = {"d_loss": "as test_err", "d2_loss": "for SGD"}
        if (method := missing.finding.subject) not in uses:
            return [missing.finding]
        findings += [Finding("note", method, f"is not defined, so the loss is only {uses[method]}")]
    except Fault as fault:
        findings += [fault.finding]
    return findings


def _given(inputs: Any, targets: Any) -> _Point:
    per_layer = isinstance(inputs, list | tuple) and all(np.ndim(each) > 1 for each in inputs)
    arrays = inputs if per_layer and len(inputs) else [inputs]
    layers = [validation.real_array("inputs", each, np.float64) for each in arrays]
    for layer in layers:
        if layer.ndim < 2 or not layer.size or len(layer) != len(layers[0]):
            raise ValueError(
                "inputs must be an array of shape (batch, n) or (batch, steps, n), or a list with "
                f"one for each layer, not of shape {layer.shape}"
            )
        validation.require_finite("inputs", layer)
    if len(layers) == 1:  # a net has an input layer too
        layers.insert(0, np.zeros_like(layers[0]))
    return _Point(layers, None if targets is None else np.asarray(targets), "at the given inputs")


def _candidates(rng: np.random.Generator) -> Iterator[_Point]:
    """Probabilities, which nearly every loss accepts, in nets of ever less usual forms."""
    sizes = [*product(_DEPTHS, WIDTHS[:3]), *product(_DEPTHS[:1], (1, *WIDTHS[3:-1]))]
    for (depth, n), steps in product(sizes, [(), (_STEPS,)]):
        shape = (_ROWS + (n == _ROWS), *steps, n)
        *layers, targets = rng.uniform(0.1, 0.9, (depth + 1, *shape))
        scope = f"at outputs between 0 and 1 of shape {shape}"
        yield _Point(layers, targets / targets.sum(-1, keepdims=True) if n > 1 else targets, scope)
        yield _Point(layers, targets.argmax(-1), f"{scope}, with class numbers as targets")


def _beyond_probabilities(
    loss: LossFunction, point: _Point, rng: np.random.Generator
) -> list[_Point]:
    """Values of both signs and far from the targets, if the loss is finite there."""
    *layers, targets = 2 * rng.standard_normal((len(point.layers) + 1, *point.layers[0].shape))
    for each in ([targets] if point.is_dense else []) + [point.targets]:
        wider = _Point(layers, each, "at outputs of either sign")
        with suppress(Fault):
            _require_finite_loss(loss, wider)
            return [wider]
    return []


def _has_pole(loss: LossFunction, point: _Point) -> bool:
    """Whether the loss is steep near 0 or 1. If so it is for probabilities, even if it clips."""

    def steepness(level: float) -> float:
        low, high = (
            _total(loss, point._replace(layers=[np.full_like(x, at) for x in point.layers]))
            for at in (level, level + 1e-4)
        )
        return float(abs(high - low))

    try:
        edges, inside = map(steepness, (0.002, 0.02, 0.98, 0.998)), map(steepness, (0.2, 0.5, 0.8))
        return max(edges) > 5 * max(inside)
    except Fault:
        return False


def _apply(loss: LossFunction, method: str, point: _Point) -> Any:
    layers, targets = [x.copy() for x in point.layers], np.copy(point.targets)
    result = call(loss, method, layers, None if point.targets is None else targets)
    pairs = zip([*layers, targets], [*point.layers, np.asarray(point.targets)], strict=True)
    if any(after.tobytes() != before.tobytes() for after, before in pairs):
        subject = method.removeprefix("batch_")
        raise Fault(subject, "changes its arguments", "an operation in place, such as -=")
    return result


def _total(loss: LossFunction, point: _Point) -> np.ndarray:
    """The loss summed over the examples, which is what ``d_loss`` is the derivative of."""
    mean = numbers("batch_loss", _apply(loss, "batch_loss", point))
    if mean.size != 1:
        raise Fault("batch_loss", f"has shape {mean.shape}, expected one number")
    return mean.reshape(()) * len(point.layers[0])


def _require_finite_loss(loss: LossFunction, point: _Point) -> None:
    if not np.isfinite(total := _total(loss, point)):
        raise Fault("loss", f"is {total} {point.scope}")


def _per_layer(loss: LossFunction, method: str, point: _Point) -> list[np.ndarray]:
    """A derivative for each layer, broadcast as a net would, with zeros for None."""
    results = _apply(loss, method, point)
    if not isinstance(results, list | tuple) or len(results) != len(point.layers):
        raise Fault(
            method,
            f"must return a list with an array or None for each of the {len(point.layers)} layers",
            "a missing @output_loss",
        )
    arrays = []
    for layer, (result, x) in enumerate(zip(results, point.layers, strict=True)):
        array = numbers(method, 0 if result is None else result)
        try:
            arrays.append(np.broadcast_to(array, x.shape))
        except ValueError:
            hints = {
                x.shape[:-1]: "it is summed over the units, but must have a value for each",
                (*x.shape, x.shape[-1]): "it is a matrix per example, but must be the diagonal",
                x.shape[::-1]: "it is transposed; the batch comes first",
            }
            detail = f"has shape {array.shape} for layer {layer}, expected {x.shape}"
            raise Fault(method, detail, hints.get(array.shape, "")) from None
    return arrays


def _merged(by_point: list[list[Finding]]) -> list[Finding]:
    """For each subject the gravest finding, or all that passed."""
    findings = [finding for each in by_point for finding in each]
    merged = []
    for subject in dict.fromkeys(finding.subject for finding in findings):
        own = [finding for finding in findings if finding.subject == subject]
        gravest = max(own, key=lambda finding: ("ok", "note", "wrong").index(finding.verdict))
        if gravest.verdict == "ok":
            gravest = gravest._replace(detail="; ".join(dict.fromkeys(x.detail for x in own)))
        merged.append(gravest)
    return merged


def _missing_targets(loss: LossFunction, point: _Point, rng: np.random.Generator) -> list[Finding]:
    """Only a note, since data without gaps do not need it."""
    if not point.is_dense:
        return []
    gapped = point._replace(targets=point.targets.copy())
    gapped.targets[1] = np.nan
    with suppress(Fault):
        _require_finite_loss(loss, gapped)
        right = all(each.verdict == "ok" for each in _Probe(loss, gapped, rng).derivatives())
        if right and np.isfinite(np.stack(_per_layer(loss, "d2_loss", gapped))).all():
            return []
    return [Finding("note", "NaN targets", "are not skipped, so every target has to be given")]


class _Probe:
    """The derivatives of a loss at one point, by a sample of each layer's entries."""

    def __init__(self, loss: LossFunction, point: _Point, rng: np.random.Generator) -> None:
        self.loss, self.point, self.rng = loss, point, rng
        self.entries = [
            np.unravel_index(np.sort(rng.permutation(x.size)[:_MOST_ENTRIES]), x.shape)
            for x in point.layers
        ]
        self.first = _per_layer(loss, "d_loss", point)
        try:
            values = [x for x in _apply(loss, "loss", point) if x is not None]
        except Undefined:  # batch_loss alone will do
            values = []
        self.accuracy = Accuracy.of([*(numbers("loss", x) for x in values), *self.first])

    def derivatives(self) -> list[Finding]:
        """A finding for each layer that the loss or its derivative concerns."""
        findings = [self._derivative(layer) for layer in range(len(self.first))]
        return [each for each in findings if each] or [Finding("ok", "d_loss", "is rightly 0")]

    def curvatures(self, has_pole: bool) -> list[Finding]:
        """Likewise for the second derivative."""
        claims = _per_layer(self.loss, "d2_loss", self.point)
        findings = [self._curvature(layer, claim, has_pole) for layer, claim in enumerate(claims)]
        return [each for each in findings if each] or [Finding("ok", "d2_loss", "is rightly 0")]

    def _differences(self, layer: int, function: Callable[[_Point, Any], Any]) -> Expected:
        """The derivative of ``function(point, index)`` as the layer's entry at that index moves."""

        def along(index: tuple[int, ...]) -> Any:
            def moved(values: np.ndarray) -> np.ndarray:
                return function(self.point.replacing(layer, values), index)

            return derivative(moved, x, moved(x), index, self.accuracy)

        x = self.point.layers[layer]
        return Expected.of([*map(along, zip(*self.entries[layer], strict=True))], self.accuracy)

    def _compare(
        self, method: str, layer: int, expected: Expected, found: np.ndarray, suspect: Any = str
    ) -> Finding:
        is_output = layer == len(self.first) - 1

        def place(position: int) -> str:
            index = tuple(int(axis[position]) for axis in self.entries[layer])
            words = f"at {list(index)}, where the output is {self.point.layers[layer][index]:.4g}"
            if is_output and self.point.is_dense:
                words += f" and the target {self.point.targets[index]:.4g}"
            return words

        subject = f"{method} of {'the last layer' if is_output else f'layer {layer}'}"
        return compare(subject, expected, found, place, self.point.scope, suspect)

    def _derivative(self, layer: int) -> Finding | None:
        entries, x = self.entries[layer], self.point.layers[layer]
        expected = self._differences(layer, lambda point, _: _total(self.loss, point))
        found = self.first[layer][entries]
        if not found.any() and not expected.value.any():
            return None

        def suspect() -> str:
            y, misses = x[entries], expected.misses(found)
            others = {
                f"it is the derivative by layer {index}": claim[entries]
                for index, claim in enumerate(self.first)
                if claim.shape == x.shape
            }
            if layer < len(self.first) - 1 or not self.point.is_dense:
                return first_fit(expected, others) or region("output", y, misses)
            t = self.point.targets[entries]
            logits = "it is by the logits, but must be by the output"
            others |= {logits: found / (y * (1 - y)), f"{logits} of softmax": found / y - 1}
            return (
                first_fit(expected, others)
                or region("output - target", y - t, misses)
                or region("output", y, misses)
            )

        finding = self._compare("d_loss", layer, expected, found, suspect)
        ratio = expected.factor(found) if finding.verdict == "wrong" else None
        for size, axis in [(len(x), "examples"), (x.shape[-1], "units")]:
            if ratio and size > 2 and np.isclose(max(ratio, 1 / ratio), size, 1e-3):
                hint = f"{finding.hint}; loss and d_loss differ by a mean over the {size} {axis}"
                return finding._replace(hint=hint)
        return finding

    def _second(self, layer: int) -> Expected:
        return self._differences(
            layer, lambda point, index: _per_layer(self.loss, "d_loss", point)[layer][index]
        )

    def _curvature(self, layer: int, claim: np.ndarray, has_pole: bool) -> Finding | None:
        found = claim[self.entries[layer]]
        if not found.any() and not self.first[layer].any():
            return None
        expected = self._second(layer)
        finding = self._compare("d2_loss", layer, expected, found)
        if claim.min() < -1e-12 * abs(claim).max():
            index = np.argwhere(claim == claim.min())[0].tolist()
            detail = (
                f"is {claim.min():.6g} at {index}, {self.point.scope}, but must not be negative"
            )
            hint = "the loss is not convex there; clip at 0, or use a Gauss-Newton stand-in"
            return Finding("wrong", finding.subject, detail, finding.hint or hint)
        if finding.verdict == "ok" or not np.isfinite(found).all():
            return finding
        # Where entries act on each other, a multiple of the diagonal is a usual bound.
        if expected.factor(found) and not self._couples(layer):
            return finding
        if (found >= expected.value - expected.margin).all():
            reason = "is never below it"
        elif not found.any():
            return finding
        else:
            match self._is_right_at_the_targets(layer, has_pole):
                case True:
                    reason = "equals it where the outputs meet the targets"
                case None:
                    reason = "is not negative"
                case False:
                    hint = "a wrong formula; a Gauss-Newton stand-in would be right at the targets"
                    return finding._replace(hint=finding.hint or hint)
        detail = f"is not the second derivative but {reason}, so it can stand in. {finding.detail}"
        return Finding("note", finding.subject, detail)

    def _couples(self, layer: int) -> bool:
        """Whether moving the layer's first entry changes the derivative of any other."""
        moved = self.point.layers[layer].copy()
        moved.flat[0] += self.accuracy.step
        after = _per_layer(self.loss, "d_loss", self.point.replacing(layer, moved))[layer]
        return not np.allclose(after.flat[1:], self.first[layer].flat[1:], 1e-12, 0, equal_nan=True)

    def _is_right_at_the_targets(self, layer: int, has_pole: bool) -> bool | None:
        """Stand-ins of Gauss-Newton's kind are exact at a perfect fit. None if that is unknown."""
        targets = self.point.targets
        if layer < len(self.first) - 1 or not self.point.is_dense or np.isnan(targets).any():
            return None
        # Not exactly there, where reweighted least squares divides 0 by 0.
        fit = _Probe(self.loss, self.point.replacing(layer, targets + 1e-5), self.rng)
        # A cross-entropy is least at the targets only among outputs that sum to 1.
        if not (has_pole or abs(fit.first[layer]).max() < 1e-2 * abs(self.first[layer]).max()):
            return None
        exact = fit._second(layer)
        found = _per_layer(self.loss, "d2_loss", fit.point)[layer][fit.entries[layer]]
        return bool((abs(found - exact.value) <= exact.margin + 0.02 * abs(exact.value)).all())
