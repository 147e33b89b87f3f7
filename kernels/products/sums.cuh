// How a warp's sums start, and how they leave as fp16.
//
// Every kernel starts them from the bias and the residual. Those loads then overlap the first slabs', and a layer has
// the same bits in a fused kernel as by itself.
#pragma once
#include "products/ring.cuh"

namespace gemm {

constexpr int GROUP_FRAGMENTS = CHANNEL_GROUP / 8;

// One group of channels of 16 rows: this thread's chunk of row lane / 4, and of the row 8 further down.
struct Group {
    uint4 top, bottom;
};

__device__ __forceinline__ int channel_of(int group) { return group * CHANNEL_GROUP + lane() % 4 * CHUNK; }

// This thread's two rows of a map with a row for each output pixel.
struct Rows {
    int top, count;

    __device__ __forceinline__ Group load(const half* column, int channels) const {
        ptx::keep(column);
        return {load_bits(column + min(top, count - 1) * channels),
                load_bits(column + min(top + 8, count - 1) * channels)};
    }

    __device__ __forceinline__ void store(half* column, int channels, const Group& x) const {
        if (top < count) store_bits(column + top * channels, x.top);
        if (top + 8 < count) store_bits(column + (top + 8) * channels, x.bottom);
    }

    // Those of a later set of 16.
    __device__ __forceinline__ Rows operator[](int set) const { return {top + 16 * set, count}; }
};

// A thread's sums for one group of channels, in row lane / 4 (`below` = 0) or the row 8 further down.
template <class Sum, int Fragments>
__device__ __forceinline__ Chunk chunk_of(const Sum (&sums)[Fragments][4], int group, int below) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) chunk[i] = sums[group * 4 + i / 2][below * 2 + i % 2];
    return chunk;
}

template <int Fragments>
__device__ __forceinline__ void start_group(float (&sums)[Fragments][4], int group, const Chunk& bias) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) sums[4 * group + i / 2][i % 2] = sums[4 * group + i / 2][2 + i % 2] = bias[i];
}

template <int Fragments>
__device__ __forceinline__ void start_group(float (&sums)[Fragments][4], int group, const Chunk& bias,
                                            const Group& residual) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        sums[4 * group + i / 2][i % 2] = bias[i] + widen(residual.top)[i];
        sums[4 * group + i / 2][2 + i % 2] = bias[i] + widen(residual.bottom)[i];
    }
}

template <int Fragments>
__device__ __forceinline__ void start_from_bias(float (&sums)[Fragments][4], const float* bias) {
#pragma unroll
    for (int group = 0; group < Fragments / GROUP_FRAGMENTS; ++group)
        start_group(sums, group, load_constant(bias + channel_of(group)));
}

// ReLU, as the sums are narrowed. It keeps a NaN.
__device__ __forceinline__ uint4 rectify(const Chunk& x) {
    uint32_t pairs[CHUNK / 2];
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) {
#if HAS_RECTIFYING_CONVERSION
        pairs[i] = ptx::narrow_rectified(x[2 * i], x[2 * i + 1]);
#else
        pairs[i] = narrow_pair(at_least(x[2 * i], 0.0f), at_least(x[2 * i + 1], 0.0f));
#endif
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

template <int Fragments>
__device__ __forceinline__ Group rectify_group(const float (&sums)[Fragments][4], int group) {
    return {rectify(chunk_of(sums, group, 0)), rectify(chunk_of(sums, group, 1))};
}

// To a map with as many channels as the sums have columns.
template <int Fragments>
__device__ __forceinline__ void store_rectified(const float (&sums)[Fragments][4], const Rows& rows, half* map) {
#pragma unroll
    for (int group = 0; group < Fragments / GROUP_FRAGMENTS; ++group)
        rows.store(map + channel_of(group), 8 * Fragments, rectify_group(sums, group));
}

}  // namespace gemm
