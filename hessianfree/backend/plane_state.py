"""The best step in the plane of two vectors. ``cuda_src/plane.cu`` is the twin."""

import math
from enum import IntEnum

import numpy as np

#: Two vectors span a plane if the squared sine of their angle, under the model, is above this.
LEAST_SQUARED_SINE = 1e-3


class PlaneState(IntEnum):
    """Positions in the float64 vector that describes the quadratic model on a plane.

    U is the new direction, V the last step and G the undamped curvature.
    """

    SHIFT = 0
    RATE = 1  # the share of the best step to take
    MOST_GAIN = 2  # a step of which the model promises more is shortened
    U_SLOPE = 3  # its product with the gradient
    V_SLOPE = 4
    UU = 5
    UV = 6
    VV = 7
    UGU = 8
    UGV = 9
    VGV = 10
    U_SHARE = 11  # how much of it the step has
    V_SHARE = 12


def best_shares(state: np.ndarray) -> tuple[float, float]:
    """How much of each vector the step has; none of one whose products are not finite."""
    shift, rate, most_gain, u_slope, v_slope, *squares = state[: PlaneState.U_SHARE].tolist()
    uu, uv, vv = (
        curved + shift * plain for plain, curved in zip(squares[:3], squares[3:], strict=True)
    )
    if not (0 < uu < math.inf and math.isfinite(u_slope)):
        return 0.0, 0.0
    u_share, v_share = -u_slope / uu, 0.0
    gain = -u_share * u_slope / 2
    # Eliminating U leaves the part of V that is conjugate to it.
    overlap = uv / uu
    rest, rest_slope = vv - overlap * uv, v_slope - overlap * u_slope
    if rest > LEAST_SQUARED_SINE * abs(vv):
        v_share = -rest_slope / rest
        u_share -= overlap * v_share
        gain -= v_share * rest_slope / 2
    if gain > most_gain:
        rate *= math.sqrt(most_gain / gain)
    return rate * u_share, rate * v_share
