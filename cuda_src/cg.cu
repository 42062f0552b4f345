// The vector work of one conjugate gradient iteration, in the order of its launches.
// All scalars stay on the device. The default bodies in hessianfree/backend/contract.py are the twin.
#include "reduce.cuh"

// As in hessianfree/backend/cg_state.py.
enum CGState : Index { SHIFT, TOLERANCE, ALIGNMENT, LAST_ALIGNMENT, ITERATIONS, STOP, MODEL };
enum CGStop : Index { RUNNING, CONVERGED, SLOW, BREAKDOWN };

// Zero if the direction has no positive, finite curvature.
inline __device__ double step_length(double alignment, View<const double> curvature_partials) {
    const double curvature = sum_of(curvature_partials), step = alignment / curvature;
    return curvature > 0 && step > 0 && isfinite(Real(step)) ? step : 0;
}

// Completes the product with damping and the mask, and sums direction · product.
KERNEL cg_measure(View<const Real> direction, View<const Real> free, View<const double> state,
                  View<Real> product, View<double> partials) {
    if (state[STOP]) return;
    const Real shift = state[SHIFT];
    double curvature = 0;
    for_each_pack(product, [&](Index row, Index col) {
        const auto p = load(direction, row, col), q = load(product, row, col);
        const auto mask = free.data ? load(free, row, col) : Pack<Real>{{1, 1, 1, 1}};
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
    if (state[STOP]) return;
    const Real step = step_length(state[ALIGNMENT], curvature_partials);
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

// Updates the scalars and decides whether to stop. One block.
KERNEL cg_conclude(View<const double> curvature_partials, View<const double> residual_partials,
                   double residual_floor, View<double> state) {
    if (state[STOP]) return;
    const double alignment = state[ALIGNMENT];
    const double step = step_length(alignment, curvature_partials);
    const double squared = sum_of(residual_partials);
    if (thread_rank() != 0) return;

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

KERNEL cg_turn(View<const Real> preconditioned, View<const double> state, View<Real> direction) {
    if (state[STOP]) return;
    const Real ratio = state[ALIGNMENT] / state[LAST_ALIGNMENT];
    for_each_pack(direction, [&](Index row, Index col) {
        const auto z = load(preconditioned, row, col), p = load(direction, row, col);
        store(direction, row, col, [&](int i) { return z[i] + ratio * p[i]; });
    });
}
