// A 1x1 convolution and the 3x3 depthwise one after it. Block (x, y, z) takes band x of the rows and 32 channels of
// image z. It computes the 1x1 for those rows and their two neighbours into shared memory, so that map is never
// written.
#include "products/chain.cuh"

namespace separable {

HOST_VISIBLE constexpr int THREADS = 256, PATCH_PIXELS = 512, WARP_SETS = 2;

}  // namespace separable

HOST_VISIBLE struct SeparableArgs {
    // Its output is the depthwise convolution's, and its activation is ReLU or none.
    ConvArgs pointwise;
    // [ky][kx][channel]
    const float *weights, *bias;
    int band_rows, is_rectified;
};

extern "C" __global__ void __launch_bounds__(separable::THREADS, 2) pointwise_depthwise(SeparableArgs args) {
    using namespace separable;
    __shared__ uint4 patch[PATCH_PIXELS * gemm::CHUNKS_PER_ROW];
    const ConvArgs& conv = args.pointwise;
    const int height = conv.main.height, width = conv.main.width, first_channel = blockIdx.y * gemm::CHANNEL_GROUP;
    const int chunks = min(conv.channels - first_channel, gemm::CHANNEL_GROUP) / CHUNK;
    const int first_y = blockIdx.x * args.band_rows, end_y = min(first_y + args.band_rows, height);
    const int top = max(first_y - 1, 0), pixels = (min(end_y + 1, height) - top) * width;
    const int lane = gemm::lane(), own_chunk = lane % 4;
    const Chunk pointwise_bias = load_constant(conv.bias + first_channel + min(own_chunk, chunks - 1) * CHUNK);
    prefetch(args.weights, 9 * conv.channels);
    ptx::await_inputs();

    // The 1x1, with its operands straight from L1.
    const half* input = conv.main.map + (blockIdx.z * height + top) * width * conv.main.channels;
#pragma unroll 1
    for (int first = threadIdx.x / WARP * WARP; first < pixels; first += THREADS) {
        const auto pixel_of = [&](int i) { return first + 8 * i + lane / 4; };
        float sums[WARP_SETS][gemm::GROUP_FRAGMENTS][4] = {};
#pragma unroll 1
        for (int slab = 0; slab < conv.weights.slabs; ++slab) {
            const int channel = gemm::channel_of(slab);
            const auto chunk = [&](int i) {
                const bool is_present = pixel_of(i) < pixels && channel < conv.main.channels;
                return chain::load_masked(input, pixel_of(i) * conv.main.channels + channel, is_present);
            };
            const gemm::Group operands[WARP_SETS] = {{chunk(0), chunk(1)}, {chunk(2), chunk(3)}};
            const half* weights =
                conv.weights.packed + (slab * conv.weights.padded_columns + first_channel) * gemm::SLAB + lane * CHUNK;
#pragma unroll
            for (int j = 0; j < gemm::GROUP_FRAGMENTS; ++j) {
                const uint4 w = load_bits(weights + j * WARP * CHUNK);
#pragma unroll
                for (int set = 0; set < WARP_SETS; ++set) chain::multiply_chunks(sums[set][j], operands[set], w);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * WARP_SETS; ++i) {
            Chunk x = gemm::chunk_of(sums[i / 2], 0, i % 2);
#pragma unroll
            for (int j = 0; j < CHUNK; ++j)
                x[j] = at_least(x[j] + pointwise_bias[j], floor_of(conv.activation.kind == Activation::RELU));
            if (pixel_of(i) < pixels && own_chunk < chunks) patch[pixel_of(i) * chunks + own_chunk] = narrow(x);
        }
    }

    // The depthwise. A thread keeps one chunk's weights in registers.
    const int chunk = threadIdx.x % chunks, channel = first_channel + chunk * CHUNK, step = THREADS / chunks;
    Chunk taps[9];
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) taps[tap] = load_constant(args.weights + tap * conv.channels + channel);
    __syncthreads();
    if (threadIdx.x >= step * chunks) return;
#pragma unroll 1
    for (int pixel = first_y * width + threadIdx.x / chunks; pixel < end_y * width; pixel += step) {
        const int y = conv.output_width.quotient(pixel), x = pixel - y * width;
        Chunk sum = load_constant(args.bias + channel);
#pragma unroll
        for (int tap = 0; tap < 9; ++tap) {
            const unsigned tap_y = y + tap / 3 - 1, tap_x = x + tap % 3 - 1;
            if (tap_y >= height || tap_x >= width) continue;
            const Chunk value = widen(patch[((tap_y - top) * width + tap_x) * chunks + chunk]);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sum[i] = fmaf(taps[tap][i], value[i], sum[i]);
        }
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) sum[i] = at_least(sum[i], floor_of(args.is_rectified));
        store_chunk(conv.output + (blockIdx.z * height * width + pixel) * conv.channels + channel, sum);
    }
}
