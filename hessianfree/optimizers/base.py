"""The base classes of optimizers."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np

from hessianfree.backend import Array, Backend, Precision
from hessianfree.objective import Objective
from hessianfree.objective.sizes import Sizes
from hessianfree.support.overrides import built_in, is_overridden


class LossNotFiniteError(OverflowError):
    """The loss is not finite at the weights that an update starts from."""


class Optimizer:
    """Computes weight updates. Subclass it to write your own, in NumPy.

    Attributes
    ----------
    net : FFNet
        The net that is being trained, with the current batch cached.
    """

    net: Any = None

    def compute_update(self, printing: bool = False) -> np.ndarray:
        """Compute the vector to add to ``net.W``.

        Parameters
        ----------
        printing : bool
            Whether this epoch is one to report on.

        Returns
        -------
        ndarray
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute_update(printing)")


@built_in
class DeviceOptimizer(Optimizer, ABC):
    """An optimizer that works on the net's device, where training leaves its updates."""

    # `driving.py` says what the private names are for.
    _guards_itself = False

    def __init__(self, plotting: bool) -> None:
        self.plotting = plotting
        self.plots: defaultdict[str, list[Any]] = defaultdict(list)

    def compute_update(self, printing: bool = False) -> np.ndarray:
        with self._problem() as (objective, free):
            self._prepare_update(self.net._learner.sizes(), objective.backend)
            update = objective.backend.download(self.device_update(objective, free))
        if printing:
            print(self.describe_update())
        return update

    @property
    def _calls_user_code(self) -> bool:
        return False

    def _prepare_update(self, sizes: Sizes, backend: Backend) -> Precision:
        return Precision.FULL

    @abstractmethod
    def device_update(self, objective: Objective, free: Array | None) -> Array:
        """Compute an update that changes no weight where `free` is 0, valid until the next."""

    @abstractmethod
    def describe_update(self) -> str:
        """A few words on the last update."""

    def weight_penalty(self, backend: Backend, weights: Array) -> float:
        """What this optimizer adds to the loss that it minimises."""
        return 0.0

    @contextmanager
    def _problem(self) -> Iterator[tuple[Objective, Array | None]]:
        """The objective and the free weights of the net, with a turn at its device."""
        if self.net is None:
            raise RuntimeError("the optimizer has no net: set net.optimizer, or call run_epochs")
        with self.net._learner.turn():
            yield self.net._learner.problem()


def stays_on_device(optimizer: Optimizer) -> TypeGuard[DeviceOptimizer]:
    """Whether training can take the optimizer's updates without a trip through the host."""
    return isinstance(optimizer, DeviceOptimizer) and not is_overridden(optimizer, "compute_update")
