"""The primitives that all the maths is written in, and their NumPy reference."""

from hessianfree.backend.cg_state import CGState, CGStop, CGVectors
from hessianfree.backend.contract import Array, Backend, Diagonals, Formula, Penalty, Precision
from hessianfree.backend.cpu import NumpyBackend
from hessianfree.backend.mirror import Mirror
from hessianfree.backend.plane_state import PlaneState

__all__ = [
    "Array",
    "Backend",
    "CGState",
    "CGStop",
    "CGVectors",
    "Diagonals",
    "Formula",
    "Mirror",
    "NumpyBackend",
    "Penalty",
    "PlaneState",
    "Precision",
]
