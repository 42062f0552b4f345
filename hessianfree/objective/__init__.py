"""A model, a loss and a batch, seen as a function of the weights."""

from hessianfree.objective.contract import AnyObjective, Curvature, Objective, VectorObjective

__all__ = ["AnyObjective", "Curvature", "Objective", "VectorObjective"]
