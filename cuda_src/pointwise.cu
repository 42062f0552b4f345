// Arithmetic on matching entries. `out` may be any of the inputs.
#include "common.cuh"

inline __device__ void combine_packs(Real a, View<const Signal> x, Real b, View<const Signal> y, View<Signal> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col), ys = load(y, row, col);
        store(out, row, col, [&](int i) { return a * xs[i] + b * ys[i]; });
    });
}

KERNEL combine(double a, View<const Signal> x, double b, View<const Signal> y, View<Signal> out) {
    follow_earlier_work();
    combine_packs(a, x, b, y, out);
}

KERNEL combine_by(View<const double> factors, View<const Signal> x, View<const Signal> y, View<Signal> out) {
    follow_earlier_work();
    combine_packs(factors[0], x, factors[1], y, out);
}

KERNEL approach(View<const double> share, View<const Real> target, View<Real> out) {
    follow_earlier_work();
    const Real part = share[0];
    if (part == 0) return;
    for_each_pack(out, [&](Index row, Index col) {
        const auto targets = load(target, row, col), values = load(out, row, col);
        store(out, row, col, [&](int i) { return values[i] + part * (targets[i] - values[i]); });
    });
}

KERNEL multiply(View<const Signal> a, View<const Signal> b, View<Signal> out, Index increment) {
    follow_earlier_work();
    for_each_pack(out, [&](Index row, Index col) {
        const auto as = load(a, row, col), bs = load(b, row, col);
        const auto base = increment ? load(out, row, col) : Pack<Signal>{};
        store(out, row, col, [&](int i) { return base[i] + as[i] * bs[i]; });
    });
}

constexpr int LINE_BYTES = 16;  // the most that one instruction moves

// x *= factors, for rows that are whole, aligned lines, of which there are fewer than 2³¹. Every
// layer of every pass ends in this, and `multiply` is slowed by its checks when the cache has the data.
// A thread takes a line of each half of the rows.
KERNEL scale_lines(View<Signal> x, View<const Signal> factors) {
    follow_earlier_work();
    constexpr int LINE = LINE_BYTES / sizeof(Signal);
    struct alignas(LINE_BYTES) Line {
        Signal items[LINE];
    };
    const unsigned across = unsigned(x.cols) / LINE, half = (unsigned(x.rows) + 1) / 2;
    const unsigned index = blockIdx.x * BLOCK + threadIdx.x, upper = index / across, col = (index - upper * across) * LINE;
    if (upper >= half) return;
    // Of an odd number of rows, the middle one is computed twice.
    const unsigned rows[] = {upper, unsigned(x.rows) - 1 - upper};
    Line values[2], by[2];
#pragma unroll
    for (int k = 0; k < 2; ++k) {
        values[k] = *reinterpret_cast<Line*>(&x(rows[k], col));
        by[k] = *reinterpret_cast<const Line*>(&factors(rows[k], col));
    }
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
        for (int i = 0; i < LINE; ++i) values[k].items[i] = Signal(Real(values[k].items[i]) * Real(by[k].items[i]));
        *reinterpret_cast<Line*>(&x(rows[k], col)) = values[k];
    }
}

KERNEL iadd(View<Signal> a, View<const Real> shift) {
    follow_earlier_work();
    for_each_pack(a, [&](Index row, Index col) {
        const auto values = load(a, row, col);
        const auto shifts = load(shift, 0, col);
        store(a, row, col, [&](int i) { return values[i] + shifts[i]; });
    });
}

KERNEL scale_columns(View<Signal> a, View<const Real> factors) {
    follow_earlier_work();
    for_each_pack(a, [&](Index row, Index col) {
        const auto values = load(a, row, col);
        const auto by = load(factors, 0, col);
        store(a, row, col, [&](int i) { return values[i] * by[i]; });
    });
}

KERNEL shift_multiply(View<const Signal> x, View<const Real> shift, View<const Signal> factor,
                      View<Signal> out) {
    follow_earlier_work();
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col), factors = load(factor, row, col);
        const auto shifts = load(shift, 0, col);
        store(out, row, col, [&](int i) { return (xs[i] + shifts[i]) * factors[i]; });
    });
}
