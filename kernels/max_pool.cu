// Max-pool. A thread takes one chunk of one output pixel of image blockIdx.y.
#include "chunk.cuh"

struct MaxPoolArgs {
    const half* input;
    half* output;
    int height, width, channels;
    int output_height, output_width;
    int kernel, stride, padding;
};

__device__ __forceinline__ uint32_t larger_pair(uint32_t a, uint32_t b) {
    half2 larger = __hmax2_nan(reinterpret_cast<half2&>(a), reinterpret_cast<half2&>(b));
    return reinterpret_cast<uint32_t&>(larger);
}

extern "C" __global__ void max_pool(MaxPoolArgs args) {
    const int index = (blockIdx.x * blockDim.x + threadIdx.x) * CHUNK;
    const int output_size = args.output_height * args.output_width * args.channels;
    if (index >= output_size) return;
    const int pixel = index / args.channels, channel = index % args.channels;
    const int top = pixel / args.output_width * args.stride - args.padding;
    const int left = pixel % args.output_width * args.stride - args.padding;
    const half* image = args.input + blockIdx.y * args.height * args.width * args.channels + channel;

    const uint32_t lowest = narrow_pair(-INFINITY, -INFINITY);
    uint4 best = make_uint4(lowest, lowest, lowest, lowest);
    for (int y = max(top, 0); y < min(top + args.kernel, args.height); ++y) {
        for (int x = max(left, 0); x < min(left + args.kernel, args.width); ++x) {
            const uint4 next = load_bits(image + (y * args.width + x) * args.channels);
            best = make_uint4(larger_pair(best.x, next.x), larger_pair(best.y, next.y), larger_pair(best.z, next.z),
                              larger_pair(best.w, next.w));
        }
    }
    *reinterpret_cast<uint4*>(args.output + blockIdx.y * output_size + index) = best;
}
