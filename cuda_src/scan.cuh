// A recurrence through time as one persistent launch.
//
// Examples are independent, so a block takes a tile of them through all steps. The recurrent
// matrix stays in its registers, and the tile's previous output in shared memory. What is left per
// step is one small product, one barrier, and the step's own rows, which are fetched ahead.
#pragma once
#include "common.cuh"

constexpr int SCAN_WIDTH = 128;  // the most units
constexpr int SCAN_TILE = 8;     // examples per block
constexpr int CHUNK = 16;        // units per warp, and inputs per pass of the product
constexpr int CHUNKS = SCAN_WIDTH / CHUNK;
static_assert(CHUNKS * WARP == BLOCK, "every unit needs a warp");

// Threads have the roles that the tensor cores' 16x8x8 product gives them. A warp is 8 groups of 4
// lanes. A thread ends up with 4 entries: two units, chosen by its group, of two examples, chosen
// by its lane in the group. Of each chunk of inputs it multiplies the pack at its lane.
constexpr int ENTRIES = 4;
inline __device__ int lane_group() { return threadIdx.x % WARP / 4; }
inline __device__ int lane_in_group() { return threadIdx.x % 4; }
inline __device__ int unit_of(int entry) { return threadIdx.x / WARP * CHUNK + lane_group() + entry / 2 * 8; }
inline __device__ int example_of(int entry) { return 2 * lane_in_group() + entry % 2; }

// The extra chunk puts the packs of neighbouring examples on different banks.
using Outputs = Pack<Real>[SCAN_TILE][(SCAN_WIDTH + CHUNK) / PACK];
using Fragment = Real[CHUNKS][2][PACK];  // a thread's part of the matrix: [chunk][unit][input]

// The product at full precision.
struct PlainCores {
    static constexpr int LOOKAHEAD = 1;  // a step takes about as long as a read from memory

    static __device__ Real operand(Real value) { return value; }

    static __device__ void multiply(const Fragment& matrix, const Outputs& previous, int width,
                                    Real (&result)[ENTRIES]) {
        Real sums[2][SCAN_TILE] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (chunk * CHUNK >= width) break;
#pragma unroll
            for (int example = 0; example < SCAN_TILE; ++example) {
                const Pack<Real> inputs = previous[example][4 * chunk + lane_in_group()];
#pragma unroll
                for (int i = 0; i < 2 * PACK; ++i)
                    sums[i / PACK][example] += matrix[chunk][i / PACK][i % PACK] * inputs[i % PACK];
            }
        }
        // The lanes of a group hold partial sums for all examples. Twice, each hands over the half
        // that it does not own.
#pragma unroll
        for (int unit = 0; unit < 2; ++unit) {
            fold<4>(sums[unit]);
            fold<2>(sums[unit]);
            result[2 * unit] = sums[unit][0];
            result[2 * unit + 1] = sums[unit][1];
        }
    }

    template <int HALF>
    static __device__ void fold(Real (&sums)[SCAN_TILE]) {
        const bool owns_upper = lane_in_group() & HALF / 2;
#pragma unroll
        for (int i = 0; i < HALF; ++i) {
            const Real lower = sums[i], upper = sums[i + HALF];
            sums[i] = (owns_upper ? upper : lower) + __shfl_xor_sync(~0u, owns_upper ? lower : upper, HALF / 2);
        }
    }
};

// sums += A B for a 16x8 A and an 8x8 B, spread over a warp as PTX's mma.m16n8k8 lays them out.
inline __device__ void mma_tf32(float (&sums)[ENTRIES], const float (&a)[4], const float (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#else
    for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int i = 0; i < 2 * ENTRIES; ++i) {
            const int entry = i % ENTRIES, half = i / ENTRIES;
            sums[entry] += __shfl_sync(~0u, a[2 * half + entry / 2], 4 * lane_group() + k) *
                           __shfl_sync(~0u, b[half], 4 * example_of(entry) + k);
        }
#endif
}

// The product in TF32, which also holds every bfloat16 exactly.
struct TensorCores {
    static constexpr int LOOKAHEAD = 4;

