// What preconditioners are built with. hessianfree/backend/cpu_factors.py is the twin.
#include "reduce.cuh"

KERNEL power(View<const Real> x, double shift, double exponent, View<Real> out) {
    for_each_pack(out, [&](Index row, Index col) {
        const auto xs = load(x, row, col);
        store(out, row, col, [&](int i) {
            const Real base = xs[i] + Real(shift);
            return base > 0 ? pow(base, Real(exponent)) : 0;
        });
    });
}

// A hash of the position, so that both devices draw the same signs.
KERNEL random_signs(Index seed, View<Real> out) {
    for_each_pack(out, [&](Index row, Index col) {
        store(out, row, col, [&](int i) {
            unsigned bits = unsigned(row * out.cols + col + i) * 0x9e3779b1u + unsigned(seed);
            bits = (bits ^ bits >> 16) * 0x85ebca6bu;
            bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
            return bits >> 31 ? -1 : 1;
        });
    });
}

// A warp takes a row, so blocks are WARP wide.
KERNEL weigh_rows(View<Signal> a, View<const Signal> by) {
    for_each_row(a.rows, [&](Index row) {
        Real squares = 0;
        for (Index col = PACK * threadIdx.x; col < by.cols; col += PACK * WARP) {
            const auto values = load(by, row, col);
#pragma unroll
            for (int i = 0; i < PACK; ++i) squares += values[i] * values[i];
        }
        const Real norm = sqrt(warp_sum(squares));
        for (Index col = PACK * threadIdx.x; col < a.cols; col += PACK * WARP) {
            const auto values = load(a, row, col);
            store(a, row, col, [&](int i) { return norm * values[i]; });
        }
    });
}

KERNEL outer_rows(View<const Real> a, View<const Real> b, Index count, View<Real> out) {
    for_each_pack(out, [&](Index example, Index col) {
        store(out, example, col, [&](int i) {
            const Index left = (col + i) / b.cols, right = (col + i) % b.cols;
            Real sum = 0;
            if (left < a.cols)
                for (Index row = example; row < a.rows; row += count) sum += a(row, left) * b(row, right);
            return sum;
        });
    });
}

// Of the squares that are stacked in a matrix.
inline __device__ double mean_diagonal(View<Real> squares) {
    double sum = 0;
    for (Index row = thread_rank(); row < squares.rows; row += BLOCK) sum += squares(row, row % squares.cols);
    return block_sum(sum) / squares.rows;
}

inline __device__ void clear(View<Real> stack) {
    for_each_pack(stack, [&](Index row, Index col) { store(stack, row, col, [](int) { return 0; }); });
}

// One block.
KERNEL balance(View<Real> left, View<Real> right, View<const double> numbers, View<double> out) {
    const double left_mean = mean_diagonal(left), right_mean = mean_diagonal(right);
    const double size = sqrt(left_mean / (numbers[0] * right.rows)), shift = sqrt(numbers[1]);
    const bool usable = left_mean > 0 && right_mean > 0 && isfinite(Real(size / left_mean)) &&
                        isfinite(Real(size / right_mean));
    if (!usable) clear(left), clear(right);
    if (thread_rank() != 0) return;
    out[0] = usable ? size / left_mean : 0;
    out[2] = usable ? size / right_mean : 0;
    out[1] = out[3] = usable ? fmax(shift, numbers[2] * size) : shift;
}

KERNEL damp(View<const Real> squares, View<const double> numbers, double margin, View<Real> out) {
    const Real scale = numbers[0], shift = numbers[1];
    for_each_pack(out, [&](Index row, Index col) {
        const auto values = load(squares, row, col);
        store(out, row, col, [&](int i) {
            const Real scaled = scale * values[i];
            return col + i == row % out.cols ? scaled * Real(1 + margin) + shift : scaled;
        });
    });
}

constexpr int ROOT_SIDE = 64;  // as in hessianfree/cuda/backend/factors.py

// Gaussian elimination on [matrix | I] in one tile: the triangle above the diagonal holds what is
// left of the matrix, and the one below it what the identity has become. One block.
KERNEL inverse_root(View<const Real> matrix, View<Real> out) {
    __shared__ Real tile[ROOT_SIDE][ROOT_SIDE + 1];
    const int side = matrix.rows, col = threadIdx.x % ROOT_SIDE, first = threadIdx.x / ROOT_SIDE;
    constexpr int STRIDE = BLOCK / ROOT_SIDE;
    if (col < side)
        for (int row = first; row < side; row += STRIDE) tile[row][col] = col < row ? 0 : matrix(row, col);
    __syncthreads();
    for (int pivot = 0; pivot < side; ++pivot) {
        // A pivot that rounding has spoilt takes its variable out of the system.
        if (col < side && tile[pivot][pivot] > 0) {
            const Real lead = (col == pivot ? 1 : tile[pivot][col]) / tile[pivot][pivot];
            for (int row = pivot + 1 + first; row < side; row += STRIDE)
                if (col <= pivot || col >= row) tile[row][col] -= tile[pivot][row] * lead;
        }
        __syncthreads();
    }
    if (col < side)
        for (int row = first; row < side; row += STRIDE) {
            const Real pivot = tile[row][row], entry = col == row ? 1 : tile[row][col];
            out(row, col) = col <= row && pivot > 0 ? entry / sqrt(pivot) : 0;
        }
}
