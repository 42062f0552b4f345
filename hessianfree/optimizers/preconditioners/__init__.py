"""Approximate inverses of the damped Gauss-Newton matrix, built on ``curvature/``."""

from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.optimizers.preconditioners.diagonal import DiagonalPower, FisherDiagonal
from hessianfree.optimizers.preconditioners.exact import Exact, GivenInverse
from hessianfree.optimizers.preconditioners.kronecker import Kronecker
from hessianfree.optimizers.preconditioners.supplied import Supplied

__all__ = [
    "DiagonalPower",
    "Exact",
    "FisherDiagonal",
    "GivenInverse",
    "Kronecker",
    "Point",
    "Preconditioner",
    "Supplied",
]
