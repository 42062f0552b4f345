// The best step in the plane of two vectors. hessianfree/backend/plane_state.py is the twin.
#include "reduce.cuh"

enum PlaneState : Index {
    PLANE_SHIFT, RATE, MOST_GAIN, U_SLOPE, V_SLOPE, UU, UV, VV, UGU, UGV, VGV, U_SHARE, V_SHARE
};

KERNEL plane_step(View<const Real> u, View<const Real> v, double least_squared_sine,
                  View<double> state, View<Real> out) {
    const double shift = state[PLANE_SHIFT], u_slope = state[U_SLOPE], v_slope = state[V_SLOPE];
    const double uu = state[UGU] + shift * state[UU], uv = state[UGV] + shift * state[UV];
    const double vv = state[VGV] + shift * state[VV];
    double u_share = 0, v_share = 0;
    if (uu > 0 && isfinite(uu) && isfinite(u_slope)) {
        u_share = -u_slope / uu;
        double gain = -u_share * u_slope / 2, rate = state[RATE];
        const double overlap = uv / uu;
        const double rest = vv - overlap * uv, rest_slope = v_slope - overlap * u_slope;
        if (rest > least_squared_sine * fabs(vv)) {
            v_share = -rest_slope / rest;
            u_share -= overlap * v_share;
            gain -= v_share * rest_slope / 2;
        }
        if (gain > state[MOST_GAIN]) rate *= sqrt(state[MOST_GAIN] / gain);
        u_share *= rate, v_share *= rate;
    }
    if (blockIdx.x == 0 && thread_rank() == 0) state[U_SHARE] = u_share, state[V_SHARE] = v_share;
    // A vector without a share may be broken.
    const auto part = [](Real share, Real value) { return share == 0 ? 0 : share * value; };
    for_each_pack(out, [&](Index row, Index col) {
        const auto us = load(u, row, col), vs = load(v, row, col);
        store(out, row, col, [&](int i) { return part(u_share, us[i]) + part(v_share, vs[i]); });
    });
}
