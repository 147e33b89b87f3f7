// The functions that end a layer.
//
// A product's epilogue is unrolled once for each kind, so the rarer activations share two formulas and differ only in
// their numbers.
#pragma once
#include "primitives/chunk.cuh"

HOST_VISIBLE enum class Activation : int { NONE, RELU, GELU, PIECEWISE, SMOOTH, COUNT };

// relu(x) less |x| times the normal tail beyond |x|. The tail's logarithm is a minimax fit, which keeps the result
// within 1e-6 in a third of erff's instructions.
__device__ __forceinline__ float gelu(float x) {
    constexpr float FIT[] = {-0.0004855554f, 0.0071792883f, -0.052093048f, -0.45966128f, -1.1509662f, -1.0000059f};
    float log_tail = FIT[0];
#pragma unroll
    for (int i = 1; i < 6; ++i) log_tail = fmaf(log_tail, fabsf(x), FIT[i]);
    return fmaf(-fabsf(x), ptx::exp2(log_tail), fmaxf(x, 0.0f));
}

HOST_VISIBLE struct Curve {
    // PIECEWISE is x, times its channel's slope if it is negative, times a ramp from 0 to 1, up to a ceiling. That
    // makes ReLU6, leaky ReLU, PReLU and hard-swish.
    const float* slopes;
    float ramp_slope, ramp_offset, ceiling;
    // SMOOTH starts from e = 2^(linear * x + cubic * x^3). ELU is alpha * (e - 1) below zero. SiLU and the approximate
    // GELUs are x / (1 + e).
    float linear, cubic, alpha;
    int is_elu;
    Activation kind;

    template <Activation Kind>
    __device__ __forceinline__ float formula(float x, float slope) const {
        if constexpr (Kind == Activation::PIECEWISE) {
            const float y = x * (x < 0.0f ? slope : 1.0f) * __saturatef(fmaf(ramp_slope, x, ramp_offset));
            return y > ceiling ? ceiling : y;
        }
        if constexpr (Kind == Activation::SMOOTH) {
            const float e = ptx::exp2(x * fmaf(cubic, x * x, linear));
            const float elu = x < 0.0f ? fmaf(alpha, e, -alpha) : x, swish = x * ptx::reciprocal(1.0f + e);
            return is_elu ? elu : swish;
        }
        return Kind == Activation::GELU ? gelu(x) : Kind == Activation::RELU ? at_least(x, 0.0f) : x;
    }

    template <Activation Kind>
    __device__ __forceinline__ Chunk at(Chunk x, int channel) const {
        const Chunk slope = Kind == Activation::PIECEWISE ? load_constant(slopes + channel) : Chunk{};
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) x[i] = formula<Kind>(x[i], slope[i]);
        return x;
    }

    template <Activation Kind>
    __device__ __forceinline__ float at(float x, int channel) const {
        return formula<Kind>(x, Kind == Activation::PIECEWISE ? slopes[channel] : 0.0f);
    }

    // For a value or a chunk, by the kind that the host chose.
    template <class Values>
    __device__ __forceinline__ Values operator()(const Values& x, int channel) const {
        static_assert(Activation::COUNT == Activation{5}, "apply the new activation here");
        if (kind == Activation::RELU) return at<Activation::RELU>(x, channel);
        if (kind == Activation::NONE) return x;
        if (kind == Activation::PIECEWISE) return at<Activation::PIECEWISE>(x, channel);
        return kind == Activation::SMOOTH ? at<Activation::SMOOTH>(x, channel) : at<Activation::GELU>(x, channel);
    }
};
