// Convolution as an implicit GEMM: output = activation(conv(main) + conv(shortcut)? + bias + residual?).
// A linear layer is a 1x1 convolution over tokens; the `lora_` kernels add the low-rank term of each image's adapter.
//
// A row of A is one output pixel's window, ordered (ky, kx, channel), and is gathered straight from the NHWC input.
// A projection shortcut is more K: its window follows the main one, from the next slab on.
#include "products/conv.cuh"
#include "products/gemm.cuh"

template <class T>
__device__ __forceinline__ void convolve(const ConvArgs& args) {
    constexpr int GROUPS = T::WARP_COLUMNS / gemm::CHANNEL_GROUP;
    __shared__ __align__(gemm::ROW_ALIGNMENT) uint4 ring[T::STAGES * T::STAGE_CHUNKS];
    const gemm::Place<T> place(args.tiles_across);
    const int first_row = place.first_row, first_column = place.first_column, row = place.row, column = place.column;
    WindowGather<T, !T::HAS_LORA> gather(args, first_row, first_column);
    ptx::await_inputs();
    if (first_column >= args.channels) return;

    gemm::MainLoop<T, decltype(gather)> loop(ring, gather, args.weights, args.lora, first_column);
    typename gemm::Fragments<T>::Sums sums = {};
    start_sums<GROUPS, 16>(sums, args, row, column);
    uint4* stage = loop.run(sums, args.weights.slabs);
    if constexpr (T::HAS_LORA)
        gemm::add_low_rank_term<T>(sums, stage, args.lora, first_row,
                                   [&](int row) { return args.pixel_of(row).image; });
    store_sums<GROUPS, 16>(sums, args, row, column);
}

// From Ampere on, `blocks` must fit a multiprocessor's registers together. With 0, ptxas chooses.
#define CONV_VARIANT(name, rows, columns, threads, rank, stages, warps_across, blocks)                        \
    extern "C" __global__ void __launch_bounds__(threads, HAS_ASYNC_COPY ? blocks : 0) name(ConvArgs args) {  \
        convolve<gemm::Tile<rows, columns, stages, rank, threads / WARP / warps_across, warps_across>>(args); \
    }

CONV_VARIANT(conv_128x128, 128, 128, 128, 0, 3, 2, 0)
CONV_VARIANT(conv_128x64, 128, 64, 128, 0, 3, 2, 4)
CONV_VARIANT(conv_128x32, 128, 32, 128, 0, 4, 1, 0)
CONV_VARIANT(conv_64x128, 64, 128, 128, 0, 3, 2, 0)
CONV_VARIANT(conv_64x64, 64, 64, 128, 0, 4, 2, 0)
CONV_VARIANT(conv_32x64, 32, 64, 128, 0, 6, 2, 0)
CONV_VARIANT(conv_32x32, 32, 32, 64, 0, 8, 1, 0)
// Every tile across repeats the down projection, so these are as wide as they can be.
CONV_VARIANT(lora8_64x128, 64, 128, 128, 8, 3, 2, 0)
CONV_VARIANT(lora8_32x128, 32, 128, 128, 8, 4, 2, 0)
CONV_VARIANT(lora16_64x128, 64, 128, 128, 16, 3, 2, 0)
