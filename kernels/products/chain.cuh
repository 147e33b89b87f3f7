// Products whose left operand stays in registers, so that one layer can feed the next without leaving the chip.
//
// A warp owns some sets of 16 rows, and every column.
#pragma once
#include "products/conv.cuh"

namespace chain {

HOST_VISIBLE constexpr int WARP_ROWS = 16;

template <int Sets = 1>
__device__ __forceinline__ int row_in_block() {
    return threadIdx.x / WARP * Sets * WARP_ROWS + gemm::lane() / 4;
}

// sums += a * w, from whole chunks of both. The order of K is free if they agree, but it is not the main loop's.
__device__ __forceinline__ void multiply_chunks(float (&sums)[4], const gemm::Group& a, uint4 w) {
    ptx::mma_16x8x16(sums, {a.top.x, a.bottom.x, a.top.y, a.bottom.y}, w.x, w.y);
    ptx::mma_16x8x16(sums, {a.top.z, a.bottom.z, a.top.w, a.bottom.w}, w.z, w.w);
}

// A chunk of a map, or zeros. The mask leaves each word where a product wants it; ptxas would copy a loaded one there
// again for every product.
__device__ __forceinline__ uint4 load_masked(const half* map, int place, bool is_present) {
    uint32_t mask = is_present ? ~0u : 0u;
    ptx::keep(mask);
    const uint4 bits = load_bits(map + (place & static_cast<int>(mask)));
    return make_uint4(bits.x & mask, bits.y & mask, bits.z & mask, bits.w & mask);
}

// One slab of a warp's rows of A, in the main loop's order, so that a chain gives the bits of its layers run apart.
template <int Sets>
struct Operand {
    uint32_t fragments[Sets][2][4];

    // Writes this thread's chunks of a set into a slab of shared memory. `rows` is where the warp's begin.
    static __device__ __forceinline__ void put(uint4* rows, int set, const gemm::Group& group) {
        uint4* own = rows + set * WARP_ROWS * gemm::CHUNKS_PER_ROW + gemm::swizzle(gemm::lane() / 4, gemm::lane() % 4);
        own[0] = group.top, own[8 * gemm::CHUNKS_PER_ROW] = group.bottom;
    }

    __device__ __forceinline__ void take(const uint4* rows) {
#pragma unroll
        for (int i = 0; i < 2 * Sets; ++i)
            gemm::RowSource(rows, 0).load(fragments[i / 2][i % 2], 0, i / 2 * WARP_ROWS, i % 2);
    }

    // Reorders chunks through the warp's own rows of `slab`.
    __device__ __forceinline__ void reorder(uint4* slab, const gemm::Group (&groups)[Sets]) {
        uint4* rows = own_rows(slab);
        __syncwarp();
#pragma unroll
        for (int set = 0; set < Sets; ++set) put(rows, set, groups[set]);
        __syncwarp();
        take(rows);
    }

    static __device__ __forceinline__ uint4* own_rows(uint4* slab) {
        return slab + threadIdx.x / WARP * Sets * WARP_ROWS * gemm::CHUNKS_PER_ROW;
    }
};

// A ring of weights alone, taken one stage after another. Each is [Columns][32].
template <int Columns, int Stages, int Warps>
struct Stream {
    using T = gemm::Tile<0, Columns, Stages, 0, Warps, 1>;
    static constexpr int CHUNKS = T::STAGES * T::STAGE_CHUNKS;

    struct NoRows {
        struct Tap {};
        __device__ __forceinline__ Tap next() { return {}; }
        __device__ __forceinline__ const half* chunk(Tap, int, bool&) const { return nullptr; }
    };

    uint4* ring;
    gemm::Pipeline<T, NoRows> pipeline;
    int stage = (T::STAGES - 1) * T::STAGE_BYTES;

    __device__ __forceinline__ Stream(uint4* ring, const half* weights, int slabs)
        : ring(ring), pipeline(ring, {}, {weights, Columns, slabs}, {}, 0) {
#pragma unroll
        for (int first = 0; first < T::STAGES - 1; ++first) pipeline.fetch(first * T::STAGE_BYTES);
    }

    // Moves to the next stage, and returns the one that it has left.
    __device__ __forceinline__ int land() {
        const int emptied = stage;
        stage = pipeline.stage_after(stage);
        pipeline.land(stage);
        return emptied;
    }

    __device__ __forceinline__ void advance() { pipeline.fetch(land()); }

    // sums += a * the stage's rows from `first_row` on.
    template <class Sum, int Sets, int Fragments>
    __device__ __forceinline__ void multiply(Sum (&sums)[Sets][Fragments][4], const Operand<Sets>& a,
                                             int first_row = 0) const {
#pragma unroll
        for (int i = 0; i < Fragments; ++i) {
            const int half_slab = i / (Fragments / 2), j = i % (Fragments / 2);
            uint32_t w[4];
            gemm::ColumnSource(ring, 0).load(w, stage, first_row + 16 * j, half_slab);
#pragma unroll
            for (int set = 0; set < Sets; ++set) {
                ptx::multiply(sums[set][2 * j], a.fragments[set][half_slab], w[0], w[1]);
                ptx::multiply(sums[set][2 * j + 1], a.fragments[set][half_slab], w[2], w[3]);
            }
        }
    }
};

}  // namespace chain
