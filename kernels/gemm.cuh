// The tensor-core main loop: sums[M, N] = A[M, K] * W[N, K]^T in fp16 with fp32 sums.
//
// K advances in slabs of 32 through a ring of swizzled shared-memory stages. Where A's rows come from (`Gather`) and
// what becomes of the sums (`Epilogue`) are the caller's.
//
// W is packed as [K / 32][padded N][32]. Within each 32 rows it is permuted so that the sums which mma leaves in one
// thread are eight neighbouring channels: the epilogue then moves 16 bytes at a time without shared memory.
//
// With LoRA, both adapters' down projections ride along as extra columns, one adapter for each warp across. Their sums,
// masked by each row's route, then stand in for A in one more slab, whose W is the up projections.
#pragma once
#include "chunk.cuh"
#include "ptx.cuh"
#include "route.cuh"

namespace gemm {

constexpr int THREADS = 128;
constexpr int SLAB = 32;
constexpr int CHUNKS_PER_ROW = SLAB / CHUNK;
constexpr int ROWS_PER_PASS = THREADS / CHUNKS_PER_ROW;
constexpr int CHANNEL_GROUP = 32;

// A block's tile, shared among 2x2 warps.
template <int Rows, int Columns, int AsyncStages, int Rank = 0>
struct Tile {
    static constexpr int ROWS = Rows, COLUMNS = Columns;
    static constexpr bool HAS_LORA = Rank > 0;
    static constexpr int RANK_FRAGMENTS = Rank / 8;
    static constexpr int STAGES = HAS_ASYNC_COPY ? AsyncStages : 2;
    static constexpr int A_PASSES = Rows / ROWS_PER_PASS, W_END = (Rows + Columns) / ROWS_PER_PASS;
    static constexpr int PASSES = W_END + HAS_LORA;
    static constexpr int WARP_ROWS = Rows / 2, WARP_COLUMNS = Columns / 2;
    // A stage holds A's rows, then W's, then 16 for each adapter.
    static constexpr int STAGE_CHUNKS = PASSES * THREADS;
    static_assert(Rank == 0 || Rank == 8 || Rank == 16, "both adapters share one slab");
    static_assert(WARP_ROWS % 16 == 0, "a warp covers whole 16-row fragments");
    static_assert(WARP_COLUMNS % CHANNEL_GROUP == 0, "a warp covers whole permuted channel groups");
    static_assert(STAGES * STAGE_CHUNKS * 16 <= 48 * 1024, "two blocks must fit an L4's shared memory");
};

struct Weights {
    const half* packed;
    int padded_columns;
    int slabs;
};

// The retain adapter comes first, then the forget adapter.
struct Lora {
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

// Brings slabs into the ring: by cp.async, or on Turing through registers, one slab ahead.
template <class T, class Gather>
struct Pipeline {
    uint4* own_chunk;
    Gather& gather;
    const half* weights;
    int weights_step;
    int slabs_left;
    const half *down, *up;
#if !HAS_ASYNC_COPY
    uint4 held[T::PASSES];
#endif

    __device__ __forceinline__ Pipeline(uint4* ring, Gather& gather, const Weights& w, const Lora& lora, int first_column)
        : own_chunk(ring + swizzle(copied_row(), copied_chunk())),
          gather(gather),
          weights(w.packed + first_column * SLAB + threadIdx.x * CHUNK),
          weights_step(w.padded_columns * SLAB),
          slabs_left(w.slabs + T::HAS_LORA),
          down(lora.down + threadIdx.x * CHUNK),
          up(lora.up + first_column * SLAB + threadIdx.x * CHUNK) {}

    // Starts the next slab on its way to `stage`.
    __device__ __forceinline__ void fetch(int stage) {
        if (slabs_left-- > 0) {
            const bool is_up = T::HAS_LORA && slabs_left == 0;
            if (is_up) weights = up;
#pragma unroll
            for (int pass = 0; pass < T::PASSES; ++pass) {
                bool present = true;
                const half* source = pass < T::A_PASSES ? gather.chunk(pass, present)
                                                        : weights + (pass - T::A_PASSES) * THREADS * CHUNK;
                if (pass == T::W_END) source = is_up ? up : down;
#if HAS_ASYNC_COPY
                ptx::copy_async(own_chunk + stage * T::STAGE_CHUNKS + pass * THREADS, source, present);
#else
                held[pass] = present ? load_bits(source) : make_uint4(0, 0, 0, 0);
#endif
            }
            gather.advance();
            weights += weights_step;
            down += THREADS * CHUNK;
        }
#if HAS_ASYNC_COPY
        ptx::commit_copies();
#endif
    }

    // Makes the oldest slab in flight readable in `stage`. Every warp has then left the stage before it.
    __device__ __forceinline__ void land(int stage) {
#if HAS_ASYNC_COPY
        ptx::wait_for_copies<T::STAGES - 2>();
#else
#pragma unroll
        for (int pass = 0; pass < T::PASSES; ++pass) own_chunk[stage * T::STAGE_CHUNKS + pass * THREADS] = held[pass];
#endif
        __syncthreads();
    }
};

__device__ __forceinline__ int lane() { return threadIdx.x % WARP; }
__device__ __forceinline__ int warp_down() { return threadIdx.x / WARP / 2; }
__device__ __forceinline__ int warp_across() { return threadIdx.x / WARP % 2; }

// One warp's operands for 16 columns of K.
template <class T>
struct Fragments {
    static constexpr int DOWN = T::WARP_ROWS / 16, ACROSS = T::WARP_COLUMNS / 16;
    // The down projection's sums follow W's.
    using Sums = float[DOWN][2 * ACROSS + T::RANK_FRAGMENTS][4];

    uint32_t a[DOWN][4];
    uint32_t w[ACROSS + T::HAS_LORA][4];

