// A block's tile, and the ring of swizzled shared-memory stages through which its operands arrive, a slab at a time.
#pragma once
#include "primitives/chunk.cuh"
#include "primitives/ptx.cuh"

namespace gemm {

HOST_VISIBLE constexpr int SLAB = 32;
constexpr int CHUNKS_PER_ROW = SLAB / CHUNK;
// The two halves of a row then differ by one bit of their addresses.
constexpr int ROW_ALIGNMENT = CHUNKS_PER_ROW * sizeof(uint4);
HOST_VISIBLE constexpr int CHANNEL_GROUP = 32;

template <int Rows, int Columns, int AsyncStages, int Rank = 0, int WarpsDown = 2, int WarpsAcross = 2>
struct Tile {
    using Sum = float;
    static constexpr int ROWS = Rows, COLUMNS = Columns, WARPS_ACROSS = WarpsAcross;
    static constexpr int THREADS = WarpsDown * WarpsAcross * WARP, ROWS_PER_PASS = THREADS / CHUNKS_PER_ROW;
    static constexpr bool HAS_LORA = Rank > 0;
    static constexpr int RANK_FRAGMENTS = Rank / 8;
    static constexpr int A_PASSES = Rows / ROWS_PER_PASS, W_PASSES = Columns / ROWS_PER_PASS;
    static constexpr int W_END = A_PASSES + W_PASSES;
    static constexpr int PASSES = W_END + HAS_LORA;
    static constexpr int WARP_ROWS = Rows / WarpsDown, WARP_COLUMNS = Columns / WarpsAcross;
    // A stage holds A's rows, then W's, then 16 for each adapter.
    static constexpr int STAGE_CHUNKS = PASSES * THREADS, STAGE_BYTES = STAGE_CHUNKS * sizeof(uint4);
    // Turing loads slabs into registers, and so many at a time that DRAM answers while they are multiplied. Staggering
    // them would gain nothing: ptxas has one counter for all the loads in flight, and a wait is for all.
    static constexpr int WARP_AREA = WARP_ROWS * WARP_COLUMNS;
    static constexpr int HELD = HAS_ASYNC_COPY || Rows == 0 || WARP_AREA > 2048 ? 1
                                : WARP_AREA > 1024                              ? 2
                                : WARP_AREA > 512                               ? 3
                                                                                : 5;
    static constexpr int STAGES = HAS_ASYNC_COPY ? AsyncStages : HELD > 1 ? HELD : 2;
    static_assert(Rank == 0 || Rank == 8 || Rank == 16, "both adapters share one slab");
    static_assert(Rank == 0 || (WarpsDown == 2 && WarpsAcross == 2), "each warp across takes one adapter");
    static_assert(WARP_ROWS % 16 == 0, "a warp covers whole 16-row fragments");
    static_assert(WARP_COLUMNS % CHANNEL_GROUP == 0, "a warp covers whole permuted channel groups");
    static_assert(STAGES * STAGE_BYTES <= 48 * 1024, "two blocks must fit an L4's shared memory");
};

HOST_VISIBLE struct Weights {
    const half* packed;
    int padded_columns;
    int slabs;
};

// The retain adapter comes first, then the forget adapter.
HOST_VISIBLE struct Lora {
    // [K / 32][adapter][16][32]
    const half* down;
    // One slab, packed as W is. Adapter i starts at column i * Rank.
    const half* up;
    // route.cu's output.
    const float* routes;
    float retain_scale, forget_scale;
};

// Rows are 64 bytes, so the eight rows of one ldmatrix fall on different banks if each pair takes another chunk.
__device__ __forceinline__ int swizzle(int row, int chunk) { return row * CHUNKS_PER_ROW + (chunk ^ (row / 2 % 4)); }

// The row and chunk that this thread copies in each pass over a stage.
__device__ __forceinline__ int copied_row() { return threadIdx.x / CHUNKS_PER_ROW; }
__device__ __forceinline__ int copied_chunk() { return threadIdx.x % CHUNKS_PER_ROW; }

// Stages are told by their offsets in bytes, which an address takes with no shift.
__device__ __forceinline__ uint4* at(uint4* place, int offset) {
    return reinterpret_cast<uint4*>(reinterpret_cast<char*>(place) + offset);
}

// Brings slabs into the ring: by cp.async, or on Turing through `T::HELD` slots of registers.
template <class T, class Gather>
struct Pipeline {
    uint4 *own_chunk, *own_weights;
    Gather gather;
    const half* weights;
    int weights_step;
    int slabs_left;
    const half *down, *up;
#if !HAS_ASYNC_COPY
    uint4 held[T::HELD][T::PASSES] = {};
#endif

