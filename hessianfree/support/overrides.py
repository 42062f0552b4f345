"""Telling the library's own methods from a user's replacements.

The fast paths never call methods such as ``Tanh.activation`` or ``FFNet.calc_G``, so they may be
taken only while those methods are the ones that the library shipped.
"""

from inspect import isfunction
from types import FunctionType
from typing import TypeVar

Class = TypeVar("Class", bound=type)

_BUILT_IN: set[object] = set()


def built_in(cls: Class) -> Class:
    """Register the methods that a class defines as the library's own."""
    _BUILT_IN.update(filter(isfunction, map(_function_of, vars(cls).values())))
    return cls


def is_overridden(owner: object, *names: str) -> bool:
    """Whether a subclass or an assignment has replaced any of the named methods."""
    for name in names:  # not a generator, which each update would notice
        method = getattr(owner, name)
        function = _function_of(method)
        is_built_in = isinstance(function, FunctionType) and function in _BUILT_IN
        if not is_built_in or getattr(method, "__self__", owner) is not owner:
            return True
    return False


def _function_of(method: object) -> object:
    """The function behind a bound or a static method."""
    return getattr(method, "__func__", method)
