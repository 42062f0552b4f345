// The derivative passes of consecutive narrow dense layers, in one launch. hessianfree/nn/chain.py
// says what they compute.
//
// Such layers' products are over before they have filled the device, and each launch waits for the
// last. Rows are independent, so here a block takes a tile of them through all the layers, and each
// warp has a chunk of the units. The time is that of one warp's instructions in a row. So weights
// are packed beforehand, and a thread's results are the very packs that it reads and writes.
#include "tensor_cores.cuh"

constexpr int CHAIN_TILE = 16;  // rows per block
constexpr int MOST_LINKS = 16;

// A layer, as a row of a table. Its matrices have zeroed padding and aligned rows.
struct Link {
    Index start;   // of its matrix in a flat vector; its bias follows
    Index packed;  // the same in a packed one
    View<const Real> source, derivative;
    View<Signal> signal;
};
constexpr int LINK_WORDS = sizeof(Link) / sizeof(Index);

inline __device__ int chunks_of(unsigned size) { return (size + CHUNK - 1) / CHUNK; }

// A packed matrix is padded to whole chunks. For each chunk of units and each of inputs, it has two
// packs of inputs for each lane: those of the units that leave the lane with a pack of results.
constexpr int SQUARE_PACKS = 2 * WARP;
inline __device__ int pack_index(int unit, int input_pack) { return unit / 2 % 2 * WARP + (unit / 4 * 2 + unit % 2) * 4 + input_pack; }

// A block takes a chunk of one link's units, or of its inputs if `transposed`.
KERNEL chain_pack(View<const Index> table, View<const Real> vector, Index transposed, Index rounds, View<Real> out) {
    follow_earlier_work();
    const Link link = reinterpret_cast<const Link*>(table.data)[blockIdx.y];
    const int inputs = transposed ? link.signal.cols : link.source.cols, units = transposed ? link.source.cols : link.signal.cols;
    if (blockIdx.x >= chunks_of(units)) return;
    const int chunks = chunks_of(inputs), within = threadIdx.x % CHUNK, unit = blockIdx.x * CHUNK + within;
    const Real* matrix = &vector[link.start];
    auto* packs = reinterpret_cast<Pack<Real>*>(&out[link.packed]);
    const Real bias = unit < units && !transposed ? matrix[inputs * units + unit] : 0;
    for (int input = threadIdx.x / CHUNK * PACK; input < chunks * CHUNK; input += BLOCK / CHUNK * PACK) {
        Pack<Real> pack = {};
#pragma unroll
        for (int i = 0; i < PACK; ++i)
            if (unit < units && input + i < inputs) pack.items[i] = matrix[transposed ? unit * inputs + input + i : (input + i) * units + unit];
        packs[(blockIdx.x * chunks + input / CHUNK) * SQUARE_PACKS + pack_index(within, input % CHUNK / PACK)] = rounds ? for_tensor_cores(pack) : pack;
    }
    if (threadIdx.x < CHUNK && !transposed) out[link.packed + chunks_of(units) * chunks * CHUNK * CHUNK + unit] = bias;
}

// The extra chunk puts the packs of neighbouring rows on different banks. For tensor cores, rows r
// and r + 8 are interleaved, as they take them: r has the first two columns of both, r + 8 the rest.
using Tile = Pack<Real>[CHAIN_TILE][(NARROW + CHUNK) / PACK];

// A thread's two packs of the block's rows of a matrix. Those beyond the matrix are zero.
struct Held {
    Pack<Real> packs[2] = {};

    static __device__ int col() { return threadIdx.x / WARP * CHUNK + PACK * lane_in_group(); }
    static __device__ int row(int half) { return blockIdx.x * CHAIN_TILE + 8 * half + lane_group(); }
    static __device__ bool warp_has(int cols) { return int(threadIdx.x / WARP * CHUNK) < cols; }

    template <class T>
    static __device__ bool exists(View<T> view, int half) { return row(half) < int(view.rows) && col() < int(view.cols); }

    template <class T>
    static __device__ T* address(View<T> view, int half) { return view.data + (row(half) * int(view.stride) + col()); }

