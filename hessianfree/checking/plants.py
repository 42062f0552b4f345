"""Checks of a subclass of `Plant`: its rollouts and its loop, and its derivatives as a layer."""

from typing import Any

import numpy as np

from hessianfree import nn
from hessianfree.checking.nonlinearities import STEPS, check_at, choose_points
from hessianfree.checking.report import Finding
from hessianfree.checking.trials import WIDTHS, Fault, call, first_accepted, numbers
from hessianfree.nn.model import Model
from hessianfree.nonlinearities import Plant
from hessianfree.objective.plant_classes import feedback_of
from hessianfree.support.overrides import is_overridden


def check_plant(plant: Plant, inputs: Any, rng: np.random.Generator) -> list[Finding]:
    """Check what a net would ask of a plant."""
    shape = list(getattr(plant, "shape", []))
    if not shape or shape[0] < 1:
        return [Finding("wrong", "shape", f"is {shape}, expected [batch, steps, features]")]
    rows, steps = int(shape[0]), int(shape[1]) if len(shape) > 1 else 0
    widths = [*(int(n) for n in shape[2:3] if n), *WIDTHS]
    is_layer, findings = is_overridden(plant, "activation"), []
    try:
        if is_layer:
            x = choose_points(plant, inputs, rng, rows, min(steps, STEPS) or STEPS, widths)
            widths = [x.shape[-1]]
            findings += check_at(plant, x, rng)
        else:
            findings += [Finding("note", "activation", "is not defined, so it has no derivatives")]
    except Fault as fault:
        return [fault.finding]

    def attempt(width: int | None) -> list[np.ndarray]:
        return _roll_out(plant, rows, steps, width, is_layer, rng)

    try:
        # The net's output has an unknown size, and an FFNet gives none.
        width = first_accepted([*widths[:65], None] if steps else [None], attempt, "")
        given = _stacked(attempt(width), rows)
        # Rollouts of an FFNet's plant are of one call, whatever its shape says of steps.
        if width is not None and _records_one_step(plant, given):
            width, given = None, _stacked(attempt(None), rows)
        _check_recording(plant, given[:, 0] if width is None else given)
    except Fault as fault:
        return [*findings, fault.finding]
    kind = "one call, as from an FFNet" if width is None else f"{steps} steps"
    detail = f"get_vecs returns the inputs that were given, for {rows} examples and {kind}"
    loop = [] if width is None else [_loop(plant, given.shape[-1], width, is_layer)]
    return [*findings, Finding("ok", "rollout", detail), *loop]


def _loop(plant: Plant, inputs: int, outputs: int, is_layer: bool) -> Finding:
    """What training will make of it."""
    if plant.open_loop:
        return Finding("note", "loop", "is open, so derivatives treat the recorded inputs as fixed")
    layers = [nn.Input(inputs), nn.Dense(outputs, plant if is_layer else "linear")]
    try:
        feedback = feedback_of(plant, Model(layers, {0: [1]}, sequential=True))
    except ValueError as error:
        return Finding("note", "loop", f"training will refuse it: {error}")
    detail = "derivatives go round it" if feedback else "the inputs do not depend on the net"
    return Finding("ok", "loop", detail)


def _roll_out(
    plant: Plant, rows: int, steps: int, width: int | None, is_layer: bool, rng: np.random.Generator
) -> list[np.ndarray]:
    """The inputs that the plant gives to a net whose output has `width` units."""
    call(plant, "reset")
    output, given = None if width is None else np.zeros((rows, width)), []
    for _ in range(1 if width is None else steps):
        given.append(numbers("__call__", call(plant, "__call__", output)))
        if width is not None:
            output = 0.1 * rng.random((rows, width))
            output = call(plant, "activation", output) if is_layer else output
    return given


def _stacked(given: list[np.ndarray], rows: int) -> np.ndarray:
    for inputs in given:
        if inputs.ndim != 2 or inputs.shape != (rows, given[0].shape[1]):
            raise Fault("__call__", f"has shape {inputs.shape}, expected ({rows}, features)")
    return np.stack(given, axis=1)


def _records_one_step(plant: Plant, given: np.ndarray) -> bool:
    recording = call(plant, "get_vecs")
    is_pair = isinstance(recording, list | tuple) and len(recording) == 2
    return is_pair and numbers("get_vecs", recording[0]).shape == given[:, 0].shape


def _check_recording(plant: Plant, given: np.ndarray) -> None:
    recording = call(plant, "get_vecs")
    if not isinstance(recording, list | tuple) or len(recording) != 2:
        raise Fault("get_vecs", "must return a pair (inputs, targets)")
    inputs, targets = numbers("get_vecs", recording[0]), recording[1]
    if inputs.shape != given.shape:
        hint = ""
        if sorted(inputs.shape) == sorted(given.shape):
            hint = "they are transposed; the batch comes first"
        elif inputs.size > given.size and inputs.size % given.size == 0:
            hint = "reset does not forget the last rollout"
        raise Fault(
            "get_vecs", f"its inputs have shape {inputs.shape}, expected {given.shape}", hint
        )
    differs = ~np.isclose(inputs, given, 1e-5, 1e-7)
    if differs.any():
        index = np.argwhere(differs)[0].tolist()
        raise Fault(
            "get_vecs",
            f"its inputs are not those that the net was given. At {index}: "
            f"expected {given[tuple(index)]:.6g}, found {inputs[tuple(index)]:.6g}",
            "they are recorded a step late, or in an array that is then changed in place",
        )
    if targets is not None and np.shape(targets)[:1] != given.shape[:1]:
        raise Fault(
            "get_vecs", f"its targets have shape {np.shape(targets)}, expected {len(given)} rows"
        )
