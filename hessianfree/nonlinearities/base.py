"""The base class of nonlinearities, and how the library recognises its own."""

from typing import Any

import numpy as np

from hessianfree.backend import Activation
from hessianfree.support.overrides import built_in, is_overridden


@built_in
class Nonlinearity:
    """A function applied to a layer's summed input. Subclass it to write your own, in NumPy.

    If a batch is worked in chunks, it must treat each row on its own, and is also called on rows of
    zeros.

    Parameters
    ----------
    stateful : bool
        Whether the output also depends on the inputs of earlier time steps. If so, it gets
        one `activation` call per step, and should keep in ``state`` what `reset` takes.
    """

    stateful = False

    def __init__(self, stateful: bool = False) -> None:
        self.stateful = stateful

    def activation(self, x: np.ndarray) -> np.ndarray:
        """Apply the function.

        Parameters
        ----------
        x : ndarray of shape (batch, n)

        Returns
        -------
        ndarray of shape (batch, n)
        """
        raise NotImplementedError(f"{type(self).__name__} must define activation(x)")

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        """Differentiate the function.

        Parameters
        ----------
        x : ndarray of shape (batch, n)
        a : ndarray of shape (batch, n)
            The result of ``activation(x)``.

        Returns
        -------
        ndarray
            Of shape (batch, n) if each output depends on its own input alone, else
            (batch, n outputs, n inputs). A stateful nonlinearity adds a last axis of three: its
            state by the input, its state by the previous state, and its output by the state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define d_activation(x, a)")

    def reset(self, init: Any = None) -> None:
        """Start a new sequence, from the state `init` if one is given."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Pointwise(Nonlinearity):
    """A built-in nonlinearity of single units, with a twin in ``cuda_src/activations.cuh``."""

    _kernel: str
    _constants: tuple[str, ...] = ()  # the attributes that the kernel needs, in its order

    def _source(self) -> str:
        """CUDA code that stands in for the twin."""
        return ""


def is_plain(nonlinearity: Nonlinearity, kind: type[Nonlinearity]) -> bool:
    """Whether `nonlinearity` is a `kind` whose maths no user has replaced."""
    return isinstance(nonlinearity, kind) and not is_overridden(
        nonlinearity, "activation", "d_activation", "reset"
    )


def formula_of(nonlinearity: Nonlinearity) -> Activation | None:
    """Return the form in which backends evaluate a built-in pointwise nonlinearity."""
    if not (isinstance(nonlinearity, Pointwise) and is_plain(nonlinearity, Pointwise)):
        return None
    values = [getattr(nonlinearity, name) for name in nonlinearity._constants]
    if any(np.ndim(value) for value in values):  # kernels take one number for all units
        return None
    constants = tuple(map(float, values))
    methods = nonlinearity.activation, nonlinearity.d_activation
    return Activation(nonlinearity._kernel, constants, *methods, nonlinearity._source())
