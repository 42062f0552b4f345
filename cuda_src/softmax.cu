// Maths on whole rows: softmax, its cross-entropy, and classification.
// hessianfree/backend/rowwise.py is its twin. A warp takes a row, so blocks are WARP wide.
#include "reduce.cuh"

template <class Body>
__device__ void for_each_col(Index cols, Body body) {
    for (Index col = threadIdx.x; col < cols; col += WARP) body(col);
}

template <class Term>
__device__ Real row_sum(Index cols, Term term) {
    Real sum = 0;
    for_each_col(cols, [&](Index col) { sum += term(col); });
    return warp_sum(sum);
}

inline __device__ Real row_max(View<const Real> x, Index row) {
    Real largest = x(row, 0);
    for_each_col(x.cols, [&](Index col) { largest = fmax(largest, x(row, col)); });
    return warp_max(largest);
}

inline __device__ Real known(Real target) { return target != target ? 0 : target; }

KERNEL softmax(View<const Real> x, double least, View<Real> out) {
    for_each_row(x.rows, [&](Index row) {
        const Real largest = row_max(x, row);
        const Real total = row_sum(x.cols, [&](Index col) { return exp(x(row, col) - largest); });
        for_each_col(x.cols, [&](Index col) {
            const Real p = exp(x(row, col) - largest) / total;
            out(row, col) = p < Real(least) ? Real(least) : p;
        });
    });
}

KERNEL softmax_product(View<const Real> p, View<const Signal> v, View<const Real> scale,
                       View<Signal> out) {
    for_each_row(p.rows, [&](Index row) {
        const Real mean = row_sum(p.cols, [&](Index col) { return p(row, col) * Real(v(row, col)); });
        const Real factor = scale.data ? scale(row, 0) : 1;
        for_each_col(p.cols, [&](Index col) {
            out(row, col) = Signal(factor * p(row, col) * (Real(v(row, col)) - mean));
        });
    });
}

KERNEL cross_entropy_sum(View<const Real> logits, View<const Real> targets, View<double> partials) {
    double sum = 0;
    for_each_row(logits.rows, [&](Index row) {
        const Real largest = row_max(logits, row);
        const auto shifted = [&](Index col) { return logits(row, col) - largest; };
        const Real log_total = log(row_sum(logits.cols, [&](Index col) { return exp(shifted(col)); }));
        for_each_col(logits.cols,
                     [&](Index col) { sum += known(targets(row, col)) * (log_total - shifted(col)); });
    });
    write_partial(sum, partials);
}

inline __device__ Real target_mass(View<const Real> targets, Index row) {
    return row_sum(targets.cols, [&](Index col) { return known(targets(row, col)); });
}

KERNEL add_cross_entropy_slope(View<const Real> p, View<const Real> targets, double scale,
                               View<Real> out) {
    for_each_row(p.rows, [&](Index row) {
        const Real mass = target_mass(targets, row);
        for_each_col(p.cols, [&](Index col) {
            out(row, col) += Real(scale) * (mass * p(row, col) - known(targets(row, col)));
        });
    });
}

KERNEL add_target_mass(View<const Real> targets, double scale, View<Real> out) {
    for_each_row(targets.rows, [&](Index row) {
        const Real mass = target_mass(targets, row);
        if (threadIdx.x == 0) out(row, 0) += Real(scale) * mass;
    });
}

// The first column that holds the row's largest value.
inline __device__ Real row_argmax(View<const Real> x, Index row) {
    const Real largest = row_max(x, row);
    Real first = x.cols;
    for_each_col(x.cols, [&](Index col) {
        if (x(row, col) == largest) first = fmin(first, Real(col));
    });
    return -warp_max(-first);
}

KERNEL misclassified_sum(View<const Real> x, View<const Real> targets, View<double> partials) {
    double sum = 0;
    for_each_row(x.rows, [&](Index row) {
        const auto is_missing = [&](Index col) { return Real(targets(row, col) != targets(row, col)); };
        const Real missing = row_sum(x.cols, is_missing);
        const Real guess = row_argmax(x, row), truth = row_argmax(targets, row);
        if (threadIdx.x == 0 && missing == 0 && guess != truth) sum += 1;
    });
    write_partial(sum, partials);
}
