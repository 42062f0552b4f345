"""Trying a user's objects out without changing them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@contextmanager
def borrowed(*objects: object) -> Iterator[None]:
    """Give objects copies of their attributes, and afterwards the originals again.

    A copy of the whole would not do: functions that close over one would change the original.
    """
    originals = [(vars(each), dict(vars(each))) for each in objects]
    random_state = np.random.get_state()  # noqa: NPY002
    values = (value for _, attributes in originals for value in attributes.values())
    memo: dict[int, Any] = {id(each): each for each in (*objects, *filter(_trains, values))}
    try:
        for live, attributes in originals:
            for name, value in attributes.items():
                attempt = dict(memo)  # a failure leaves half-made copies in it
                try:
                    live[name] = copy.deepcopy(value, attempt)
                except Exception:  # such as a file or a simulator's handle, which stays shared
                    continue
                memo = attempt
        with np.errstate(all="ignore"):  # points outside a domain are tried on purpose
            yield
    finally:
        for live, attributes in originals:
            live.clear()
            live.update(attributes)
        np.random.set_state(random_state)  # noqa: NPY002


def _trains(value: object) -> bool:
    """Whether it is a net or an optimizer, which is no part of the object that refers to it."""
    return hasattr(type(value), "run_epochs") or hasattr(type(value), "compute_update")
