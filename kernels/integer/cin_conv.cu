// products/cin_conv.cu in 8 bits. The module's input is in fp16, and its output is rounded as it is computed.
#include "integer/sums.cuh"
#include "products/cin_conv.cuh"

HOST_VISIBLE struct IntegerCinConvArgs {
    // Its main source counts the module's channels, and not pairs of them.
    CinConvArgs fused;
    Levels module_output, output;
};

template <int Columns, int Warps>
__device__ __forceinline__ void run_integer_cin_conv(const IntegerCinConvArgs& args) {
    using Stream = chain::Stream<Columns, Columns == 128 ? 3 : 2, Warps>;
    __shared__ __align__(gemm::ROW_ALIGNMENT) uint4 ring[Stream::CHUNKS];
    const CinConvArgs& fused = args.fused;
    const ConvArgs& conv = fused.conv;
    const gemm::Rows rows{static_cast<int>(blockIdx.x) * Warps * chain::WARP_ROWS + chain::row_in_block(), conv.rows};
    ptx::await_inputs();
    Stream stream(ring, conv.weights.packed, conv.weights.slabs);
    const bool is_stored[] = {ModuleRows::is_stored(fused, rows.top), ModuleRows::is_stored(fused, rows.top + 8)};
    const int channels = conv.main.channels, image = conv.pixel_of(rows.top).image;

    int sums[1][Columns / 8][4] = {};
    gemm::Group upcoming = rows.load(conv.main.map + gemm::channel_of(0), channels);
#pragma unroll 1
    for (int first = 0; first < channels; first += integer::SLAB) {
        // Turing's weights would wait in the registers that the module's coefficients need.
        const int emptied = stream.land();
        if (HAS_ASYNC_COPY) stream.pipeline.fetch(emptied);
        chain::Operand<1> slab = {};
#pragma unroll 1
        for (int group = 0; group < integer::SLAB_GROUPS; ++group) {
            uint32_t channel = first + gemm::channel_of(group);
            ptx::keep(channel);
            const gemm::Group input = upcoming;
            const int next = min(static_cast<int>(channel) + gemm::CHANNEL_GROUP, channels - CHUNK);
            upcoming = rows.load(conv.main.map + next, channels);
            const CfdChunk cfd(fused.moments, fused.split, image, channel, channels);
            // Registers cannot be indexed, so each group enters the slab's second half, and moves to its first.
#pragma unroll
            for (int i = 0; i < 4; ++i) slab.fragments[0][0][i] = slab.fragments[0][1][i];
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const uint2 bytes = args.module_output.round(cfd(widen(i == 0 ? input.top : input.bottom)));
                if (is_stored[i]) store_bytes(fused.module_output, (rows.top + 8 * i) * channels + channel, bytes);
                integer::put(slab, 1, i, bytes);
            }
        }
        if (!HAS_ASYNC_COPY) stream.pipeline.fetch(emptied);
        stream.multiply(sums, slab);
    }
    integer::store_rectified(sums, conv.bias, args.output, rows, conv.output);
}

// Named for the output channels.
#define INTEGER_CIN_CONV_VARIANT(name, rows, columns, threads)                               \
    static_assert(threads == rows / chain::WARP_ROWS * WARP, "a warp owns 16 rows");         \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(IntegerCinConvArgs args) { \
        run_integer_cin_conv<columns, threads / WARP>(args);                                 \
    }

INTEGER_CIN_CONV_VARIANT(integer_cin_conv_128, 128, 128, 256)
INTEGER_CIN_CONV_VARIANT(integer_cin_conv_256, 128, 256, 256)
