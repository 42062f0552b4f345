"""System identification: a state-space model from measured records."""

from hessianfree.identification.model import StateSpaceModel

__all__ = ["StateSpaceModel"]