    template <class T>
    static __device__ Held of(View<const T> view) {
        Held held;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Pack<T> pack = {};
            if (exists(view, half)) pack = *reinterpret_cast<const Pack<T>*>(address(view, half));
            held.packs[half] = {{pack[0], pack[1], pack[2], pack[3]}};
        }
        return held;
    }

    // For a signal, whose padding an overflow may have reached.
    static __device__ Held unpadded(View<const Signal> view) {
        Held held = of(view);
        held.each([&](Real& value, int, int i) { value = col() + i < int(view.cols) ? value : 0; });
        return held;
    }

    template <class Body>
    __device__ void each(Body body) {
#pragma unroll
        for (int i = 0; i < 2 * PACK; ++i) body(packs[i / PACK].items[i % PACK], i / PACK, i % PACK);
    }
    __device__ void operator+=(const Held& other) { each([&](Real& value, int half, int i) { value += other.packs[half][i]; }); }
    __device__ void operator*=(const Held& other) { each([&](Real& value, int half, int i) { value *= other.packs[half][i]; }); }

    __device__ void write(View<Signal> out) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Pack<Real>& pack = packs[half];
            if (exists(out, half)) *reinterpret_cast<Pack<Signal>*>(address(out, half)) = {{pack[0], pack[1], pack[2], pack[3]}};
        }
    }

    template <bool TENSOR>
    __device__ void publish(Tile& tile, int cols) const {
        if (!warp_has(cols)) return;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int i = 2 * half;
            const Pack<Real> interleaved = {{packs[0][i], packs[1][i], packs[0][i + 1], packs[1][i + 1]}};
            tile[8 * half + lane_group()][col() / PACK] = TENSOR ? for_tensor_cores(interleaved) : packs[half];
        }
    }

    // Adds the product of a tile with a packed matrix.
    template <bool TENSOR>
    __device__ void add_product(const Tile& tile, int inputs, const Real* matrix) {
        const int chunks = chunks_of(inputs);
        const auto* weights = reinterpret_cast<const Pack<Real>*>(matrix) + threadIdx.x / WARP * chunks * SQUARE_PACKS;
        const auto &upper = tile[lane_group()], &lower = tile[8 + lane_group()];
        if constexpr (TENSOR) {
            constexpr int BATCH = 4;  // chunks in flight
            float sums[2][ENTRIES];
            each([&](Real value, int half, int i) { sums[i / 2][2 * half + i % 2] = value; });
            for (int first = 0; first < chunks; first += BATCH) {
                Pack<Real> mine[BATCH][2] = {};
#pragma unroll
                for (int i = 0; i < 2 * BATCH; ++i)
                    if (first + i / 2 < chunks) mine[i / 2][i % 2] = (weights + first * SQUARE_PACKS + threadIdx.x % WARP)[i * WARP];
                __syncwarp();  // or the compiler puts off each read until it is needed
#pragma unroll
                for (int chunk = 0; chunk < BATCH; ++chunk) {
                    if (first + chunk >= chunks) break;
                    const int at = 4 * (first + chunk) + lane_in_group();
#pragma unroll
                    for (int i = 0; i < PACK; i += 2) {
                        const Pack<Real> rows = i ? lower[at] : upper[at];
#pragma unroll
                        for (int pair = 0; pair < 2; ++pair)
                            mma(sums[pair], {float(rows[0]), float(rows[1]), float(rows[2]), float(rows[3])},
                                {float(mine[chunk][pair][i]), float(mine[chunk][pair][i + 1])});
                    }
                }
            }
            each([&](Real& value, int half, int i) { value = sums[i / 2][2 * half + i % 2]; });
        } else {
            for (int chunk = 0; chunk < chunks; ++chunk)
#pragma unroll
                for (int at = 0; at < CHUNK / PACK; ++at) {
                    const Pack<Real> rows[] = {upper[4 * chunk + at], lower[4 * chunk + at]};
                    each([&](Real& value, int half, int i) {
                        const Pack<Real> mine = weights[chunk * SQUARE_PACKS + pack_index(PACK * lane_in_group() + i, at)];
#pragma unroll
                        for (int k = 0; k < PACK; ++k) value += rows[half][k] * mine[k];
                    });
                }
        }
    }
};

// A tile's share of a layer's gradient: a row for each input, then the bias. Its rows are padded to
// whole chunks, as single numbers are several times slower to write than packs.
struct Share {
    Real* data;
    int inputs, units;

    __device__ Real* row(int input) const { return data + input * chunks_of(units) * CHUNK; }
    __device__ void write(int input, int pack, Pack<Real> values) const {
        if (input < inputs && PACK * pack < units) reinterpret_cast<Pack<Real>*>(row(input))[pack] = values;
    }
};

