// The mma.sync main loop: sums[M, N] = A[M, K] * W[N, K]^T in fp16 with fp32 sums, or in bytes with integer
// sums. The loop moves two bytes as it moves a half, so only the product itself differs.
//
// K advances in slabs of 32 through the stages of ring.cuh. Where A's rows come from (`Gather`), how the sums start
// and what becomes of them are the caller's.
//
// W is packed as [K / 32][padded N][32]. Within each 32 rows it is permuted so that the sums which mma leaves in one
// thread are eight neighbouring channels: the epilogue then moves 16 bytes at a time without shared memory.
//
// With LoRA, both adapters' down projections ride along as extra columns, one adapter for each warp across. Their sums,
// masked by each row's route, then stand in for A in one more slab, whose W is the up projections.
#pragma once
#include "matching/route.cuh"
#include "products/sums.cuh"

namespace gemm {

template <class T>
__device__ __forceinline__ int warp_down() {
    return threadIdx.x / WARP / T::WARPS_ACROSS;
}
template <class T>
__device__ __forceinline__ int warp_across() {
    return threadIdx.x / WARP % T::WARPS_ACROSS;
}

// Where this block's tile lies, and this thread's first sum in it. Neighbouring blocks share their rows of A, and band
// blockIdx.y of W stays in L2 while they walk down it.
template <class T>
struct Place {
    int first_row, first_column, row, column;

    __device__ __forceinline__ explicit Place(int tiles_across)
        : first_row(blockIdx.x / tiles_across * T::ROWS),
          first_column((blockIdx.y * tiles_across + blockIdx.x % tiles_across) * T::COLUMNS),
          row(first_row + warp_down<T>() * T::WARP_ROWS + lane() / 4),
          column(first_column + warp_across<T>() * T::WARP_COLUMNS + channel_of(0)) {}
};

// One warp's operands for 16 columns of K.
template <class T>
struct Fragments {
    static constexpr int DOWN = T::WARP_ROWS / 16, ACROSS = T::WARP_COLUMNS / 16;
    // The down projection's sums follow W's.
    using Sums = typename T::Sum[DOWN][2 * ACROSS + T::RANK_FRAGMENTS][4];

    uint32_t a[DOWN][4];
    uint32_t w[ACROSS + T::HAS_LORA][4];

    __device__ __forceinline__ void load(const uint4* ring, int stage, int half_slab) {
        const RowSource rows(ring, warp_down<T>() * T::WARP_ROWS);
        const ColumnSource columns(ring, T::ROWS + warp_across<T>() * T::WARP_COLUMNS);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) rows.load(a[i], stage, 16 * i, half_slab);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) columns.load(w[j], stage, 16 * j, half_slab);
        if constexpr (T::HAS_LORA)
            ColumnSource(ring, T::ROWS + T::COLUMNS + warp_across<T>() * 16).load(w[ACROSS], stage, 0, half_slab);
    }

    template <int Columns = 2 * ACROSS + T::RANK_FRAGMENTS>
    __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
#pragma unroll
            for (int j = 0; j < Columns; ++j)
                ptx::multiply(sums[i][j], a[i], w[j / 2][j % 2 * 2], w[j / 2][j % 2 * 2 + 1]);
        }
    }
};

// `stage` holds the up projections. `image_of` maps a row to its image.
template <class T, class ImageOf>
__device__ __forceinline__ void add_low_rank_term(typename Fragments<T>::Sums& sums, uint4* stage, const Lora& lora,
                                                  int first_row, const ImageOf& image_of) {
    constexpr int W_FRAGMENTS = 2 * Fragments<T>::ACROSS;
    const bool is_forget_warp = warp_across<T>() == 1;
    const float scale = is_forget_warp ? lora.forget_scale : lora.retain_scale;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < T::WARP_ROWS / 8; ++r) {
        const int row = warp_down<T>() * T::WARP_ROWS + 8 * r + lane() / 4;
        const bool is_chosen =
            (lora.routes[ROUTE_FIELDS * image_of(first_row + row)] == ROUTE_FORGET) == is_forget_warp;
#pragma unroll
        for (int f = 0; f < T::RANK_FRAGMENTS; ++f) {
            const float* pair = &sums[r / 2][W_FRAGMENTS + f][r % 2 * 2];
            uint4* chunk = stage + swizzle(row, warp_across<T>() * T::RANK_FRAGMENTS + f);
            reinterpret_cast<uint32_t*>(chunk)[lane() % 4] =
                is_chosen ? narrow_pair(scale * pair[0], scale * pair[1]) : 0;
        }
    }
    __syncthreads();
