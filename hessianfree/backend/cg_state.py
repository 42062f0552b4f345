"""What conjugate gradient keeps on the device. ``cuda_src/cg.cu`` has the same enumerations."""

from enum import IntEnum
from typing import Any, NamedTuple

#: CG has converged when the squared norm of its residual is below this.
RESIDUAL_FLOOR = 1e-20


class CGState(IntEnum):
    """Positions in the float64 vector of CG's scalars.

    They are data rather than arguments, so that one replayed iteration serves every solve.
    """

    SHIFT = 0  # the multiple of the identity that is added to the curvature
    TOLERANCE = 1  # of the progress test
    ALIGNMENT = 2  # residual · preconditioned residual
    LAST_ALIGNMENT = 3
    ITERATIONS = 4
    STOP = 5  # a CGStop
    MODEL = 6  # the quadratic model at the start; its value after each iteration follows


class CGStop(IntEnum):
    """Why CG stopped. Once it has, further iterations change nothing."""

    RUNNING = 0
    CONVERGED = 1
    SLOW = 2
    BREAKDOWN = 3


class CGVectors(NamedTuple):
    """The vectors of one solve."""

    solution: Any
    residual: Any
    direction: Any
    product: Any  # the curvature times `direction`
    free: Any  # 0 for a frozen weight and 1 for the others; None if all are free
