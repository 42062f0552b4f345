// Moving values: filling, converting, transposing and gathering.
#include "common.cuh"

KERNEL fill(View<Signal> out, double value) {
    for_each_pack(out, [&](Index row, Index col) { store(out, row, col, [&](int) { return value; }); });
}

template <class Source>
__device__ void copy_packs(View<const Source> source, View<Signal> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto values = load(source, row, col);
        store(out, row, col, [&](int i) { return values[i]; });
    });
}

KERNEL copy(View<const Signal> source, View<Signal> out) { copy_packs(source, out); }

KERNEL convert(View<const Real> source, View<Signal> out) { copy_packs(source, out); }

// Goes through shared memory, so that both the reads and the writes run along rows.
// Blocks are WARP threads wide.
template <class Source>
__device__ void transpose_tiles(View<const Source> source, View<Signal> out) {
    __shared__ Real tile[WARP][WARP + 1];  // the extra column spreads a tile's column over all banks
    const Index tiles_across = (source.cols + WARP - 1) / WARP;
    const Index tiles_down = (source.rows + WARP - 1) / WARP, tiles = tiles_across * tiles_down;
    // The short side goes fastest, so that the tiles that share cache lines run together.
    const bool is_wide = tiles_down < tiles_across;
    const Index fewer = is_wide ? tiles_down : tiles_across;
    const int x = threadIdx.x;
    for (Index index = blockIdx.x; index < tiles; index += gridDim.x) {
        const Index slow = index / fewer, fast = index - slow * fewer;
        const Index top = WARP * (is_wide ? fast : slow), left = WARP * (is_wide ? slow : fast);
#pragma unroll
        for (int pass = 0; pass < WARP; pass += BLOCK / WARP) {
            const int y = pass + threadIdx.y;
            if (top + y < source.rows && left + x < source.cols) tile[y][x] = source(top + y, left + x);
        }
        __syncthreads();
#pragma unroll
        for (int pass = 0; pass < WARP; pass += BLOCK / WARP) {
            const int y = pass + threadIdx.y;
            if (left + y < out.rows && top + x < out.cols) out(left + y, top + x) = Signal(tile[x][y]);
        }
        __syncthreads();
    }
}

KERNEL transpose(View<const Signal> source, View<Signal> out) { transpose_tiles(source, out); }

KERNEL transpose_converted(View<const Real> source, View<Signal> out) { transpose_tiles(source, out); }

// A row of `source` holds every step of one example. `out` holds the chosen examples step by step.
KERNEL take_rows(View<const Real> source, View<const Index> indices, View<Real> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const Index step = row / indices.cols, example = indices[row % indices.cols];
        const View<const Real> features{&source(example, step * out.cols), 1, out.cols, 0};
        const auto values = load(features, 0, col);
        store(out, row, col, [&](int i) { return values[i]; });
    });
}

// One block. tape[0] is the position of the next record.
KERNEL read_next(View<Index> tape, View<Index> out) {
    constexpr int IN_FLIGHT = 8;
    const Index start = tape[0];
    for (Index first = threadIdx.x; first < out.cols; first += IN_FLIGHT * BLOCK) {
        Index found[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) found[k] = first + k * BLOCK < out.cols ? tape[start + first + k * BLOCK] : 0;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (first + k * BLOCK < out.cols) out[first + k * BLOCK] = found[k];
    }
    __syncthreads();
    if (threadIdx.x == 0) tape[0] = start + out.cols;
}
