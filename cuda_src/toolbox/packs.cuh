// How a thread finds its pack of elements in each array. hessianfree/gpu/toolbox/loops.py chooses
// the numbers, so that this code serves every shape and all strides.
//
// Expects Index, RANK (the axes of a space), SPACES and PACK (the items that a thread takes at once).
#pragma once

namespace _toolbox {

constexpr int BLOCK = 256;

// Divides by multiplying, where that fits (Granlund and Montgomery 1994).
struct Divisor {
    Index extent, multiplier, shift;

    __device__ Index into(Index n) const {
        if (sizeof(Index) == 8) return n / extent;
        const unsigned high = 1ull * unsigned(n) * unsigned(multiplier) >> 32;
        return (high + unsigned(n)) >> shift;
    }
};

// A pack's coordinates. A reduction has two spaces: the axes that it keeps, and those that it folds.
struct Point {
    Index along[SPACES][RANK];
};

// Numbers the packs. Its first axis varies fastest.
struct Space {
    Index size;
    Divisor axes[RANK - 1];

    __device__ void locate(Index number, Index (&along)[RANK]) const {
#pragma unroll
        for (int axis = 0; axis < RANK - 1; ++axis) {
            const Index rest = axes[axis].into(number);
            along[axis] = number - rest * axes[axis].extent;
            number = rest;
        }
        along[RANK - 1] = number;
    }
};

// Anything that changes evenly from pack to pack, and by `step` from item to item.
struct Walk {
    Index step, strides[SPACES][RANK];

    __device__ Index at(const Point& point, int item = 0) const {
        Index sum = 0;
#pragma unroll
        for (int space = 0; space < SPACES; ++space)
#pragma unroll
            for (int axis = 0; axis < RANK; ++axis) sum += point.along[space][axis] * strides[space][axis];
        return sum + item * step;
    }
};

// The axis that packs lie along. Near its end they are short, or empty.
struct PackedAxis {
    Index length;
    Walk position;

    __device__ int items_at(const Point& point) const {
        const Index remaining = length - position.at(point);
        if (remaining > (PACK - 1) * position.step) return PACK;
        return remaining > 0 ? (remaining - 1) / position.step + 1 : 0;
    }
};

// Calls body(0) to body(count - 1), unrolled so that the items stay in registers.
template <int N, class Body>
__device__ void for_items(int count, Body body) {
    if constexpr (N <= 2) {  // in spite of the pragma, nvcc may leave so short a loop as a jump table
        if (count > 0) body(0);
        if constexpr (N == 2)
            if (count > 1) body(1);
    } else {
#pragma unroll
        for (int item = 0; item != N; ++item)
            if (item < count) body(item);
    }
}

// What one instruction moves. Left to itself, nvcc would move narrow items a few at a time.
template <int BYTES>
struct alignas(BYTES) Words {
    unsigned words[BYTES / 4];
};
template <>
struct alignas(2) Words<2> {
    unsigned short word;
};
template <>
struct Words<1> {
    unsigned char word;
};

// Items in registers.
template <class T, int N>
struct Pack {
    using Bits = Words<N * sizeof(T)>;
    Bits bits;

    __device__ T operator[](int item) const {
        T items[N];
        memcpy(items, &bits, sizeof bits);
        return items[item];
    }
};

template <class T>
struct Input {
    T* data;
    Walk walk;

    template <int N>
    __device__ bool moves_at_once(const T* address) const {
        return N > 1 && walk.step == 1 && size_t(address) % (N * sizeof(T)) == 0;
    }

    template <int N>
    __device__ Pack<T, N> load(const Point& point, int first = 0, int count = N) const {
        using Bits = typename Pack<T, N>::Bits;
        const T* address = data + walk.at(point, first);
        if (count == N && moves_at_once<N>(address)) return {*reinterpret_cast<const Bits*>(address)};
        T items[N] = {};
        for_items<N>(count, [&](int item) { items[item] = address[item * walk.step]; });
        Pack<T, N> pack;
        memcpy(&pack.bits, items, sizeof items);
        return pack;
    }

    template <int N>
    __device__ void store(const Point&, int, const Pack<T, N>&) const {}
};

// Items that may be assigned to.
template <class T, int N>
struct Draft {
    T items[N];

    __device__ T& operator[](int item) { return items[item]; }
};

// It is loaded too, for code such as `z += x`. The compiler drops that if nothing reads the values.
template <class T>
struct Output {
    Input<T> array;

    __device__ T& operator()(const Point& point, int item) const { return array.data[array.walk.at(point, item)]; }

    template <int N>
    __device__ Draft<T, N> load(const Point& point, int first) const {
        const auto pack = array.template load<N>(point, first);
        Draft<T, N> draft;
        memcpy(draft.items, &pack.bits, sizeof pack.bits);
        return draft;
    }

    template <int N>
    __device__ void store(const Point& point, int first, const Draft<T, N>& draft) const {
        T* address = &(*this)(point, first);
        if (array.template moves_at_once<N>(address)) {
            typename Pack<T, N>::Bits bits;
            memcpy(&bits, draft.items, sizeof bits);
            *reinterpret_cast<decltype(bits)*>(address) = bits;
        } else {
            for_items<N>(N, [&](int item) { address[item * array.walk.step] = draft.items[item]; });
        }
    }
};

}  // namespace _toolbox
