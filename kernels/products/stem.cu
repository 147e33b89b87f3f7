// A ResNet's stem with its 3x3 max-pool of stride 2. A block convolves a patch into shared memory and pools that, so
// the network's largest map is never written.
//
// A row of the window is four cells, which is one slab. Neighbouring windows overlap, so operands come straight from
// L1.
#include "primitives/levels.cuh"
#include "products/chain.cuh"

namespace stem {

HOST_VISIBLE constexpr int CHANNELS = 64, CHUNKS = CHANNELS / CHUNK;
HOST_VISIBLE constexpr int POOLED_HEIGHT = 7, POOLED_WIDTH = 8;
// A window's rows and one more flag fit half a register.
HOST_VISIBLE constexpr int MAX_HEIGHT = 15;
constexpr int PATCH_WIDTH = 2 * POOLED_WIDTH + 1;
// Each warp takes two sets of 16 pixels.
HOST_VISIBLE constexpr int THREADS = 256, PIXELS = THREADS, WARP_SETS = 2;
static_assert((2 * POOLED_HEIGHT + 1) * PATCH_WIDTH <= PIXELS, "the patch covers every pooled window");

// Neighbouring pixels put a group of channels on different banks.
__device__ __forceinline__ int place(int pixel, int chunk) { return pixel * CHUNKS + (chunk ^ (pixel % 2 * 4)); }

}  // namespace stem

HOST_VISIBLE struct StemArgs {
    // Its output is the pooled map.
    ConvArgs conv;
    Levels levels;
    int pooled_height, pooled_width;
    int pool_padding_y, pool_padding_x;
};

extern "C" __global__ void __launch_bounds__(stem::THREADS, 2) stem_pool(StemArgs args) {
    using namespace stem;
    __shared__ uint4 patch[PIXELS * CHUNKS];
    const ConvArgs& conv = args.conv;
    const ConvSource& source = conv.main;
    const int first_y = blockIdx.y * POOLED_HEIGHT, first_x = blockIdx.x * POOLED_WIDTH;
    const int lane = gemm::lane(), own_cell = lane % 4;
    const auto pixel_of = [&](int i) { return threadIdx.x / WARP * WARP + 8 * i + lane / 4; };
    const auto y_of = [&](int i) {
        return 2 * first_y - args.pool_padding_y + static_cast<int>(pixel_of(i) / PATCH_WIDTH);
    };
    const auto x_of = [&](int i) {
        return 2 * first_x - args.pool_padding_x + static_cast<int>(pixel_of(i) % PATCH_WIDTH);
    };

    // Convolve.
    ptx::await_inputs();
    int corners[2 * WARP_SETS];
    // For each pixel, a bit for each row of the window that is in the image, and one if it is in the output.
    unsigned inside[WARP_SETS] = {};
    const auto is_inside = [&](int i, int bit) -> bool { return inside[i / 2] >> bit & 1 << i % 2 * 16; };
#pragma unroll
    for (int i = 0; i < 2 * WARP_SETS; ++i) {
        const int top = min(max(y_of(i), 0), conv.output_height.value - 1) * source.stride_y - source.padding_y;
        const int x = x_of(i) * source.stride_x - source.padding_x + own_cell;
        corners[i] = ((static_cast<int>(blockIdx.z) * source.height + top) * source.width + x) * CHUNK;
        const unsigned rows = x >= 0 && x < source.width ? inside_bits(top, source.kernel_height, source.height) : 0;
        const bool is_output = static_cast<unsigned>(y_of(i)) < conv.output_height.value &&
                               static_cast<unsigned>(x_of(i)) < conv.output_width.value;
        inside[i / 2] |= (rows | is_output << MAX_HEIGHT) << i % 2 * 16;
        ptx::keep(inside[i / 2]);
    }
    float sums[WARP_SETS][CHANNELS / 8][4];
#pragma unroll
    for (auto& set : sums) gemm::start_from_bias(set, conv.bias);
#pragma unroll 1
    for (int ky = 0; ky < source.kernel_height; ++ky) {
        const auto cell = [&](int i) {
            return chain::load_masked(source.map, corners[i] + ky * source.width * CHUNK, is_inside(i, ky));
        };
        const gemm::Group operands[WARP_SETS] = {{cell(0), cell(1)}, {cell(2), cell(3)}};
        const half* weights = conv.weights.packed + ky * conv.weights.padded_columns * gemm::SLAB + lane * CHUNK;
#pragma unroll
        for (int j = 0; j < CHANNELS / 8; ++j) {
            // It never ends here, but the branch keeps ptxas from loading every weight at once, and spilling.
            if (j == gemm::GROUP_FRAGMENTS && conv.channels < CHANNELS) break;
            const uint4 w = load_bits(weights + j * WARP * CHUNK);
#pragma unroll
            for (int set = 0; set < WARP_SETS; ++set) chain::multiply_chunks(sums[set][j], operands[set], w);
        }
    }

    // Pixels outside the convolution's output are the pool's padding.
#pragma unroll
    for (int group = 0; group < CHANNELS / gemm::CHANNEL_GROUP; ++group) {
#pragma unroll
        for (int i = 0; i < 2 * WARP_SETS; ++i) {
            const gemm::Group rectified = gemm::rectify_group(sums[i / 2], group);
            patch[place(pixel_of(i), 4 * group + own_cell)] = !is_inside(i, MAX_HEIGHT) ? lowest_bits()
                                                              : i % 2                   ? rectified.bottom
                                                                                        : rectified.top;
        }
    }
    __syncthreads();

    // Pool.
    for (int item = threadIdx.x; item < POOLED_HEIGHT * POOLED_WIDTH * CHUNKS; item += THREADS) {
        const int chunk = item % CHUNKS, x = item / CHUNKS % POOLED_WIDTH, y = item / CHUNKS / POOLED_WIDTH;
        if (first_y + y >= args.pooled_height || first_x + x >= args.pooled_width) continue;
        uint4 best = lowest_bits();
#pragma unroll
        for (int tap = 0; tap < 9; ++tap)
            best = larger(best, patch[place((2 * y + tap / 3) * PATCH_WIDTH + 2 * x + tap % 3, chunk)]);
        const int pixel = (blockIdx.z * args.pooled_height + first_y + y) * args.pooled_width + first_x + x;
        args.levels.store(conv.output, pixel * CHANNELS + chunk * CHUNK, best);
    }
}
