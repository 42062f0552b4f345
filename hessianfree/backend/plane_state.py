"""The best step in the plane of two vectors. ``cuda_src/plane.cu`` is the twin."""

from enum import IntEnum

import numpy as np

#: Two vectors span a plane if the squared sine of their angle, in the model's metric, is above this.
LEAST_SQUARED_SINE = 1e-3


class PlaneState(IntEnum):
    """Positions in the float64 vector that describes the quadratic model on a plane.

    U is the new direction, V the last step and G the undamped curvature.
    """

    SHIFT = 0
    U_SLOPE = 1  # its product with the gradient
    V_SLOPE = 2
    UU = 3
    UV = 4
    VV = 5
    UGU = 6
    UGV = 7
    VGV = 8
    U_SHARE = 9  # how much of it the best step has
    V_SHARE = 10


def best_shares(state: np.ndarray) -> tuple[float, float]:
    """How much of each vector minimises the model; none of either if the model is broken."""
    u_slope, v_slope = state[PlaneState.U_SLOPE : PlaneState.UU]
    uu, uv, vv = (
        state[PlaneState.UGU : PlaneState.U_SHARE]
        + state[PlaneState.SHIFT] * state[PlaneState.UU : PlaneState.UGU]
    )
    if not (0 < uu < np.inf and np.isfinite(u_slope)):
        return 0.0, 0.0
    # Eliminating U leaves the part of V that is conjugate to it.
    overlap = uv / uu
    rest = vv - overlap * uv
    v_share = (overlap * u_slope - v_slope) / rest if rest > LEAST_SQUARED_SINE * abs(vv) else 0.0
    return -u_slope / uu - overlap * v_share, v_share
