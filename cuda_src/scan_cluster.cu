// All steps of a tangent or cotangent through a recurrent layer whose matrix is too large for one
// block's registers: x[t] = derivative[t] * (x[t] + bias + x[t - 1] @ matrix).
//
// A cluster of blocks holds the matrix, each block the weights into some of the units, and takes a
// few examples through the steps. The blocks hand their outputs to each other through `x`, where
// they have to go anyway. As in scan_step.cu, the warps split the sum.
#include "cluster.cuh"
#include "scan_operands.cuh"

constexpr int CLUSTER_WIDTH = 512;    // the most units
constexpr int CLUSTER_EXAMPLES = 24;  // the most whose partial sums fit in shared memory

// A row of `matrix_t` holds the weights into one unit.
CLUSTER_KERNEL scan_cluster(View<Signal> x, Index count, View<const Real> bias,
                            View<const Signal> matrix_t, View<const Signal> derivative, Index reverse) {
    if constexpr (HAS_CLUSTERS && HAS_TF32) {
        constexpr int UNITS = CLUSTER_WIDTH / CLUSTER, TILES = UNITS / CHUNK, GROUPS = CLUSTER_EXAMPLES / 8;
        constexpr int CHUNKS_EACH = CLUSTER_WIDTH / CHUNK / WARPS;
        constexpr int ROWS_AT_ONCE = BLOCK / (UNITS / PACK), ROUNDS = (CLUSTER_EXAMPLES + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;
        __shared__ __align__(16) float partials[WARPS][CLUSTER_EXAMPLES][UNITS];
        // There is no room to pad the rows, so they are rotated onto different banks.
        const auto place = [](int example, int unit) { return unit ^ example / 2 % 4 * 8; };

        const int warp = threadIdx.x / WARP, steps = x.rows / count;
        const int tiles = (x.cols + CLUSTER * CHUNK - 1) / (CLUSTER * CHUNK), first_unit = blockIdx.x * tiles * CHUNK;
        const Index first_example = Index(blockIdx.y) * CLUSTER_EXAMPLES;
        const int examples = min(count - first_example, Index(CLUSTER_EXAMPLES));
        const auto input_of = [&](int chunk) -> int { return (chunk * WARPS + warp) * CHUNK + PACK * lane_in_group(); };

        // One by one: read as packs, they would be kept twice, for tensor cores take them in another order.
        Pack<Real> weights[TILES][CHUNKS_EACH][2];
#pragma unroll
        for (int i = 0; i < TILES * CHUNKS_EACH * 2 * PACK; ++i) {
            const int tile = i / (CHUNKS_EACH * 2 * PACK), chunk = i / (2 * PACK) % CHUNKS_EACH, second = i / PACK % 2;
            const int to = first_unit + tile * CHUNK + unit_in_warp(2 * second), from = input_of(chunk) + i % PACK;
            const bool exists = to < int(x.cols) && from < int(x.cols);
            weights[tile][chunk][second].items[i % PACK] = exists ? round_to_tf32(matrix_t(to, from)) : 0;
        }

        // This thread's packs of each step's result.
        const int unit = threadIdx.x % (UNITS / PACK) * PACK, example = threadIdx.x / (UNITS / PACK), col = first_unit + unit;
        const int cols = min(x.cols, Index(first_unit + tiles * CHUNK));
        const auto biases = bias.data && col < cols ? load(bias, 0, col) : Pack<Real>{};

        const Index advance = (reverse ? -count : count) * x.stride;
        Index offset = ((reverse ? x.rows - count : 0) + first_example) * x.stride;
        for (int step = 0; step < steps; ++step, offset += advance) {
            const View<Signal> now{x.data + offset, examples, cols, x.stride};
            Pack<Signal> drives[ROUNDS], derivatives[ROUNDS];
#pragma unroll
            for (int round = 0; round < ROUNDS; ++round) {
                const int row = round * ROWS_AT_ONCE + example;
                drives[round] = load_operand(now, row, col);
                derivatives[round] = derivative.data ? load_operand(View<const Signal>{derivative.data + offset, examples, cols, x.stride}, row, col)
                                           : Pack<Signal>{{1, 1, 1, 1}};
            }
            if (step) {
                cluster_wait();
                // Reads beyond the edges repeat others: their results are not used, or their weights are zero.
                Pack<Signal> inputs[GROUPS][CHUNKS_EACH];
#pragma unroll
                for (int i = 0; i < GROUPS * CHUNKS_EACH; ++i) {
                    const int group = i / CHUNKS_EACH, chunk = i % CHUNKS_EACH, input = input_of(chunk);
                    const int within = min(8 * group + lane_group(), examples - 1) * int(x.stride) + (input < int(x.cols) ? input : 0);
                    inputs[group][chunk] = *reinterpret_cast<const Pack<Signal>*>(now.data - advance + within);
                }
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    float sums[TILES][ENTRIES] = {};
#pragma unroll
                    for (int i = 0; i < CHUNKS_EACH * TILES; ++i) {
                        const auto& input = inputs[group][i / TILES];
                        multiply_chunk(sums[i % TILES], weights[i % TILES][i / TILES], {{input[0], input[1], input[2], input[3]}});
                    }
#pragma unroll
                    for (int i = 0; i < TILES * ENTRIES; ++i) {
                        const int tile = i / ENTRIES, entry = i % ENTRIES, row = 8 * group + example_of(entry);
                        partials[warp][row][place(row, tile * CHUNK + unit_in_warp(entry))] = sums[tile][entry];
                    }
                }
                __syncthreads();
            }
#pragma unroll
            for (int round = 0; round < ROUNDS; ++round) {
                const int row = round * ROWS_AT_ONCE + example;
                if (row >= examples || col >= cols) break;
                Pack<Real> totals = biases;
#pragma unroll
                for (int other = 0; step && other < WARPS; ++other) {
                    const auto part = *reinterpret_cast<const Pack<float>*>(&partials[other][row][place(row, unit)]);
#pragma unroll
                    for (int i = 0; i < PACK; ++i) totals.items[i] += part[i];
                }
                store(now, row, col, [&](int i) {  // rounded once here, rather than by every reader
                    const Real output = derivatives[round][i] * (drives[round][i] + totals[i]);
                    return sizeof(Signal) < 4 ? output : round_keeping_nan(output);
                });
            }
            if (step + 1 < steps) cluster_arrive();
        }
    }
}
