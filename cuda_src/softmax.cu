// Maths on whole rows: softmax, its logarithm, its cross-entropy, and classification.
// hessianfree/backend/rowwise.py is its twin.
//
// The threads along x share a row, a pack at a time. They are a power of two up to a warp, so a
// warp takes many short rows at once.
#include "reduce.cuh"

// A thread's share of a row. Its methods call a function with an entry from each of some matrices.
struct RowShare {
    Index index, cols;  // no columns beyond the last row, where a thread only joins the shuffles

    __device__ bool leads() const { return cols > 0 && threadIdx.x == 0; }

    template <class Body, class... Views>
    __device__ void for_each_own_pack(Body body, Views... views) const {
        for (Index col = PACK * threadIdx.x; col < cols; col += PACK * blockDim.x)
            body(col, load(views, index, col)...);
    }

    // body(col, entries...)
    template <class Body, class... Views>
    __device__ void for_each(Body body, Views... views) const {
        const auto visit = [&](Index col, auto... packs) {
#pragma unroll
            for (int i = 0; i < PACK; ++i)
                if (col + i < cols) body(col + i, packs[i]...);
        };
        for_each_own_pack(visit, views...);
    }

    // out = value(entries...)
    template <class T, class Value, class... Views>
    __device__ void write(View<T> out, Value value, Views... views) const {
        const auto visit = [&](Index col, auto... packs) {
            Real values[PACK];
#pragma unroll
            for (int i = 0; i < PACK; ++i) values[i] = value(packs[i]...);
            store(out, index, col, [&](int i) { return values[i]; });
        };
        for_each_own_pack(visit, views...);
    }

    // Every thread of the warp must call these two, and gets the result of its own row.
    template <class Term, class... Views>
    __device__ Real sum(Term term, Views... views) const {
        Real total = 0;
        for_each([&](Index, auto... entries) { total += term(entries...); }, views...);
        for (int mask = blockDim.x / 2; mask > 0; mask /= 2) total += __shfl_xor_sync(~0u, total, mask);
        return total;
    }

    // Of term(col, entry).
    template <class Term>
    __device__ Real largest(Term term, View<const Real> view) const {
        Real most = -INFINITY;
        for_each([&](Index col, Real entry) { most = fmax(most, term(col, entry)); }, view);
        for (int mask = blockDim.x / 2; mask > 0; mask /= 2) most = fmax(most, __shfl_xor_sync(~0u, most, mask));
        return most;
    }
};

// Calls body(row) for this thread's rows, and as often for every thread of its warp.
template <class Body>
__device__ void for_each_whole_row(View<const Real> view, Body body) {
    const int place_in_warp = thread_rank() % WARP / blockDim.x;
    for_each_row(view.rows + place_in_warp,
                 [&](Index index) { body(RowShare{index, index < view.rows ? view.cols : 0}); });
}

inline __device__ Real row_max(RowShare row, View<const Real> x) {
    return row.largest([](Index, Real entry) { return entry; }, x);
}

// softmax(x) is exp(x - largest) / total.
struct Normaliser {
    Real largest, total;
};

inline __device__ Normaliser normaliser(RowShare row, View<const Real> x) {
    const Real largest = row_max(row, x);
    return {largest, row.sum([&](Real entry) { return exp(entry - largest); }, x)};
}

KERNEL softmax(View<const Real> x, double least, View<Real> out) {
    for_each_whole_row(x, [&](RowShare row) {
        const Normaliser by = normaliser(row, x);
        const auto probability = [&](Real entry) {
            const Real p = exp(entry - by.largest) / by.total;
            return p < Real(least) ? Real(least) : p;
        };
        row.write(out, probability, x);
    });
}

KERNEL softmax_product(View<const Real> p, View<const Signal> v, View<const Real> scale,
                       View<Signal> out) {
    for_each_whole_row(p, [&](RowShare row) {
        const Real factor = scale.data && row.cols ? scale(row.index, 0) : 1;
        const Real mean = row.sum([](Real weight, Real entry) { return weight * entry; }, p, v);
        row.write(out, [&](Real weight, Real entry) { return factor * weight * (entry - mean); }, p, v);
    });
}

KERNEL log_softmax(View<const Real> x, View<Real> out) {
    for_each_whole_row(x, [&](RowShare row) {
        const Normaliser by = normaliser(row, x);
        const Real log_total = log(by.total);
        row.write(out, [&](Real entry) { return (entry - by.largest) - log_total; }, x);
    });
}

KERNEL log_softmax_product(View<const Real> log_p, View<const Signal> v, Index transpose,
                           View<Signal> out) {
    for_each_whole_row(log_p, [&](RowShare row) {
        if (transpose) {
            const Real total = row.sum([](Real entry) { return entry; }, v);
            row.write(out, [&](Real y, Real entry) { return entry - exp(y) * total; }, log_p, v);
        } else {
            const Real mean = row.sum([](Real y, Real entry) { return exp(y) * entry; }, log_p, v);
            row.write(out, [&](Real entry) { return entry - mean; }, v);
        }
    });
}

inline __device__ Real known(Real target) { return target != target ? 0 : target; }

KERNEL cross_entropy_sum(View<const Real> logits, View<const Real> targets, View<double> partials) {
    double sum = 0;
    for_each_whole_row(logits, [&](RowShare row) {
        const Normaliser by = normaliser(row, logits);
        const Real log_total = log(by.total);
        const auto add = [&](Index, Real logit, Real t) { sum += known(t) * (log_total - (logit - by.largest)); };
        row.for_each(add, logits, targets);
    });
    write_partial(sum, partials);
}

inline __device__ Real target_mass(RowShare row, View<const Real> targets) {
    return row.sum([](Real t) { return known(t); }, targets);
}

KERNEL add_cross_entropy_gradient(View<const Real> p, View<const Real> targets, double scale,
                               View<Real> out) {
    for_each_whole_row(p, [&](RowShare row) {
        const Real mass = target_mass(row, targets);
        const auto added = [&](Real base, Real y, Real t) { return base + Real(scale) * (mass * y - known(t)); };
        row.write(out, added, out, p, targets);
    });
}

KERNEL add_target_mass(View<const Real> targets, double scale, View<Real> out) {
    for_each_whole_row(targets, [&](RowShare row) {
        const Real mass = target_mass(row, targets);
        if (row.leads()) out(row.index, 0) += Real(scale) * mass;
    });
}

// The first column that holds the row's largest value.
inline __device__ Real row_argmax(RowShare row, View<const Real> x) {
    const Real most = row_max(row, x);
    return -row.largest([&](Index col, Real entry) { return -Real(entry == most ? col : x.cols); }, x);
}

KERNEL misclassified_sum(View<const Real> x, View<const Real> targets, View<double> partials) {
    double sum = 0;
    for_each_whole_row(x, [&](RowShare row) {
        const Real missing = row.sum([](Real t) { return Real(t != t); }, targets);
        const Real guess = row_argmax(row, x), truth = row_argmax(row, targets);
        if (row.leads() && missing == 0 && guess != truth) sum += 1;
    });
    write_partial(sum, partials);
}
