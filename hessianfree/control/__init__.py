"""A net and a plant in a closed loop: its rollout, and its two derivative passes."""

from hessianfree.control.plant import StepPlant, Trajectories

__all__ = ["StepPlant", "Trajectories"]
