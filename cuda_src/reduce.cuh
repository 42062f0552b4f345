// Sums over a warp, a block and a grid. They use no atomics, so every run adds in the same order.
#pragma once
#include "common.cuh"

inline __device__ int thread_rank() { return threadIdx.y * blockDim.x + threadIdx.x; }

// Every thread of the warp must call this, and every one gets the result.
template <class T>
__device__ T warp_sum(T value) {
    for (int mask = WARP / 2; mask > 0; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
    return value;
}

// Every thread of the block must call this, and every one gets the result.
inline __device__ double block_sum(double value) {
    __shared__ double of_warp[BLOCK / WARP];
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading
    if (thread_rank() % WARP == 0) of_warp[thread_rank() / WARP] = value;
    __syncthreads();
    double total = 0;
    for (int warp = 0; warp < BLOCK / WARP; ++warp) total += of_warp[warp];
    return total;
}

// A sum over the grid takes two launches: the first leaves one partial sum per block...
inline __device__ void write_partial(double value, View<double> partials) {
    const double total = block_sum(value);
    if (thread_rank() == 0) partials[blockIdx.y * gridDim.x + blockIdx.x] = total;
}

// ...and any block of a later one can add them up.
inline __device__ double sum_of(View<const double> partials) {
    constexpr int IN_FLIGHT = 5;  // reads, which cover a grid that fills an H100
    double value = 0;
    for (int first = thread_rank(); first < partials.cols; first += IN_FLIGHT * BLOCK) {
        double found[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) found[k] = first + k * BLOCK < partials.cols ? partials[first + k * BLOCK] : 0;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) value += found[k];
    }
    return block_sum(value);
}
