// Feature maps are NHWC fp16 and move in chunks: eight neighbouring channels, 16 bytes, worked on in fp32.
#pragma once
#include <cuda_fp16.h>

#include "primitives/ptx.cuh"

HOST_VISIBLE constexpr int CHUNK = 8;
HOST_VISIBLE constexpr int WARP = 32;
constexpr float LOG2_E = 1.44269504f;

struct Chunk {
    float lanes[CHUNK];

    __device__ __forceinline__ float& operator[](int i) { return lanes[i]; }
    __device__ __forceinline__ float operator[](int i) const { return lanes[i]; }
};

__device__ __forceinline__ float2 widen_pair(uint32_t bits) { return __half22float2(reinterpret_cast<half2&>(bits)); }

__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
    half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
}

__device__ __forceinline__ uint4 load_bits(const half* source) {
#if HAS_WARPGROUP_MMA
    // A map is not constant while kernels overlap, and a read-only load could move above `await_inputs`.
    return *reinterpret_cast<const uint4*>(source);
#else
    return __ldg(reinterpret_cast<const uint4*>(source));
#endif
}

__device__ __forceinline__ Chunk widen(uint4 bits) {
    const float2 a = widen_pair(bits.x), b = widen_pair(bits.y), c = widen_pair(bits.z), d = widen_pair(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ __forceinline__ Chunk load_chunk(const half* source) { return widen(load_bits(source)); }

__device__ __forceinline__ Chunk load_chunk(const float* source) {
    const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// For weights, which no kernel writes, so the compiler may move the load.
__device__ __forceinline__ Chunk load_constant(const float* source) {
    const float4 low = __ldg(reinterpret_cast<const float4*>(source)),
                 high = __ldg(reinterpret_cast<const float4*>(source) + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// The block fetches weights into L2 ahead of their use.
template <class T>
__device__ __forceinline__ void prefetch(const T* values, int count) {
    constexpr int STEP = 64 / sizeof(T);
    for (int i = threadIdx.x * STEP; i < count; i += blockDim.x * STEP) ptx::prefetch_to_l2(values + i);
}

__device__ __forceinline__ uint4 narrow(const Chunk& x) {
    return make_uint4(narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3]), narrow_pair(x[4], x[5]),
                      narrow_pair(x[6], x[7]));
}

__device__ __forceinline__ void store_bits(half* target, uint4 bits) { *reinterpret_cast<uint4*>(target) = bits; }

__device__ __forceinline__ void store_chunk(half* target, const Chunk& x) { store_bits(target, narrow(x)); }

__device__ __forceinline__ void store_chunk(float* target, const Chunk& x) {
    reinterpret_cast<float4*>(target)[0] = make_float4(x[0], x[1], x[2], x[3]);
    reinterpret_cast<float4*>(target)[1] = make_float4(x[4], x[5], x[6], x[7]);
}

// Unlike fmaxf this keeps a NaN in `x`, so an overflow reaches the embedding and is reported.
__device__ __forceinline__ float at_least(float x, float floor) { return x < floor ? floor : x; }

__device__ __forceinline__ float floor_of(bool is_rectified) { return is_rectified ? 0.0f : -INFINITY; }

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1.0f + ptx::exp2(-LOG2_E * x)); }

__device__ __forceinline__ uint32_t larger_pair(uint32_t a, uint32_t b) {
    half2 larger = __hmax2_nan(reinterpret_cast<half2&>(a), reinterpret_cast<half2&>(b));
    return reinterpret_cast<uint32_t&>(larger);
}

// Keeps a NaN too.
__device__ __forceinline__ uint4 larger(uint4 a, uint4 b) {
    return make_uint4(larger_pair(a.x, b.x), larger_pair(a.y, b.y), larger_pair(a.z, b.z), larger_pair(a.w, b.w));
}

__device__ __forceinline__ uint4 lowest_bits() {
    const uint32_t pair = narrow_pair(-INFINITY, -INFINITY);
    return make_uint4(pair, pair, pair, pair);
}
