// Fused self-attention on tensor cores. Scores never leave registers.
//
// A token's row holds every head's query, then keys, then values. A block takes head y of image z, and each warp 16
// queries. Keys pass through a ring, with a running maximum and sum. The ring holds all of a usual crop's at once.
//
// Heads of 64 have a kernel to themselves. Others are padded with zeros to rows of 64 or 128, and the products that
// would see only zeros are skipped.
#include "primitives/levels.cuh"
#include "primitives/reduce.cuh"

HOST_VISIBLE struct AttentionArgs {
    const half* input;
    half* output;
    Levels levels;
    int tokens, channels;
    int head_size;
    // 1 / sqrt(head_size), for exp2.
    float score_scale;
};

namespace attend {

HOST_VISIBLE constexpr int WARP_QUERIES = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % WARP; }

// A stage holds so many KEYS, in rows of HEAD channels.
template <int HEAD, int KEYS, int STAGES, bool IS_PADDED>
struct Attention {
    static constexpr int ROW_CHUNKS = HEAD / CHUNK;

    static __device__ __forceinline__ bool has_channel(const AttentionArgs& args, int channel) {
        return !IS_PADDED || channel < args.head_size;
    }

    struct Stage {
        uint4 keys[KEYS * ROW_CHUNKS], values[KEYS * ROW_CHUNKS];
    };

    static __device__ __forceinline__ int swizzle(int row, int chunk) { return row * ROW_CHUNKS + (chunk ^ row % 8); }

    // Rows past the last token are zeros, and so are channels past the head.
    static __device__ __forceinline__ void fetch(uint4* tile, int rows, const half* column, int first_token,
                                                 const AttentionArgs& args) {
        const int chunk = threadIdx.x % ROW_CHUNKS;
#pragma unroll 1
        for (int row = threadIdx.x / ROW_CHUNKS; row < rows; row += blockDim.x / ROW_CHUNKS) {
            const bool present = first_token + row < args.tokens && has_channel(args, chunk * CHUNK);
            const half* source = column + (present ? (first_token + row) * 3 * args.channels + chunk * CHUNK : 0);
#if HAS_ASYNC_COPY
            ptx::copy_async(tile + swizzle(row, chunk), source, present);
#else
            tile[swizzle(row, chunk)] = present ? load_bits(source) : uint4{};
#endif
        }
    }

    // A thread holds parts of two queries' rows: index 0 is row lane / 4, and index 1 is eight rows further on.
    struct Rows {
        const AttentionArgs& args;
        float output[HEAD / 8][4] = {};
        float maximum[2] = {-INFINITY, -INFINITY};
        float sum[2] = {};

