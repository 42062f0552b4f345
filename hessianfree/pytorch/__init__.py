"""Working with PyTorch, which is imported only when one of these is first used."""

from typing import TYPE_CHECKING, Any

from hessianfree.pytorch.export import to_torch
from hessianfree.pytorch.weights import from_torch
from hessianfree.support import extras

if TYPE_CHECKING:
    from hessianfree.pytorch.optimizer import HessianFree

__all__ = ["HessianFree", "from_torch", "to_torch"]


def __getattr__(name: str) -> Any:
    if name != "HessianFree":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    extras.require("torch", "hessianfree.pytorch.HessianFree")
    from hessianfree.pytorch.optimizer import HessianFree

    return HessianFree
