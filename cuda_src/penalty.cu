// Pointwise losses of a value x and a target t. hessianfree/loss_funcs/penalties.py is their twin.
#include "reduce.cuh"

enum Penalty : Index {
    SQUARED, ABSOLUTE, NEGATIVE_LOG, BERNOULLI, LIKELIHOOD, NEGATIVE_LOG_OF_LOGIT, BERNOULLI_OF_LOGIT
};

struct Expansion {
    Real value, derivative, curvature;
};

inline __device__ Expansion negative_log(Real x, Real t, Real least) {
    const Real p = x < least ? least : x;
    return {-t * log(p), -t / p, t / (p * p)};
}

inline __device__ Expansion expand(Penalty kind, Real x, Real t, Real least) {
    if (t != t) return {0, 0, 0};
#ifdef FORMULA_STEPS  // this compilation is for a user's formula alone; see formula.cuh
    const Orders found = formula(x, t);
    return {found.of[0], found.of[1], found.of[2]};
#else
    switch (kind) {
        case SQUARED:
            return {(x - t) * (x - t) / 2, x - t, 1};
        case ABSOLUTE:
            return {fabs(x - t), Real(x > t ? 1 : -1), 0};
        case NEGATIVE_LOG:
            return negative_log(x, t, least);
        case BERNOULLI: {
            const Expansion yes = negative_log(x, t, least), no = negative_log(1 - x, 1 - t, least);
            return {yes.value + no.value, yes.derivative - no.derivative, yes.curvature + no.curvature};
        }
        case LIKELIHOOD:
            return {-t * x, -t, t > 0 ? t * exp(x) : 0};
        case NEGATIVE_LOG_OF_LOGIT: {
            const Real q = logistic(-x);
            return {t * softplus(-x), -t * q, t * q * q};
        }
        default: {
            const Real p = logistic(x), q = logistic(-x);
            return {((x < 0 ? 0 : x) - t * x) + softplus(-fabs(x)), (1 - t) * p - t * q, p * q};
        }
    }
#endif
}

// The targets are a matrix, or one column for all units, or else the one number `target`.
inline __device__ Pack<Real> load_targets(View<const Real> targets, Real target, Index row, Index col) {
    if (targets.cols > 1) return load(targets, row, col);
    const Real t = targets.data ? targets(row, 0) : target;
    return {{t, t, t, t}};
}

inline __device__ Real weight_of(View<const Real> weights, Index row) { return weights.data ? weights(row, 0) : 1; }

// In both kernels, `least` is the least probability, and the column `weights` is optional.
KERNEL penalty_sum(Penalty kind, View<const Real> x, View<const Real> targets, double target,
                   double least, View<const Real> weights, View<double> partials) {
    double sum = 0;
    for_each_pack(x, [&](Index row, Index col) {
        const auto xs = load(x, row, col);
        const auto ts = load_targets(targets, target, row, col);
        const Real weight = weight_of(weights, row);
#pragma unroll
        for (int i = 0; i < PACK; ++i)
            if (col + i < x.cols) sum += weight * expand(kind, xs[i], ts[i], least).value;
    });
    write_partial(sum, partials);
}

KERNEL add_penalty_derivative(Penalty kind, View<const Real> x, View<const Real> targets,
                              double target, double least, Index order, double scale,
                              View<const Real> weights, View<Real> out) {
    for_each_pack(x, [&](Index row, Index col) {
        const auto xs = load(x, row, col), base = load(out, row, col);
        const auto ts = load_targets(targets, target, row, col);
        const Real factor = Real(scale) * weight_of(weights, row);
        store(out, row, col, [&](int i) {
            const Expansion terms = expand(kind, xs[i], ts[i], least);
            return base[i] + factor * (order == 1 ? terms.derivative : terms.curvature);
        });
    });
}
