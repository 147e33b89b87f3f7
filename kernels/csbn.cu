// CSBN without its output. A block owns a slice of one image: it measures the input, folds the image's domain row into
// four coefficients a channel, and measures the T that they give. T is never written; cin.cu recomputes it.
//
// The slice stays in registers between the two measurements, so the map is read from memory once.
#include "norm.cuh"
#include "reduce.cuh"

struct CsbnArgs {
    const half* input;
    const int* domain_rows;
    float* moments;
    Norm norm;
    int pixels, channels;
};

// A thread's share of its block's slice. What does not fit `Held` chunks is read again.
template <class S, int Held>
struct HeldSlice {
    struct Partials {
        typename S::Partials sum, squares;
    };

    const CsbnArgs& args;
    const half* column;
    const int pixels;
    uint4 held[Held] = {};

    __device__ __forceinline__ HeldSlice(const CsbnArgs& args, const half* image)
        : args(args), column(image + S::chunk_channel()), pixels(S::chunk_channel() < args.channels ? args.pixels : 0) {
#pragma unroll
        for (int i = 0; i < Held; ++i)
            if (pixel(i) < pixels) held[i] = load_bits(column + pixel(i) * args.channels);
    }

    static __device__ __forceinline__ int pixel(int i) { return S::first_pixel() + i * S::pixel_step(); }

    // The moments of transform(x), for each channel's owner. Sums are taken about a pivot near the data, because raw
    // squares cancel when the mean is large.
    template <class Transform>
    __device__ __forceinline__ Moments measure(const float* pivots, Partials& partials, const Transform& transform) const {
        Chunk sum = {}, squares = {};
        const Chunk pivot = load_chunk(pivots + S::chunk_offset());
        const auto add = [&](uint4 bits) {
            const Chunk x = transform(widen(bits));
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) {
                const float deviation = x[i] - pivot[i];
                sum[i] += deviation;
                squares[i] = fmaf(deviation, deviation, squares[i]);
            }
        };
#pragma unroll
        for (int i = 0; i < Held; ++i)
            if (pixel(i) < pixels) add(held[i]);
#pragma unroll 1
        for (int i = Held; pixel(i) < pixels; ++i) add(load_bits(column + pixel(i) * args.channels));

        const float offset = S::sum(sum, partials.sum) / args.pixels;
        const float spread = S::sum(squares, partials.squares) / args.pixels;
        if (threadIdx.x >= S::CHANNELS) return {};
        return {pivots[threadIdx.x] + offset, at_least(spread - offset * offset, 0.0f)};
    }
};

template <class S, int Held>
__device__ __forceinline__ void measure_slice(const CsbnArgs& args) {
    __shared__ typename HeldSlice<S, Held>::Partials partials;
    __shared__ __align__(16) float pivots[S::CHANNELS], coefficients[COEFFICIENT_ROWS * S::CHANNELS];
    const half* image = args.input + blockIdx.y * args.pixels * args.channels;
    const bool is_owner = S::owns_channel(args.channels);
    const int channel = S::own_channel();
    float* column = args.moments + blockIdx.y * MOMENT_ROWS * args.channels + channel;
    const HeldSlice<S, Held> own(args, image);

    if (is_owner) pivots[threadIdx.x] = __half2float(image[args.pixels / 2 * args.channels + channel]);
    __syncthreads();
    const Moments input = own.measure(pivots, partials, [](Chunk x) { return x; });

    if (is_owner) {
        const GatedAffine folded = fold_norm(args.norm, args.domain_rows[blockIdx.y], channel, args.channels, input, 1.0f);
        folded.store(coefficients + threadIdx.x, S::CHANNELS);
        folded.store(column, args.channels);
        column[INPUT_MEAN * args.channels] = input.mean;
        column[INPUT_VARIANCE * args.channels] = input.variance;
        pivots[threadIdx.x] = folded(input.mean);
    }
    __syncthreads();
    const Moments output = own.measure(pivots, partials, GatedAffineChunk(coefficients + S::chunk_offset(), S::CHANNELS));

    if (is_owner) {
        column[OUTPUT_MEAN * args.channels] = output.mean;
        column[OUTPUT_VARIANCE * args.channels] = output.variance;
    }
}

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS, 1) csbn(CsbnArgs args) { measure_slice<slice, 8>(args); }

// Half the channels, so that a block holds 3,072 pixels.
extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS, 1) csbn_narrow(CsbnArgs args) {
    measure_slice<Slice<16>, 12>(args);
}
