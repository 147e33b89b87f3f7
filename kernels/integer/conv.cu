// products/conv.cu in 8 bits. The host describes each input as a map of half as many channels, so the gather and the main
// loop are the same. The residual and the output may each be in 8 bits or in fp16.
#include "integer/sums.cuh"

HOST_VISIBLE struct IntegerConvArgs {
    ConvArgs conv;
    Levels residual, output;
};

// Sums and values lie as in `start_sums`.
template <int Sets, int Fragments>
__device__ __forceinline__ void scale_sums(const int (&sums)[Sets][Fragments][4], float (&values)[Sets][Fragments][4],
                                           const IntegerConvArgs& args, int row, int column) {
    const ConvArgs& conv = args.conv;
    const auto scale = [&](auto with_residual) {
#pragma unroll
        for (int group = 0; group < Fragments / gemm::GROUP_FRAGMENTS; ++group) {
            const int channel = min(column + group * gemm::CHANNEL_GROUP, conv.channels - CHUNK);
            const integer::Line line(conv.bias, channel);
#pragma unroll
            for (int i = 0; i < 2 * Sets; ++i) {
                const int index = min(row + 8 * i, conv.rows - 1) * conv.channels + channel;
                const Chunk x = with_residual(line(sums[i / 2], group, i % 2), index);
#pragma unroll
                for (int c = 0; c < CHUNK; ++c) values[i / 2][4 * group + c / 2][i % 2 * 2 + c % 2] = x[c];
            }
        }
    };
    if (!conv.residual) {
        scale([](const Chunk& x, int) { return x; });
    } else if (args.residual.is_rounded) {
        scale([&](const Chunk& x, int index) { return args.residual.add(load_bytes(conv.residual, index), x); });
    } else {
        scale([&](Chunk x, int index) {
            const Chunk residual = load_chunk(conv.residual + index);
#pragma unroll
            for (int c = 0; c < CHUNK; ++c) x[c] += residual[c];
            return x;
        });
    }
}

template <int Sets, int Fragments>
__device__ __forceinline__ void store_values(const float (&values)[Sets][Fragments][4], const IntegerConvArgs& args,
                                             int row, int column) {
    constexpr int GROUPS = Fragments / gemm::GROUP_FRAGMENTS;
    const ConvArgs& conv = args.conv;
    const Activation kind = conv.activation.kind;
    if (args.output.is_rounded && (kind == Activation::RELU || kind == Activation::NONE)) {
#pragma unroll
        for (int i = 0; i < 2 * Sets * GROUPS; ++i) {
            const int own_row = row + 8 * (i / GROUPS), channel = column + i % GROUPS * gemm::CHANNEL_GROUP;
            const Chunk x = gemm::chunk_of(values[i / GROUPS / 2], i % GROUPS, i / GROUPS % 2);
            const uint2 bytes = args.output.round(x, kind == Activation::RELU);
            if (own_row < conv.rows && channel < conv.channels)
                store_bytes(conv.output, own_row * conv.channels + channel, bytes);
        }
    } else if (kind == Activation::NONE) {
        store_activated<GROUPS, 16, Activation::NONE>(values, conv, row, column);
    } else {
        const auto store = [&](const gemm::Rows& rows, int channel, const Chunk& top, const Chunk& bottom) {
            if (rows.top < rows.count) args.output.store(conv.output, rows.top * conv.channels + channel, top);
            if (rows.top + 8 < rows.count)
                args.output.store(conv.output, (rows.top + 8) * conv.channels + channel, bottom);
        };
        store_curved<GROUPS, 16>(values, conv, row, column, store);
    }
}

template <class T>
__device__ __forceinline__ void convolve_integers(const IntegerConvArgs& args) {
    __shared__ __align__(gemm::ROW_ALIGNMENT) uint4 ring[T::STAGES * T::STAGE_CHUNKS];
    const ConvArgs& conv = args.conv;
    const gemm::Place<T> place(conv.tiles_across);
    WindowGather<T, true> gather(conv, place.first_row, place.first_column);
    ptx::await_inputs();
    if (place.first_column >= conv.channels) return;

    gemm::MainLoop<T, decltype(gather)> loop(ring, gather, conv.weights, {}, place.first_column);
    typename gemm::Fragments<T>::Sums sums = {};
    loop.run(sums, conv.weights.slabs);
    float values[T::WARP_ROWS / 16][T::WARP_COLUMNS / 8][4];
    scale_sums(sums, values, args, place.row, place.column);
    store_values(values, args, place.row, place.column);
}

#define INTEGER_CONV_VARIANT(name, rows, columns, threads, stages, warps_across)                                     \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(IntegerConvArgs args) {                            \
        convolve_integers<integer::Tile<rows, columns, stages, threads / WARP / warps_across, warps_across>>(args); \
    }

INTEGER_CONV_VARIANT(integer_conv_128x128, 128, 128, 128, 3, 2)
INTEGER_CONV_VARIANT(integer_conv_128x64, 128, 64, 128, 3, 2)
INTEGER_CONV_VARIANT(integer_conv_64x64, 64, 64, 128, 4, 2)
INTEGER_CONV_VARIANT(integer_conv_32x32, 32, 32, 64, 8, 1)
