// Convolution on tensor cores, as products with patches that are never stored.
//
// A patch is taken as a list of packs: those of its first cell's channels, then the next cell's.
// Where they lie comes from a table, because working that out would take longer than the products.
// Images have zeroed padding and aligned rows, so a pack can always be read whole, and fewer than
// 2^31 packs. Warps work alone, straight from the caches: with few channels, there is little to share.
#include "activations.cuh"
#include "image_stencil.cuh"
#include "tensor_cores.cuh"

// A warp takes this many tiles of 8 channels of the result. Fewer leave registers for more warps.
constexpr int NARROW_TILES = 2;
constexpr int WIDE_TILES = 4;
constexpr int ROW_GROUPS = 4;  // of rows that a warp reads at a time
// Two blocks fit on a multiprocessor in any case. Told so, the compiler starts its reads early.
#define WIDE_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, 2)

constexpr int NOWHERE = -1;

inline __device__ unsigned warp_index() { return blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP; }
inline __device__ int packs_in(Index channels) { return int(channels + PACK - 1) / PACK; }
inline __device__ int tiles_in(Index channels) { return int(channels + 7) / 8; }

// A row for each pixel of the result, with the place of each pack of its patch in the first example.
// Places are counted in packs. If `transposed`, the windows are the source.
KERNEL locate_packs(Index image, Index size, Index stride, Index padding, Index dilation, Index result,
                    Index transposed, Index packs, Index pixel_packs, View<int> table) {
    const Stencil stencil{image, size, stride, padding, dilation, result};
    for_each_pack(table, [&](Index row, Index first) {
        const Pair at = (transposed ? stencil.image : stencil.result).place_of(row);
        for (int col = first; col < first + PACK; ++col) {
            const Pair cell = stencil.size.place_of(col / int(packs));
            const int pixel = transposed ? stencil.reader(at, cell) : stencil.source(at, cell);
            table(row, col) = pixel < 0 || cell.y >= stencil.size.y ? NOWHERE : pixel * pixel_packs + col % int(packs);
        }
    });
}

// Neighbouring channels, which one instruction reads. Tensor cores truncate them, as they do cuBLAS's
// operands. Pairs of Bfloat16 are kept as words, or the compiler would take them apart twice.
template <int COUNT, class T = Signal>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Channels {
    T items[COUNT];

    __device__ float operator[](int i) const { return items[i]; }
};

template <int COUNT>
struct alignas(2 * COUNT) Channels<COUNT, Bfloat16> {
    unsigned pairs[COUNT / 2];

    __device__ float operator[](int i) const { return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16); }
};

inline __device__ Pack<Real> pack_at(View<const Signal> x, int place, unsigned offset) {
    const auto stored = place == NOWHERE ? Channels<PACK>{} : reinterpret_cast<const Channels<PACK>*>(x.data)[place + offset];
    return {{stored[0], stored[1], stored[2], stored[3]}};
}

// Gives each lane of `convolve` one pack per chunk and tile. `filters` has a row per cell and
// channel of the image.
KERNEL arrange_filters(View<const Real> filters, Index cells, Index transposed, View<Real> out) {
    follow_earlier_work();
    const int channels = int(filters.rows) / int(cells);
    const int sources = transposed ? filters.cols : channels, targets = transposed ? channels : filters.cols;
    const int packs = packs_in(sources), tiles = tiles_in(targets);
    for_each_pack(out, [&](Index, Index col) {
        const int lane = col / PACK % WARP, item = col / (PACK * WARP), pack = item / tiles * 4 + lane % 4;
        const int cell = pack / packs, to = item % tiles * 8 + lane / 4;
        store(out, 0, col, [&](int i) {
            const int from = pack % packs * PACK + i;
            if (cell >= cells || from >= sources || to >= targets) return Real(0);
            const Real weight = transposed ? filters(cell * channels + to, from) : filters(cell * channels + from, to);
            return weight != weight ? weight : Real(round_to_tf32(weight));  // a NaN has to reach the loss
        });
    });
}

// A thread's two neighbouring channels of a row, which may be zeros of the padding.
template <class T>
struct alignas(2 * sizeof(T)) Both {
    T first, second;
};

struct Place {
    unsigned pixel, example;
};

// Rows are visited by runs of 8 examples, and within a run by pixel. So a block's windows overlap,
// and it finds most of their cells in its own cache.
inline __device__ Place visited(unsigned turn, unsigned pixels, unsigned count) {
    const unsigned first = turn / (8 * pixels) * 8, within = turn - first * pixels;
    const unsigned run = count - first < 8 ? count - first : 8, pixel = within / run;
    return {pixel, first + within - pixel * run};
}

