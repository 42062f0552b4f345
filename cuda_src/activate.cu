// A layer's bias, nonlinearity and derivative in one launch.
#include "activations.cuh"

// A formula's wide numbers are seldom needed, and their registers must not crowd out other blocks.
#ifdef FORMULA_STEPS
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 4)
#endif

KERNEL activate(Activation kind, double c0, double c1, double c2, double c3, View<const Real> x,
                View<const Real> bias, View<Real> out, View<Real> derivative) {
    const Real constants[] = {Real(c0), Real(c1), Real(c2), Real(c3)};
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col);
        const auto biases = bias.data ? load(bias, 0, col) : Pack<Real>{};
        ValueAndDerivative results[PACK];
#pragma unroll
        for (int i = 0; i < PACK; ++i) results[i] = evaluate(kind, xs[i] + biases[i], constants);
        store(out, row, col, [&](int i) { return results[i].value; });
        if (derivative.data) store(derivative, row, col, [&](int i) { return results[i].derivative; });
    });
}
