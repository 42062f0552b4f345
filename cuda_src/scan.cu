// The three sweeps of a recurrent layer. hessianfree/nn/recurrence.py has the same loops step by step.
// There is one block per SCAN_TILE examples, and x is worked on in place.
#include "activations.cuh"
#include "scan.cuh"

// The forward sweep, through a leaky integrator if there is a `rate`.
struct ForwardCell {
    using Fetched = Real;
    Activation kind;
    Real constants[4];
    View<Real> x, slope, memory;
    View<const Real> rate;
    Real rates[ENTRIES] = {}, states[ENTRIES] = {};

    __device__ void start(int entry, Index example, int unit) {
        if (!rate.data) return;
        rates[entry] = rate[unit];
        states[entry] = memory(example, unit);
    }
    __device__ Fetched fetch(Index row, int unit) const { return x(row, unit); }
    __device__ Real step(int entry, Index row, int unit, Fetched drive, Real recurrent) {
        Real input = drive + recurrent;
        if (rate.data) input = states[entry] = (1 - rates[entry]) * states[entry] + rates[entry] * input;
        const ValueAndSlope result = evaluate(kind, input, constants);
        if (slope.data) slope(row, unit) = result.slope;
        return x(row, unit) = result.value;
    }
    __device__ void finish(int entry, Index example, int unit) const {
        if (rate.data) memory(example, unit) = states[entry];
    }
};

KERNEL scan_forward(Activation kind, double c0, double c1, double c2, double c3, View<Real> x, Index count,
                    View<const Real> bias, View<const Real> matrix, View<const Real> rate, View<Real> memory,
                    View<Real> slope) {
    const ForwardCell cell{kind, {Real(c0), Real(c1), Real(c2), Real(c3)}, x, slope, memory, rate};
    scan<PlainCores>(cell, x.rows, x.cols, count, bias, matrix, false);
}

inline __device__ Signal one_unless_given(View<const Signal> diagonal, Index row, int unit) {
    return diagonal.data ? diagonal(row, unit) : Signal(1);
}

// A tangent or a cotangent through a memoryless nonlinearity.
struct LinearCell {
    struct Fetched {
        Signal drive, slope;
    };
    View<Signal> x;
    View<const Signal> slope;

    __device__ void start(int, Index, int) const {}
    __device__ Fetched fetch(Index row, int unit) const { return {x(row, unit), one_unless_given(slope, row, unit)}; }
    __device__ Real step(int, Index row, int unit, Fetched fetched, Real recurrent) const {
        const Real output = Real(fetched.slope) * (Real(fetched.drive) + recurrent);
        x(row, unit) = Signal(output);
        return output;
    }
    __device__ void finish(int, Index, int) const {}
};

// The same through a stateful one. Transposed, `into` and `readout` swap places, and `keep` acts
// on the way out of a step rather than on the way in.
struct StatefulCell {
    struct Fetched {
        Signal drive, first, keep, last;
    };
    View<Signal> x;
    View<const Signal> first, keep, last;
    bool transpose;
    Real carried[ENTRIES] = {};

    __device__ void start(int, Index, int) const {}
    __device__ Fetched fetch(Index row, int unit) const {
        return {x(row, unit), one_unless_given(first, row, unit), keep(row, unit), one_unless_given(last, row, unit)};
    }
    __device__ Real step(int entry, Index row, int unit, Fetched fetched, Real recurrent) {
        const Real kept = transpose ? carried[entry] : Real(fetched.keep) * carried[entry];
        const Real state = Real(fetched.first) * (Real(fetched.drive) + recurrent) + kept;
        carried[entry] = transpose ? Real(fetched.keep) * state : state;
        const Real output = Real(fetched.last) * state;
        x(row, unit) = Signal(output);
        return output;
    }
    __device__ void finish(int, Index, int) const {}
};

template <class Cores>
__device__ void scan_with_state(View<Signal> x, Index count, View<const Real> bias, View<const Real> matrix,
                                View<const Signal> into, View<const Signal> keep, View<const Signal> readout,
                                bool transpose) {
    const StatefulCell cell{x, transpose ? readout : into, keep, transpose ? into : readout, transpose};
    scan<Cores>(cell, x.rows, x.cols, count, bias, matrix, transpose);
}

KERNEL scan_linear(View<Signal> x, Index count, View<const Real> bias, View<const Real> matrix,
                   View<const Signal> slope, Index transpose) {
    scan<PlainCores>(LinearCell{x, slope}, x.rows, x.cols, count, bias, matrix, transpose);
}

KERNEL scan_linear_tf32(View<Signal> x, Index count, View<const Real> bias, View<const Real> matrix,
                        View<const Signal> slope, Index transpose) {
    if constexpr (sizeof(Real) == sizeof(float))
        scan<TensorCores>(LinearCell{x, slope}, x.rows, x.cols, count, bias, matrix, transpose);
}

KERNEL scan_stateful(View<Signal> x, Index count, View<const Real> bias, View<const Real> matrix,
                     View<const Signal> into, View<const Signal> keep, View<const Signal> readout, Index transpose) {
    scan_with_state<PlainCores>(x, count, bias, matrix, into, keep, readout, transpose);
}

KERNEL scan_stateful_tf32(View<Signal> x, Index count, View<const Real> bias, View<const Real> matrix,
                          View<const Signal> into, View<const Signal> keep, View<const Signal> readout,
                          Index transpose) {
    if constexpr (sizeof(Real) == sizeof(float))
        scan_with_state<TensorCores>(x, count, bias, matrix, into, keep, readout, transpose);
}
