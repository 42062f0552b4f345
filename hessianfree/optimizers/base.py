"""The base classes of optimizers, and the one way from an optimizer to its stepper.

Users subclass the optimizers and the nets, and may give them any public name. So an optimizer keeps
its stepper under a private one, and a net hands over its batch through a special method.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np

from hessianfree.backend import Array, Backend, VectorBackend
from hessianfree.objective import Objective
from hessianfree.objective.memory.costs import MemoryRequirement
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.choice import Choice
from hessianfree.optimizers.decay import AutomaticDecay
from hessianfree.optimizers.stepper import NetStepper, Stepper, StepPlan, Summary, Traits
from hessianfree.support.overrides import built_in, is_overridden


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


class CachedBatch(Protocol):
    """What a net's ``__cached_batch__`` yields, while other threads wait."""

    def problem(self) -> tuple[Objective, Array | None]:
        """The objective, and a vector that is 0 at frozen weights."""

    def sizes(self) -> Sizes:
        """Those of the problem."""


@built_in
class BuiltInOptimizer(Optimizer, ABC):
    """The settings of a stepper, as attributes that users may change between updates."""

    #: The names of the settings, and of the attributes that are not a subclass's own state.
    _SETTINGS: ClassVar[tuple[str, ...]] = ("plotting",)
    _USUAL: ClassVar[tuple[str, ...]] = ("net", "plots")

    def __init__(self, plotting: bool) -> None:
        self.plotting = plotting
        self.plots: defaultdict[str, list[Any]] = defaultdict(list)

    def compute_update(self, printing: bool = False) -> np.ndarray:
        stepper = self._stepper
        with self._cached_batch() as batch:
            objective, free = batch.problem()
            plan = stepper.plan(batch.sizes(), objective.backend)
            update = objective.backend.download(stepper.step(plan, objective, free))
        if printing:
            print(stepper.summary().words)
        return update

    @property
    @abstractmethod
    def _stepper(self) -> NetStepper: ...

    def _starting_point(self) -> dict[str, Any]:
        """What the file of a net keeps of the state, as further arguments."""
        return {}

    def _cached_batch(self) -> AbstractContextManager[CachedBatch]:
        if self.net is None:
            raise RuntimeError("the optimizer has no net: set net.optimizer, or call run_epochs")
        return self.net.__cached_batch__()


class UserStepper(Stepper[Objective, StepPlan]):
    """Adapts a user's ``compute_update``."""

    def __init__(self, ask: Callable[[], Array]) -> None:
        self._ask = ask

    def plan(self, sizes: Sizes, backend: VectorBackend) -> StepPlan:
        return StepPlan()

    def step(self, plan: StepPlan, objective: Objective, free: Array | None) -> Array:
        del objective, free  # the user asks the net, which may need their memory for that
        return self._ask()

    def traits(self) -> Traits:
        return Traits(calls_user_code=True, replaced_method="compute_update")


class _SubclassStepper(UserStepper):
    """That of a built-in optimizer's subclass, which may go on to use the inherited stepper."""

    def __init__(self, ask: Callable[[], Array], inherited: NetStepper) -> None:
        super().__init__(ask)
        self._inherited = inherited

    def memory(self, sizes: Sizes, backend: Backend) -> MemoryRequirement:
        return self._inherited.memory(sizes, backend)

    def final_choice(self, sizes: Sizes, backend: Backend) -> Choice | None:
        return self._inherited.final_choice(sizes, backend)

    def state_dict(self) -> dict[str, Any] | None:
        return self._inherited.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._inherited.load_state_dict(state)

    def release(self, keep_state: bool = True) -> None:
        self._inherited.release(keep_state)

    def traits(self) -> Traits:
        return self._inherited.traits()._replace(
            guards_itself=False, calls_user_code=True, replaced_method="compute_update"
        )

    def summary(self) -> Summary:
        return self._inherited.summary()

    def calm(self) -> None:
        self._inherited.calm()

    def automatic_decay(self) -> AutomaticDecay | None:
        return self._inherited.automatic_decay()


def stepper_of(optimizer: Any, ask: Callable[[], Array] | None = None) -> NetStepper:
    """The stepper that makes an optimizer's updates.

    If that is a user's, ``ask()`` is to call its ``compute_update``, and return the result checked,
    masked and on the net's device.
    """
    ask = ask or (lambda: optimizer.compute_update(False))
    if not isinstance(optimizer, BuiltInOptimizer):
        return UserStepper(ask)
    if is_overridden(optimizer, "compute_update"):
        return _SubclassStepper(ask, optimizer._stepper)
    return optimizer._stepper
