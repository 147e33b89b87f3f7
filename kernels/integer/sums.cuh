// How integer sums become values again, and how rounded values become the next product's operand.
//
// A layer's `bias` points to its lines: for each chunk of channels, their scales and then their shifts. The CPU does the
// same operations in the same order, so the two round to the same levels.
#pragma once
#include "primitives/levels.cuh"
#include "products/chain.cuh"
#include "products/gemm.cuh"

namespace integer {

// The channels in a slab.
HOST_VISIBLE constexpr int SLAB = 2 * gemm::SLAB;
constexpr int SLAB_GROUPS = SLAB / gemm::CHANNEL_GROUP;

template <int Rows, int Columns, int Stages, int WarpsDown, int WarpsAcross>
struct Tile : gemm::Tile<Rows, Columns, Stages, 0, WarpsDown, WarpsAcross> {
    using Sum = int;
};

struct Line {
    Chunk scale, shift;

    __device__ __forceinline__ Line(const float* lines, int channel)
        : scale(load_constant(lines + 2 * channel)), shift(load_constant(lines + 2 * channel + CHUNK)) {}

    template <int Fragments>
    __device__ __forceinline__ Chunk operator()(const int (&sums)[Fragments][4], int group, int below) const {
        Chunk x = gemm::chunk_of(sums, group, below);
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) x[i] = fmaf(x[i], scale[i], shift[i]);
        return x;
    }
};

// Makes this thread's chunk of a group, in its row 8 * `i`, part of an operand. Integer sums are the same in any order,
// so the host reorders W's K to suit, and nothing passes through shared memory.
template <int Sets>
__device__ __forceinline__ void put(chain::Operand<Sets>& slab, int group, int i, uint2 bytes) {
    uint32_t(&fragment)[4] = slab.fragments[i / 2][group % SLAB_GROUPS];
    fragment[i % 2] = bytes.x, fragment[2 + i % 2] = bytes.y;
}

// Calls use(group, i, values) for this thread's chunk of each group, in each of its rows 8 * i. The sums start at
// `channel` of the layer whose `lines` these are.
template <int Sets, int Fragments, class Use>
__device__ __forceinline__ void for_each_chunk(const int (&sums)[Sets][Fragments][4], const float* lines, int channel,
                                               const Use& use) {
    uint32_t groups = Fragments / gemm::GROUP_FRAGMENTS * (lines != nullptr);
    ptx::keep(groups);
#pragma unroll
    for (int group = 0; group < Fragments / gemm::GROUP_FRAGMENTS; ++group) {
        // It never ends here, but without the test ptxas spills a register of the widest tile on Turing.
        if (Fragments > 16 && group > 0 && group >= groups) break;
        const Line line(lines, channel + gemm::channel_of(group));
#pragma unroll
        for (int i = 0; i < 2 * Sets; ++i) use(group, i, line(sums[i / 2], group, i % 2));
    }
}

// Through a ReLU, to an 8-bit map with as many channels as the sums have columns. Rows past the end repeat the last
// one, and store its bits again.
template <int Sets, int Fragments>
__device__ __forceinline__ void store_rectified(const int (&sums)[Sets][Fragments][4], const float* lines,
                                                const Levels& levels, const gemm::Rows& rows, half* map) {
    for_each_chunk(sums, lines, 0, [&](int group, int i, const Chunk& x) {
        const int row = min(rows.top + 8 * i, rows.count - 1);
        store_bytes(map, row * 8 * Fragments + gemm::channel_of(group), levels.round(x, true));
    });
}

}  // namespace integer
