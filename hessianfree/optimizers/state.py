"""An optimizer's settings and state as plain data, for files."""

import copy
import warnings
from typing import Any

import numpy as np

from hessianfree.optimizers.base import DeviceOptimizer
from hessianfree.optimizers.hessian_free import HessianFree
from hessianfree.optimizers.sgd import SGD
from hessianfree.support import archive


def settings_of(optimizer: Any) -> dict[str, Any]:
    """The arguments, as they stand now, that a built-in optimizer or its subclass has."""
    if isinstance(optimizer, HessianFree):
        return optimizer._settings()
    names = ("l_rate", "plotting") if isinstance(optimizer, SGD) else ()
    return {name: getattr(optimizer, name) for name in names if hasattr(optimizer, name)}


def arguments_of(optimizer: Any) -> dict[str, Any] | None:
    """What the file of a net keeps of a built-in optimizer; None for any other, or a subclass."""
    if type(optimizer) is HessianFree:
        damping, has_started = optimizer.damping, optimizer._safeguards.has_started
        return settings_of(optimizer) | {"init_damping": damping, "has_started": has_started}
    return settings_of(optimizer) if type(optimizer) is SGD else None


def hessian_free_from(has_started: bool, **settings: Any) -> HessianFree:
    """The inverse of `arguments_of`."""
    made = HessianFree(**settings)
    made._safeguards.has_started = bool(has_started)  # then its damping suits these weights
    return made


def learnt_by(optimizer: Any) -> dict[str, Any] | None:
    """All that a built-in optimizer's next update depends on, but its settings."""
    return optimizer._learnt_so_far() if isinstance(optimizer, HessianFree) else None


def go_on_from(optimizer: Any, learnt: Any) -> None:
    """The inverse of `learnt_by`."""
    if isinstance(optimizer, HessianFree):
        optimizer._go_on_from(learnt)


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
        plots = getattr(optimizer, "plots", {}) if isinstance(optimizer, DeviceOptimizer) else {}
        settings = {k: v for k, v in settings_of(optimizer).items() if archive.is_plain(v)}
        return {
            "given": self._given,
            "attributes": settings | self._plain(self._own_attributes()),
            "plots": self._plain(plots),
            "learnt": learnt_by(optimizer),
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
        if isinstance(optimizer, DeviceOptimizer) and hasattr(optimizer, "plots"):
            optimizer.plots.update(state["plots"])
        go_on_from(optimizer, state["learnt"])

    def _own_attributes(self) -> dict[str, Any]:
        """Those that a user's class adds."""
        kinds = (kind for kind in (HessianFree, SGD) if isinstance(self._optimizer, kind))
        usual = {"net", "plots"}.union(*(vars(kind()) for kind in kinds))
        attributes = getattr(self._optimizer, "__dict__", {}).items()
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
