// The tensor-core main loop: sums[M, N] = A[M, K] * W[N, K]^T in fp16 with fp32 sums.
//
// K advances in slabs of 32 through a ring of swizzled shared-memory stages. Where A's rows come from (`Gather`) and
// what becomes of the sums (`Epilogue`) are the caller's.
//
// W is packed as [K / 32][padded N][32]. Within each 32 rows it is permuted so that the sums which mma leaves in one
// thread are eight neighbouring channels: the epilogue then moves 16 bytes at a time without shared memory.
#pragma once
#include "chunk.cuh"
#include "ptx.cuh"

namespace gemm {

constexpr int THREADS = 128;
constexpr int SLAB = 32;
constexpr int CHUNKS_PER_ROW = SLAB / CHUNK;
constexpr int ROWS_PER_PASS = THREADS / CHUNKS_PER_ROW;
constexpr int CHANNEL_GROUP = 32;

// A block's tile, shared among 2x2 warps.
template <int Rows, int Columns, int AsyncStages>
struct Tile {
    static constexpr int ROWS = Rows, COLUMNS = Columns;
    static constexpr int STAGES = HAS_ASYNC_COPY ? AsyncStages : 2;
    static constexpr int A_PASSES = Rows / ROWS_PER_PASS, PASSES = (Rows + Columns) / ROWS_PER_PASS;
    static constexpr int WARP_ROWS = Rows / 2, WARP_COLUMNS = Columns / 2;
    // A stage holds A's rows, then W's.
    static constexpr int STAGE_CHUNKS = (Rows + Columns) * CHUNKS_PER_ROW;
    static_assert(WARP_ROWS % 16 == 0, "a warp covers whole 16-row fragments");
    static_assert(WARP_COLUMNS % CHANNEL_GROUP == 0, "a warp covers whole permuted channel groups");
    static_assert(STAGES * STAGE_CHUNKS * 16 <= 48 * 1024, "two blocks must fit an L4's shared memory");
};

struct Weights {
    const half* packed;
    int padded_columns;
    int slabs;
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
#if !HAS_ASYNC_COPY
    uint4 held[T::PASSES];
#endif

    __device__ __forceinline__ Pipeline(uint4* ring, Gather& gather, const Weights& w, int first_column)
        : own_chunk(ring + swizzle(copied_row(), copied_chunk())),
          gather(gather),
          weights(w.packed + first_column * SLAB + threadIdx.x * CHUNK),
          weights_step(w.padded_columns * SLAB),
          slabs_left(w.slabs) {}

    // Starts the next slab on its way to `stage`.
    __device__ __forceinline__ void fetch(int stage) {
        if (slabs_left-- > 0) {
#pragma unroll
            for (int pass = 0; pass < T::PASSES; ++pass) {
                bool present = true;
                const half* source = pass < T::A_PASSES ? gather.chunk(pass, present)
                                                        : weights + (pass - T::A_PASSES) * THREADS * CHUNK;
#if HAS_ASYNC_COPY
                ptx::copy_async(own_chunk + stage * T::STAGE_CHUNKS + pass * THREADS, source, present);
#else
                held[pass] = present ? load_bits(source) : make_uint4(0, 0, 0, 0);
#endif
            }
            gather.advance();
            weights += weights_step;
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
    using Sums = float[DOWN][2 * ACROSS][4];

    uint32_t a[DOWN][4];
    uint32_t w[ACROSS][4];

    __device__ __forceinline__ void load(const uint4* stage, int half_slab) {
        const uint4* a_row = stage + swizzle(warp_down() * T::WARP_ROWS + lane() % 16, 2 * half_slab + lane() / 16);
        const uint4* w_row = stage + swizzle(T::ROWS + warp_across() * T::WARP_COLUMNS + lane() / 16 * 8 + lane() % 8,
                                             2 * half_slab + lane() / 8 % 2);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) ptx::load_matrices(a[i], a_row + i * 16 * CHUNKS_PER_ROW);
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) ptx::load_matrices(w[j], w_row + j * 16 * CHUNKS_PER_ROW);
    }

    __device__ __forceinline__ void multiply(Sums& sums) const {
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
#pragma unroll
            for (int j = 0; j < 2 * ACROSS; ++j)
                ptx::mma_16x8x16(sums[i][j], a[i], w[j / 2][j % 2 * 2], w[j / 2][j % 2 * 2 + 1]);
        }
    }
};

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
__device__ __forceinline__ void run(Gather& gather, const Weights& weights, int first_row, int first_column,
                                    const Epilogue& epilogue) {
    __shared__ uint4 ring[T::STAGES * T::STAGE_CHUNKS];
    Pipeline<T, Gather> pipeline(ring, gather, weights, first_column);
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

    finish<T>(sums, first_row, first_column, epilogue);
}

}  // namespace gemm
