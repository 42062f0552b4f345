"""Calling a user's object without changing it, and finding arguments that it accepts."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hessianfree.checking.report import Finding

Candidate = TypeVar("Candidate")

#: Layer sizes to try in turn: an object with a constant per unit accepts only one.
WIDTHS = (4, 3, 2, *range(5, 1025), 1)


class Fault(Exception):
    """Something that ends a check. Its arguments are the subject, detail and hint of a finding."""

    @property
    def finding(self) -> Finding:
        """The fault, for a report."""
        return Finding("wrong", *self.args)


class Undefined(Fault):
    """A method that a subclass has left out."""


def call(obj: object, method: str, *arguments: Any) -> Any:
    """Call a user's method. Whatever it raises becomes a `Fault` that says where."""
    try:
        return getattr(obj, method)(*arguments)
    except NotImplementedError as error:
        raise Undefined(method, f"is not defined: {error}") from error
    except Exception as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        place = f"{Path(frame.f_code.co_filename).name}, line {line}"
        shapes = [str(each.shape) for each in arguments if isinstance(each, np.ndarray)]
        given = f", given arrays of shape {' and '.join(shapes)}" if shapes else ""
        raise Fault(method, f"raised {type(error).__name__}: {error} ({place}){given}") from error


def numbers(subject: str, result: Any) -> np.ndarray:
    """A copy in float64 of what a user's method returned, since it may reuse its arrays."""
    if result is None:
        raise Fault(subject, "returned None instead of an array", "a missing return")
    try:
        return np.asarray(result).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise Fault(subject, f"must return an array of real numbers: {error}") from None


def first_accepted(
    candidates: Iterable[Candidate], attempt: Callable[[Candidate], object], advice: str
) -> Candidate:
    """The first candidate whose attempt raises no `Fault`. If there is none, the first's fault."""
    first = None
    for candidate in candidates:
        try:
            attempt(candidate)
        except Undefined:
            raise
        except Fault as fault:
            first = first or fault.finding
        else:
            return candidate
    assert first is not None
    raise Fault(first.subject, first.detail, first.hint or advice)
