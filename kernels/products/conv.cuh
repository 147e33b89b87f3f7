// What every convolution kernel shares: its arguments, the walk along its windows, and its epilogue.
#pragma once
#include "primitives/activation.cuh"
#include "products/sums.cuh"

// Division of numbers below 2^31 by a multiplication, which takes far fewer instructions and registers.
HOST_VISIBLE struct Divisor {
    int value;
    unsigned multiplier, shift;

    __device__ __forceinline__ int quotient(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

HOST_VISIBLE struct ConvSource {
    const half* map;
    int height, width, channels;
    int kernel_height, kernel_width;
    int stride_y, stride_x;
    // Above and to the left, then below and to the right.
    int padding_y, padding_x, end_padding_y, end_padding_x;
    int slabs;
    // A grouped filter reads only a band of `channels` of a pixel's `pitch`. It starts at the tile's first column &
    // `band_mask`.
    int pitch, band_mask;
    // The columns of K in one cell of a window, and in one of its rows.
    Divisor cell_len, line_len;
    // The halves that the walk skips in the map after each of those.
    int cell_gap, line_gap;
    Divisor dilation;
    // Whether each window is one pixel, and every pixel is one, so that the map itself is A.
    int is_matrix;
};

struct Pixel {
    int image, y, x;
};

HOST_VISIBLE struct ConvArgs {
    ConvSource main, shortcut;
    gemm::Weights weights;
    gemm::Lora lora;
    const float* bias;
    const half* residual;
    half* output;
    Curve activation;
    int rows, channels;
    Divisor output_height, output_width;
    // In one band of columns.
    int tiles_across;
    int unused;

    // Rows past the end repeat the last one; the epilogue drops them.
    __device__ __forceinline__ Pixel pixel_of(int row) const {
        row = min(row, rows - 1);
        const int line = output_width.quotient(row), image = output_height.quotient(line);
        return {image, line - image * output_height.value, row - line * output_width.value};
    }
};

// Windows are at most 16x16, so which of their columns and rows lie inside the image fits one register. A patch
// of 32 is 16 cells wide, and all of its rows are inside, so the host calls it 16 rows high.
HOST_VISIBLE constexpr int MAX_KERNEL = 16;

// Bit k says that start + k lies in [0, size), for k < kernel.
__device__ __forceinline__ unsigned inside_bits(int start, int kernel, int size) {
    return (1u << min(kernel, size - start)) - (1u << max(-start, 0));
}

// The same for start + k * dilation.
__device__ __forceinline__ unsigned inside_bits(int start, int kernel, int size, const Divisor& dilation) {
    const auto taps_before = [&](int distance) { return dilation.quotient(distance + dilation.value - 1); };
    return (1u << min(kernel, taps_before(size - start))) - (1u << taps_before(max(-start, 0)));
}

// Walks one chunk of K along the windows of this thread's rows.
template <class T, bool MayHaveShortcut>
struct WindowGather {
    static constexpr int ROWS = T::A_PASSES;
    const ConvArgs& args;
    const int first_row;
    ConvSource source;
    const half* corner[ROWS];
    unsigned inside[ROWS];
    int k;

    // Where a chunk lies from a window's corner, and the bits of its row and column. All rows share it.
    struct Tap {
        int offset;
        unsigned bits;
    };

    __device__ __forceinline__ WindowGather(const ConvArgs& args, int first_row, int first_column)
        : args(args), first_row(first_row) {
        start(args.main, first_column & args.main.band_mask);
    }

    __device__ __forceinline__ void start(const ConvSource& next, int band) {
        source = next;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) {
            const Pixel pixel = args.pixel_of(first_row + gemm::copied_row() + i * T::ROWS_PER_PASS);
            const int top = pixel.y * source.stride_y - source.padding_y,
                      left = pixel.x * source.stride_x - source.padding_x;
            corner[i] =
                source.map + (((pixel.image * source.height + top) * source.width + left) * source.pitch + band);
            inside[i] = inside_bits(top, source.kernel_height, source.height, source.dilation) << MAX_KERNEL |
                        inside_bits(left, source.kernel_width, source.width, source.dilation);
            ptx::keep(corner[i]);
        }
        k = gemm::copied_chunk() * CHUNK;
    }

    __device__ __forceinline__ int turned_slabs() const { return MayHaveShortcut ? args.shortcut.slabs : 0; }
    __device__ __forceinline__ void turn() { start(args.shortcut, 0); }

    __device__ __forceinline__ Tap next() {
        const int cell = source.cell_len.quotient(k), ky = source.line_len.quotient(k);
        const int kx = cell - ky * source.kernel_width;
        const int offset = k + cell * source.cell_gap + ky * source.line_gap;
        k += gemm::SLAB;
        // K past a window's end is in a row that no window has: one of 16 or 32 rows fills its slabs.
        return {offset, 1u << MAX_KERNEL << min(ky, MAX_KERNEL - 1) | 1u << kx};
    }

    // Padding is absent, and reads as zeros.
    __device__ __forceinline__ const half* chunk(Tap tap, int i, bool& is_present) const {
        is_present = (tap.bits & ~inside[i]) == 0;
        return corner[i] + tap.offset;
    }
};

template <Activation Kind>
__device__ __forceinline__ uint4 activate(Chunk x) {
#pragma unroll
    for (int i = 0; i < CHUNK && Kind == Activation::GELU; ++i) x[i] = gelu(x[i]);
    return Kind == Activation::RELU ? gemm::rectify(x) : narrow(x);
}

// Set i of a thread's sums is `Spacing` * i rows below `row`, and group j is j channel groups after `column`. Columns
// past the end repeat the last chunk, and are never stored.
template <int Groups, int Spacing, int Sets, int Fragments>
__device__ __forceinline__ void start_sums(float (&sums)[Sets][Fragments][4], const ConvArgs& conv, int row,
                                           int column) {
    const auto channel = [&](int group) { return min(column + group * gemm::CHANNEL_GROUP, conv.channels - CHUNK); };
    if (conv.residual) {
        // All are requested before the first is needed.
        gemm::Group residuals[Groups][Sets];
#pragma unroll
        for (int i = 0; i < Groups * Sets; ++i) {
            const gemm::Rows rows{row + i % Sets * Spacing, conv.rows};
            residuals[i / Sets][i % Sets] = rows.load(conv.residual + channel(i / Sets), conv.channels);
        }
#pragma unroll
        for (int i = 0; i < Groups * Sets; ++i)
            gemm::start_group(sums[i % Sets], i / Sets, load_constant(conv.bias + channel(i / Sets)),
                              residuals[i / Sets][i % Sets]);
    } else {
#pragma unroll
        for (int i = 0; i < Groups * Sets; ++i)
            gemm::start_group(sums[i % Sets], i / Sets, load_constant(conv.bias + channel(i / Sets)));
    }
}

template <int Groups, int Spacing, Activation Kind, int Sets, int Fragments>
__device__ __forceinline__ void store_activated(const float (&sums)[Sets][Fragments][4], const ConvArgs& conv, int row,
                                                int column) {
#pragma unroll
    for (int i = 0; i < Sets * Groups; ++i) {
        const int set = i / Groups, group = i % Groups, channel = column + group * gemm::CHANNEL_GROUP;
        const gemm::Rows rows{row + set * Spacing, channel < conv.channels ? conv.rows : 0};
        const auto activated = [&](int below) { return activate<Kind>(gemm::chunk_of(sums[set], group, below)); };
        rows.store(conv.output + channel, conv.channels, {activated(0), activated(1)});
    }
}

// Copies out one set's sums for one group. Registers cannot be indexed, so it searches for them by branches.
template <int Groups, int First, int End, class Sums>
__device__ __forceinline__ void pick(const Sums& sums, int index, Chunk (&both)[2]) {
    if constexpr (End - First == 1) {
#pragma unroll
        for (int i = 0; i < 2 * CHUNK; ++i)
            both[i / CHUNK][i % CHUNK] =
                ptx::copy(gemm::chunk_of(sums[First / Groups], First % Groups, i / CHUNK)[i % CHUNK]);
    } else if (index < (First + End) / 2) {
        pick<Groups, First, (First + End) / 2>(sums, index, both);
    } else {
        pick<Groups, (First + End) / 2, End>(sums, index, both);
    }
}

// The rarer activations share one loop. Unrolled for each, they would add a third to a kernel's code and registers.
template <int Groups, int Spacing, int Sets, int Fragments, class Store>
__device__ __forceinline__ void store_curved(const float (&sums)[Sets][Fragments][4], const ConvArgs& conv, int row,
                                             int column, const Store& store) {
#pragma unroll 1
    for (int i = 0; i < Sets * Groups; ++i) {
        const int channel = column + i % Groups * gemm::CHANNEL_GROUP;
        if (channel >= conv.channels) continue;
        Chunk both[2];
        pick<Groups, 0, Sets * Groups>(sums, i, both);
        store(gemm::Rows{row + i / Groups * Spacing, conv.rows}, channel, conv.activation(both[0], channel),
              conv.activation(both[1], channel));
    }
}

template <int Groups, int Spacing, class Sums>
__device__ __forceinline__ void store_sums(const Sums& sums, const ConvArgs& conv, int row, int column) {
    if (conv.activation.kind == Activation::RELU) {
        store_activated<Groups, Spacing, Activation::RELU>(sums, conv, row, column);
    } else if (conv.activation.kind == Activation::GELU) {
        store_activated<Groups, Spacing, Activation::GELU>(sums, conv, row, column);
    } else if (conv.activation.kind == Activation::NONE) {
        store_activated<Groups, Spacing, Activation::NONE>(sums, conv, row, column);
    } else {
        const auto store = [&](const gemm::Rows& rows, int channel, const Chunk& top, const Chunk& bottom) {
            rows.store(conv.output + channel, conv.channels, {narrow(top), narrow(bottom)});
        };
        store_curved<Groups, Spacing>(sums, conv, row, column, store);
    }
}
