// Convolution as an implicit GEMM: output = activation(conv(main) + conv(shortcut)? + bias + residual?).
// A linear layer is a 1x1 convolution over tokens; the `lora_` kernels add the low-rank term of each image's adapter.
//
// A row of A is one output pixel's window, ordered (ky, kx, channel), and is gathered straight from the NHWC input.
// A projection shortcut is more K: its window follows the main one, from the next slab on.
#include "gemm.cuh"

struct ConvSource {
    const half* map;
    int height, width, channels;
    int kernel_height, kernel_width;
    int stride_y, stride_x;
    int padding_y, padding_x;
    int slabs;
};

// Division of numbers below 2^31 by a multiplication, which takes far fewer instructions and registers.
struct Divisor {
    int value;
    unsigned multiplier, shift;

    __device__ __forceinline__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

enum class Activation : int { NONE, RELU, GELU };

struct ConvArgs {
    ConvSource main, shortcut;
    gemm::Weights weights;
    gemm::Lora lora;
    const float* bias;
    const half* residual;
    half* output;
    int rows, channels;
    Divisor output_height, output_width;
    Activation activation;
    int tiles_across;
};

// Windows are at most 16x16, so which of their columns and rows lie inside the image fits one register.
constexpr int MAX_KERNEL = 16;

// Bit k says that start + k lies in [0, size), for k < kernel.
__device__ __forceinline__ unsigned inside_bits(int start, int kernel, int size) {
    return (1u << min(kernel, size - start)) - (1u << max(-start, 0));
}

// Walks one chunk of K along the windows of this thread's rows.
template <int Rows>
struct WindowGather {
    const ConvArgs& args;
    const int first_row;
    ConvSource source;
    int corner[Rows];
    unsigned inside[Rows];
    int ky, kx, channel;

    __device__ __forceinline__ WindowGather(const ConvArgs& args, int first_row) : args(args), first_row(first_row) {
        start(args.main);
    }

    __device__ __forceinline__ void start(const ConvSource& next) {
        source = next;
#pragma unroll
        for (int i = 0; i < Rows; ++i) {
            // Rows past the end repeat the last one; the epilogue drops them.
            const int row = min(first_row + gemm::copied_row() + i * gemm::ROWS_PER_PASS, args.rows - 1);
            const int line = args.output_width.quotient(row), image = args.output_height.quotient(line);
            const int top = (line - image * args.output_height.value) * source.stride_y - source.padding_y;
            const int left = (row - line * args.output_width.value) * source.stride_x - source.padding_x;
            corner[i] = ((image * source.height + top) * source.width + left) * source.channels;
            inside[i] = inside_bits(top, source.kernel_height, source.height) << MAX_KERNEL |
                        inside_bits(left, source.kernel_width, source.width);
        }
        ky = kx = channel = 0;
        step(gemm::copied_chunk() * CHUNK);
    }

    __device__ __forceinline__ int image_of(int row) const {
        return args.output_height.quotient(args.output_width.quotient(min(row, args.rows - 1)));
    }

    __device__ __forceinline__ void step(int distance) {
#pragma unroll 1
        for (channel += distance; channel >= source.channels; channel -= source.channels) {
            if (++kx == source.kernel_width) kx = 0, ++ky;
        }
    }

    // Padding, and K past the window's end, are absent and read as zeros.
    __device__ __forceinline__ const half* chunk(int i, bool& present) const {
        // A full 16x16 window fills its slabs, so asking for every bit always fails.
        const unsigned tap = ky < source.kernel_height ? 1u << (MAX_KERNEL + ky) | 1u << kx : ~0u;
        present = (tap & ~inside[i]) == 0;
        return source.map + (present ? corner[i] + (ky * source.width + kx) * source.channels + channel : 0);
    }

    __device__ __forceinline__ void advance() {
        if (--source.slabs == 0 && args.shortcut.map) {
            start(args.shortcut);
        } else {
            step(gemm::SLAB);
        }
    }
};

__device__ __forceinline__ float gelu(float x) { return 0.5f * x * (1.0f + erff(0.70710678f * x)); }

struct BiasResidualActivation {
    const ConvArgs& args;

    template <int Rows>
    __device__ __forceinline__ void operator()(Chunk (&sums)[Rows], int first_row, int channel) const {
        if (channel >= args.channels) return;
        // All residuals are requested before the first is needed.
        uint4 residuals[Rows] = {};
        if (args.residual) {
#pragma unroll
            for (int r = 0; r < Rows; ++r)
                residuals[r] = load_bits(args.residual + min(first_row + 8 * r, args.rows - 1) * args.channels + channel);
        }
        const Chunk bias = load_chunk(args.bias + channel);
        const float floor = args.activation == Activation::RELU ? 0.0f : -INFINITY;
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
            const Chunk residual = widen(residuals[r]);
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) sums[r][i] = at_least(sums[r][i] + bias[i] + residual[i], floor);
            if (args.activation == Activation::GELU) {
#pragma unroll
                for (int i = 0; i < CHUNK; ++i) sums[r][i] = gelu(sums[r][i]);
            }
            const int row = first_row + 8 * r;
            if (row < args.rows) store_chunk(args.output + row * args.channels + channel, sums[r]);
        }
    }
};

template <class T>
__device__ __forceinline__ void convolve(const ConvArgs& args) {
    // Neighbouring blocks share their rows of A, which then come from DRAM once.
    const int first_row = blockIdx.x / args.tiles_across * T::ROWS;
    const int first_column = blockIdx.x % args.tiles_across * T::COLUMNS;
    WindowGather<T::A_PASSES> gather(args, first_row);
    gemm::run<T>(gather, args.weights, args.lora, first_row, first_column, BiasResidualActivation{args});
}

#define CONV_KERNEL(name, ...)                                                        \
    extern "C" __global__ void __launch_bounds__(gemm::THREADS) name(ConvArgs args) { \
        convolve<gemm::Tile<__VA_ARGS__>>(args);                                      \
    }

CONV_KERNEL(conv_128x128, 128, 128, 3)
CONV_KERNEL(conv_128x64, 128, 64, 3)
CONV_KERNEL(conv_64x64, 64, 64, 4)
CONV_KERNEL(conv_32x64, 32, 64, 6)
// Every tile across repeats the down projection, so these are as wide as they can be.
CONV_KERNEL(lora8_64x128, 64, 128, 3, 8)
CONV_KERNEL(lora8_32x128, 32, 128, 4, 8)
CONV_KERNEL(lora16_64x128, 64, 128, 3, 16)