    __device__ __forceinline__ void load(const uint4* stage, int half_slab) {
        const uint4* a_row = stage + swizzle(warp_down() * T::WARP_ROWS + lane() % 16, 2 * half_slab + lane() / 16);
        const uint4* w_row = stage + swizzle(T::ROWS + warp_across() * T::WARP_COLUMNS + lane() / 16 * 8 + lane() % 8,
                                             2 * half_slab + lane() / 8 % 2);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) ptx::load_matrices(a[i], a_row + i * 16 * CHUNKS_PER_ROW);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) ptx::load_matrices(w[j], w_row + j * 16 * CHUNKS_PER_ROW);
        if constexpr (T::HAS_LORA) {
            const int rows_on = T::COLUMNS + warp_across() * (16 - T::WARP_COLUMNS);
            ptx::load_matrices(w[ACROSS], w_row + rows_on * CHUNKS_PER_ROW);
        }
    }

    template <int Columns = 2 * ACROSS + T::RANK_FRAGMENTS>
    __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
#pragma unroll
            for (int j = 0; j < Columns; ++j)
                ptx::mma_16x8x16(sums[i][j], a[i], w[j / 2][j % 2 * 2], w[j / 2][j % 2 * 2 + 1]);
        }
    }
};

// `stage` holds the up projections. `image_of` maps a row to its image.
template <class T, class ImageOf>
__device__ __forceinline__ void add_low_rank_term(typename Fragments<T>::Sums& sums, uint4* stage, const Lora& lora,
                                                  int first_row, const ImageOf& image_of) {
    constexpr int W_FRAGMENTS = 2 * Fragments<T>::ACROSS;
    const bool is_forget_warp = warp_across() == 1;
    const float scale = is_forget_warp ? lora.forget_scale : lora.retain_scale;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < T::WARP_ROWS / 8; ++r) {
        const int row = warp_down() * T::WARP_ROWS + 8 * r + lane() / 4;
        const bool is_chosen = (lora.routes[ROUTE_FIELDS * image_of(first_row + row)] == ROUTE_FORGET) == is_forget_warp;
#pragma unroll
        for (int f = 0; f < T::RANK_FRAGMENTS; ++f) {
            const float* pair = &sums[r / 2][W_FRAGMENTS + f][r % 2 * 2];
            uint4* chunk = stage + swizzle(row, warp_across() * T::RANK_FRAGMENTS + f);
            reinterpret_cast<uint32_t*>(chunk)[lane() % 4] = is_chosen ? narrow_pair(scale * pair[0], scale * pair[1]) : 0;
        }
    }
    __syncthreads();
#pragma unroll
    for (int half_slab = 0; half_slab < T::RANK_FRAGMENTS; ++half_slab) {
        Fragments<T> fragments;
        fragments.load(stage, half_slab);
        fragments.template multiply<W_FRAGMENTS>(sums);
    }
}

// Hands the epilogue this thread's sums, one chunk of channels at a time, for rows `row`, `row + 8`, ...
template <class T, class Epilogue>
__device__ __forceinline__ void finish(const typename Fragments<T>::Sums& sums, int first_row, int first_column,
                                       const Epilogue& epilogue) {
    constexpr int ROWS = T::WARP_ROWS / 8;
    const int row = first_row + warp_down() * T::WARP_ROWS + lane() / 4;
    const int column = first_column + warp_across() * T::WARP_COLUMNS + lane() % 4 * CHUNK;
#pragma unroll
    for (int group = 0; group < T::WARP_COLUMNS / CHANNEL_GROUP; ++group) {
        Chunk chunks[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int i = 0; i < CHUNK; ++i) chunks[r][i] = sums[r / 2][group * 4 + i / 2][r % 2 * 2 + i % 2];
        }
        epilogue(chunks, row, column + group * CHANNEL_GROUP);
    }
}

template <class T, class Gather, class Epilogue>
__device__ __forceinline__ void run(Gather& gather, const Weights& weights, const Lora& lora, int first_row,
                                    int first_column, const Epilogue& epilogue) {
    __shared__ uint4 ring[T::STAGES * T::STAGE_CHUNKS];
    Pipeline<T, Gather> pipeline(ring, gather, weights, lora, first_column);
    typename Fragments<T>::Sums sums = {};
    Fragments<T> front, back;

    // Fill the ring.
#pragma unroll
    for (int stage = 0; stage < T::STAGES - 1; ++stage) pipeline.fetch(stage);
    pipeline.land(0);
    pipeline.fetch(T::STAGES - 1);
    front.load(ring, 0);

    // Each half of a slab is multiplied while the next half's fragments load.
    int stage = 0;
#pragma unroll 1
    for (int slab = 0; slab < weights.slabs; ++slab) {
        back.load(ring + stage * T::STAGE_CHUNKS, 1);
        front.multiply(sums);
        const int emptied = stage;
        stage = stage == T::STAGES - 1 ? 0 : stage + 1;
        pipeline.land(stage);
        // Turing holds a slab in registers, so it lets go of `front` and `back` while it works out addresses.
        if (!HAS_ASYNC_COPY) back.multiply(sums);
        pipeline.fetch(emptied);
        // After the last slab this reads a stale stage, which is cheaper than a branch.
        front.load(ring + stage * T::STAGE_CHUNKS, 0);
        if (HAS_ASYNC_COPY) back.multiply(sums);
    }

    if constexpr (T::HAS_LORA) {
        const auto image_of = [&](int row) { return gather.image_of(row); };
        add_low_rank_term<T>(sums, ring + stage * T::STAGE_CHUNKS, lora, first_row, image_of);
    }
    finish<T>(sums, first_row, first_column, epilogue);
}

}  // namespace gemm
