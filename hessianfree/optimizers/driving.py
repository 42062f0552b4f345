"""What training asks of an optimizer, whatever its class.

Users subclass the optimizers, and may give them any public name. So the optimizers' side of this is
private, and only this folder reads it.
"""

from typing import TypeGuard

from hessianfree.backend import Backend, Precision
from hessianfree.objective.memory.costs import Demand
from hessianfree.objective.sizes import Sizes
from hessianfree.optimizers import demand
from hessianfree.optimizers.base import Optimizer, stays_on_device
from hessianfree.optimizers.hessian_free import HessianFree


def prepare_update(optimizer: Optimizer, sizes: Sizes, backend: Backend) -> Precision:
    """Announce an update, and return the precision that its gradient needs."""
    if not stays_on_device(optimizer):
        return Precision.FULL
    return optimizer._prepare_update(sizes, backend)


def guards_itself(optimizer: Optimizer) -> bool:
    """Whether it raises `LossNotFiniteError` itself, and proposes only finite weights."""
    return stays_on_device(optimizer) and optimizer._guards_itself


def calls_user_code(optimizer: Optimizer) -> bool:
    """Whether an update runs a user's code."""
    return not stays_on_device(optimizer) or optimizer._calls_user_code


def takes_coordinates(optimizer: Optimizer) -> TypeGuard[HessianFree]:
    """Whether it steps in the `coordinates` of its sizes. A user's solver works on ``W`` itself."""
    return isinstance(optimizer, HessianFree) and not optimizer._calls_user_code


def product_precision(optimizer: Optimizer | None) -> Precision:
    """That of the curvature products in the update that has been announced."""
    return optimizer._precision if isinstance(optimizer, HessianFree) else Precision.FULL


def demand_of(optimizer: Optimizer | None, sizes: Sizes, backend: Backend) -> Demand:
    """What it will hold in its next update."""
    if not isinstance(optimizer, HessianFree):
        return demand.OF_OTHER_OPTIMIZERS
    return optimizer._memory_demand(sizes, backend)


def release(optimizer: Optimizer | None) -> None:
    """Free its device memory. What it has learnt waits on the host."""
    if isinstance(optimizer, HessianFree) and "_recipe" in vars(optimizer):
        optimizer._move_to_host()


def let_go(optimizer: Optimizer | None) -> None:
    """Like `release`, without reading the device. The preconditioner then starts afresh."""
    if isinstance(optimizer, HessianFree):
        optimizer._let_go()
