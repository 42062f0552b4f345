"""All that a training loop asks of an optimizer.

An update is ``stepper.step(stepper.plan(sizes, backend), objective, free)``. Between the two calls
the loop builds the objective, at the precision that the plan asks for.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from hessianfree.backend import Array, Backend, Precision, VectorBackend
from hessianfree.objective import Objective, VectorObjective
from hessianfree.objective.memory.costs import MemoryRequirement
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers.choice import Choice
from hessianfree.optimizers.decay import AutomaticDecay
from hessianfree.optimizers.strategies.base import Routine


class Traits(NamedTuple):
    """How a loop has to treat a stepper, with its settings as they are now."""

    #: Whether it raises `LossNotFiniteError` itself, and proposes only finite weights.
    guards_itself: bool = False
    calls_user_code: bool = False
    #: The optimizer's method that a user has replaced, which works on the net's cached batch.
    replaced_method: str | None = None
    #: Whether it steps in the `coordinates` of its sizes.
    takes_coordinates: bool = False
    is_damped: bool = False
    is_preconditioned: bool = False
    #: That of ``W``, as a user gave it.
    weight_decay: float = 0.0


class Summary(NamedTuple):
    """What a loop records and prints of the last update."""

    words: str = ""
    choice: Choice | None = None


@dataclass(frozen=True)
class StepPlan:
    """What is settled of an update before its objective exists."""

    gradient_precision: Precision = Precision.FULL
    product_precision: Precision = Precision.FULL
    #: Whether the gradient may as well be computed along with the forward pass.
    starts_with_gradient: bool = False


Needed = TypeVar("Needed", bound=VectorObjective, contravariant=True)
OwnPlan = TypeVar("OwnPlan", bound=StepPlan)


class Stepper(Protocol[Needed, OwnPlan]):
    """Turns objectives into updates. A subclass inherits the answers of one without state."""

    def plan(self, sizes: Sizes, backend: VectorBackend) -> OwnPlan:
        """Choose how to make the next update. This changes nothing."""

    def step(self, plan: OwnPlan, objective: Needed, free: Array | None) -> Array:
        """An update that changes no weight where `free` is 0. It lasts until the next."""

    def routine(self, plan: OwnPlan, objective: Needed, free: Array | None) -> Routine | None:
        """The updates after a `step` with these arguments, if they need no look at any result."""
        return None

    def memory(self, sizes: Sizes, backend: Backend) -> MemoryRequirement:
        """What the next update will hold beside its objective."""
        # An update and the one before, with the rates or with the arguments of `calc_G`.
        return MemoryRequirement(4)

    def final_choice(self, sizes: Sizes, backend: Backend) -> Choice | None:
        """How it will solve for updates once any lead-in is over, if it solves for them."""
        return None

    def state_dict(self) -> dict[str, Any] | None:
        """All that the next update depends on but the settings, as plain data on the host."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Go on from what `state_dict` returned, on any backend."""
        return None

    def release(self, keep_state: bool = True) -> None:
        """Free its device memory. Without `keep_state`, the device is not read."""
        return None

    def traits(self) -> Traits:
        """How a loop has to treat it."""
        return Traits()

    def summary(self) -> Summary:
        """Of the last update."""
        return Summary()

    def calm(self) -> None:
        """Take shorter steps, because their noise is nearly all that is left of the error."""
        return None

    def automatic_decay(self) -> AutomaticDecay | None:
        """Its weight decay, if the loop is to choose that."""
        return None


NetStepper: TypeAlias = Stepper[Objective, Any]
