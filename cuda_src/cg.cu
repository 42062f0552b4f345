// The vector work of one conjugate gradient iteration, in the order of its launches.
// All scalars stay on the device. The default bodies in hessianfree/backend/vectors.py are the twin.
#include "reduce.cuh"

// As in hessianfree/backend/cg_state.py.
enum CGState : Index { SHIFT, TOLERANCE, ALIGNMENT, LAST_ALIGNMENT, ITERATIONS, STOP, MODEL };
enum CGStop : Index { RUNNING, CONVERGED, SLOW, BREAKDOWN };

// Zero if the direction has no positive, finite curvature.
inline __device__ double step_length(double alignment, double curvature) {
    const double step = alignment / curvature;
    return curvature > 0 && step > 0 && isfinite(Real(step)) ? step : 0;
}

inline __device__ Pack<Real> mask_at(View<const Real> free, Index col) {
    return free.data ? load(free, 0, col) : Pack<Real>{{1, 1, 1, 1}};
}

// Before the first iteration: the residual at `solution`, and the sum that gives the model's value.
KERNEL cg_begin(View<const Real> solution, View<const Real> product, View<const Real> gradient, View<const Real> free,
                View<const double> state, View<Real> residual, View<double> partials) {
    const Real shift = state[SHIFT];
    double sum = 0;
    for_each_pack(residual, [&](Index row, Index col) {
        const auto x = load(solution, row, col), q = load(product, row, col), g = load(gradient, row, col);
        const auto mask = mask_at(free, col);
        store(residual, row, col, [&](int i) {
            const Real r = mask[i] * (-q[i] - shift * x[i] - g[i]);
            sum += isfinite(double(r) * r) ? x[i] * (double(g[i]) - r) : NAN;
            return r;
        });
    });
    write_partial(sum, partials);
}

// Completes the product with damping and the mask, and sums direction · product.
KERNEL cg_measure(View<const Real> direction, View<const Real> free, View<const double> state,
                  View<Real> product, View<double> partials) {
    follow_earlier_work();
    if (state[STOP]) return;
    const Real shift = state[SHIFT];
    double curvature = 0;
    for_each_pack(product, [&](Index row, Index col) {
        const auto p = load(direction, row, col), q = load(product, row, col);
        const auto mask = mask_at(free, col);
        store(product, row, col, [&](int i) {
            const Real damped = mask[i] * (q[i] + shift * p[i]);
            curvature += double(p[i]) * damped;
            return damped;
        });
    });
    write_partial(curvature, partials);
}

// Takes the step, and sums residual · residual.
KERNEL cg_step(View<const Real> direction, View<const Real> product, View<const double> state,
               View<const double> curvature_partials, View<Real> solution, View<Real> residual,
               View<double> partials) {
    follow_earlier_work();
    if (state[STOP]) return;
    const Real step = step_length(state[ALIGNMENT], sum_of(curvature_partials));
    double squared = 0;
    if (step != 0)
        for_each_pack(solution, [&](Index row, Index col) {
            const auto p = load(direction, row, col), q = load(product, row, col);
            const auto x = load(solution, row, col), r = load(residual, row, col);
            store(solution, row, col, [&](int i) { return x[i] + step * p[i]; });
            store(residual, row, col, [&](int i) {
                const Real moved = r[i] - step * q[i];
                squared += double(moved) * moved;
                return moved;
            });
        });
    write_partial(squared, partials);
}

// The progress test of Martens (2010). model[i] is the model's value after iteration i.
inline __device__ bool is_slow(const double* model, Index iteration, double tolerance) {
    const Index span = iteration / 10 > 10 ? iteration / 10 : 10;
    if (iteration <= span) return false;
    const double now = model[iteration], before = model[iteration - span];
    return before < 0 && (now - before) / now < tolerance * span;
}

// Updates the scalars and decides whether to stop. For one thread.
inline __device__ void conclude(double step, double squared, double residual_floor, View<double> state) {
    const double alignment = state[ALIGNMENT];
    const Index iteration = state[ITERATIONS]++;
    double* model = &state[MODEL + 1];
    model[iteration] = model[iteration - 1];
    if (Real(step) == 0) {
        state[STOP] = BREAKDOWN;
        return;
    }
    model[iteration] -= step * alignment / 2;
    state[LAST_ALIGNMENT] = alignment;
    state[ALIGNMENT] = squared;
    if (squared < residual_floor) state[STOP] = CONVERGED;
    else if (is_slow(model, iteration, state[TOLERANCE])) state[STOP] = SLOW;
}

// One block.
KERNEL cg_conclude(View<const double> curvature_partials, View<const double> residual_partials,
                   double residual_floor, View<double> state) {
    follow_earlier_work();
    if (state[STOP]) return;
    const double step = step_length(state[ALIGNMENT], sum_of(curvature_partials));
    const double squared = sum_of(residual_partials);
    if (thread_rank() == 0) conclude(step, squared, residual_floor, state);
}

KERNEL cg_conjugate(View<const Real> preconditioned, View<const double> state, View<Real> direction) {
    follow_earlier_work();
    if (state[STOP]) return;
    const Real ratio = state[ALIGNMENT] / state[LAST_ALIGNMENT];
    for_each_pack(direction, [&](Index row, Index col) {
        const auto z = load(preconditioned, row, col), p = load(direction, row, col);
        store(direction, row, col, [&](int i) { return z[i] + ratio * p[i]; });
    });
}

constexpr int SHORT_VECTOR_BYTES = 49152;  // the most that fits without spilling

// The four launches above as one block, for vectors so short that it can hold them in registers.
// It only `conjugates` if there is no preconditioner to apply first.
KERNEL cg_short(View<Real> solution, View<Real> residual, View<Real> direction, View<const Real> product,
                View<const Real> free, double residual_floor, Index conjugates, View<double> state) {
    follow_earlier_work();
    constexpr int EACH = SHORT_VECTOR_BYTES / sizeof(Real) / BLOCK;
    const int size = solution.cols;
    const auto each_entry = [&](auto body) {
#pragma unroll
        for (int k = 0; k < EACH; ++k) {
            if (k % 4 == 0 && k * BLOCK >= size) break;
            body(k, Index(threadIdx.x) + k * BLOCK, int(threadIdx.x) < size - k * BLOCK);
        }
    };
    Real x[EACH], r[EACH], p[EACH], q[EACH];
    each_entry([&](int k, Index i, bool exists) {
        x[k] = exists ? solution[i] : 0, r[k] = exists ? residual[i] : 0;
        p[k] = exists ? direction[i] : 0, q[k] = exists ? product[i] : 0;
    });
    const Real shift = state[SHIFT];
    const double alignment = state[ALIGNMENT];
    if (state[STOP]) return;

    double curvature = 0, squared = 0;
    each_entry([&](int k, Index i, bool exists) {
        q[k] = (free.data && exists ? free[i] : 1) * (q[k] + shift * p[k]);
        curvature += double(p[k]) * q[k];
    });
    const double step = step_length(alignment, block_sum(curvature));
    if (step != 0) {
        each_entry([&](int k, Index i, bool exists) {
            r[k] -= Real(step) * q[k];
            squared += double(r[k]) * r[k];
            if (exists) solution[i] = x[k] + Real(step) * p[k], residual[i] = r[k];
        });
        squared = block_sum(squared);
        const Real ratio = squared / alignment;
        each_entry([&](int k, Index i, bool exists) {
            if (conjugates && exists) direction[i] = r[k] + ratio * p[k];
        });
    }
    if (threadIdx.x == 0) conclude(step, squared, residual_floor, state);
}
