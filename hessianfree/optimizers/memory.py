"""An optimizer's settings and state as plain data, for files."""

import warnings
from typing import Any

import numpy as np

from hessianfree.optimizers.base import DeviceOptimizer
from hessianfree.optimizers.hessian_free import HessianFree
from hessianfree.optimizers.sgd import SGD
from hessianfree.support import archive

_SETTINGS: dict[type, tuple[str, ...]] = {
    HessianFree: (
        "preconditioner",
        "CG_iter",
        "curvature_batch",
        "weight_decay",
        "CG_tol",
        "precision",
    ),
    SGD: ("l_rate",),
}


def settings_of(optimizer: Any) -> dict[str, Any]:
    """The arguments that make a built-in optimizer like this one."""
    settings = _adjustable(optimizer) | {"plotting": optimizer.plotting}
    if isinstance(optimizer, HessianFree):
        settings["init_damping"] = optimizer.damping
    return settings


class OptimizerMemory:
    """Carries an optimizer through a checkpoint, whatever its class."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._first_settings = self._settings()
        self._has_warned = False

    def state(self) -> dict[str, Any]:
        """What `restore` takes."""
        optimizer = self._optimizer
        return {
            "first_settings": self._first_settings,
            "settings": self._settings(),
            "plots": dict(optimizer.plots) if isinstance(optimizer, DeviceOptimizer) else {},
            "learnt": optimizer._learnt_so_far() if isinstance(optimizer, HessianFree) else None,
            "attributes": self._own_attributes(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on as the stored one would, but for settings that are now given differently."""
        optimizer, first = self._optimizer, state["first_settings"]
        for name, given in self._first_settings.items():
            latest = state["settings"].get(name, given)
            if np.array_equal(given, first.get(name, latest)) and not np.array_equal(given, latest):
                setattr(optimizer, name, latest)
        self._first_settings = first
        if isinstance(optimizer, DeviceOptimizer):
            optimizer.plots.clear()
            optimizer.plots.update(state["plots"])
        if isinstance(optimizer, HessianFree):
            optimizer._go_on_from(state["learnt"])
        for name, value in state["attributes"].items():
            setattr(optimizer, name, value)

    def _settings(self) -> dict[str, Any]:
        settings = _adjustable(self._optimizer).items()
        return {name: _copied(value) for name, value in settings if archive.is_plain(value)}

    def _own_attributes(self) -> dict[str, Any]:
        """Those that a user's class adds."""
        usual = {"net", "plots"}.union(
            *(vars(kind()) for kind in _SETTINGS if isinstance(self._optimizer, kind))
        )
        attributes = getattr(self._optimizer, "__dict__", {}).items()
        own = {key: value for key, value in attributes if key not in usual and not callable(value)}
        lost = [name for name, value in own.items() if not archive.is_plain(value)]
        if lost and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a checkpoint holds only numbers, arrays and containers of them, so it leaves out "
                f"{', '.join(lost)} of {type(self._optimizer).__name__}",
                stacklevel=2,
            )
        return {name: value for name, value in own.items() if name not in lost}


def _adjustable(optimizer: Any) -> dict[str, Any]:
    names = (name for kind, own in _SETTINGS.items() if isinstance(optimizer, kind) for name in own)
    return {name: getattr(optimizer, name) for name in names}


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
