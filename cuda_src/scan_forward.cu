// The forward pass of a recurrent layer, in place on x, with a block per SCAN_TILE examples.
// It is apart from the other two in scan.cu because it is compiled again for each user's formula.
#include "activations.cuh"
#include "scan.cuh"

// A nonlinearity, after a leaky integrator if there is a `rate`.
struct ForwardCell {
    using Fetched = Signal;
    Activation kind;
    Real constants[4];
    Signal *x, *derivative;
    View<const Real> rate;
    View<Real> memory;
    Real rates[ENTRIES] = {}, states[ENTRIES] = {};

    __device__ void start(int entry, Index example, int unit) {
        if (!rate.data) return;
        rates[entry] = rate[unit];
        states[entry] = memory(example, unit);
    }
    __device__ Fetched fetch(Index offset) const { return x[offset]; }
    __device__ Real step(int entry, Index offset, Fetched drive, Real recurrent, bool exists) {
        Real input = Real(drive) + recurrent;
        if (rate.data) input = states[entry] = (1 - rates[entry]) * states[entry] + rates[entry] * input;
        const ValueAndDerivative result = evaluate(kind, input, constants);
        if (exists) x[offset] = result.value;
        if (exists && derivative) derivative[offset] = result.derivative;
        return result.value;
    }
    __device__ void finish(int entry, Index example, int unit) const {
        if (rate.data) memory(example, unit) = states[entry];
    }
};

KERNEL scan_forward(View<Signal> x, Index count, View<const Real> bias, View<const Signal> matrix,
                    Activation kind, double c0, double c1, double c2, double c3, View<const Real> rate,
                    View<Real> memory, View<Signal> derivative) {
    const ForwardCell cell{kind, {Real(c0), Real(c1), Real(c2), Real(c3)}, x.data, derivative.data, rate, memory};
    scan<PlainCores>(cell, {x, count, bias, matrix, false, false});
}
