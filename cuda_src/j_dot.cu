// Each row of `v` times its own matrix, which is flattened by rows in a row of `matrices`.
// `out` is not `v`.
#include "reduce.cuh"

// A warp per entry of `out`, so that it reads along a row of the matrix. Blocks are WARP wide.
KERNEL j_dot(View<const Signal> matrices, View<const Signal> v, View<Signal> out, Index increment) {
    for_each_row(out.rows * out.cols, [&](Index entry) {
        const Index row = entry / out.cols, i = entry % out.cols;
        Real sum = 0;
        for (Index j = threadIdx.x; j < v.cols; j += WARP)
            sum += Real(matrices(row, i * v.cols + j)) * Real(v(row, j));
        sum = warp_sum(sum);
        if (threadIdx.x == 0) out(row, i) = Signal(increment ? Real(out(row, i)) + sum : sum);
    });
}

// Here neighbouring entries of `out` read neighbouring entries of the matrix by themselves.
KERNEL j_dot_transposed(View<const Signal> matrices, View<const Signal> v, View<Signal> out,
                        Index increment) {
    for_each_pack(out, [&](Index row, Index col) {
        const View<const Signal> matrix{&matrices(row, 0), v.cols, out.cols, out.cols};
        Real sums[PACK] = {};
        for (Index j = 0; j < v.cols; ++j) {
            const auto entries = load(matrix, j, col);
#pragma unroll
            for (int i = 0; i < PACK; ++i) sums[i] += entries[i] * Real(v(row, j));
        }
        const auto base = increment ? load(out, row, col) : Pack<Signal>{};
        store(out, row, col, [&](int i) { return base[i] + sums[i]; });
    });
}
