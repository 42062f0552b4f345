// Products `a @ b` in which `b` has at most PACK columns, or rows, as with a net's few outputs.
// They are one pass over memory, and cuBLAS would spend its time on the empty parts of its tiles.
// `b_t` is the transpose of `b`. All have zeroed padding and aligned rows, so packs are moved whole.
// With so little arithmetic, addressing is what costs, so each thread takes several rows.
#include "common.cuh"

constexpr int ROW_LANES = 8;  // threads that share a row
constexpr int IN_FLIGHT = 4;  // rows, and packs of each, that a thread asks for before it waits

template <class T>
__device__ auto* packs_of(View<T> view, Index row) {
    return reinterpret_cast<const Pack<Signal>*>(&view(min(row, view.rows - 1), 0));
}

// Blocks are ROW_LANES wide.
ROOMY_KERNEL few_columns(View<const Signal> a, View<const Signal> b_t, View<Signal> out, Index increment) {
    follow_earlier_work();
    const Index top = (Index(blockIdx.x) * blockDim.y + threadIdx.y) * IN_FLIGHT;
    const int packs = (a.cols + PACK - 1) / PACK, lane = threadIdx.x;
    const bool writes = lane < IN_FLIGHT && top + lane < out.rows;
    for (int column = 0; column < out.cols; ++column) {
        const Real base = writes && increment ? Real(out(top + lane, column)) : 0;
        Real sums[IN_FLIGHT] = {}, mine = 0;
        for (int first = lane; first < packs; first += IN_FLIGHT * ROW_LANES) {
            Pack<Signal> values[IN_FLIGHT][IN_FLIGHT] = {}, weights[IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * (IN_FLIGHT + 1); ++i) {
                const int row = i / IN_FLIGHT, k = i % IN_FLIGHT;
                const auto* from = (row < IN_FLIGHT ? packs_of(a, top + row) : packs_of(b_t, column)) + first;
                if (first + k * ROW_LANES < packs) (row < IN_FLIGHT ? values[row] : weights)[k] = from[k * ROW_LANES];
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT * IN_FLIGHT * PACK; ++i) {
                const int row = i % IN_FLIGHT, k = i / IN_FLIGHT / PACK, j = i / IN_FLIGHT % PACK;
                sums[row] += values[row][k][j] * weights[k][j];
            }
        }
#pragma unroll
        for (int row = 0; row < IN_FLIGHT; ++row) {
#pragma unroll
            for (int mask = ROW_LANES / 2; mask > 0; mask /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], mask);
            if (lane == row) mine = sums[row];
        }
        if (writes) out(top + lane, column) = Signal(base + mine);
    }
}

// A thread takes one pack of columns, and as many rows as the grid leaves it. The padding of `b_t`
// gives that of `out`.
KERNEL few_terms(View<const Signal> a, View<const Signal> b_t, View<Signal> out, Index increment) {
    follow_earlier_work();
    const Index col = PACK * (Index(blockIdx.x) * blockDim.x + threadIdx.x), step = Index(gridDim.y) * blockDim.y * IN_FLIGHT;
    if (col >= out.cols) return;
    Pack<Signal> weights[PACK] = {};
#pragma unroll
    for (int i = 0; i < PACK; ++i)
        if (col + i < b_t.rows) weights[i] = *packs_of(b_t, col + i);
    for (Index top = (Index(blockIdx.y) * blockDim.y + threadIdx.y) * IN_FLIGHT; top < out.rows; top += step) {
        const int rows = min(out.rows - top, Index(IN_FLIGHT));
        const auto at = [&](auto view, int row, Index col) { return &view(top, col) + row * int(view.stride); };
        Pack<Signal> terms[IN_FLIGHT] = {}, bases[IN_FLIGHT] = {};
#pragma unroll
        for (int row = 0; row < IN_FLIGHT; ++row) {
            if (row < rows) terms[row] = *reinterpret_cast<const Pack<Signal>*>(at(a, row, 0));
            if (row < rows && increment) bases[row] = *reinterpret_cast<Pack<Signal>*>(at(out, row, col));
        }
#pragma unroll
        for (int row = 0; row < IN_FLIGHT; ++row) {
            Pack<Signal> result;
#pragma unroll
            for (int i = 0; i < PACK; ++i) {
                Real sum = bases[row][i];
#pragma unroll
                for (int k = 0; k < PACK; ++k) sum += terms[row][k] * weights[i][k];
                result.items[i] = Signal(sum);
            }
            if (row < rows) *reinterpret_cast<Pack<Signal>*>(at(out, row, col)) = result;
        }
    }
}
