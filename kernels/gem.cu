// GeM pooling of a slice: (mean of max(x, 1e-6)^p)^(1/p), in fp32 because cubes overflow fp16 above 40.
//
// `cin_gem` pools a CFD module's output as it computes it, so that map is never written.
#include "norm.cuh"
#include "reduce.cuh"

constexpr float GEM_FLOOR = 1e-6f;

struct GemArgs {
    const half* input;
    const float* moments;
    const float* split;
    float* output;
    int pixels, channels;
    float exponent, root;
};

template <class Transform>
__device__ __forceinline__ Chunk sum_powers(const GemArgs& args, const Transform& transform) {
    const half* column = args.input + blockIdx.y * args.pixels * args.channels + slice::chunk_channel();
    Chunk sum = {};
#pragma unroll 2
    for (int pixel = slice::first_pixel(); pixel < args.pixels; pixel += slice::pixel_step()) {
        const Chunk x = transform(load_chunk(column + pixel * args.channels));
        // 0 * x is NaN for an overflow of either sign, which the floor would hide.
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) sum[i] += fmaf(0.0f, x[i], __powf(fmaxf(x[i], GEM_FLOOR), args.exponent));
    }
    return sum;
}

__device__ __forceinline__ void store_root(const GemArgs& args, const Chunk& sum) {
    __shared__ slice::Partials partials;
    const float mean = slice::sum(sum, partials) / args.pixels;
    if (slice::owns_channel(args.channels))
        args.output[blockIdx.y * args.channels + slice::own_channel()] = exp2f(log2f(mean) * args.root);
}

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS) gem(GemArgs args) {
    Chunk sum = {};
    if (slice::chunk_channel() < args.channels) sum = sum_powers(args, [](const Chunk& x) { return x; });
    store_root(args, sum);
}

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS, 1) cin_gem(GemArgs args) {
    Chunk sum = {};
    if (slice::chunk_channel() < args.channels)
        sum = sum_powers(args, CfdChunk(args.moments, args.split, blockIdx.y, slice::chunk_channel(), args.channels));
    store_root(args, sum);
}
