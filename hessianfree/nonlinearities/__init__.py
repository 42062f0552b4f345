"""Nonlinearities. ``hessianfree.nl`` is another name for this module."""

from hessianfree.nonlinearities.base import Nonlinearity
from hessianfree.nonlinearities.stateless import (
    Gaussian,
    Linear,
    Logistic,
    ReLU,
    SoftLIF,
    Softmax,
    Tanh,
)

__all__ = [
    "Gaussian",
    "Linear",
    "Logistic",
    "Nonlinearity",
    "ReLU",
    "SoftLIF",
    "Softmax",
    "Tanh",
    "as_nonlinearity",
]

_BY_NAME: dict[str, type[Nonlinearity]] = {
    kind.__name__.lower(): kind
    for kind in (Gaussian, Linear, Logistic, ReLU, SoftLIF, Softmax, Tanh)
} | {"sigmoid": Logistic}


def as_nonlinearity(spec: Nonlinearity | type[Nonlinearity] | str) -> Nonlinearity:
    """Return the nonlinearity that an instance, a class or a name in any letter case stands for."""
    if isinstance(spec, str):
        if spec.lower() not in _BY_NAME:
            raise ValueError(f"unknown nonlinearity {spec!r}; the names are {', '.join(_BY_NAME)}")
        return _BY_NAME[spec.lower()]()
    if isinstance(spec, type) and issubclass(spec, Nonlinearity):
        return spec()
    if not isinstance(spec, Nonlinearity):
        raise TypeError(f"a nonlinearity must be a Nonlinearity or the name of one, not {spec!r}")
    return spec
