// One step of a tangent or cotangent through a recurrent layer that is too wide for the other
// scans: x = derivative * (x + bias + previous @ matrix).
//
// Such a product is too small for cuBLAS's tiles to fill the device. Here a block takes a small
// square of the result, and its warps split the sum. They read their operands straight into
// registers, all at once, because the time of a step is mostly the wait for them.
#include "scan_operands.cuh"

constexpr int STEP_TILE = 32;  // units, and examples, per block
constexpr int CHUNKS_IN_FLIGHT = 4;

// A row of `matrix_t` holds the weights into one unit. At the first step `previous` has no columns.
KERNEL scan_step(View<Signal> x, View<const Real> bias, View<const Signal> previous,
                 View<const Signal> matrix_t, View<const Signal> derivative) {
    constexpr int GROUPS = STEP_TILE / 8;  // of 8 units, and of 8 examples
    __shared__ __align__(16) float partials[WARPS][STEP_TILE][STEP_TILE + PACK];  // [warp][example][unit]
    const Index first_unit = Index(blockIdx.x) * STEP_TILE, first_example = Index(blockIdx.y) * STEP_TILE;
    const int warp = threadIdx.x / WARP;

    // This thread's pack of the result. Its inputs are asked for now, and needed last.
    const int example = threadIdx.x / (STEP_TILE / PACK), unit = threadIdx.x % (STEP_TILE / PACK) * PACK;
    const Index row = first_example + example, col = first_unit + unit;
    const bool writes = row < x.rows && col < x.cols;
    const auto drive = writes ? load(x, row, col) : Pack<Signal>{};
    const auto derivatives = writes && derivative.data ? load(derivative, row, col) : Pack<Signal>{{1, 1, 1, 1}};
    const auto biases = writes && bias.data ? load(bias, 0, col) : Pack<Real>{};

    float sums[GROUPS / 2][GROUPS][ENTRIES] = {};
    for (Index start = warp * CHUNK; start < previous.cols; start += CHUNKS_IN_FLIGHT * WARPS * CHUNK) {
        Pack<Signal> weights[CHUNKS_IN_FLIGHT][GROUPS], inputs[CHUNKS_IN_FLIGHT][GROUPS];
#pragma unroll
        for (int i = 0; i < CHUNKS_IN_FLIGHT * GROUPS; ++i) {
            const int chunk = i / GROUPS, group = i % GROUPS;
            const Index input = start + chunk * WARPS * CHUNK + PACK * lane_in_group();
            weights[chunk][group] = load_operand(matrix_t, first_unit + 8 * group + lane_group(), input);
            inputs[chunk][group] = load_operand(previous, first_example + 8 * group + lane_group(), input);
        }
#pragma unroll
        for (int i = 0; i < CHUNKS_IN_FLIGHT * GROUPS / 2; ++i) {
            const int chunk = i / (GROUPS / 2), pair = i % (GROUPS / 2);
            const Pack<Real> units[] = {rounded(weights[chunk][2 * pair]), rounded(weights[chunk][2 * pair + 1])};
#pragma unroll
            for (int group = 0; group < GROUPS; ++group)
                multiply_chunk(sums[pair][group], units, rounded(inputs[chunk][group]));
        }
    }
#pragma unroll
    for (int i = 0; i < GROUPS / 2 * GROUPS * ENTRIES; ++i) {
        const int pair = i / (GROUPS * ENTRIES), group = i / ENTRIES % GROUPS, entry = i % ENTRIES;
        partials[warp][8 * group + example_of(entry)][CHUNK * pair + unit_in_warp(entry)] = sums[pair][group][entry];
    }
    __syncthreads();
    if (writes)
        store(x, row, col, [&](int i) {
            Real total = drive[i] + biases[i];
#pragma unroll
            for (int other = 0; other < WARPS; ++other) total += partials[other][example][unit + i];
            return derivatives[i] * total;
        });
}
