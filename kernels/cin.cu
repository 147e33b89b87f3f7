// A CFD module's only write. T is recomputed from CSBN's coefficients, and output = CIN(T) + bypass * T.
//
// Spatial masks break that folding, so they use `normalise`: one norm by itself, plus an optional residual.
#include "norm.cuh"
#include "reduce.cuh"

struct CinArgs {
    const half* input;
    const float* moments;
    const float* split;
    const half* residual;
    half* output;
    int pixels, channels;
};

// Stores finish(T, index) for this block's share (blockIdx.z) of the slice's pixels.
template <class Finish>
__device__ __forceinline__ void rewrite_slice(const CinArgs& args, const Finish& finish) {
    const int channel = slice::chunk_channel(), step = slice::pixel_step();
    const GatedAffineChunk first_norm(args.moments + blockIdx.y * MOMENT_ROWS * args.channels + channel, args.channels);
#pragma unroll 2
    for (int pixel = blockIdx.z * step + slice::first_pixel(); pixel < args.pixels; pixel += gridDim.z * step) {
        const int index = (blockIdx.y * args.pixels + pixel) * args.channels + channel;
        store_chunk(args.output + index, finish(first_norm(load_chunk(args.input + index)), index));
    }
}

extern "C" __global__ void cin(CinArgs args) {
    if (slice::chunk_channel() >= args.channels) return;
    const float* column = args.split + blockIdx.y * SPLIT_ROWS * args.channels + slice::chunk_channel();
    const GatedAffineChunk second_norm(column, args.channels);
    const Chunk bypass = load_chunk(column + BYPASS * args.channels);
    rewrite_slice(args, [&](const Chunk& t, int) {
        Chunk z = second_norm(t);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) z[i] = fmaf(bypass[i], t[i], z[i]);
        return z;
    });
}

extern "C" __global__ void normalise(CinArgs args) {
    if (slice::chunk_channel() >= args.channels) return;
    rewrite_slice(args, [&](Chunk t, int index) {
        if (!args.residual) return t;
        const Chunk residual = load_chunk(args.residual + index);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) t[i] += residual[i];
        return t;
    });
}
