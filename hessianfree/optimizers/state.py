"""An optimizer's settings and state as plain data, for files."""

import copy
import warnings
from typing import Any

import numpy as np

from hessianfree.optimizers.base import stepper_of
from hessianfree.optimizers.hessian_free import HessianFree
from hessianfree.optimizers.sgd import SGD
from hessianfree.support import archive, validation


def settings_of(optimizer: Any) -> dict[str, Any]:
    """The arguments, as they stand now, that a built-in optimizer or its subclass has."""
    names = getattr(optimizer, "_SETTINGS", ())
    return {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}


def arguments_of(optimizer: Any) -> dict[str, Any] | None:
    """What the file of a net keeps of a built-in optimizer; None for any other, or a subclass."""
    if type(optimizer) not in (HessianFree, SGD):
        return None
    return settings_of(optimizer) | optimizer._starting_point()


def hessian_free_from(has_started: bool, strength: float = 0.0, **settings: Any) -> HessianFree:
    """The inverse of `arguments_of`."""
    made = HessianFree(**settings)
    made._stepper.state.safeguards.has_started = bool(has_started)  # so its damping is in place
    decay = made._stepper.state.decay
    decay.strength = decay.shown = validation.non_negative("strength", strength)
    return made


class OptimizerMemory:
    """Carries an optimizer through a checkpoint, whatever its class."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._lost: set[str] = set()
        # Of a user's own attributes, single values may be settings, and the rest is state.
        own = self._own_attributes().items()
        given = settings_of(optimizer) | {k: v for k, v in own if np.isscalar(v) or v is None}
        self._given: Any = copy.deepcopy({k: v for k, v in given.items() if archive.is_plain(v)})

    def state(self) -> dict[str, Any]:
        """What `restore` takes."""
        optimizer = self._optimizer
        plots = self._plots()
        settings = {k: v for k, v in settings_of(optimizer).items() if archive.is_plain(v)}
        return {
            "given": self._given,
            "attributes": settings | self._plain(self._own_attributes()),
            "plots": self._plain(plots),
            "learnt": stepper_of(optimizer).state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on as the stored one would, but for settings that are now given differently."""
        optimizer, given, settings = self._optimizer, self._given, settings_of(self._optimizer)
        for name, latest in state["attributes"].items():
            now, earlier = given.get(name), state["given"].get(name)
            is_state = name not in given and name not in settings
            if is_state or np.array_equal(now, earlier) or np.array_equal(now, latest):
                setattr(optimizer, name, latest)
                given[name] = earlier
        self._plots().update(state["plots"])
        stepper_of(optimizer).load_state_dict(state["learnt"])

    def _plots(self) -> dict[str, Any]:
        """Those of a built-in optimizer. A user's may mean anything by that name."""
        is_usual = "plots" in getattr(self._optimizer, "_USUAL", ())
        return getattr(self._optimizer, "plots", {}) if is_usual else {}

    def _own_attributes(self) -> dict[str, Any]:
        """Those that a user's class adds."""
        optimizer = self._optimizer
        usual = {"net", "plots", *settings_of(optimizer), *getattr(optimizer, "_USUAL", ())}
        attributes = getattr(optimizer, "__dict__", {}).items()
        return {key: value for key, value in attributes if key not in usual and not callable(value)}

    def _plain(self, values: dict[str, Any]) -> dict[str, Any]:
        lost = {name for name, value in values.items() if not archive.is_plain(value)}
        if lost - self._lost:
            warnings.warn(
                "a checkpoint holds only numbers, arrays and containers of them, so it leaves out "
                f"{', '.join(sorted(map(str, lost)))} of {type(self._optimizer).__name__}",
                stacklevel=2,
            )
        self._lost |= lost
        return {name: value for name, value in values.items() if name not in lost}
