// Layer norm in fp32, a warp for each token. The variance is taken about the mean, so an outlier costs no precision.
#include "primitives/levels.cuh"
#include "primitives/reduce.cuh"

HOST_VISIBLE struct LayerNormArgs {
    const half* input;
    const float* weight;
    const float* bias;
    half* output;
    Levels levels;
    int rows, channels;
    double epsilon;
};

// Chunks that a thread keeps in registers, which is a whole token of up to 1,024 channels. The rest are read again.
constexpr int LAYER_NORM_HELD = 4;

extern "C" __global__ void layer_norm(LayerNormArgs args) {
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, first = threadIdx.x % WARP * CHUNK;
    const half* token = args.input + row * args.channels;
    if (blockIdx.x == 0) prefetch(args.weight, args.channels), prefetch(args.bias, args.channels);
    ptx::await_inputs();
    if (row >= args.rows) return;

    Chunk held[LAYER_NORM_HELD];
    const auto channel = [&](int i) { return first + i * WARP * CHUNK; };
#pragma unroll
    for (int i = 0; i < LAYER_NORM_HELD; ++i)
        held[i] = widen(channel(i) < args.channels ? load_bits(token + channel(i)) : uint4{});
    const auto for_each_chunk = [&](auto use) {
#pragma unroll
        for (int i = 0; i < LAYER_NORM_HELD; ++i)
            if (channel(i) < args.channels) use(held[i], channel(i));
#pragma unroll 1
        for (int i = LAYER_NORM_HELD; channel(i) < args.channels; ++i) use(load_chunk(token + channel(i)), channel(i));
    };
    const auto mean_of = [&](auto term) {
        float sum = 0.0f;
        for_each_chunk([&](const Chunk& x, int) {
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum += term(x[i]);
        });
        return warp_sum(sum) / args.channels;
    };
    const float mean = mean_of([](float x) { return x; });
    const float scale = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + float(args.epsilon));

    for_each_chunk([&](Chunk x, int c) {
        const Chunk weight = load_constant(args.weight + c), bias = load_constant(args.bias + c);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) x[i] = fmaf((x[i] - mean) * scale, weight[i], bias[i]);
        args.levels.store(args.output, row * args.channels + c, x);
    });
}