#pragma unroll
    for (int half_slab = 0; half_slab < T::RANK_FRAGMENTS; ++half_slab) {
        Fragments<T> fragments;
        fragments.load(stage, 0, half_slab);
        fragments.template multiply<W_FRAGMENTS>(sums);
    }
}

// K has at most one turn, after which slabs come from elsewhere: a shortcut's windows, or the up projections.
template <class T, class Gather>
class MainLoop {
    using Sums = typename Fragments<T>::Sums;

    uint4* ring;
    Pipeline<T, Gather> pipeline;
    // How many slabs lie past the turn.
    const int turned_slabs;
    int stage = 0;
    Fragments<T> front, back;

    __device__ __forceinline__ void turn_if_due() {
        if (turned_slabs == 0 || pipeline.slabs_left != turned_slabs) return;
        if constexpr (T::HAS_LORA) {
            pipeline.weights = pipeline.down = pipeline.up;
        } else {
            pipeline.gather.turn();
        }
    }

    __device__ __forceinline__ void fetch_held() {
        const bool may_turn = turned_slabs > 0 && unsigned(pipeline.slabs_left - turned_slabs) < T::HELD;
        // Inside a branch the loads stay here. Otherwise ptxas spreads them among the products, towards their use.
        if (pipeline.slabs_left <= 0) return;
        if (T::HAS_LORA || T::HELD == 1 || may_turn) {
#pragma unroll
            for (int slot = 0; slot < T::HELD; ++slot) turn_if_due(), pipeline.fetch(0, slot);
        } else {
#pragma unroll
            for (int slot = 0; slot < T::HELD; ++slot) pipeline.fetch(0, slot);
        }
    }

    // Each half of a slab is multiplied while the next half's fragments load.
    __device__ __forceinline__ void multiply_slabs(Sums& sums, int count) {
#pragma unroll 1
        while (true) {
#pragma unroll
            for (int i = 1; i <= T::HELD; ++i) {
                back.load(ring, stage, 1);
                front.multiply(sums);
                const int emptied = stage;
                stage = T::HELD > 1 ? i % T::HELD * T::STAGE_BYTES : pipeline.stage_after(stage);
                if (i == T::HELD) pipeline.land(stage), HAS_ASYNC_COPY ? pipeline.fetch(emptied) : fetch_held();
                // After the last slab this reads a stale stage, which is cheaper than a branch.
                front.load(ring, stage, 0);
                back.multiply(sums);
                if (--count == 0) return;
            }
        }
    }

   public:
    // Starts to fill the ring.
    __device__ __forceinline__ MainLoop(uint4* ring, const Gather& gather, const Weights& weights, const Lora& lora,
                                        int first_column)
        : ring(ring),
          pipeline(ring, gather, weights, lora, first_column),
          turned_slabs(T::HAS_LORA ? 1 : gather.turned_slabs()) {
#if HAS_ASYNC_COPY
#pragma unroll 1
        for (int i = 0; i < T::STAGES; ++i) turn_if_due(), pipeline.fetch(i * T::STAGE_BYTES);
#else
        fetch_held();
#endif
    }

    // Returns the stage after the last slab's.
    __device__ __forceinline__ uint4* run(Sums& sums, int slabs) {
        pipeline.template land<T::STAGES>(0);
        if (!HAS_ASYNC_COPY) fetch_held();
        front.load(ring, 0, 0);
#if HAS_ASYNC_COPY
        // The loop is there twice, so that neither has to look for the turn.
        const int before_turn = pipeline.slabs_left - turned_slabs;
        if (turned_slabs > 0 && before_turn > 0) multiply_slabs(sums, before_turn), slabs -= before_turn;
        turn_if_due();
#endif
        multiply_slabs(sums, slabs);
        return at(ring, stage);
    }
};

}  // namespace gemm