        // Only the first `count` keys are real.
        __device__ __forceinline__ void add(const uint4* queries, const Stage& stage, int count) {
            float scores[KEYS / 8][4] = {};
#pragma unroll 1
            for (int k = 0; k < HEAD / 16 && has_channel(args, 16 * k); ++k) {
                uint32_t query[4];
                ptx::load_matrices(query, queries + swizzle(lane() % 16, 2 * k + lane() / 16));
#pragma unroll
                for (int group = 0; group < KEYS / 16; ++group) {
                    uint32_t key[4];
                    ptx::load_matrices(
                        key, stage.keys + swizzle(16 * group + lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
                    ptx::mma_16x8x16(scores[2 * group], query, key[0], key[1]);
                    ptx::mma_16x8x16(scores[2 * group + 1], query, key[2], key[3]);
                }
            }
            if (count < KEYS) {
#pragma unroll
                for (int i = 0; i < KEYS / 2; ++i)
                    if (i / 4 * 8 + lane() % 4 * 2 + i % 2 >= count) scores[i / 4][i % 4] = -INFINITY;
            }
            weigh<0>(scores);
            weigh<1>(scores);
#pragma unroll
            for (int group = 0; group < KEYS / 16; ++group) {
                const float (&low)[4] = scores[2 * group], (&high)[4] = scores[2 * group + 1];
                const uint32_t weights[4] = {narrow_pair(low[0], low[1]), narrow_pair(low[2], low[3]),
                                             narrow_pair(high[0], high[1]), narrow_pair(high[2], high[3])};
#pragma unroll
                for (int n = 0; n < HEAD / 16; ++n) {
                    if (!has_channel(args, 16 * n)) break;
                    uint32_t value[4];
                    ptx::load_transposed(value, stage.values + swizzle(16 * group + lane() % 16, 2 * n + lane() / 16));
                    ptx::mma_16x8x16(output[2 * n], weights, value[0], value[1]);
                    ptx::mma_16x8x16(output[2 * n + 1], weights, value[2], value[3]);
                }
            }
        }

        // Turns one row's scores into weights under the new maximum, and rescales what has been summed so far.
        template <int Row>
        __device__ __forceinline__ void weigh(float (&scores)[KEYS / 8][4]) {
            float highest = maximum[Row];
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) highest = fmaxf(highest, scores[i / 2][2 * Row + i % 2]);
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
            const float fade = ptx::exp2((maximum[Row] - highest) * args.score_scale);
            maximum[Row] = highest;
            sum[Row] *= fade;
#pragma unroll
            for (int i = 0; i < KEYS / 4; ++i) {
                float& score = scores[i / 2][2 * Row + i % 2];
                score = ptx::exp2(fmaf(score, args.score_scale, -highest * args.score_scale));
                sum[Row] += score;
            }
#pragma unroll
            for (int i = 0; i < HEAD / 4; ++i) output[i / 2][2 * Row + i % 2] *= fade;
        }

        __device__ __forceinline__ void store(uint4* tile, int first_row) {
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                sum[row] += __shfl_xor_sync(ALL_LANES, sum[row], 1);
                sum[row] += __shfl_xor_sync(ALL_LANES, sum[row], 2);
                const float scale = __fdividef(1.0f, sum[row]);
#pragma unroll
                for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk) {
                    uint32_t* pairs =
                        reinterpret_cast<uint32_t*>(tile + swizzle(first_row + 8 * row + lane() / 4, chunk));
                    pairs[lane() % 4] = narrow_pair(output[chunk][2 * row] * scale, output[chunk][2 * row + 1] * scale);
                }
            }
        }
    };

    static __device__ __forceinline__ void run(const AttentionArgs& args) {
        extern __shared__ uint4 attention_memory[];
        Stage* ring = reinterpret_cast<Stage*>(attention_memory);
        uint4* queries = reinterpret_cast<uint4*>(ring + STAGES);
        const int first_channel = blockIdx.y * (IS_PADDED ? args.head_size : HEAD);
        const half* column = args.input + blockIdx.z * args.tokens * 3 * args.channels + first_channel;
        const int block_queries = blockDim.x / WARP * WARP_QUERIES, first_query = blockIdx.x * block_queries;
        const int warp_row = threadIdx.x / WARP * WARP_QUERIES;
        const bool has_queries = first_query + warp_row < args.tokens;
        const auto fetch_stage = [&](int turn) {
            if (turn * KEYS < args.tokens) {
                fetch(ring[turn % STAGES].keys, KEYS, column + args.channels, turn * KEYS, args);
                fetch(ring[turn % STAGES].values, KEYS, column + 2 * args.channels, turn * KEYS, args);
            }
#if HAS_ASYNC_COPY
            ptx::commit_copies();
#endif
        };

        ptx::await_inputs();
        fetch(queries, block_queries, column, first_query, args);
#pragma unroll
        for (int turn = 0; turn < STAGES; ++turn) fetch_stage(turn);

        Rows rows{args};
#pragma unroll 1
        for (int turn = 0; turn * KEYS < args.tokens; ++turn) {
#if HAS_ASYNC_COPY
            ptx::wait_for_copies<STAGES - 1>();
#endif
            __syncthreads();
            if (has_queries) rows.add(queries + warp_row * ROW_CHUNKS, ring[turn % STAGES], args.tokens - turn * KEYS);
            if ((turn + STAGES) * KEYS < args.tokens) __syncthreads();
            fetch_stage(turn + STAGES);
        }
        if (!has_queries) return;

        // Out through the warp's own rows of the query tile, so that stores are whole chunks.
        rows.store(queries, warp_row);
        __syncwarp();
        for (int row = warp_row + lane() / ROW_CHUNKS; row < warp_row + WARP_QUERIES; row += WARP / ROW_CHUNKS) {
            if (first_query + row >= args.tokens || !has_channel(args, lane() % ROW_CHUNKS * CHUNK)) break;
            const int chunk = lane() % ROW_CHUNKS, token = blockIdx.z * args.tokens + first_query + row;
            args.levels.store(args.output, token * args.channels + first_channel + chunk * CHUNK,
                              queries[swizzle(row, chunk)]);
        }
    }
};

}  // namespace attend

// The first that holds a head runs it. Each fits Turing's 64 KiB of shared memory.
#define ATTENTION_VARIANT(name, head, is_padded, keys, stages, warps, blocks)                                         \
    extern "C" __global__ void __launch_bounds__(warps* WARP, HAS_ASYNC_COPY ? blocks : 1) name(AttentionArgs args) { \
        attend::Attention<head, keys, stages, is_padded>::run(args);                                                  \
    }

ATTENTION_VARIANT(attention, 64, 0, 48, 3, 9, 2)
ATTENTION_VARIANT(attention_narrow, 64, 1, 48, 3, 8, 2)
ATTENTION_VARIANT(attention_wide, 128, 1, 32, 2, 6, 2)