// Ends with finish(channel, for_each_place), which has to write the sums. A thread has `channel` and the
// next, of each tile. for_each_place(body) calls body(offset, tile, sums) for its places in `out`.
template <int TILES, class Finish>
__device__ void convolve(View<const int> table, unsigned count, View<const Signal> x, View<const Real> arranged,
                         View<Signal> out, Finish finish) {
    const unsigned rows = out.rows, tiles = tiles_in(out.cols), ways = TILES < WIDE_TILES ? 1 : (tiles + TILES - 1) / TILES;
    const unsigned top = warp_index() / ways * 8 * ROW_GROUPS, first_tile = warp_index() % ways * TILES;
    if (top >= rows) return;

    Place places[ROW_GROUPS];
#pragma unroll
    for (int group = 0; group < ROW_GROUPS; ++group) {
        const unsigned turn = top + 8 * group + lane_group();
        places[group] = visited(turn < rows ? turn : top, table.rows, count);
    }

    float sums[ROW_GROUPS / 2][TILES][ENTRIES] = {};
    const auto* filters = reinterpret_cast<const Pack<Real>*>(arranged.data) + first_tile * WARP + threadIdx.x % WARP;
#pragma unroll 2
    for (int col = 0; col < int(table.cols); col += 4, filters += tiles * WARP) {
        Pack<Real> patches[ROW_GROUPS / 2][2], weights[TILES];
#pragma unroll
        for (int group = 0; group < ROW_GROUPS; ++group) {
            const int place = table.data[places[group].pixel * unsigned(table.stride) + lane_in_group() + col];
            patches[group / 2][group % 2] = pack_at(x, place, places[group].example * unsigned(x.stride / PACK));
        }
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) weights[tile] = first_tile + tile < tiles ? filters[tile * WARP] : Pack<Real>{};
#pragma unroll
        for (int i = 0; i < TILES * ROW_GROUPS / 2; ++i) multiply_chunk(sums[i / TILES][i % TILES], patches[i / TILES], weights[i % TILES]);
    }

    const unsigned channel = 8 * first_tile + example_of(0);
    finish(channel, [&](auto body) {
#pragma unroll
        for (int group = 0; group < ROW_GROUPS; ++group) {
            if (top + 8 * group + lane_group() >= rows) break;
            const Index start = Index(places[group].pixel * count + places[group].example) * unsigned(out.stride) + channel;
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile)
                if (first_tile + tile < tiles) body(start + 8 * tile, tile, &sums[group / 2][tile][group % 2 * 2]);
        }
    });
}

template <class T>
__device__ Both<T>& both_at(View<T> image, Index offset) { return *reinterpret_cast<Both<T>*>(image.data + offset); }

template <int TILES>
__device__ void convolve_or_add(View<const int> table, unsigned count, View<const Signal> x, View<const Real> arranged,
                                View<Signal> out, bool increment) {
    convolve<TILES>(table, count, x, arranged, out, [&](unsigned, auto for_each_place) {
        if (increment)
            for_each_place([&](Index offset, int, float* sums) {
                const Both<Signal> base = both_at(out, offset);
                sums[0] += Real(base.first), sums[1] += Real(base.second);
            });
        for_each_place([&](Index offset, int, float* sums) { both_at(out, offset) = {Signal(sums[0]), Signal(sums[1])}; });
    });
}

KERNEL convolve_narrow(View<const int> table, Index count, View<const Signal> x, View<const Real> arranged,
                       View<Signal> out, Index increment) {
    follow_earlier_work();
    convolve_or_add<NARROW_TILES>(table, count, x, arranged, out, increment);
}

WIDE_KERNEL convolve_wide(View<const int> table, Index count, View<const Signal> x, View<const Real> arranged,
                          View<Signal> out, Index increment) {
    follow_earlier_work();
    convolve_or_add<WIDE_TILES>(table, count, x, arranged, out, increment);
}

// With the bias and a ReLU, for which `activate` would take half as long again. `derivative` is optional,
// and laid out like `out`.
template <int TILES>
__device__ void rectify(View<const int> table, unsigned count, View<const Signal> x, View<const Real> arranged,
                        View<const Real> bias, Real most, View<Signal> out, View<Real> derivative) {
    convolve<TILES>(table, count, x, arranged, out, [&](unsigned channel, auto for_each_place) {
        const Real constants[] = {most, 0, 0, 0};
        Real biases[2 * TILES];
#pragma unroll
        for (int i = 0; i < 2 * TILES; ++i) {
            const unsigned col = channel + i / 2 * 8 + i % 2;
            biases[i] = col < unsigned(bias.cols) ? bias[col] : -1;  // which leaves zeros in the padding
        }
        for_each_place([&](Index offset, int tile, float* sums) {
            const auto first = evaluate(RELU, sums[0] + biases[2 * tile], constants);
            const auto second = evaluate(RELU, sums[1] + biases[2 * tile + 1], constants);
            both_at(out, offset) = {Signal(first.value), Signal(second.value)};
            if (derivative.data) both_at(derivative, offset) = {first.derivative, second.derivative};
        });
    });
}

