"""The epoch loop, and the state that it works on."""

from hessianfree.training.history import History

__all__ = ["History"]
