// products/bottleneck.cu in 8 bits. A warp has every column of its rows throughout, and finishes a slab of wide channels
// at a time. The wide map is in fp16 where a float layer reads it, and then no narrowing convolution follows.
#include "integer/sums.cuh"
#include "products/bottleneck.cuh"

HOST_VISIBLE struct IntegerBottleneckArgs {
    BottleneckArgs chain;
    Levels first, residual, wide, narrowed;
};

template <int Narrow, int Projected, int Rows, int Warps>
class IntegerBottleneck {
    static constexpr int SETS = Rows / Warps / chain::WARP_ROWS;
    static constexpr int STAGE_SLABS = Narrow / integer::SLAB, OPERANDS = (Narrow + Projected) / integer::SLAB;
    using First = integer::Tile<Rows, Narrow, 3, Warps, 1>;
    using Stream = chain::Stream<Narrow, Narrow == 64 ? 4 : 3, Warps>;
    using Operand = chain::Operand<SETS>;
    static_assert(Projected % Narrow == 0, "the projection fills whole stages");

    template <bool Narrows>
    static __device__ __forceinline__ void widen(const Operand (&operands)[OPERANDS], Stream& stream,
                                                 const IntegerBottleneckArgs& args, const gemm::Rows& rows) {
        const BottleneckArgs& chain = args.chain;
        const int channels = chain.wide_channels;
        int narrowed[SETS][Narrow / 8][4] = {};
#pragma unroll 1
        for (int channel = 0; channel < channels; channel += integer::SLAB) {
            // Rows past the end repeat the last one, and store its bits again.
            const auto place = [&](int group, int i) {
                return min(rows.top + 8 * i, rows.count - 1) * channels + channel + gemm::channel_of(group);
            };
            uint2 residuals[integer::SLAB_GROUPS][2 * SETS];
#pragma unroll
            for (int i = 0; i < integer::SLAB_GROUPS * 2 * SETS && Projected == 0; ++i)
                residuals[i % 2][i / 2] = load_bytes(chain.residual, place(i % 2, i / 2));
            int sums[SETS][integer::SLAB / 8][4] = {};
#pragma unroll
            for (int i = 0; i < OPERANDS; ++i) {
                if (i % STAGE_SLABS == 0) stream.advance();
                stream.multiply(sums, operands[i], i % STAGE_SLABS * integer::SLAB);
            }
            Operand slab;
            integer::for_each_chunk(sums, chain.wide_bias, channel, [&](int group, int i, Chunk x) {
                if constexpr (Projected == 0) x = args.residual.add(residuals[group][i], x);
                if (Narrows || args.wide.is_rounded) {
                    const uint2 bytes = args.wide.round(x, true);
                    store_bytes(chain.wide, place(group, i), bytes);
                    integer::put(slab, group, i, bytes);
                } else {
                    store_bits(chain.wide + place(group, i), gemm::rectify(x));
                }
            });
            if constexpr (Narrows) stream.advance(), stream.multiply(narrowed, slab);
        }
        if constexpr (Narrows)
            integer::store_rectified(narrowed, chain.narrowed_bias, args.narrowed, rows, chain.narrowed);
    }

   public:
    static __device__ __forceinline__ void run(const IntegerBottleneckArgs& args) {
        constexpr int FIRST_CHUNKS = First::STAGES * First::STAGE_CHUNKS;
        static_assert(Stream::CHUNKS <= FIRST_CHUNKS, "the later weights fit the first convolution's ring");
        __shared__ __align__(gemm::ROW_ALIGNMENT) uint4 ring[FIRST_CHUNKS];
        const ConvArgs& first = args.chain.first;
        const int first_row = blockIdx.x * Rows, slabs = first.main.slabs;

        WindowGather<First, false> gather(first, first_row, 0);
        ptx::await_inputs();
        gemm::MainLoop<First, decltype(gather)> loop(ring, gather, {first.weights.packed, Narrow, slabs}, {}, 0);
        typename gemm::Fragments<First>::Sums sums = {};
        loop.run(sums, slabs);
        __syncthreads();

        Stream stream(ring, first.weights.packed + slabs * Narrow * gemm::SLAB, first.weights.slabs - slabs);
        const gemm::Rows rows{first_row + chain::row_in_block<SETS>(), first.rows};
        Operand operands[OPERANDS];
#pragma unroll
        for (int i = 0; i < 2 * SETS && Projected > 0; ++i) {
            const half* pixel = projected_pixel(args.chain, rows.top + 8 * i);
#pragma unroll
            for (int group = 0; group < Projected / gemm::CHANNEL_GROUP; ++group)
                integer::put(operands[STAGE_SLABS + group / integer::SLAB_GROUPS], group, i,
                             load_bytes(pixel, gemm::channel_of(group)));
        }
        integer::for_each_chunk(sums, first.bias, 0, [&](int group, int i, const Chunk& x) {
            integer::put(operands[group / integer::SLAB_GROUPS], group, i, args.first.round(x, true));
        });
        if (args.chain.narrowed) {
            widen<true>(operands, stream, args, rows);
        } else {
            widen<false>(operands, stream, args, rows);
        }
    }
};

// Named for the narrow channels and the projected channels.
#define INTEGER_BOTTLENECK_VARIANT(name, rows, columns, threads, projected)                     \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(IntegerBottleneckArgs args) { \
        IntegerBottleneck<columns, projected, rows, threads / WARP>::run(args);                 \
    }

INTEGER_BOTTLENECK_VARIANT(integer_bottleneck_64_0, 128, 64, 128, 0)
INTEGER_BOTTLENECK_VARIANT(integer_bottleneck_64_64, 128, 64, 128, 64)
INTEGER_BOTTLENECK_VARIANT(integer_bottleneck_128_0, 128, 128, 256, 0)
INTEGER_BOTTLENECK_VARIANT(integer_bottleneck_128_256, 128, 128, 256, 256)
