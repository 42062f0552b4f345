"""Approximate inverses of the damped Gauss-Newton matrix, one to a file."""

from hessianfree.optimizers.preconditioners.base import Point, Preconditioner
from hessianfree.optimizers.preconditioners.diagonal import Diagonal
from hessianfree.optimizers.preconditioners.exact import Exact
from hessianfree.optimizers.preconditioners.kronecker import Kronecker
from hessianfree.optimizers.preconditioners.supplied import Supplied

__all__ = ["Diagonal", "Exact", "Kronecker", "Point", "Preconditioner", "Supplied"]