KERNEL rectify_narrow(View<const int> table, Index count, View<const Signal> x, View<const Real> arranged,
                      View<const Real> bias, double most, View<Signal> out, View<Real> derivative) {
    follow_earlier_work();
    rectify<NARROW_TILES>(table, count, x, arranged, bias, most, out, derivative);
}

WIDE_KERNEL rectify_wide(View<const int> table, Index count, View<const Signal> x, View<const Real> arranged,
                         View<const Real> bias, double most, View<Signal> out, View<Real> derivative) {
    follow_earlier_work();
    rectify<WIDE_TILES>(table, count, x, arranged, bias, most, out, derivative);
}

// The gradient of the filters and then the bias, as a sum of the rows of `partials`. Each is over
// `length` rows of the cotangent, and a warp does 8 packs of the patch of that, one per group of
// lanes. After the last pack comes a 1, for the bias.
template <int TILES>
__device__ void correlate(View<const int> table, unsigned count, int cells, View<const Signal> x,
                          View<const Signal> cotangent, unsigned length, View<Real> partials) {
    const unsigned packs = packs_in(x.cols), patch_packs = cells * packs, tiles = tiles_in(cotangent.cols);
    const unsigned pack_ways = tiles_in(patch_packs + 1), ways = pack_ways * ((tiles + TILES - 1) / TILES);
    const unsigned piece = warp_index() / ways, way = warp_index() % ways;
    const unsigned first_tile = way / pack_ways * TILES, pack = way % pack_ways * 8 + lane_group();
    if (piece >= partials.rows) return;

    const unsigned first = piece * length, last = first + length < cotangent.rows ? first + length : cotangent.rows;
    // A group of lanes supplies one channel to each tile. Those are neighbours, and read at once.
    const unsigned channel = 8 * first_tile + TILES * lane_group();
    const bool has_channels = channel < 8 * tiles, has_pack = pack < patch_packs;
    unsigned row = first + lane_in_group();
    Place at{row / count, row % count};
    const Place step{4 / count, 4 % count};
    const Signal* reading = &cotangent(row, channel);
    float sums[2][TILES][ENTRIES] = {};
    for (unsigned top = first; top < last; top += 4 * ROW_GROUPS) {
        int places[ROW_GROUPS];
        unsigned offsets[ROW_GROUPS];
        Channels<TILES> cotangents[ROW_GROUPS];
#pragma unroll
        for (int i = 0; i < ROW_GROUPS; ++i, row += 4, reading += 4 * cotangent.stride) {
            places[i] = row < last && has_pack ? table.data[at.pixel * unsigned(table.stride) + pack] : NOWHERE;
            offsets[i] = at.example * unsigned(x.stride / PACK);
            cotangents[i] = row < last && has_channels ? *reinterpret_cast<const Channels<TILES>*>(reading) : Channels<TILES>{};
            at = {at.pixel + step.pixel, at.example + step.example};
            if (at.example >= count) at = {at.pixel + 1, at.example - count};
        }
        Pack<Real> patches[ROW_GROUPS];
#pragma unroll
        for (int i = 0; i < ROW_GROUPS; ++i) patches[i] = pack_at(x, places[i], offsets[i]);
#pragma unroll
        for (int i = 0; i < ROW_GROUPS; ++i)
            if (pack == patch_packs) patches[i].items[0] = 1;
#pragma unroll
        for (int j = 0; j < TILES * ROW_GROUPS; ++j) {
            const int tile = j % TILES, half = j / TILES % 2, i = j / (2 * TILES) * 2;
            const Pack<Real>&a = patches[i], &b = patches[i + 1];
            mma(sums[half][tile], {float(a[2 * half]), float(a[2 * half + 1]), float(b[2 * half]), float(b[2 * half + 1])},
                {cotangents[i][tile], cotangents[i + 1][tile]});
        }
    }

    const int first_channel = pack % packs * PACK, width = cotangent.cols;
    const int channels = pack < patch_packs ? x.cols - first_channel : pack == patch_packs;
    Real* const out = &partials(piece, (pack / packs * x.cols + first_channel) * width);
#pragma unroll
    for (int i = 0; i < 2 * TILES * ENTRIES; ++i) {
        const int half = i / (TILES * ENTRIES), tile = i / ENTRIES % TILES, entry = i % ENTRIES;
        const int from = 2 * half + entry / 2, to = 8 * first_tile + TILES * example_of(entry) + tile;
        if (from < channels && to < width) out[from * width + to] = sums[half][tile][entry];
    }
}

KERNEL correlate_narrow(View<const int> table, Index count, Index cells, View<const Signal> x,
                        View<const Signal> cotangent, Index length, View<Real> partials) {
    follow_earlier_work();
    correlate<NARROW_TILES>(table, count, cells, x, cotangent, length, partials);
}

WIDE_KERNEL correlate_wide(View<const int> table, Index count, Index cells, View<const Signal> x,
                           View<const Signal> cotangent, Index length, View<Real> partials) {
    follow_earlier_work();
    correlate<WIDE_TILES>(table, count, cells, x, cotangent, length, partials);
}
