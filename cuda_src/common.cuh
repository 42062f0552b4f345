// What every kernel file starts from: the element types, matrix views and the loop over them.
//
// The files are compiled once per pair of types. REAL is the net's floating-point type. SIGNAL is
// the type in which tangents and cotangents are stored: REAL, or Bfloat16 beside float.
#pragma once

// Python reads each kernel's parameter list from this text and passes arguments by name. A
// parameter is a View, an Index, a double, or an enumeration based on Index.
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK)
// For three blocks on a multiprocessor. Left to itself, the compiler saves registers by putting off
// reads until they are needed.
#define ROOMY_KERNEL extern "C" __global__ void __launch_bounds__(BLOCK, sizeof(REAL) == 4 ? 3 : 1)

using Index = long long;

constexpr int BLOCK = 256;  // threads per block, in every launch
constexpr int WARP = 32;
constexpr int PACK = 4;  // neighbouring columns that a thread moves with one instruction

// A kernel whose first statement this is gets launched while the one before it still runs, and waits
// here until that has ended. It then lets the next one be launched. That pays for short kernels.
inline __device__ void follow_earlier_work() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Our own, because it needs no header and works on cards without bfloat16 arithmetic.
struct Bfloat16 {
    unsigned short bits;

    Bfloat16() = default;
    __device__ Bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        unsigned pair;  // the instruction for two is faster than that for one
        asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
        bits = pair;
#else
        const unsigned word = __float_as_uint(value);
        const unsigned nearest_even = word + 0x7fff + (word >> 16 & 1);
        bits = value != value ? 0x7fff : nearest_even >> 16;
#endif
    }
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

using Real = REAL;
using Signal = SIGNAL;

// A matrix by rows, which are `stride` elements apart. A vector has one row.
template <class T>
struct View {
    T* data;  // null for an optional argument that was not given
    Index rows, cols, stride;

    __device__ T& operator()(Index row, Index col) const { return data[row * stride + col]; }
    __device__ T& operator[](Index col) const { return data[col]; }
};

template <class T>
struct alignas(PACK * sizeof(T) < 16 ? PACK * sizeof(T) : 16) Pack {
    T items[PACK];

    __device__ Real operator[](int i) const { return Real(items[i]); }
};

template <class T>
__device__ bool holds_pack(const T* address, Index remaining) {
    return remaining >= PACK && reinterpret_cast<size_t>(address) % alignof(Pack<T>) == 0;
}

// The pack that starts at (row, col), with zeros beyond the last column.
template <class T>
__device__ Pack<T> load(View<const T> view, Index row, Index col) {
    const T* address = &view(row, col);
    if (holds_pack(address, view.cols - col)) return *reinterpret_cast<const Pack<T>*>(address);
    Pack<T> pack = {};
#pragma unroll
    for (int i = 0; i < PACK; ++i)
        if (col + i < view.cols) pack.items[i] = address[i];
    return pack;
}

template <class T>
__device__ Pack<T> load(View<T> view, Index row, Index col) {
    return load(View<const T>{view.data, view.rows, view.cols, view.stride}, row, col);
}

// Writes value(0), value(1), ... from (row, col) on, up to the last column.
template <class T, class Value>
__device__ void store(View<T> view, Index row, Index col, Value value) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < PACK; ++i) pack.items[i] = T(Real(value(i)));
    T* address = &view(row, col);
    if (holds_pack(address, view.cols - col)) {
        *reinterpret_cast<Pack<T>*>(address) = pack;
        return;
    }
#pragma unroll
    for (int i = 0; i < PACK; ++i)
        if (col + i < view.cols) address[i] = pack.items[i];
}

// Calls body(row) for this thread's rows. The y axis of the grid strides over the rows.
template <class Body>
__device__ void for_each_row(Index rows, Body body) {
    const Index step = Index(gridDim.y) * blockDim.y;
    for (Index row = Index(blockIdx.y) * blockDim.y + threadIdx.y; row < rows; row += step) body(row);
}

// Calls body(row, col) for this thread's packs of a matrix, whatever the size of the grid.
template <class T, class Body>
__device__ void for_each_pack(View<T> view, Body body) {
    const Index first = PACK * (Index(blockIdx.x) * blockDim.x + threadIdx.x);
    const Index step = PACK * Index(gridDim.x) * blockDim.x;
    for_each_row(view.rows, [&](Index row) {
        for (Index col = first; col < view.cols; col += step) body(row, col);
    });
}

inline __device__ Real logistic(Real x) { return 1 / (1 + exp(-x)); }

inline __device__ Real softplus(Real x) { return (x < 0 ? 0 : x) + log1p(exp(-fabs(x))); }
