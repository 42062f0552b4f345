// A matrix product without cuBLAS. A block computes a square tile of the result from slabs of the
// operands in shared memory, and each thread keeps a small square of that tile in registers.
#include "common.cuh"

constexpr int SIDE = 16;   // threads along each side of a block
constexpr int SQUARE = 4;  // entries along each side of a thread's square
constexpr int TILE = SIDE * SQUARE;
constexpr int DEPTH = 16;  // of a slab, along the summed axis

using Slab = Real[DEPTH][TILE + PACK];  // the extra columns keep transposing writes off one bank

// slab[k][i] = operand(first + i, start + k), reading along the operand's rows either way.
inline __device__ void load_slab(Slab& slab, View<const Real> operand, bool sums_down_columns,
                                 Index first, Index start) {
#pragma unroll
    for (int pass = 0; pass < DEPTH * TILE; pass += BLOCK) {
        const int entry = pass + threadIdx.y * SIDE + threadIdx.x;
        const int k = sums_down_columns ? entry / TILE : entry % DEPTH;
        const int i = sums_down_columns ? entry % TILE : entry / DEPTH;
        const Index row = sums_down_columns ? start + k : first + i;
        const Index col = sums_down_columns ? first + i : start + k;
        slab[k][i] = row < operand.rows && col < operand.cols ? operand(row, col) : 0;
    }
}

KERNEL shared_dot(View<const Real> a, View<const Real> b, View<Real> out, Index transpose_a,
                  Index transpose_b, Index increment) {
    __shared__ __align__(16) Slab a_slab, b_slab;
    const Index depth = transpose_a ? a.rows : a.cols;
    const Index tiles_across = (out.cols + TILE - 1) / TILE;
    const Index tiles = tiles_across * ((out.rows + TILE - 1) / TILE);
    const int y = SQUARE * threadIdx.y, x = SQUARE * threadIdx.x;

    for (Index tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
        const Index top = tile / tiles_across * TILE, left = tile % tiles_across * TILE;
        Real sums[SQUARE][SQUARE] = {};
        for (Index start = 0; start < depth; start += DEPTH) {
            load_slab(a_slab, a, transpose_a, top, start);
            load_slab(b_slab, b, !transpose_b, left, start);
            __syncthreads();
#pragma unroll
            for (int k = 0; k < DEPTH; ++k)
#pragma unroll
                for (int i = 0; i < SQUARE; ++i)
#pragma unroll
                    for (int j = 0; j < SQUARE; ++j) sums[i][j] += a_slab[k][y + i] * b_slab[k][x + j];
            __syncthreads();
        }
        static_assert(SQUARE == PACK, "a row of a square is stored as one pack");
#pragma unroll
        for (int i = 0; i < SQUARE; ++i) {
            const Index row = top + y + i, col = left + x;
            if (row >= out.rows || col >= out.cols) continue;
            const auto base = increment ? load(out, row, col) : Pack<Real>{};
            store(out, row, col, [&](int j) { return base[j] + sums[i][j]; });
        }
    }
}
