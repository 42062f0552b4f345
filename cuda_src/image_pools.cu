// Pooling. `choices` holds the cell of each window that won; without it, all cells share alike.
#include "image_stencil.cuh"

KERNEL max_pool(Index image, Index size, Index stride, Index padding, Index dilation, Index result, Index count,
                View<const Real> x, View<Real> choices, View<Real> out) {
    const Stencil stencil{image, size, stride, padding, dilation, result};
    for_each_place(out, count, [&](int window, Examples examples, int col) {
        Sums best, cells;
        bool is_first = true;
        stencil.for_each_source(window, [&](int cell, int pixel) {
            examples.for_each([&](int j, Index example) {
                const auto values = load(x, pixel * count + example, col);
#pragma unroll
                for (int i = 0; i < PACK; ++i)
                    if (is_first || values[i] > best.items[j][i] || values[i] != values[i])
                        best.items[j][i] = values[i], cells.items[j][i] = cell;
            });
            is_first = false;
        });
        best.write(out, window, examples, col, 1, false);
        if (choices.data) cells.write(choices, window, examples, col, 1, false);
    });
}

// Adds a pack of `x` to the sums where `cell` is the one that the window at `row` chose.
inline __device__ void add_chosen(Real (&sums)[PACK], Pack<Signal> x, View<const Real> choices, Index row, int col, int cell) {
    const auto chosen = choices.data ? load(choices, row, col) : Pack<Real>{};
#pragma unroll
    for (int i = 0; i < PACK; ++i)
        if (!choices.data || chosen[i] == cell) sums[i] += x[i];
}

KERNEL pool(Index image, Index size, Index stride, Index padding, Index dilation, Index result, Index count,
            View<const Signal> x, View<const Real> choices, View<Signal> out) {
    follow_earlier_work();
    const Stencil stencil{image, size, stride, padding, dilation, result};
    for_each_place(out, count, [&](int window, Examples examples, int col) {
        Sums sums;
        stencil.for_each_source(window, [&](int cell, int pixel) {
            examples.for_each([&](int j, Index example) {
                add_chosen(sums.items[j], load(x, pixel * count + example, col), choices, window * count + example, col, cell);
            });
        });
        sums.write(out, window, examples, col, choices.data ? 1 : Real(1) / stencil.size.area(), false);
    });
}

KERNEL unpool(Index image, Index size, Index stride, Index padding, Index dilation, Index result, Index count,
              View<const Signal> x, View<const Real> choices, View<Signal> out, Index increment) {
    follow_earlier_work();
    const Stencil stencil{image, size, stride, padding, dilation, result};
    for_each_place(out, count, [&](int pixel, Examples examples, int col) {
        Sums sums;
        stencil.for_each_reader(pixel, [&](int cell, int window) {
            examples.for_each([&](int j, Index example) {
                const Index row = window * count + example;
                add_chosen(sums.items[j], load(x, row, col), choices, row, col, cell);
            });
        });
        sums.write(out, pixel, examples, col, choices.data ? 1 : Real(1) / stencil.size.area(), increment);
    });
}
