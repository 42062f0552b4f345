// The two linear passes of a recurrent layer, in place on x, with a block per SCAN_TILE examples.
// hessianfree/nn/recurrence.py has the same loops step by step.
#include "scan.cuh"

inline __device__ Signal one_unless_given(const Signal* diagonal, Index offset) {
    return diagonal ? diagonal[offset] : Signal(1);
}

// A tangent or a cotangent through a memoryless nonlinearity.
struct LinearCell {
    struct Fetched {
        Signal drive, derivative;
    };
    Signal* x;
    const Signal* derivative;

    __device__ void start(int, Index, int) const {}
    __device__ Fetched fetch(Index offset) const { return {x[offset], one_unless_given(derivative, offset)}; }
    __device__ Real step(int, Index offset, Fetched fetched, Real recurrent, bool exists) const {
        const Real output = Real(fetched.derivative) * (Real(fetched.drive) + recurrent);
        if (exists) x[offset] = Signal(output);
        return output;
    }
    __device__ void finish(int, Index, int) const {}
};

// The same through a stateful one. In reverse, `into` and `readout` swap places, and `keep` acts
// on the way out of a step rather than on the way in.
struct StatefulCell {
    struct Fetched {
        Signal drive, first, keep, last;
    };
    Signal* x;
    const Signal *into, *keep, *readout;
    bool reverse;
    Real carried[ENTRIES] = {};

    __device__ void start(int, Index, int) const {}
    __device__ Fetched fetch(Index offset) const {
        return {x[offset], one_unless_given(reverse ? readout : into, offset), keep[offset],
                one_unless_given(reverse ? into : readout, offset)};
    }
    __device__ Real step(int entry, Index offset, Fetched fetched, Real recurrent, bool exists) {
        const Real kept = reverse ? carried[entry] : Real(fetched.keep) * carried[entry];
        const Real state = Real(fetched.first) * (Real(fetched.drive) + recurrent) + kept;
        carried[entry] = reverse ? Real(fetched.keep) * state : state;
        const Real output = Real(fetched.last) * state;
        if (exists) x[offset] = Signal(output);
        return output;
    }
    __device__ void finish(int, Index, int) const {}
};

KERNEL scan_linear(View<Signal> x, Index count, View<const Real> bias, View<const Signal> matrix,
                   Index by_columns, Index reverse, View<const Signal> into) {
    scan<PlainCores>(LinearCell{x.data, into.data}, {x, count, bias, matrix, bool(by_columns), bool(reverse)});
}

KERNEL scan_linear_tf32(View<Signal> x, Index count, View<const Real> bias, View<const Signal> matrix,
                        Index by_columns, Index reverse, View<const Signal> into) {
    if constexpr (HAS_TF32)
        scan<TensorCores>(LinearCell{x.data, into.data}, {x, count, bias, matrix, bool(by_columns), bool(reverse)});
}

KERNEL scan_stateful(View<Signal> x, Index count, View<const Real> bias, View<const Signal> matrix,
                     Index by_columns, Index reverse, View<const Signal> into, View<const Signal> keep,
                     View<const Signal> readout) {
    const StatefulCell cell{x.data, into.data, keep.data, readout.data, bool(reverse)};
    scan<PlainCores>(cell, {x, count, bias, matrix, bool(by_columns), bool(reverse)});
}

KERNEL scan_stateful_tf32(View<Signal> x, Index count, View<const Real> bias, View<const Signal> matrix,
                          Index by_columns, Index reverse, View<const Signal> into,
                          View<const Signal> keep, View<const Signal> readout) {
    if constexpr (HAS_TF32) {
        const StatefulCell cell{x.data, into.data, keep.data, readout.data, bool(reverse)};
        scan<TensorCores>(cell, {x, count, bias, matrix, bool(by_columns), bool(reverse)});
    }
}