// A thread takes a square of packs at a time. The last threads go first, as the first have a product.
inline __device__ void write_share(const Tile& sources, const Tile& cotangents, Share out) {
    const unsigned across = (out.units + PACK - 1) / PACK, down = (out.inputs + PACK - 1) / PACK;
    for (unsigned square = BLOCK - 1 - threadIdx.x; square < across * down; square += BLOCK) {
        const int y = square / across, x = square - y * across;
        Pack<Real> sums[PACK] = {};
#pragma unroll 4
        for (int row = 0; row < CHAIN_TILE; ++row) {
            const Pack<Real> source = sources[row][y], cotangent = cotangents[row][x];
#pragma unroll
            for (int i = 0; i < PACK * PACK; ++i) sums[i / PACK].items[i % PACK] += source[i / PACK] * cotangent[i % PACK];
        }
#pragma unroll
        for (int i = 0; i < PACK; ++i) out.write(PACK * y + i, x, sums[i]);
    }
    if (const int unit = BLOCK - 1 - threadIdx.x; unit < out.units) {
        Real sum = 0;
#pragma unroll
        for (int row = 0; row < CHAIN_TILE; ++row) sum += cotangents[row][unit / PACK].items[unit % PACK];
        out.row(out.inputs)[unit] = sum;
    }
}

// A warp takes a chunk of inputs and two of units at a time. Each of its groups supplies two of those
// inputs, and a pack of those units.
inline __device__ void write_share_tf32(const Tile& sources, const Tile& cotangents, Share out) {
    static_assert(NARROW == 8 * CHUNK);
    const int shift = (out.units > 2 * CHUNK) + (out.units > 4 * CHUNK);  // 1, 2 or 4 warps across
    // Swaps the two low bits, so that neighbouring lanes write neighbouring packs.
    const auto pack_of = [](int group) { return (group & 4) | (group & 1) << 1 | (group & 2) >> 1; };
#pragma unroll 1
    for (int turn = (BLOCK - 1 - threadIdx.x) / WARP; (turn >> shift) * CHUNK < out.inputs; turn += BLOCK / WARP) {
        const int input = (turn >> shift) * CHUNK + 2 * lane_group(), left = (turn & ((1 << shift) - 1)) * 2 * CHUNK / PACK;
        float sums[PACK][ENTRIES] = {};
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            const int row = first + lane_in_group(), x = left + pack_of(lane_group());
            const Pack<Real> a = sources[input % PACK / 2 * 8 + row][input / PACK], b[] = {cotangents[row][x], cotangents[8 + row][x]};
#pragma unroll
            for (int i = 0; i < PACK; ++i)
                mma(sums[i], {float(a[0]), float(a[2]), float(a[1]), float(a[3])}, {float(b[i / 2][i % 2 * 2]), float(b[i / 2][i % 2 * 2 + 1])});
        }
#pragma unroll
        for (int entry = 0; entry < ENTRIES; ++entry)
            out.write(input + entry / 2, left + pack_of(example_of(entry)), {{sums[0][entry], sums[1][entry], sums[2][entry], sums[3][entry]}});
    }
    if (const int unit = BLOCK - 1 - threadIdx.x; unit < out.units) {
        Real sum = 0;
#pragma unroll
        for (int row = 0; row < 8; ++row) {
            const Real* both = &cotangents[unit % PACK / 2 * 8 + row][unit / PACK].items[unit % 2 * 2];
            sum += both[0] + both[1];
        }
        out.row(out.inputs)[unit] = sum;
    }
}

struct Pass {
    View<const Index> table;
    View<const Real> weights, v, curvature;
    View<const Signal> below, top;
    View<Signal> result;
    View<Real> partials;
    bool goes_down, increment;
};

