// How the scans of wide layers read their operands: straight into registers.
#pragma once
#include "tensor_cores.cuh"

constexpr int WARPS = BLOCK / WARP;

// Operands have zeroed padding and aligned rows, so a pack can always be read whole.
template <class T>
__device__ Pack<Signal> load_operand(View<T> view, Index row, Index col) {
    if (row >= view.rows || col >= view.cols) return {};
    return *reinterpret_cast<const Pack<Signal>*>(&view(row, col));
}

inline __device__ Pack<Real> rounded(Pack<Signal> pack) {
    Pack<Real> result;
#pragma unroll
    for (int i = 0; i < PACK; ++i) result.items[i] = sizeof(Signal) < 4 ? pack[i] : round_to_tf32(pack[i]);
    return result;
}
