// Arithmetic on matching entries. `out` may be any of the inputs.
#include "common.cuh"

KERNEL combine(double a, View<const Signal> x, double b, View<const Signal> y, View<Signal> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col), ys = load(y, row, col);
        store(out, row, col, [&](int i) { return Real(a) * xs[i] + Real(b) * ys[i]; });
    });
}

KERNEL multiply(View<const Signal> a, View<const Signal> b, View<Signal> out, Index increment) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto as = load(a, row, col), bs = load(b, row, col);
        const auto base = increment ? load(out, row, col) : Pack<Signal>{};
        store(out, row, col, [&](int i) { return base[i] + as[i] * bs[i]; });
    });
}

KERNEL iadd(View<Signal> a, View<const Real> shift) {
    for_each_pack(a, [&](Index row, Index col) {
        const auto values = load(a, row, col);
        const auto shifts = load(shift, 0, col);
        store(a, row, col, [&](int i) { return values[i] + shifts[i]; });
    });
}

KERNEL shift_multiply(View<const Signal> x, View<const Real> shift, View<const Signal> factor,
                      View<Signal> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col), factors = load(factor, row, col);
        const auto shifts = load(shift, 0, col);
        store(out, row, col, [&](int i) { return (xs[i] + shifts[i]) * factors[i]; });
    });
}
