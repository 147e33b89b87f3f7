// The functions that end a layer.
#pragma once
#include "primitives/chunk.cuh"

HOST_VISIBLE enum class Activation : int { NONE, RELU, GELU, RELU6, LEAKY, ELU, SWISH, HARD_SWISH, COUNT };

// From 0 at -3 to 1 at 3. A NaN gives 0.
__device__ __forceinline__ float ramp(float x) { return __saturatef(fmaf(x, 1.0f / 6, 0.5f)); }

__device__ __forceinline__ float hard_sigmoid(float x) { return fmaf(0.0f, x, ramp(x)); }

// relu(x) less |x| times the normal tail beyond |x|. The tail's logarithm is a minimax fit, which keeps the result
// within 1e-6 in a third of erff's instructions.
__device__ __forceinline__ float gelu(float x) {
    constexpr float FIT[] = {-0.0004855554f, 0.0071792883f, -0.052093048f, -0.45966128f, -1.1509662f, -1.0000059f};
    float log_tail = FIT[0];
#pragma unroll
    for (int i = 1; i < 6; ++i) log_tail = fmaf(log_tail, fabsf(x), FIT[i]);
    return fmaf(-fabsf(x), ptx::exp2(log_tail), fmaxf(x, 0.0f));
}

// An activation with its numbers. Each kind passes a NaN on.
HOST_VISIBLE struct Curve {
    // LEAKY's, for each channel.
    const float* slopes;
    // ELU's.
    float alpha;
    // SWISH is x / (1 + 2^(linear * x + cubic * x^3)), which makes SiLU and the approximate GELUs.
    float linear, cubic;
    Activation kind;

    // To one value, or to a chunk that starts at `channel`.
    template <int N>
    __device__ __forceinline__ void apply(float (&values)[N], int channel) const {
        static_assert(Activation::COUNT == Activation{8}, "apply the new activation here");
        const auto each = [&](auto formula) {
#pragma unroll
            for (int i = 0; i < N; ++i) values[i] = formula(values[i], i);
        };
        if (kind == Activation::RELU) {
            each([](float x, int) { return at_least(x, 0.0f); });
        } else if (kind == Activation::NONE) {
            return;
        } else if (kind == Activation::SWISH) {
            each([&](float x, int) { return x * ptx::reciprocal(1.0f + ptx::exp2(x * fmaf(cubic, x * x, linear))); });
        } else if (kind == Activation::RELU6) {
            each([](float x, int) { return x > 6.0f ? 6.0f : at_least(x, 0.0f); });
        } else if (kind == Activation::HARD_SWISH) {
            each([](float x, int) { return x * ramp(x); });
        } else if (kind == Activation::LEAKY) {
            const Chunk slope = N == CHUNK ? load_constant(slopes + channel) : Chunk{{slopes[channel]}};
            each([&](float x, int i) { return x < 0.0f ? slope[i] * x : x; });
        } else if (kind == Activation::ELU) {
            each([&](float x, int) { return x < 0.0f ? fmaf(alpha, ptx::exp2(LOG2_E * x), -alpha) : x; });
        } else {
            each([](float x, int) { return gelu(x); });
        }
    }

    __device__ __forceinline__ Chunk operator()(Chunk x, int channel) const { return apply(x.lanes, channel), x; }

    __device__ __forceinline__ float operator()(float x, int channel) const {
        float values[] = {x};
        return apply(values, channel), values[0];
    }
};
