"""Building, checking and reading modules of ``torch.nn``."""

from typing import Any

import numpy as np


def built(kind: Any, settings: dict[str, Any], weight: np.ndarray, bias: np.ndarray) -> Any:
    """A module with copies of a weight and a bias."""
    import torch

    module = torch.nn.utils.skip_init(kind, **settings)
    module.weight, module.bias = (
        torch.nn.Parameter(torch.tensor(x.copy())) for x in (weight, bias)
    )
    return module


def require_match(owner: str, module: Any, kind: Any, settings: dict[str, Any]) -> None:
    """Refuse a module of another kind, or with other settings."""
    if not isinstance(module, kind):
        raise ValueError(f"{owner} needs a torch.nn.{kind.__name__}, not {module!r}")
    for name, wanted in settings.items():
        if (found := _setting(module, name)) != wanted:
            raise ValueError(f"{owner} needs a module with {name}={wanted!r}, not {found!r}")


def read(module: Any, weight: np.ndarray, bias: np.ndarray) -> None:
    """Copy from a module."""
    weight[...], bias[...] = values_of(module, "weight"), values_of(module, "bias")


def values_of(module: Any, name: str) -> np.ndarray:
    """A parameter on the host; 0 for a bias that the module lacks."""
    values = getattr(module, name, None)
    return np.zeros(()) if values is None else values.detach().cpu().double().numpy()


def _setting(module: Any, name: str) -> Any:
    value = getattr(module, name)
    if name != "padding" or not isinstance(value, str):
        return value
    sides = zip(module.kernel_size, module.dilation, strict=True)
    return tuple((value == "same") * apart * (size - 1) / 2 for size, apart in sides)
