// The three passes of a narrow gated layer, with a block per CELL_TILE examples.
// hessianfree/nn/gated.py has the same loops step by step.
#include "gate_cells.cuh"
#include "gate_scan.cuh"

// Writes each thread's share of the recurrent matrix, or `back` of its transpose, for HalfProduct.
// There is a block for each chunk of each gate.
KERNEL pack_cell_matrix(View<const Real> matrix, Index back, View<Real> out) {
    const int width = matrix.rows, gate = blockIdx.y, chunk = blockIdx.x;
    const auto weight = [&](int from, int to) {
        if (from >= width || to >= width) return 0u;
        return to_half(back ? matrix(to, gate * width + from) : matrix(from, gate * width + to));
    };
    Run run;
#pragma unroll
    for (int i = 0; i < RUN / 2; ++i) {
        const int from = (chunk / 2 * 4 + lane_in_group()) * RUN + chunk % 2 * 4 + i / 2 * 2;
        const int to = first_unit_of_warp() + unit_in_warp(i % 2 * 2);
        run.words[i] = weight(from + 1, to) << 16 | weight(from, to);
    }
    reinterpret_cast<Run*>(out.data)[(gate * gridDim.x + chunk) * BLOCK + threadIdx.x] = run;
}

// No variant is compiled that nothing launches.
constexpr bool IS_UNMIXED = sizeof(Signal) == sizeof(Real), HAS_HALVES = sizeof(Real) == sizeof(float);

template <template <int, int> class Product, bool IS_LAUNCHED>
struct Scan {
    Index count;
    View<const Real> matrix;

    template <class Pass>
    __device__ void operator()([[maybe_unused]] Pass pass) const {
        if constexpr (IS_LAUNCHED) scan_gates<Product>(pass, count, matrix);
    }
};

KERNEL scan_cell(Cell cell, Index count, View<const Real> matrix, View<const Real> drive, View<const Real> bias,
                 View<const Real> own_bias, View<const Real> last_output, View<const Real> last_memory,
                 View<Real> output, View<Real> memory, View<Real> derivatives) {
    with_pass(cell, {drive, bias, own_bias, last_output, last_memory, output, memory, derivatives},
               Scan<PlainProduct, IS_UNMIXED>{count, matrix});
}

KERNEL scan_cell_halves(Cell cell, Index count, View<const Real> matrix, View<const Real> drive,
                        View<const Real> bias, View<const Real> own_bias, View<const Real> last_output,
                        View<const Real> last_memory, View<Real> output, View<Real> memory, View<Real> derivatives) {
    with_pass(cell, {drive, bias, own_bias, last_output, last_memory, output, memory, derivatives},
               Scan<HalfProduct, IS_UNMIXED && HAS_HALVES>{count, matrix});
}

KERNEL scan_linear_cell(Cell cell, Index count, View<const Real> matrix, Index back, View<Signal> drive,
                        View<Signal> own, View<Signal> output, View<const Signal> derivatives) {
    with_pass(cell, back, {drive, own, output, derivatives}, Scan<PlainProduct, IS_UNMIXED>{count, matrix});
}

KERNEL scan_linear_cell_halves(Cell cell, Index count, View<const Real> matrix, Index back, View<Signal> drive,
                               View<Signal> own, View<Signal> output, View<const Signal> derivatives) {
    with_pass(cell, back, {drive, own, output, derivatives}, Scan<HalfProduct, HAS_HALVES>{count, matrix});
}
