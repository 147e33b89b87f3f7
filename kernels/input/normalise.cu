// Instance norm of the image itself, one block for each. It keeps the layout that the stem reads, zeros and all.
#include "primitives/reduce.cuh"

HOST_VISIBLE constexpr int NORMALISE_IMAGE_THREADS = 1024;

HOST_VISIBLE struct NormaliseImageArgs {
    const half* input;
    half* output;
    float weight[3], bias[3];
    float epsilon;
    int is_across_channels;
    int height, width;
    // A row has room for `padded_width` pixels, of `quads` times four halves each.
    int padded_width, quads;
};

extern "C" __global__ void __launch_bounds__(NORMALISE_IMAGE_THREADS, 1) normalise_image(NormaliseImageArgs args) {
    ptx::await_inputs();
    const int row_len = args.padded_width * args.quads, len = args.height * row_len;
    const uint2* image = reinterpret_cast<const uint2*>(args.input) + blockIdx.x * len;
    const auto is_pixel = [&](int quad) { return quad % args.quads == 0 && quad % row_len < args.width * args.quads; };
    const auto load = [&](int quad, float (&rgb)[3]) {
        const uint2 bits = image[quad];
        rgb[0] = widen_pair(bits.x).x, rgb[1] = widen_pair(bits.x).y, rgb[2] = widen_pair(bits.y).x;
    };
    const auto average = [&](float (&means)[3], auto term) {
        float sums[3] = {}, rgb[3];
#pragma unroll 4
        for (int quad = threadIdx.x; quad < len; quad += NORMALISE_IMAGE_THREADS) {
            load(quad, rgb);
#pragma unroll
            for (int c = 0; c < 3; ++c) sums[c] += is_pixel(quad) ? term(rgb[c], c) : 0.0f;
        }
#pragma unroll
        for (int c = 0; c < 3; ++c) means[c] = block_sum(sums[c]) / (args.height * args.width);
        if (args.is_across_channels) means[0] = means[1] = means[2] = (means[0] + means[1] + means[2]) / 3;
    };
    float mean[3], variance[3], scale[3], rgb[3];
    average(mean, [](float x, int) { return x; });
    average(variance, [&](float x, int c) { return (x - mean[c]) * (x - mean[c]); });
#pragma unroll
    for (int c = 0; c < 3; ++c) scale[c] = args.weight[c] * rsqrtf(variance[c] + args.epsilon);

    uint2* output = reinterpret_cast<uint2*>(args.output) + blockIdx.x * len;
    for (int quad = threadIdx.x; quad < len; quad += NORMALISE_IMAGE_THREADS) {
        load(quad, rgb);
        const auto y = [&](int c) { return fmaf(rgb[c] - mean[c], scale[c], args.bias[c]); };
        output[quad] = is_pixel(quad) ? make_uint2(narrow_pair(y(0), y(1)), narrow_pair(y(2), 0.0f)) : uint2{};
    }
}
