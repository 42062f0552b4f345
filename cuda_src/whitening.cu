// Whitening a matrix of gradients from both sides. hessianfree/backend/cpu_whitening.py is the twin.
#include "common.cuh"

// As in hessianfree/backend/whitening.py.
enum TileState : Index { SQUARED_NORM, MEAN_SQUARE, NEXT_MEAN_SQUARE, SQUARED_GRAM };

KERNEL divide_by_rms(View<const Real> x, double rate, View<double> state, View<Real> out) {
    follow_earlier_work();
    const double sample = state[SQUARED_NORM] / (x.rows * x.cols), last = state[MEAN_SQUARE];
    const double mean = !isfinite(sample) ? last : last > 0 ? last + rate * (sample - last) : sample;
    const Real scale = 1 / sqrt(mean);
    const bool usable = isfinite(sample) && isfinite(scale);
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0 && threadIdx.y == 0) state[NEXT_MEAN_SQUARE] = mean;
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col);
        store(out, row, col, [&](int i) { return usable ? scale * xs[i] : 0; });
    });
}

KERNEL whitening_change(View<const Real> root, View<const Real> factor, View<Real> gram, View<const double> norms,
                        Index samples, double rate, double reach, double largest, View<Real> copy) {
    follow_earlier_work();
    const Real step = fmin(rate, reach * samples / sqrt(norms[0])), turn = 1 / sqrt(sqrt(norms[1]));
    const Real per_sample = 1.0 / samples, per_largest = 1 / largest;
    for_each_pack(gram, [&](Index row, Index col) {
        const auto roots = load(root, row, col), factors = load(factor, row, col), grams = load(gram, row, col);
        store(copy, row, col, [&](int i) { return roots[i]; });
        store(gram, row, col, [&](int i) {
            const Real excess = per_sample * grams[i] + per_largest * factors[i] - (col + i == row);
            const Real skew = col + i < root.cols ? root(col + i, row) - roots[i] : 0;
            return turn * skew - step * excess;
        });
    });
}

KERNEL add_momentum(View<const Real> x, View<double> state, double most_norm, double most_gram,
                    View<const double> how, double scale, View<Real> mean, View<Real> out) {
    follow_earlier_work();
    const Real rate = how[0], lead = how[1];
    const Real clip = sqrt(fmin(1.0, fmin(most_norm / state[SQUARED_NORM], sqrt(most_gram / state[SQUARED_GRAM]))));
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0 && threadIdx.y == 0)
        state[MEAN_SQUARE] = state[NEXT_MEAN_SQUARE];
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col), means = load(mean, row, col);
        const auto next = [&](int i) { return means[i] + rate * (clip * xs[i] - means[i]); };
        store(mean, row, col, next);
        store(out, row, col, [&](int i) { return Real(scale) * (next(i) + lead * (clip * xs[i] - next(i))); });
    });
}
