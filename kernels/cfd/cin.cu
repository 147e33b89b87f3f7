// A CFD module's only write. T is recomputed from CSBN's coefficients, and output = CIN(T) + bypass * T.
//
// Spatial masks break that folding, so they use `normalise`: one norm by itself, plus an optional residual.
#include "cfd/norm.cuh"
#include "primitives/levels.cuh"
#include "primitives/reduce.cuh"

HOST_VISIBLE struct CinArgs {
    const half* input;
    const float* moments;
    const float* split;
    const half* residual;
    half* output;
    Levels levels;
    int pixels, channels;
};

// Stores transform(x, index) for this block's share (blockIdx.z) of the slice's pixels.
template <class Transform>
__device__ __forceinline__ void rewrite_slice(const CinArgs& args, const Transform& transform) {
    const int step = slice::pixel_step();
#pragma unroll 2
    for (int pixel = blockIdx.z * step + slice::first_pixel(); pixel < args.pixels; pixel += gridDim.z * step) {
        const int index = (blockIdx.y * args.pixels + pixel) * args.channels + slice::chunk_channel();
        args.levels.store(args.output, index, transform(load_chunk(args.input + index), index));
    }
}

extern "C" __global__ void cin(CinArgs args) {
    ptx::await_inputs();
    if (slice::chunk_channel() >= args.channels) return;
    const CfdChunk cfd(args.moments, args.split, blockIdx.y, slice::chunk_channel(), args.channels);
    rewrite_slice(args, [&](const Chunk& x, int) { return cfd(x); });
}

extern "C" __global__ void normalise(CinArgs args) {
    ptx::await_inputs();
    if (slice::chunk_channel() >= args.channels) return;
    const float* column = args.moments + blockIdx.y * MOMENT_ROWS * args.channels + slice::chunk_channel();
    const GatedAffineChunk norm(column, args.channels);
    rewrite_slice(args, [&](const Chunk& x, int index) {
        Chunk t = norm(x);
        if (!args.residual) return t;
        const Chunk residual = load_chunk(args.residual + index);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) t[i] += residual[i];
        return t;
    });
}
