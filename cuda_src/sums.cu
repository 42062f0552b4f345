// Sums down the columns of a matrix, and inner products.
#include "reduce.cuh"

// Row y of `out` gets the column sums of the rows that the blocks with blockIdx.y == y visit.
// A second launch with one such row of blocks finishes the sum. Block sides are powers of two.
KERNEL sum_cols(View<const Signal> a, View<Real> out, Index increment) {
    follow_earlier_work();
    __shared__ Real sums[PACK][BLOCK];
    const int rank = thread_rank();
    const Index width = PACK * Index(blockDim.x), step = Index(gridDim.y) * blockDim.y;
    for (Index left = blockIdx.x * width; left < a.cols; left += gridDim.x * width) {
        const Index col = left + PACK * threadIdx.x;
        Real mine[PACK] = {};
        if (col < a.cols)
            for (Index row = Index(blockIdx.y) * blockDim.y + threadIdx.y; row < a.rows; row += 4 * step) {
                Pack<Signal> values[4] = {};  // several reads in flight
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    if (row + j * step < a.rows) values[j] = load(a, row + j * step, col);
#pragma unroll
                for (int i = 0; i < 4 * PACK; ++i) mine[i % PACK] += values[i / PACK][i % PACK];
            }
        for (int i = 0; i < PACK; ++i) sums[i][rank] = mine[i];
        for (int half = BLOCK / 2; half >= int(blockDim.x); half /= 2) {
            __syncthreads();
            if (rank < half)
                for (int i = 0; i < PACK; ++i) sums[i][rank] += sums[i][rank + half];
        }
        if (threadIdx.y == 0 && col < a.cols) {
            const auto base = increment ? load(out, blockIdx.y, col) : Pack<Real>{};
            store(out, blockIdx.y, col, [&](int i) { return base[i] + sums[i][rank]; });
        }
        __syncthreads();
    }
}

KERNEL dot(View<const Signal> x, View<const Signal> y, View<double> partials) {
    follow_earlier_work();
    double sum = 0;
    for_each_pack(x, [&](Index row, Index col) {
        const auto xs = load(x, row, col), ys = load(y, row, col);
#pragma unroll
        for (int i = 0; i < PACK; ++i) sum += double(xs[i]) * ys[i];
    });
    write_partial(sum, partials);
}

// One block.
KERNEL finish_sum(View<const double> partials, double scale, View<double> total, Index increment) {
    follow_earlier_work();
    const double sum = scale * sum_of(partials);
    if (thread_rank() == 0) total[0] = increment ? total[0] + sum : sum;
}
