// Instance norm and channel gates. Each measures a line, scale * x + shift, for every channel; `rescale` applies it.
#include "excite.cuh"
#include "moments.cuh"

struct StandardiseArgs {
    const half* input;
    const float *weight, *bias;
    float* lines;
    int pixels, channels;
    // The channels after these pass unchanged.
    int normalised;
    float epsilon;
};

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS, 1) standardise(StandardiseArgs args) {
    using Own = HeldSlice<slice, 8>;
    __shared__ Own::Partials partials;
    __shared__ __align__(16) float pivots[slice::CHANNELS];
    const bool is_owner = slice::owns_channel(args.channels);
    const int channel = slice::own_channel();
    float scale = 1.0f, shift = 0.0f;
    if (blockIdx.x * slice::CHANNELS < args.normalised) {
        const half* image = args.input + blockIdx.y * args.pixels * args.channels;
        const Own own(image, args.pixels, args.channels);
        if (is_owner) pivots[threadIdx.x] = __half2float(image[args.pixels / 2 * args.channels + channel]);
        __syncthreads();
        const Moments moments = own.measure(pivots, partials, [](Chunk x) { return x; });
        if (slice::owns_channel(args.normalised)) {
            scale = args.weight[channel] / sqrtf(moments.variance + args.epsilon);
            shift = args.bias[channel] - scale * moments.mean;
        }
    }
    float* column = args.lines + blockIdx.y * LINE_ROWS * args.channels + channel;
    if (is_owner) column[SCALE * args.channels] = scale, column[SHIFT * args.channels] = shift;
}

constexpr int GATE_THREADS = 512;

struct GateArgs {
    const half* input;
    float* lines;
    Excitation excitation;
    int pixels, channels;
};

// One block for each image, since every gate needs every channel's mean.
extern "C" __global__ void __launch_bounds__(GATE_THREADS, 1) gate(GateArgs args) {
    // Row 0 becomes the means, and then the gates.
    __shared__ __align__(16) float sums[GATE_THREADS * CHUNK], hidden[GATE_THREADS * CHUNK];
    const int channels = args.channels, rows = GATE_THREADS * CHUNK / channels, used = rows * channels;
    const half* image = args.input + blockIdx.x * args.pixels * channels;
    if (threadIdx.x * CHUNK < used) {
        Chunk sum = {};
#pragma unroll 8
        for (int index = threadIdx.x * CHUNK; index < args.pixels * channels; index += used) {
            const Chunk x = load_chunk(image + index);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum[i] += x[i];
        }
        store_chunk(sums + threadIdx.x * CHUNK, sum);
    }
    // Fold the upper half of the rows onto the lower, until one is left.
    for (int left = rows; left > 1; left = (left + 1) / 2) {
        __syncthreads();
        for (int i = threadIdx.x; i < left / 2 * channels; i += GATE_THREADS) sums[i] += sums[i + (left + 1) / 2 * channels];
    }
    __syncthreads();
    for (int c = threadIdx.x; c < channels; c += GATE_THREADS) sums[c] /= args.pixels;
    excite(args.excitation, sums, hidden, channels);
    float* lines = args.lines + blockIdx.x * LINE_ROWS * channels;
    for (int c = threadIdx.x; c < channels; c += GATE_THREADS) lines[SCALE * channels + c] = sums[c], lines[SHIFT * channels + c] = 0.0f;
}

struct RescaleArgs {
    const half* input;
    const float* lines;
    const half* residual;
    half* output;
    int pixels, channels;
    int64_t is_rectified;
};

// A thread takes one chunk of image blockIdx.y.
extern "C" __global__ void rescale(RescaleArgs args) {
    const int within = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, size = args.pixels * args.channels;
    if (within >= size) return;
    const int index = blockIdx.y * size + within;
    const float* column = args.lines + blockIdx.y * LINE_ROWS * args.channels + within % args.channels;
    const Chunk scale = load_chunk(column + SCALE * args.channels), shift = load_chunk(column + SHIFT * args.channels);
    const Chunk residual = args.residual ? load_chunk(args.residual + index) : Chunk{};
    const float floor = args.is_rectified ? 0.0f : -INFINITY;
    Chunk x = load_chunk(args.input + index);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) x[i] = at_least(fmaf(scale[i], x[i], shift[i]) + residual[i], floor);
    store_chunk(args.output + index, x);
}
