// A gated recurrence through time as one persistent launch.
//
// A block takes two examples through all steps, with a thread for each unit of each. A step moves
// about ten values per unit, so small tiles, which spread that over the whole device, are quickest.
// The threads hand their results to the next step's product through shared memory.
#pragma once
#include "gate_halves.cuh"

constexpr int CELL_WIDTH = 128;  // the most units
constexpr int CELL_TILE = 2;     // examples per block
static_assert(CELL_WIDTH * CELL_TILE == BLOCK, "every unit of every example needs a thread");

// Each lane of a group in tensor_cores.cuh owns one of the group's four entries.
inline __device__ int first_unit_of_warp() { return threadIdx.x / WARP * CHUNK; }
inline __device__ int own_unit() { return first_unit_of_warp() + unit_in_warp(lane_in_group()); }
inline __device__ int own_example() { return threadIdx.x % CELL_TILE; }

// A product's matrix has GIVES gates down and TAKES across. It has two boards in shared memory:
// the last step's values are read from one while this step's are posted to the other.

// At full precision the matrix has no room in the registers, and is read through the cache.
template <int TAKES, int GIVES>
struct PlainProduct {
    using Board = Real[GIVES][CELL_WIDTH][CELL_TILE];
    View<const Real> matrix;
    int width;

    __device__ PlainProduct(View<const Real> matrix, int width) : matrix(matrix), width(width) {}

    __device__ void post(Board& board, const Real (&given)[GIVES]) const {
#pragma unroll
        for (int gate = 0; gate < GIVES; ++gate) board[gate][own_unit()][own_example()] = given[gate];
    }

    __device__ void multiply(const Board& board, Real (&taken)[TAKES]) const {
        if (own_unit() >= width) return;
        Real sums[TAKES * GIVES] = {};
        const Real* weights = &matrix(0, own_unit());
        const int stride = matrix.stride;
#pragma unroll 8
        for (int from = 0; from < width; ++from)
#pragma unroll
            for (int i = 0; i < TAKES * GIVES; ++i) {
                const int in = i % GIVES, out = i / GIVES;
                sums[i] += weights[(in * width + from) * stride + out * width] * board[in][from][own_example()];
            }
#pragma unroll
        for (int i = 0; i < TAKES * GIVES; ++i) taken[i / GIVES] += sums[i];
    }
};

// A thread reads a run of neighbouring inputs at once, and its group a span, which is two chunks.
constexpr int RUN = 8, SPANS = CELL_WIDTH / (4 * RUN);

struct alignas(16) Run {
    unsigned words[RUN / 2];
};

// As halves, the matrix just fits in the registers; pack_cell_matrix has laid it out for them.
// The tensor cores take 8 columns, which are the two examples in each of the four bands. A value
// is zero in all bands but its own.
template <int TAKES, int GIVES>
struct HalfProduct {
    // The extra span puts the runs of neighbouring columns on different banks.
    using Board = Run[BANDS * CELL_TILE][GIVES * SPANS + 1][4];
    Run fragment[TAKES * GIVES][CELL_WIDTH / CHUNK];

    __device__ HalfProduct(View<const Real> packed, int) {
#pragma unroll
        for (int i = 0; i < TAKES * GIVES * 2 * SPANS; ++i)
            fragment[i / (2 * SPANS)][i % (2 * SPANS)] = reinterpret_cast<const Run*>(packed.data)[i * BLOCK + threadIdx.x];
    }

    __device__ void post(Board& board, const Real (&given)[GIVES]) const {
#pragma unroll
        for (int gate = 0; gate < GIVES; ++gate) {
            const auto place = [&](int band) {
                Run* column = board[CELL_TILE * band + own_example()][0];
                return reinterpret_cast<unsigned short*>(column) + gate * CELL_WIDTH + own_unit();
            };
#pragma unroll
            for (int band = 0; band < BANDS; ++band) *place(band) = 0;
            const int band = band_of(given[gate]);
            *place(band) = to_half(given[gate] * band_unit(band, -1));
        }
    }

    __device__ void multiply(const Board& board, Real (&taken)[TAKES]) const {
        float sums[TAKES * GIVES][ENTRIES] = {};
#pragma unroll
        for (int span = 0; span < SPANS; ++span)
#pragma unroll
            for (int i = 0; i < TAKES * GIVES; ++i) {
                const Run run = board[lane_group()][i % GIVES * SPANS + span][lane_in_group()];
                mma_halves(sums[i], fragment[i][2 * span].words, run.words[0], run.words[1]);
                mma_halves(sums[i], fragment[i][2 * span + 1].words, run.words[2], run.words[3]);
            }
        // Each lane of a group has one band's share of all four entries.
#pragma unroll
        for (int out = 0; out < TAKES; ++out) {
            float shares[ENTRIES] = {};
#pragma unroll
            for (int i = 0; i < GIVES * ENTRIES; ++i)
                shares[i % ENTRIES] += band_unit(lane_in_group(), 1) * sums[out * GIVES + i / ENTRIES][i % ENTRIES];
            taken[out] = swap_add(swap_add(shares[0], shares[2], 2), swap_add(shares[1], shares[3], 2), 1);
        }
    }

    // Of two lanes that differ in `bit`, one gets the sum of their `lower`, and one of their `upper`.
    static __device__ float swap_add(float lower, float upper, int bit) {
        const bool owns_upper = threadIdx.x & bit;
        return (owns_upper ? upper : lower) + __shfl_xor_sync(~0u, owns_upper ? lower : upper, bit);
    }
};

constexpr int ROUND = 2;  // steps, one on each board

// Runs a pass of gate_cells.cuh through the steps.
template <template <int, int> class Kind, class Pass>
__device__ void scan_gates(Pass pass, Index count, View<const Real> matrix) {
    using Product = Kind<Pass::TAKES, Pass::GIVES>;
    __shared__ typename Product::Board boards[ROUND];
    const int width = pass.output.cols, steps = pass.output.rows / count, unit = own_unit();
    const Product product(matrix, width);

    // Threads beyond the batch or the layer touch no memory but the boards, and post zeros.
    const Index example = Index(blockIdx.x) * CELL_TILE + own_example();
    const bool exists = unit < width && example < count;
    const Index advance = Pass::BACK ? -count : count;
    Index row = example + (Pass::BACK ? pass.output.rows - count : 0);
    Real given[Pass::GIVES] = {};
    if (exists) pass.start(example, unit, given);

    // A warp that waits for one read waits for all that it has begun. So the inputs of a whole
    // round are asked for together, as the round before it starts.
    typename Pass::Fetched current[ROUND], next[ROUND] = {};
    const auto fetch_round = [&](int first_step, Index first_row) {
#pragma unroll
        for (int slot = 0; slot < ROUND; ++slot)
            if (exists && first_step + slot < steps) next[slot] = pass.fetch(first_row + slot * advance, unit);
    };
    fetch_round(0, row);
#pragma unroll 1
    for (int base = 0; base < steps; base += ROUND) {
#pragma unroll
        for (int slot = 0; slot < ROUND; ++slot) current[slot] = next[slot];
        fetch_round(base + ROUND, row + ROUND * advance);
#pragma unroll
        for (int slot = 0; slot < ROUND; ++slot, row += advance) {  // unrolled, so that the slots are registers
            product.post(boards[slot], given);
            __syncthreads();
            Real taken[Pass::TAKES] = {};
            if (first_unit_of_warp() < width) product.multiply(boards[slot], taken);
            if (exists && base + slot < steps) pass.step(row, unit, current[slot], taken, given);
        }
    }
}
