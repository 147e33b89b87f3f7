// Maps in 8 bits. A byte is one of 256 levels, and stands for (byte - zero) * step. A chunk of such a map is 8 bytes.
#pragma once
#include "primitives/chunk.cuh"

// Adding it to a small number leaves the nearest integer in the low bits, faster than a conversion would.
HOST_VISIBLE constexpr float ROUNDER = 12582912.0f;

__device__ __forceinline__ uint2 load_bytes(const half* map, int index) {
    const uint2* source = reinterpret_cast<const uint2*>(reinterpret_cast<const uint8_t*>(map) + index);
    // As in `load_bits`.
    return HAS_WARPGROUP_MMA ? *source : __ldg(source);
}

__device__ __forceinline__ void store_bytes(half* map, int index, uint2 bytes) {
    *reinterpret_cast<uint2*>(reinterpret_cast<uint8_t*>(map) + index) = bytes;
}

// How a map is stored: in these levels, or in fp16 if `is_rounded` is 0.
HOST_VISIBLE struct Levels {
    float step, inverse, zero;
    int is_rounded;

    // What lies beyond the levels takes the last one. ReLU is only a higher first level.
    __device__ __forceinline__ uint2 round(const Chunk& x, bool rectifies = false) const {
        const float origin = ROUNDER + zero, lowest = rectifies ? origin : ROUNDER;
        uint32_t bits[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i)
            bits[i] = __float_as_uint(fminf(fmaxf(fmaf(x[i], inverse, origin), lowest), ROUNDER + 255));
        const auto low_bytes = [&](int i) {
            return __byte_perm(__byte_perm(bits[i], bits[i + 1], 0x40), __byte_perm(bits[i + 2], bits[i + 3], 0x40),
                               0x5410);
        };
        return make_uint2(low_bytes(0), low_bytes(4));
    }

    // sum + the values that `bytes` stand for.
    __device__ __forceinline__ Chunk add(uint2 bytes, Chunk sum) const {
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            const uint32_t level = __byte_perm(i < 4 ? bytes.x : bytes.y, __float_as_uint(ROUNDER), 0x7650 + i % 4);
            sum[i] = fmaf(__uint_as_float(level) - (ROUNDER + zero), step, sum[i]);
        }
        return sum;
    }

    __device__ __forceinline__ void store(half* map, int index, const Chunk& x) const {
        is_rounded ? store_bytes(map, index, round(x)) : store_chunk(map + index, x);
    }

    __device__ __forceinline__ void store(half* map, int index, uint4 halves) const {
        is_rounded ? store_bytes(map, index, round(widen(halves))) : store_bits(map + index, halves);
    }
};
