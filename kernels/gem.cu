// GeM pooling of a slice: (mean of max(x, 1e-6)^p)^(1/p), in fp32 because cubes overflow fp16 above 40.
#include "reduce.cuh"

constexpr float GEM_FLOOR = 1e-6f;

struct GemArgs {
    const half* input;
    float* output;
    int pixels, channels;
    float exponent, root;
};

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS) gem(GemArgs args) {
    __shared__ slice::Partials partials;
    Chunk sum = {};
    if (slice::chunk_channel() < args.channels) {
        const half* column = args.input + blockIdx.y * args.pixels * args.channels + slice::chunk_channel();
#pragma unroll 4
        for (int pixel = slice::first_pixel(); pixel < args.pixels; pixel += slice::pixel_step()) {
            const Chunk x = load_chunk(column + pixel * args.channels);
            // 0 * x is NaN for an overflow of either sign, which the floor would hide.
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum[i] += fmaf(0.0f, x[i], __powf(fmaxf(x[i], GEM_FLOOR), args.exponent));
        }
    }
    const float mean = slice::sum(sum, partials) / args.pixels;
    if (slice::owns_channel(args.channels))
        args.output[blockIdx.y * args.channels + slice::own_channel()] = exp2f(log2f(mean) * args.root);
}
