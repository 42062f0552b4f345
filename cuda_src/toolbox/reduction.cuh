// The loop of a ReductionKernel. It uses no atomics, so every run folds in the same order.
//
// One axis of a block runs over the packs that are kept, and the other over those that are folded.
// If that makes too few blocks, the y axis of the grid splits the folding, and a second launch
// folds what the first has left.
#pragma once
#include "packs.cuh"

namespace _toolbox {

constexpr int KEPT = 0, FOLDED = 1;
constexpr int AHEAD = 4;  // packs that a thread asks for before it waits for any

struct alignas(8) Loop {
    Space spaces[2];
    PackedAxis packed;
    Index in_size, out_size;
    Index width;        // outputs per thread: PACK if the packed axis is kept, and else 1
    Index x_is_folded;  // x should be what runs along memory
    Index parts;        // in a second launch, how many results the first has left for each output
};

// The sum of a pack of 8 or 16-bit integers. It is exact, and far quicker than one in 64 bits.
template <class T>
__device__ int narrow_sum(const Pack<T, PACK>& pack) {
    int sum = 0;
#if __CUDA_ARCH__ >= 610
    if constexpr (sizeof(T) == 1) {
        for (const unsigned word : pack.bits.words)
            sum = int(T(-1)) < 0 ? __dp4a(int(word), 0x01010101, sum) : __dp4a(word, 0x01010101u, unsigned(sum));
    } else
#endif
        for_items<PACK>(PACK, [&](int item) { sum += pack[item]; });
    return sum;
}

// One thread's share of a reduction.
template <class Code>
struct Folder {
    using Value = typename Code::_Value;
    const Loop& loop;
    const Code& code;
    const int lane = loop.x_is_folded ? threadIdx.x : threadIdx.y;
    const int lanes = loop.x_is_folded ? blockDim.x : blockDim.y;
    const Index number = loop.x_is_folded ? Index(blockIdx.x) * blockDim.y + threadIdx.y
                                          : Index(blockIdx.x) * blockDim.x + threadIdx.x;
    Point point = {};
    union {  // which spares a Value the need for a default constructor
        Value values[PACK];
    };

    __device__ Folder(const Loop& loop, const Code& code) : loop(loop), code(code) {}

    __device__ void fold(int item, const Value& value) { values[item] = code._reduce(values[item], value); }

    // A whole pack as one value, in a chain, which takes fewer instructions than an item at a time.
    template <class... Packs>
    __device__ Value folded(const Packs&... packs) const {
        if constexpr (Code::_SUMS_NARROW_INTEGERS) {
            return Value(narrow_sum(packs...));
        } else {
            Value value = code._map(packs[0]...);
            for_items<PACK>(PACK, [&](int item) { if (item) value = code._reduce(value, code._map(packs[item]...)); });
            return value;
        }
    }

    template <class... Packs>
    __device__ void fold_packs(int count, const Packs&... packs) {
        if (count == PACK && loop.width == 1) {
            fold(0, folded(packs...));
        } else {
            for_items<PACK>(count, [&](int item) { fold(item, code._map(packs[item]...)); });
        }
    }

    template <int N, class... Inputs>
    __device__ void fold_ahead(Index next, Index stride, const Inputs&... inputs) {
        Point at = point;
        loop.spaces[FOLDED].locate(next, at.along[FOLDED]);
        const int count = loop.packed.items_at(at);
        [&](const auto... packs) {
            if constexpr (N > 1)
                if (next + stride < loop.spaces[FOLDED].size) fold_ahead<N - 1>(next + stride, stride, inputs...);
            fold_packs(count, packs...);
        }(inputs.template load<PACK>(at, 0, count)...);
    }

    template <class... Inputs>
    __device__ void fold_inputs(const Inputs&... inputs) {
        const Index stride = gridDim.y * lanes;
#pragma unroll 1
        for (Index next = blockIdx.y * lanes + lane; next < loop.spaces[FOLDED].size; next += AHEAD * stride)
            fold_ahead<AHEAD>(next, stride, inputs...);
        if (loop.width == 1) for_items<PACK>(PACK, [&](int item) { if (item) fold(0, values[item]); });
    }

    __device__ Value* part(Value* partials, Index split) const {
        return partials + (split * loop.spaces[KEPT].size + number) * loop.width;
    }

    __device__ void fold_partials(Value* partials) {
        if (loop.width == 1) {  // on its own, so that the loads overlap
            for (Index split = lane; split < loop.parts; split += lanes) fold(0, *part(partials, split));
        } else {
            for (Index split = lane; split < loop.parts; split += lanes)
                for_items<PACK>(PACK, [&](int item) { fold(item, part(partials, split)[item]); });
        }
    }

    // Every thread of the block must call this. Lane 0 gets the result.
    __device__ void fold_lanes() {
        __shared__ __align__(16) char room[BLOCK * sizeof(Value)];  // a Value may have a constructor
        Value* const mine = reinterpret_cast<Value*>(room) + threadIdx.y * blockDim.x + threadIdx.x;
        const int apart = loop.x_is_folded ? 1 : blockDim.x;
        for_items<PACK>(loop.width, [&](int item) {
#pragma unroll 1
            for (int half = lanes / 2; half > 0; half /= 2) {
                if (half <= lane && lane < 2 * half) *mine = values[item];
                __syncthreads();
                if (lane < half) fold(item, mine[half * apart]);
            }
            __syncthreads();  // the next item takes the same room
        });
    }

    // Returns how many outputs this thread has to write.
    template <class... Inputs>
    __device__ int run(Value* partials, const Inputs&... inputs) {
        const bool has_outputs = number < loop.spaces[KEPT].size;
        for_items<PACK>(PACK, [&](int item) { values[item] = code._identity(); });
        loop.spaces[KEPT].locate(number, point.along[KEPT]);
        if (has_outputs) loop.parts ? fold_partials(partials) : fold_inputs(inputs...);
        if (lanes > 1) fold_lanes();
        if (!has_outputs || lane > 0) return 0;
        if (gridDim.y == 1) return loop.width == 1 ? 1 : loop.packed.items_at(point);
        for_items<PACK>(loop.width, [&](int item) { part(partials, blockIdx.y)[item] = values[item]; });
        return 0;
    }

    template <class... Outputs>
    __device__ void write(int count, const Outputs&... outputs) {
        for_items<PACK>(count, [&](int item) { code._post_map(values[item], outputs(point, item)...); });
    }
};

}  // namespace _toolbox
