// Max-pool. A thread takes one chunk of one output pixel of image blockIdx.y.
#include "primitives/levels.cuh"

HOST_VISIBLE struct MaxPoolArgs {
    const half* input;
    half* output;
    Levels levels;
    int height, width, channels;
    int output_height, output_width;
    int kernel, stride, padding_y;
    int64_t padding_x;
};

extern "C" __global__ void max_pool(MaxPoolArgs args) {
    ptx::await_inputs();
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK;
    const int output_size = args.output_height * args.output_width * args.channels;
    if (index >= output_size) return;
    const int pixel = index / args.channels, channel = index % args.channels;
    const int top = pixel / args.output_width * args.stride - args.padding_y;
    const int left = pixel % args.output_width * args.stride - static_cast<int>(args.padding_x);
    const half* image = args.input + blockIdx.y * args.height * args.width * args.channels + channel;

    uint4 best = lowest_bits();
    for (int y = max(top, 0); y < min(top + args.kernel, args.height); ++y) {
        for (int x = max(left, 0); x < min(left + args.kernel, args.width); ++x)
            best = larger(best, load_bits(image + (y * args.width + x) * args.channels));
    }
    args.levels.store(args.output, blockIdx.y * output_size + index, best);
}
