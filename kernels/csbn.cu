// CSBN without its output. A block owns a slice of one image: it measures the input, folds the image's domain row into
// four coefficients a channel, and measures the T that they give. T is never written; cin.cu recomputes it.
#include "norm.cuh"
#include "reduce.cuh"

struct CsbnArgs {
    const half* input;
    const int* domain_rows;
    float* moments;
    Norm norm;
    int pixels, channels;
};

struct MomentPartials {
    slice::Partials sum, squares;
};

// The moments of transform(x), for each channel's owner. Sums are taken about a pivot near the data, because raw
// squares cancel when the mean is large.
template <class Transform>
__device__ __forceinline__ Moments measure(const CsbnArgs& args, const half* image, const float* pivots,
                                           MomentPartials& partials, const Transform& transform) {
    Chunk sum = {}, squares = {};
    if (slice::chunk_channel() < args.channels) {
        const Chunk pivot = load_chunk(pivots + slice::chunk_offset());
#pragma unroll 4
        for (int pixel = slice::first_pixel(); pixel < args.pixels; pixel += slice::pixel_step()) {
            const Chunk x = transform(load_chunk(image + pixel * args.channels + slice::chunk_channel()));
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) {
                const float deviation = x[i] - pivot[i];
                sum[i] += deviation;
                squares[i] = fmaf(deviation, deviation, squares[i]);
            }
        }
    }
    const float offset = slice::sum(sum, partials.sum) / args.pixels;
    const float spread = slice::sum(squares, partials.squares) / args.pixels;
    if (threadIdx.x >= slice::CHANNELS) return {};
    return {pivots[threadIdx.x] + offset, at_least(spread - offset * offset, 0.0f)};
}

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS) csbn(CsbnArgs args) {
    __shared__ MomentPartials partials;
    __shared__ __align__(16) float pivots[slice::CHANNELS], coefficients[COEFFICIENT_ROWS * slice::CHANNELS];
    const half* image = args.input + blockIdx.y * args.pixels * args.channels;
    const bool is_owner = slice::owns_channel(args.channels);
    const int channel = slice::own_channel();
    float* column = args.moments + blockIdx.y * MOMENT_ROWS * args.channels + channel;

    if (is_owner) pivots[threadIdx.x] = __half2float(image[args.pixels / 2 * args.channels + channel]);
    __syncthreads();
    const Moments input = measure(args, image, pivots, partials, [](Chunk x) { return x; });

    if (is_owner) {
        const GatedAffine folded = fold_norm(args.norm, args.domain_rows[blockIdx.y], channel, args.channels, input, 1.0f);
        folded.store(coefficients + threadIdx.x, slice::CHANNELS);
        folded.store(column, args.channels);
        column[INPUT_MEAN * args.channels] = input.mean;
        column[INPUT_VARIANCE * args.channels] = input.variance;
        pivots[threadIdx.x] = folded(input.mean);
    }
    __syncthreads();
    const Moments output =
        measure(args, image, pivots, partials, GatedAffineChunk(coefficients + slice::chunk_offset(), slice::CHANNELS));

    if (is_owner) {
        column[OUTPUT_MEAN * args.channels] = output.mean;
        column[OUTPUT_VARIANCE * args.channels] = output.variance;
    }
}
