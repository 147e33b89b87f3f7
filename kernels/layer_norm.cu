// Layer norm in fp32, a warp for each token. The variance is taken about the mean, so an outlier costs no precision.
#include "reduce.cuh"

struct LayerNormArgs {
    const half* input;
    const float* weight;
    const float* bias;
    half* output;
    int rows, channels;
    double epsilon;
};

extern "C" __global__ void layer_norm(LayerNormArgs args) {
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, first = threadIdx.x % WARP * CHUNK;
    if (row >= args.rows) return;
    const half* token = args.input + row * args.channels;
    // The row stays in L1 between the passes.
    const auto mean_of = [&](auto term) {
        float sum = 0.0f;
        for (int c = first; c < args.channels; c += WARP * CHUNK) {
            const Chunk x = load_chunk(token + c);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum += term(x[i]);
        }
        return warp_sum(sum) / args.channels;
    };
    const float mean = mean_of([](float x) { return x; });
    const float scale = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + float(args.epsilon));

    for (int c = first; c < args.channels; c += WARP * CHUNK) {
        const Chunk weight = load_chunk(args.weight + c), bias = load_chunk(args.bias + c);
        Chunk x = load_chunk(token + c);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) x[i] = fmaf((x[i] - mean) * scale, weight[i], bias[i]);
        store_chunk(args.output + row * args.channels + c, x);
    }
}
