"""Pickling an optimizer as its public attributes, and its private ones as versioned plain data."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from hessianfree.support import old_pickles
from hessianfree.version import FORMAT_VERSION, require_readable

_STORED = "_stored"


class PlainPickles(ABC):
    """Keeps the private attributes out of pickles, even if a subclass has its own way to pickle."""

    @abstractmethod
    def _private_names(self) -> set[str]:
        """The attributes that `_to_store` stands for."""

    @abstractmethod
    def _to_store(self) -> dict[str, Any]:
        """Those attributes as plain data."""

    @abstractmethod
    def _open_stored(self, stored: dict[str, Any]) -> None:
        """The inverse of `_to_store`, once the other attributes are set."""

    def __getstate__(self) -> Any:
        return dict(vars(self))

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        wrappers: dict[str, Any] = {"__getstate__": _getting, "__setstate__": _setting}
        for name, wrap in wrappers.items():
            if not hasattr(method := getattr(cls, name), "is_plain"):
                setattr(cls, name, wrap(method))


def _getting(get_state: Callable[[Any], Any]) -> Any:
    @functools.wraps(get_state)
    def wrapper(self: PlainPickles) -> Any:
        state = get_state(self)
        private = self._private_names() if isinstance(state, dict) else set()
        if not (private and private & state.keys()):
            return state
        public = {name: value for name, value in state.items() if name not in private}
        return public | {_STORED: self._to_store() | {"version": FORMAT_VERSION}}

    vars(wrapper)["is_plain"] = True
    return wrapper


def _setting(set_state: Callable[[Any, Any], None]) -> Any:
    @functools.wraps(set_state)
    def wrapper(self: PlainPickles, state: Any) -> None:
        set_state(self, old_pickles.optimizer_state(state))
        if stored := vars(self).pop(_STORED, None):
            require_readable("the pickle of this optimizer", stored["version"])
            self._open_stored(stored)

    vars(wrapper)["is_plain"] = True
    return wrapper
