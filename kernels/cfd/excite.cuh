// Squeeze and excitation of one image's channel means, by a whole block.
#pragma once
#include "primitives/activation.cuh"
#include "primitives/reduce.cuh"

// Both matrices are [hidden][channels].
HOST_VISIBLE struct Excitation {
    const half* squeeze;
    const float* squeeze_bias;
    const half* expand;
    const float* expand_bias;
    Curve activation;
    int hidden, is_hard;

    // Matrices that are cut into slices of channels are stored one slice after another.
    __device__ __forceinline__ Excitation slice_from(int channel) const {
        Excitation slice = *this;
        slice.squeeze += channel * hidden, slice.expand += channel * hidden, slice.expand_bias += channel;
        return slice;
    }

    __device__ __forceinline__ void prefetch(int channels) const {
        ::prefetch(squeeze, hidden * channels), ::prefetch(squeeze_bias, hidden);
        ::prefetch(expand, hidden * channels), ::prefetch(expand_bias, channels);
    }
};

// A warp takes four units at a time, which share their loads of the values. The bias and the activation are left.
__device__ __forceinline__ void squeeze(const Excitation& se, const float* values, float* squeezed, int channels) {
    constexpr int UNITS = 4;
    const int lane = threadIdx.x % WARP, units = se.hidden;
    for (int first = threadIdx.x / WARP * UNITS; first < units; first += blockDim.x / WARP * UNITS) {
        float sums[UNITS] = {};
#pragma unroll 4
        for (int channel = 4 * lane; channel < channels; channel += 4 * WARP) {
            const float4 x = *reinterpret_cast<const float4*>(values + channel);
#pragma unroll
            for (int i = 0; i < UNITS; ++i) {
                const uint2 bits =
                    __ldg(reinterpret_cast<const uint2*>(se.squeeze + min(first + i, units - 1) * channels + channel));
                const float2 low = widen_pair(bits.x), high = widen_pair(bits.y);
                sums[i] = fmaf(high.y, x.w, fmaf(high.x, x.z, fmaf(low.y, x.y, fmaf(low.x, x.x, sums[i]))));
            }
        }
#pragma unroll
        for (int i = 0; i < UNITS; ++i) {
            const float sum = warp_sum(sums[i]);
            if (lane == i && first + i < units) squeezed[first + i] = sum;
        }
    }
}

// Adds up what each slice squeezed. With one slice, that may be in `hidden` itself.
__device__ __forceinline__ void finish_squeeze(const Excitation& se, const float* squeezed, int slices, float* hidden) {
    const int units = se.hidden;
    for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
        float sum = se.squeeze_bias[unit];
        for (int slice = 0; slice < slices; ++slice) sum += squeezed[slice * units + unit];
        hidden[unit] = se.activation(sum, unit);
    }
}

// A warp takes 64 channels. Four neighbouring lanes share the units for one chunk, and end with two channels each.
__device__ __forceinline__ void expand(const Excitation& se, const float* hidden, float* values, int channels) {
    const int lane = threadIdx.x % WARP, quarter = lane % 4;
    for (int first = threadIdx.x / WARP * 2 * WARP; first < channels; first += 2 * blockDim.x) {
        const int channel = first + 2 * lane, chunk = min(first + lane / 4 * CHUNK, channels - CHUNK);
        Chunk sums = {};
#pragma unroll 8
        for (int unit = quarter; unit < se.hidden; unit += 4) {
            const Chunk weights = load_chunk(se.expand + unit * channels + chunk);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sums[i] = fmaf(weights[i], hidden[unit], sums[i]);
        }
#pragma unroll
        for (int kept = 4; kept >= 2; kept /= 2) {
            const bool keeps_upper = quarter & kept / 2;
#pragma unroll
            for (int i = 0; i < kept; ++i) {
                const float given = keeps_upper ? sums[i] : sums[kept + i],
                            own = keeps_upper ? sums[kept + i] : sums[i];
                sums[i] = own + __shfl_xor_sync(ALL_LANES, given, kept / 2);
            }
        }
        const float2 bias = *reinterpret_cast<const float2*>(se.expand_bias + chunk + 2 * quarter);
        const auto open = [&](float x) { return se.is_hard ? hard_sigmoid(x) : sigmoid(x); };
        if (channel < channels)
            *reinterpret_cast<float2*>(values + channel) = make_float2(open(sums[0] + bias.x), open(sums[1] + bias.y));
    }
}

// values = sigmoid(expand(activation(squeeze(values)))), in shared memory.
__device__ __forceinline__ void excite(const Excitation& se, float* values, float* hidden, int channels) {
    __syncthreads();
    squeeze(se, values, hidden, channels);
    __syncthreads();
    finish_squeeze(se, hidden, 1, hidden);
    __syncthreads();
    expand(se, hidden, values, channels);
    __syncthreads();
}
