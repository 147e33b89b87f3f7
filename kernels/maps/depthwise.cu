// Depthwise convolution with its bias, residual and activation. A thread takes one chunk of four pixels of image
// blockIdx.y, one below another, so that each weight is loaded once for the four and a warp's loads are contiguous.
#include "primitives/activation.cuh"

HOST_VISIBLE constexpr int DEPTHWISE_ROWS = 4;

HOST_VISIBLE struct DepthwiseArgs {
    const half* input;
    // [ky][kx][channel]
    const float *weights, *bias;
    const half* residual;
    half* output;
    Curve activation;
    int height, width, channels;
    int output_height, output_width;
    int kernel_height, kernel_width, stride, dilation;
    int padding_y;
    int64_t padding_x;
};

extern "C" __global__ void depthwise(DepthwiseArgs args) {
    ptx::await_inputs();
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK, line = args.output_width * args.channels;
    const int first_y = index / line * DEPTHWISE_ROWS, within = index % line;
    if (first_y >= args.output_height) return;
    const int channel = within % args.channels;
    const int top = first_y * args.stride - args.padding_y;
    const int left = within / args.channels * args.stride - static_cast<int>(args.padding_x);
    const half* image = args.input + blockIdx.y * args.height * args.width * args.channels + channel;

    const Chunk bias = load_chunk(args.bias + channel);
    Chunk sums[DEPTHWISE_ROWS] = {bias, bias, bias, bias};
#pragma unroll 1
    for (int kx = 0; kx < args.kernel_width; ++kx) {
        const unsigned column = left + kx * args.dilation;
        if (column >= args.width) continue;
#pragma unroll 3
        for (int ky = 0; ky < args.kernel_height; ++ky) {
            const Chunk weight = load_chunk(args.weights + (ky * args.kernel_width + kx) * args.channels + channel);
#pragma unroll
            for (int r = 0; r < DEPTHWISE_ROWS; ++r) {
                const unsigned y = top + r * args.stride + ky * args.dilation;
                const Chunk x =
                    widen(y < args.height ? load_bits(image + (y * args.width + column) * args.channels) : uint4{});
#pragma unroll
                for (int i = 0; i < CHUNK; ++i) sums[r][i] = fmaf(weight[i], x[i], sums[r][i]);
            }
        }
    }

#pragma unroll
    for (int r = 0; r < DEPTHWISE_ROWS; ++r) {
        if (first_y + r >= args.output_height) break;
        const int place = (blockIdx.y * args.output_height + first_y + r) * line + within;
        const Chunk residual = args.residual ? load_chunk(args.residual + place) : Chunk{};
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) sums[r][i] += residual[i];
        store_chunk(args.output + place, args.activation(sums[r], channel));
    }
}