    __device__ __forceinline__ Pipeline(uint4* ring, const Gather& gather, const Weights& w, const Lora& lora,
                                        int first_column)
        : own_chunk(ring + swizzle(copied_row(), copied_chunk())),
          own_weights(ring + swizzle(T::ROWS + weights_row(), copied_chunk())),
          gather(gather),
          weights(w.packed + (first_column + weights_row()) * SLAB + copied_chunk() * CHUNK),
          weights_step(w.padded_columns * SLAB),
          slabs_left(w.slabs + T::HAS_LORA),
          down(lora.down + threadIdx.x * CHUNK),
          up(lora.up + (first_column + weights_row()) * SLAB + copied_chunk() * CHUNK) {}

    // A warp's passes over W are neighbours, so that they differ by offsets that fit the instruction.
    static __device__ __forceinline__ int weights_row() {
        return threadIdx.x / WARP * T::W_PASSES * 8 + copied_row() % 8;
    }

    __device__ __forceinline__ uint4* target(int offset, int pass) const {
        const bool is_weights = pass >= T::A_PASSES && pass < T::W_END;
        return is_weights ? at(own_weights, offset) + (pass - T::A_PASSES) * WARP
                          : at(own_chunk, offset) + pass * T::THREADS;
    }

    // Starts the next slab, if there is one, on its way to the stage at `offset`. It has no branch.
    __device__ __forceinline__ void fetch(int offset, int slot = 0) {
        const bool is_wanted = slabs_left-- > 0;
        const typename Gather::Tap tap = gather.next();
#pragma unroll
        for (int pass = 0; pass < T::PASSES; ++pass) {
            bool is_present = true;
            const half* source = pass < T::A_PASSES ? gather.chunk(tap, pass, is_present)
                                 : pass < T::W_END  ? weights + (pass - T::A_PASSES) * WARP * CHUNK
                                                    : down;
#if HAS_ASYNC_COPY
            ptx::copy_async(target(offset, pass), source, is_present, is_wanted);
#else
            held[slot][pass] = ptx::load_or_zeros(source, pass >= T::A_PASSES || (is_present && is_wanted));
#endif
        }
#if HAS_ASYNC_COPY
        ptx::commit_copies();
#else
        // Past the end, it reads the last weights again.
        if (slabs_left <= 0) return;
#endif
        weights += weights_step;
        down += T::THREADS * CHUNK;
    }

    // Makes the oldest of `InFlight` slabs readable at `offset`, or on Turing all that are held. Every warp has then
    // left the stage before it.
    template <int InFlight = T::STAGES - 1>
    __device__ __forceinline__ void land(int offset) {
#if HAS_ASYNC_COPY
        ptx::wait_for_copies<InFlight - 1>();
#else
        if (T::HELD > 1) __syncthreads();
#pragma unroll
        for (int i = 0; i < T::HELD * T::PASSES; ++i)
            *target(offset + i / T::PASSES * T::STAGE_BYTES, i % T::PASSES) = held[i / T::PASSES][i % T::PASSES];
#endif
        __syncthreads();
    }

    static __device__ __forceinline__ int stage_after(int offset) {
        return offset == (T::STAGES - 1) * T::STAGE_BYTES ? 0 : offset + T::STAGE_BYTES;
    }
};

__device__ __forceinline__ int lane() { return threadIdx.x % WARP; }

// This lane's addresses in 16 rows of A from `first_row` on, or of W, for each half of a slab.
template <bool IsA>
struct FragmentSource {
    uint32_t halves[2];

    __device__ __forceinline__ FragmentSource(const uint4* slab, int first_row) {
        const int row = IsA ? lane() % 16 : lane() / 16 * 8 + lane() % 8, chunk = IsA ? lane() / 16 : lane() / 8 % 2;
        halves[0] = ptx::shared_address(slab + swizzle(first_row + row, chunk));
        ptx::keep(halves[0]);
        halves[1] = halves[0] ^ 2 * sizeof(uint4);
    }

    // One fragment of A, or two of W. `row` is a multiple of 16.
    __device__ __forceinline__ void load(uint32_t (&fragments)[4], int offset, int row, int half_slab) const {
        ptx::load_matrices(fragments, halves[half_slab] + offset + row * CHUNKS_PER_ROW * sizeof(uint4));
    }
};

using RowSource = FragmentSource<true>;
using ColumnSource = FragmentSource<false>;

}  // namespace gemm
