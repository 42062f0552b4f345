// Single steps of a gated layer of any width, and the reversal of sequences.
#include "gate_cells.cuh"

// Calls body(example, unit) for this thread's units of one step.
template <class T, class Body>
__device__ void for_each_unit(View<T> step, Body body) {
    for_each_row(step.rows, [&](Index example) {
        for (int unit = blockIdx.x * blockDim.x + threadIdx.x; unit < step.cols; unit += gridDim.x * blockDim.x)
            body(example, unit);
    });
}

KERNEL cell_step(Cell cell, View<const Real> product, View<const Real> drive, View<const Real> bias,
                 View<const Real> own_bias, View<const Real> last_output, View<const Real> last_memory,
                 View<Real> output, View<Real> memory, View<Real> derivatives) {
    with_pass(cell, {drive, bias, own_bias, last_output, last_memory, output, memory, derivatives}, [&](auto pass) {
        using Pass = decltype(pass);
        for_each_unit(output, [&](Index example, int unit) {
            Real taken[Pass::TAKES] = {}, given[Pass::GIVES];
#pragma unroll
            for (int gate = 0; gate < Pass::TAKES; ++gate)
                if (product.data) taken[gate] = product(example, gate * output.cols + unit);
            pass.start(example, unit, given);
            pass.step(example, unit, pass.fetch(example, unit), taken, given);
        });
    });
}

// The recurrent product has been added to the signals already.
KERNEL linear_cell_step(Cell cell, View<Real> carried, Index back, View<Signal> drive, View<Signal> own,
                        View<Signal> output, View<const Signal> derivatives) {
    with_pass(cell, back, {drive, own, output, derivatives}, [&](auto pass) {
        using Pass = decltype(pass);
        for_each_unit(output, [&](Index example, int unit) {
            Real taken[Pass::TAKES] = {}, given[Pass::GIVES];
            pass.carried = carried(example, unit);
            pass.step(example, unit, pass.fetch(example, unit), taken, given);
            carried(example, unit) = pass.carried;
        });
    });
}

KERNEL flip_steps(View<const Signal> source, View<const Index> lengths, View<Signal> out, Index increment) {
    for_each_pack(out, [&](Index row, Index col) {
        const Index count = lengths.cols, step = row / count, example = row % count, length = lengths[example];
        const auto values = load(source, step < length ? (length - 1 - step) * count + example : row, col);
        const auto before = increment ? load(out, row, col) : Pack<Signal>{};
        store(out, row, col, [&](int i) { return before[i] + values[i]; });
    });
}
