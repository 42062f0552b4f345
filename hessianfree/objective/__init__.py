"""A model, a loss and a batch, seen as a function of the weights."""

from hessianfree.objective.contract import Curvature, Objective

__all__ = ["Curvature", "Objective"]