    // To nearest. The tensor cores would truncate, which shrinks a signal a little at every step.
    static __device__ float operand(float value) {
        return isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu) : value;
    }

    static __device__ void multiply(const Fragment& matrix, const Outputs& previous, int width,
                                    Real (&result)[ENTRIES]) {
        float sums[2][ENTRIES] = {};  // two chains, so that each product need not wait for the last
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            if (chunk * CHUNK >= width) break;
            const Pack<Real> inputs = previous[lane_group()][4 * chunk + lane_in_group()];
            const auto& [first, second] = matrix[chunk];
#pragma unroll
            for (int i = 0; i < PACK; i += 2)
                mma_tf32(sums[i / 2], {float(first[i]), float(second[i]), float(first[i + 1]), float(second[i + 1])},
                         {float(inputs[i]), float(inputs[i + 1])});
        }
#pragma unroll
        for (int entry = 0; entry < ENTRIES; ++entry) result[entry] = sums[0][entry] + sums[1][entry];
    }
};

// Runs `cell` through the steps of x, backward if `transpose`, which also transposes the matrix.
// A cell has, for each entry of a thread:
//   start(entry, example, unit) and finish(entry, example, unit), around the steps;
//   fetch(row, unit), which returns what a step needs from memory, as a Cell::Fetched;
//   step(entry, row, unit, fetched, recurrent), which writes and returns the step's output.
// `recurrent` is the product plus the bias.
template <class Cores, class Cell>
__device__ void scan(Cell cell, Index rows, int width, Index count, View<const Real> bias,
                     View<const Real> matrix, bool transpose) {
    __shared__ Outputs outputs[2];  // the previous step's are read while this step's are written
    constexpr int AHEAD = Cores::LOOKAHEAD;
    const Index steps = rows / count, first_example = Index(blockIdx.x) * SCAN_TILE;
    const bool warp_multiplies = matrix.data && unit_of(0) - lane_group() < width;

    Fragment fragment;
#pragma unroll
    for (int i = 0; i < CHUNKS * 2 * PACK; ++i) {
        const int chunk = i / (2 * PACK), second = i / PACK % 2;
        const int from = chunk * CHUNK + PACK * lane_in_group() + i % PACK, to = unit_of(2 * second);
        const bool exists = matrix.data && from < width && to < width;
        fragment[chunk][second][i % PACK] =
            Cores::operand(!exists ? 0 : transpose ? matrix(to, from) : matrix(from, to));
    }

    const auto exists = [&](int entry) { return unit_of(entry) < width && first_example + example_of(entry) < count; };
    const auto row_of = [&](Index step, int entry) {
        return (transpose ? steps - 1 - step : step) * count + first_example + example_of(entry);
    };
    const auto publish = [&](Index step, int entry, Real value) {
        const int unit = unit_of(entry);
        outputs[step & 1][example_of(entry)][unit / PACK].items[unit % PACK] = Cores::operand(value);
    };
    typename Cell::Fetched fetched[AHEAD][ENTRIES] = {};
    const auto fetch = [&](Index step, int slot) {
#pragma unroll
        for (int entry = 0; entry < ENTRIES; ++entry)
            if (step < steps && exists(entry)) fetched[slot][entry] = cell.fetch(row_of(step, entry), unit_of(entry));
    };

    Real biases[ENTRIES] = {};
#pragma unroll
    for (int entry = 0; entry < ENTRIES; ++entry) {
        publish(0, entry, 0);
        publish(1, entry, 0);
        if (!exists(entry)) continue;
        if (bias.data) biases[entry] = bias[unit_of(entry)];
        cell.start(entry, first_example + example_of(entry), unit_of(entry));
    }
#pragma unroll
    for (int slot = 0; slot < AHEAD; ++slot) fetch(slot, slot);

    for (Index base = 0; base < steps; base += AHEAD) {
#pragma unroll
        for (int slot = 0; slot < AHEAD; ++slot) {  // unrolled, so that the slots are registers
            const Index step = base + slot;
            if (step >= steps) break;
            __syncthreads();
            Real recurrent[ENTRIES] = {};
            if (warp_multiplies) Cores::multiply(fragment, outputs[(step + 1) & 1], width, recurrent);
#pragma unroll
            for (int entry = 0; entry < ENTRIES; ++entry)
                if (exists(entry))
                    publish(step, entry, cell.step(entry, row_of(step, entry), unit_of(entry), fetched[slot][entry],
                                                   recurrent[entry] + biases[entry]));
            fetch(step + AHEAD, slot);
        }
    }
#pragma unroll
    for (int entry = 0; entry < ENTRIES; ++entry)
        if (exists(entry)) cell.finish(entry, first_example + example_of(entry), unit_of(entry));
}