template <bool TENSOR>
__device__ void chain_pass(Pass pass) {
    __shared__ Link links[MOST_LINKS];
    __shared__ Tile sources, signals;
    const int last = pass.table.rows - 1;
    if (threadIdx.x < pass.table.rows * LINK_WORDS) reinterpret_cast<Index*>(links)[threadIdx.x] = pass.table[threadIdx.x];
    Held signal = Held::unpadded(pass.v.data ? pass.below : pass.top);
    __syncthreads();

    // A layer's sources are asked for while the one before it is at work.
    Held source = Held::of(links[pass.v.data ? 0 : last].source);
    for (int index = 0; pass.v.data && index < int(pass.table.rows); ++index) {
        const Link& link = links[index];
        const int inputs = link.source.cols, units = link.signal.cols;
        source.publish<TENSOR>(sources, inputs);
        signal.publish<TENSOR>(signals, inputs);
        if (index < last) source = Held::of(links[index + 1].source);
        __syncthreads();
        signal = {};
        if (Held::warp_has(units)) {
            const Real* biases = pass.v.data + (int(link.packed) + chunks_of(inputs) * chunks_of(units) * CHUNK * CHUNK);
            const Pack<Real> bias = *reinterpret_cast<const Pack<Real>*>(biases + Held::col());
            const Held derivative = Held::of(link.derivative);
#pragma unroll 1
            for (int term = 0; term < (index || pass.below.data ? 2 : 1); ++term)
                signal.add_product<TENSOR>(term ? signals : sources, inputs, (term ? pass.weights.data : pass.v.data) + int(link.packed));
            signal += {{bias, bias}};  // last, so that the weights are not asked for after it has come
            signal *= derivative;
        }
        __syncthreads();
    }
    if (!pass.goes_down) return signal.write(pass.result);
    Held derivative = Held::of(links[last].derivative);
    if (pass.curvature.data) signal *= Held::of(pass.curvature);

    for (int index = last; index >= 0; --index) {
        const Link& link = links[index];
        const int inputs = link.source.cols, units = link.signal.cols;
        signal *= derivative;
        signal.publish<TENSOR>(signals, units);
        if (pass.partials.data) source.publish<TENSOR>(sources, inputs);
        else signal.write(link.signal);
        if (index) {
            source = Held::of(links[index - 1].source);
            derivative = Held::of(links[index - 1].derivative);
        }
        __syncthreads();
        if (pass.partials.data) (TENSOR ? write_share_tf32 : write_share)(sources, signals, {&pass.partials(blockIdx.x, link.packed), inputs, units});
        signal = {};
        if (Held::warp_has(inputs) && (index || pass.below.data)) signal.add_product<TENSOR>(signals, units, &pass.weights(1, link.packed));
        __syncthreads();
    }
    if (pass.increment) signal += Held::unpadded(pass.below);
    signal.write(pass.result);
}

// `v` is packed, and so are the two rows of `weights`, the second transposed.
// With `v`, a tangent goes up from `below`. If it `goes_down`, a cotangent goes down: that tangent
// times `curvature`, or without `v`, `top`. Each block leaves its share of the gradient in a row of
// `partials`, or without those, the cotangents in the links' signals. `result` is `top` or `below`
// with its padding, which is overwritten as a product would, in case an overflow has reached it.
KERNEL chain(View<const Index> table, View<const Real> weights, View<const Real> v, View<const Real> curvature,
             View<const Signal> below, View<const Signal> top, View<Signal> result, View<Real> partials,
             Index goes_down, Index increment) {
    follow_earlier_work();
    chain_pass<false>({table, weights, v, curvature, below, top, result, partials, bool(goes_down), bool(increment)});
}

ROOMY_KERNEL chain_tf32(View<const Index> table, View<const Real> weights, View<const Real> v, View<const Real> curvature,
                        View<const Signal> below, View<const Signal> top, View<Signal> result, View<Real> partials,
                        Index goes_down, Index increment) {
    follow_earlier_work();
    if constexpr (HAS_TF32)
        chain_pass<true>({table, weights, v, curvature, below, top, result, partials, bool(goes_down), bool(increment)});
}

constexpr int SUM_PACKS = 8;  // per block

// Adds up the tiles' shares, into a flat vector. Blocks are SUM_PACKS wide, and a row of them has a link.
KERNEL chain_sum(View<const Index> table, View<const Real> partials, View<Real> out) {
    follow_earlier_work();
    constexpr int IN_FLIGHT = 4, TALL = BLOCK / SUM_PACKS;
    __shared__ Pack<Real> sums[TALL][SUM_PACKS];
    const Link link = reinterpret_cast<const Link*>(table.data)[blockIdx.y];
    const unsigned units = link.signal.cols, across = (units + PACK - 1) / PACK, packs = (unsigned(link.source.cols) + 1) * across;
    if (blockIdx.x * SUM_PACKS >= packs) return;
    const unsigned pack = blockIdx.x * SUM_PACKS + threadIdx.x, row = pack / across, col = (pack - row * across) * PACK;
    const Index place = link.packed + row * chunks_of(units) * CHUNK + col;

    Pack<Real> mine = {};
    for (int tile = threadIdx.y; pack < packs && tile < partials.rows; tile += IN_FLIGHT * TALL) {
        Pack<Real> shares[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (tile + k * TALL < partials.rows) shares[k] = *reinterpret_cast<const Pack<Real>*>(&partials(tile + k * TALL, place));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT * PACK; ++i) mine.items[i % PACK] += shares[i / PACK][i % PACK];
    }
    sums[threadIdx.y][threadIdx.x] = mine;
    __syncthreads();
    if (const unsigned i = threadIdx.y; i < PACK && pack < packs && col + i < units) {
        Real total[2] = {};
#pragma unroll
        for (int k = 0; k < TALL; ++k) total[k % 2] += sums[k][threadIdx.x].items[i];
        out[link.start + row * units + col + i] = total[0] + total[1];
    }
}
