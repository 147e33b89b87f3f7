// Sums in a fixed order, with no atomics, so that the same input gives the same bits.
#pragma once
#include "primitives/chunk.cuh"

constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

// Every thread of the block gets the total.
__device__ __forceinline__ float block_sum(float x) {
    __shared__ float of_warp[WARP];
    x = warp_sum(x);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_sum(threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : 0.0f);
}

struct Plus {
    static constexpr float NOTHING = 0.0f;

    __device__ __forceinline__ float operator()(float a, float b) const { return a + b; }
};

HOST_VISIBLE constexpr int SLICE_CHANNELS = 32, SLICE_MAX_THREADS = 512;

// A block works on a slice of one image: some channels (blockIdx.x) of image blockIdx.y. Neighbouring threads share a
// pixel, so each reads whole sectors and keeps one chunk's coefficients in registers.
template <int Channels>
struct Slice {
    static constexpr int CHANNELS = Channels, THREADS_PER_PIXEL = Channels / CHUNK, MAX_THREADS = SLICE_MAX_THREADS;

    struct alignas(16) Partials {
        float of_warp[MAX_THREADS / WARP][CHANNELS];
    };

    static __device__ __forceinline__ int chunk_offset() { return threadIdx.x % THREADS_PER_PIXEL * CHUNK; }
    static __device__ __forceinline__ int chunk_channel() { return blockIdx.x * CHANNELS + chunk_offset(); }
    static __device__ __forceinline__ int first_pixel() { return threadIdx.x / THREADS_PER_PIXEL; }
    static __device__ __forceinline__ int pixel_step() { return blockDim.x / THREADS_PER_PIXEL; }

    // Per-channel work after a sum falls to the first threads, one channel each.
    static __device__ __forceinline__ int own_channel() { return blockIdx.x * CHANNELS + threadIdx.x; }
    static __device__ __forceinline__ bool owns_channel(int channels) {
        return threadIdx.x < CHANNELS && own_channel() < channels;
    }

    static __device__ __forceinline__ float sum(const Chunk& x, Partials& partials) {
        return combine<Plus>(x, partials);
    }

    // Combines each channel over the block; the total reaches the channel's owner. Holds one barrier, and `partials`
    // must not be used again before another.
    template <class Combine>
    static __device__ __forceinline__ float combine(Chunk x, Partials& partials) {
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
#pragma unroll
            for (int distance = THREADS_PER_PIXEL; distance < WARP; distance *= 2)
                x[i] = Combine{}(x[i], __shfl_xor_sync(ALL_LANES, x[i], distance));
        }
        if (threadIdx.x % WARP < THREADS_PER_PIXEL)
            store_chunk(&partials.of_warp[threadIdx.x / WARP][chunk_offset()], x);
        __syncthreads();
        float total = Combine::NOTHING;
        if (threadIdx.x < CHANNELS)
            for (int warp = 0; warp < blockDim.x / WARP; ++warp)
                total = Combine{}(total, partials.of_warp[warp][threadIdx.x]);
        return total;
    }
};

using slice = Slice<SLICE_CHANNELS>;
