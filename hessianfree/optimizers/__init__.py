"""Optimizers. ``hessianfree.opt`` is another name for this module."""

from hessianfree.optimizers.base import Optimizer
from hessianfree.optimizers.hessian_free import HessianFree
from hessianfree.optimizers.sgd import SGD

__all__ = ["SGD", "HessianFree", "Optimizer"]
