"""Nonlinearities with a memory of earlier time steps, and plants."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from hessianfree.nonlinearities.base import Nonlinearity, is_plain
from hessianfree.nonlinearities.stateless import as_nonlinearity
from hessianfree.support import validation
from hessianfree.support.overrides import built_in


@built_in
class Continuous(Nonlinearity):
    """A leaky integrator: at each step the state moves ``dt / tau`` of the way to the input.

    Parameters
    ----------
    base : Nonlinearity or str
        Applied to the state to give the output.
    tau : float or array_like
        The time constant, for all units or for each.
    dt : float
        The length of a step.

    Attributes
    ----------
    state : ndarray or None
        The state after the last call of `activation` or of a net's ``forward``.
    """

    def __init__(self, base: Nonlinearity | str, tau: ArrayLike = 1.0, dt: float = 1.0) -> None:
        super().__init__(stateful=True)
        self.base = as_nonlinearity(base)
        taus = validation.real_array("tau", tau, np.float64)
        if not (taus > 0).all():
            raise ValueError(f"tau must be above 0, not {tau!r}")
        self.coeff = validation.positive("dt", dt) / taus
        self.state: Any = None

    def activation(self, x: np.ndarray) -> np.ndarray:
        rate = np.asarray(self.coeff, np.result_type(x, np.float32))
        self.state = rate * x + (1 - rate) * (0 if self.state is None else self.state)
        return self.base.activation(self.state)

    def d_activation(self, x: np.ndarray, a: np.ndarray) -> np.ndarray:
        rate = np.broadcast_to(self.coeff, x.shape).astype(self.state.dtype)
        return stack_stateful(rate, 1 - rate, self.base.d_activation(self.state, a))

    def reset(self, init: Any = None) -> None:
        self.state = None if init is None else np.array(init)

    def __repr__(self) -> str:
        return f"Continuous({self.base!r})"


def is_plain_continuous(nonlinearity: Nonlinearity) -> TypeGuard[Continuous]:
    """Whether a backend can keep the state of `nonlinearity` itself."""
    return (
        isinstance(nonlinearity, Continuous)
        and is_plain(nonlinearity, Continuous)
        and not nonlinearity.base.stateful
    )


def memoryless_part(nonlinearity: Nonlinearity) -> Nonlinearity:
    """The base of a `Continuous` whose state the backend keeps; any other nonlinearity itself."""
    return nonlinearity.base if is_plain_continuous(nonlinearity) else nonlinearity


def stack_stateful(*parts: np.ndarray) -> np.ndarray:
    """Put a stateful nonlinearity's three derivatives on a last axis, all diagonal or all full."""
    if any(part.ndim == 3 for part in parts):
        eye = np.eye(parts[0].shape[1], dtype=parts[0].dtype)
        parts = tuple(part if part.ndim == 3 else part[..., None] * eye for part in parts)
    return np.stack(parts, axis=-1)


class Plant(Nonlinearity):
    """A class that makes a net's inputs and targets from its outputs. `hf.StepPlant` is simpler.

    Pass a plant as ``inputs``, with ``targets=None``. A rollout calls `reset`, then the plant once
    per step, then `get_vecs`. To train through the system's dynamics, also define `activation` and
    `d_activation`, and make the plant the last layer too.

    Parameters
    ----------
    stateful : bool
        Whether, as a layer, it has a memory.

    Attributes
    ----------
    shape : list of int
        ``[batch, steps, features]``. The net sets ``shape[0]`` to the size of each minibatch
        while it uses the plant.
    open_loop : bool
        Whether derivatives and the line search treat the recorded inputs as fixed. Otherwise each
        input must be a linear function of the net's last output, or not depend on the net.
    """

    open_loop = False

    def __init__(self, stateful: bool = True) -> None:
        super().__init__(stateful)
        self.shape: Any = [0, 0, 0]

    def __call__(self, x: np.ndarray | None) -> np.ndarray:
        """Return the next input, given the net's output: zeros at first, None from an FFNet."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(x)")

    def get_vecs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs and the targets of the rollout since the last `reset`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_vecs()")


@contextmanager
def batch_size_set(candidates: Iterable[object], count: int) -> Iterator[None]:
    """Tell the plants among `candidates` the size of the batch, and restore their own after."""
    plants = [each for each in candidates if isinstance(each, Plant) and hasattr(each, "shape")]
    own_sizes = [plant.shape[0] for plant in plants]
    try:
        for plant in plants:
            _resize(plant, count)
        yield
    finally:
        for plant, size in zip(plants, own_sizes, strict=True):
            _resize(plant, size)


def _resize(plant: Plant, count: int) -> None:
    if plant.shape[0] == count:
        return
    if isinstance(plant.shape, tuple):
        plant.shape = (count, *plant.shape[1:])
    else:
        plant.shape[0] = count
