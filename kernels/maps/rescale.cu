// Instance norm and channel gates. Each measures a line, scale * x + shift, for every channel; `rescale` applies it.
//
// Where gated streams are summed, one launch of `gate` measures them all, and one of `rescale` adds them up.
#include "cfd/excite.cuh"
#include "cfd/moments.cuh"

HOST_VISIBLE struct StandardiseArgs {
    const half* input;
    const float *weight, *bias;
    float* lines;
    int pixels, channels;
    // The channels after these pass unchanged.
    int normalised;
    float epsilon;
};

extern "C" __global__ void __launch_bounds__(slice::MAX_THREADS, 1) standardise(StandardiseArgs args) {
    ptx::await_inputs();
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

HOST_VISIBLE constexpr int ACROSS_THREADS = 1024;

// One block for each image, whose channels all share one mean and variance.
extern "C" __global__ void __launch_bounds__(ACROSS_THREADS, 1) standardise_across(StandardiseArgs args) {
    ptx::await_inputs();
    const int size = args.pixels * args.channels;
    const half* image = args.input + blockIdx.x * size;
    const auto mean_of = [&](auto term) {
        float sum = 0.0f;
#pragma unroll 4
        for (int index = threadIdx.x * CHUNK; index < size; index += ACROSS_THREADS * CHUNK) {
            const Chunk x = load_chunk(image + index);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum += term(x[i]);
        }
        return block_sum(sum) / size;
    };
    const float mean = mean_of([](float x) { return x; });
    const float deviation = sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + args.epsilon);
    float* lines = args.lines + blockIdx.x * LINE_ROWS * args.channels;
    for (int c = threadIdx.x; c < args.channels; c += ACROSS_THREADS) {
        const float scale = args.weight[c] / deviation;
        lines[SCALE * args.channels + c] = scale, lines[SHIFT * args.channels + c] = args.bias[c] - scale * mean;
    }
}

// The sigmoid of a group norm of the channels' means.
HOST_VISIBLE struct ContextGate {
    const float *weight, *bias;
    float epsilon;
    // 0 where the gate is an excitation.
    int group_channels;

    // In shared memory. A warp takes a group.
    __device__ __forceinline__ void open(float* values, int channels) const {
        const int lane = threadIdx.x % WARP, width = group_channels;
        __syncthreads();
        for (int first = threadIdx.x / WARP * width; first < channels; first += blockDim.x / WARP * width) {
            const auto mean_of = [&](auto term) {
                float sum = 0.0f;
                for (int c = first + lane; c < first + width; c += WARP) sum += term(values[c]);
                return warp_sum(sum) / width;
            };
            const float mean = mean_of([](float x) { return x; });
            const float scale = rsqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
            for (int c = first + lane; c < first + width; c += WARP)
                values[c] = sigmoid(fmaf((values[c] - mean) * scale, weight[c], bias[c]));
        }
        __syncthreads();
    }
};

HOST_VISIBLE constexpr int GATE_THREADS = 512, MAX_STREAMS = 4;

HOST_VISIBLE struct GatedStream {
    const half* input;
    float* lines;
};

HOST_VISIBLE struct GateArgs {
    GatedStream streams[MAX_STREAMS];
    Excitation excitations[MAX_STREAMS];
    ContextGate contexts[MAX_STREAMS];
    int pixels, channels;
};

// One block for each image of stream blockIdx.y, since every gate needs every channel's mean.
extern "C" __global__ void __launch_bounds__(GATE_THREADS, 1) gate(const __grid_constant__ GateArgs args) {
    const GatedStream& stream = args.streams[blockIdx.y];
    const Excitation& excitation = args.excitations[blockIdx.y];
    const ContextGate& context = args.contexts[blockIdx.y];
    if (blockIdx.x == 0 && context.group_channels == 0) excitation.prefetch(args.channels);
    ptx::await_inputs();
    // Row 0 becomes the means, and then the gates.
    __shared__ __align__(16) float sums[GATE_THREADS * CHUNK], hidden[GATE_THREADS * CHUNK];
    const int channels = args.channels, rows = GATE_THREADS * CHUNK / channels, used = rows * channels;
    const half* image = stream.input + blockIdx.x * args.pixels * channels;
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
        for (int i = threadIdx.x; i < left / 2 * channels; i += GATE_THREADS)
            sums[i] += sums[i + (left + 1) / 2 * channels];
    }
    __syncthreads();
    for (int c = threadIdx.x; c < channels; c += GATE_THREADS) sums[c] /= args.pixels;
    if (context.group_channels > 0) {
        context.open(sums, channels);
    } else {
        excite(excitation, sums, hidden, channels);
    }
    float* lines = stream.lines + blockIdx.x * LINE_ROWS * channels;
    for (int c = threadIdx.x; c < channels; c += GATE_THREADS)
        lines[SCALE * channels + c] = sums[c], lines[SHIFT * channels + c] = 0.0f;
}

HOST_VISIBLE struct RescaleArgs {
    // Unused ones are null.
    GatedStream streams[MAX_STREAMS];
    const half* residual;
    half* output;
    Curve activation;
    int pixels, channels;
};

// A thread takes one chunk of image blockIdx.y.
extern "C" __global__ void rescale(RescaleArgs args) {
    ptx::await_inputs();
    const int within = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, size = args.pixels * args.channels;
    if (within >= size) return;
    const int index = blockIdx.y * size + within;
    const int place = blockIdx.y * LINE_ROWS * args.channels + within % args.channels;
    uint4 inputs[MAX_STREAMS];
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; ++s)
        inputs[s] = args.streams[s].input ? load_bits(args.streams[s].input + index) : uint4{};
    Chunk sum = args.residual ? load_chunk(args.residual + index) : Chunk{};
#pragma unroll
    for (int s = 0; s < MAX_STREAMS; ++s) {
        if (!args.streams[s].input) break;
        const float* column = args.streams[s].lines + place;
        const Chunk scale = load_chunk(column + SCALE * args.channels),
                    shift = load_chunk(column + SHIFT * args.channels);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) sum[i] += fmaf(scale[i], widen(inputs[s])[i], shift[i]);
    }
    store_chunk(args.output + index, args.activation(sum, within % args.channels));
}
