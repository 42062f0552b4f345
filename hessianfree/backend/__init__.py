"""The primitives that all the maths is written in, and their NumPy reference."""

from hessianfree.backend.cg_state import CGState, CGStop, CGVectors
from hessianfree.backend.chains import Chain, ChainLink
from hessianfree.backend.contract import Activation, Backend, Diagonals, Penalty
from hessianfree.backend.cpu import NumpyBackend
from hessianfree.backend.matrices import MatrixBackend
from hessianfree.backend.mirror import Mirror
from hessianfree.backend.plane_state import PlaneState
from hessianfree.backend.vectors import Array, Precision, VectorBackend

__all__ = [
    "Activation",
    "Array",
    "Backend",
    "CGState",
    "CGStop",
    "CGVectors",
    "Chain",
    "ChainLink",
    "Diagonals",
    "MatrixBackend",
    "Mirror",
    "NumpyBackend",
    "Penalty",
    "PlaneState",
    "Precision",
    "VectorBackend",
]
