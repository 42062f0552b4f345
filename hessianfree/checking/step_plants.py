"""Checks of a `StepPlant`'s functions, and of the Jacobians that training would take of them."""

from typing import Any

import numpy as np

from hessianfree.checking.report import Finding
from hessianfree.checking.trials import Fault, call, first_accepted
from hessianfree.control import StepPlant
from hessianfree.control.maps import HostMap
from hessianfree.support import validation

_MOST_COMMANDS = 64
_STEP, _TOLERANCE = 1e-6, 1e-5


def check_step_plant(plant: StepPlant, commands: Any, rng: np.random.Generator) -> list[Finding]:
    """Check each function at the plant's starts."""
    state, *signals = plant._trial_arguments()

    def drawn(width: int) -> np.ndarray:
        return rng.uniform(-1, 1, (len(state), width))

    try:
        if commands is not None:
            given = np.atleast_2d(validation.real_array("inputs", commands, np.float64))
            commands = given[np.arange(len(state)) % len(given)]
        elif plant._formulas:
            commands = drawn(len(plant._formulas.commands))
        else:
            candidates = map(drawn, range(1, _MOST_COMMANDS))
            commands = first_accepted(
                candidates, lambda u: call(plant._step, "__call__", state, u, *signals), ""
            )
    except Fault as fault:
        return [fault.finding._replace(subject="step")]
    points = [
        ("step", plant._step, [state, commands]),
        ("observe", plant._observe, [state]),
        ("output", plant._output, [state]),
    ]
    with np.errstate(all="ignore"):
        return [
            _check(name, function, varying, signals, rng)
            for name, function, varying in points
            if isinstance(function, HostMap)
        ]


def _check(
    name: str,
    function: HostMap,
    varying: list[np.ndarray],
    signals: list[np.ndarray],
    rng: np.random.Generator,
) -> Finding:
    arguments = [*varying, *signals]
    try:
        halves = zip(*(np.array_split(each, 2) for each in arguments), strict=True)
        values = np.concatenate([function(*half) for half in halves])
        jacobians = function.jacobians(arguments, values, len(varying))
    except ValueError as error:
        return Finding("wrong", name, str(error))
    if not all(np.isfinite(each).all() for each in (values, *jacobians)):
        return Finding("wrong", name, "has a value or a slope that is not finite, at a start")

    moves = [_STEP * (abs(x).max(axis=0) + _STEP) * rng.standard_normal(x.shape) for x in varying]
    above, below = (
        function(*(x + side * move for x, move in zip(varying, moves, strict=True)), *signals)
        for side in (1, -1)
    )
    changes = sum(
        np.einsum("rij,rj->ri", jacobian.reshape(*values.shape, -1), move)
        for jacobian, move in zip(jacobians, moves, strict=True)
    )
    rounding = 4 * np.finfo(values.dtype).eps * abs(values)
    misses = abs((above - below) / 2 - changes) > _TOLERANCE * np.abs(changes).max() + rounding
    if misses.any():
        row, column = np.argwhere(misses)[0]
        place = ", ".join(str(each[row]) for each in varying)
        return Finding("note", name, f"its result {column} has a kink or a jump at {place}")
    return Finding("ok", name, "takes each row by itself, and its Jacobians predict small changes")
