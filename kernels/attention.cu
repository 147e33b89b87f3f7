// Fused self-attention on tensor cores, for heads of 64. Scores never leave registers.
//
// A token's row holds every head's query, then keys, then values. Block (x, y, z) takes 64 queries of head y of image z,
// 16 for each warp, and walks the keys 64 at a time with a running maximum and sum.
#include "ptx.cuh"
#include "reduce.cuh"

struct AttentionArgs {
    const half* input;
    half* output;
    int tokens, channels;
};

namespace attend {

constexpr int HEAD = 64, BLOCK = 64, THREADS = 128;
constexpr int ROW_CHUNKS = HEAD / CHUNK;
// 1 / sqrt(64), times log2(e) for exp2.
constexpr float SCORE_SCALE = 0.125f * 1.44269504f;

using Tile = uint4[BLOCK * ROW_CHUNKS];

__device__ __forceinline__ int swizzle(int row, int chunk) { return row * ROW_CHUNKS + (chunk ^ row % 8); }
__device__ __forceinline__ int lane() { return threadIdx.x % WARP; }

// Rows past the last token are zeros.
__device__ __forceinline__ void load_tile(Tile& tile, const half* column, int first_token, const AttentionArgs& args) {
#pragma unroll
    for (int pass = 0; pass < BLOCK * ROW_CHUNKS / THREADS; ++pass) {
        const int row = (pass * THREADS + threadIdx.x) / ROW_CHUNKS, chunk = threadIdx.x % ROW_CHUNKS;
        const half* source = column + (first_token + row) * 3 * args.channels + chunk * CHUNK;
        tile[swizzle(row, chunk)] = first_token + row < args.tokens ? load_bits(source) : make_uint4(0, 0, 0, 0);
    }
}

// A thread holds parts of two queries' rows: index 0 is row lane / 4, and index 1 is eight rows further on.
struct Rows {
    uint32_t queries[HEAD / 16][4];
    float output[HEAD / 8][4] = {};
    float maximum[2] = {-INFINITY, -INFINITY};
    float sum[2] = {};

    // Only the first `count` keys are real, and groups of 16 past them are skipped.
    __device__ __forceinline__ void add(const Tile& keys, const Tile& values, int count) {
        float scores[BLOCK / 8][4] = {};
#pragma unroll
        for (int group = 0; group < BLOCK / 16; ++group) {
            if (16 * group >= count) continue;
#pragma unroll
            for (int k = 0; k < HEAD / 16; ++k) {
                uint32_t key[4];
                ptx::load_matrices(key, keys + swizzle(16 * group + lane() / 16 * 8 + lane() % 8, 2 * k + lane() / 8 % 2));
                ptx::mma_16x8x16(scores[2 * group], queries[k], key[0], key[1]);
                ptx::mma_16x8x16(scores[2 * group + 1], queries[k], key[2], key[3]);
            }
        }
        weigh<0>(scores, count);
        weigh<1>(scores, count);
#pragma unroll
        for (int group = 0; group < BLOCK / 16; ++group) {
            if (16 * group >= count) continue;
            const float(&low)[4] = scores[2 * group], (&high)[4] = scores[2 * group + 1];
            const uint32_t weights[4] = {narrow_pair(low[0], low[1]), narrow_pair(low[2], low[3]),
                                         narrow_pair(high[0], high[1]), narrow_pair(high[2], high[3])};
#pragma unroll
            for (int n = 0; n < HEAD / 16; ++n) {
                uint32_t value[4];
                ptx::load_transposed(value, values + swizzle(16 * group + lane() % 16, 2 * n + lane() / 16));
                ptx::mma_16x8x16(output[2 * n], weights, value[0], value[1]);
                ptx::mma_16x8x16(output[2 * n + 1], weights, value[2], value[3]);
            }
        }
    }

    // Turns one row's scores into weights under the new maximum, and rescales what has been summed so far.
    template <int Row>
    __device__ __forceinline__ void weigh(float (&scores)[BLOCK / 8][4], int count) {
        float highest = maximum[Row];
#pragma unroll
        for (int i = 0; i < BLOCK / 4; ++i) {
            float& score = scores[i / 2][2 * Row + i % 2];
            score = i / 2 * 8 + lane() % 4 * 2 + i % 2 < count ? score * SCORE_SCALE : -INFINITY;
            highest = fmaxf(highest, score);
        }
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
        highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
        const float fade = exp2f(maximum[Row] - highest);
        maximum[Row] = highest;
        sum[Row] *= fade;
#pragma unroll
        for (int i = 0; i < BLOCK / 4; ++i) {
            float& score = scores[i / 2][2 * Row + i % 2];
            score = exp2f(score - highest);
            sum[Row] += score;
            output[i / 2][2 * Row + i % 2] *= fade;
        }
    }

    __device__ __forceinline__ void store(Tile& tile, int first_row) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            sum[row] += __shfl_xor_sync(ALL_LANES, sum[row], 1);
            sum[row] += __shfl_xor_sync(ALL_LANES, sum[row], 2);
            const float scale = __fdividef(1.0f, sum[row]);
#pragma unroll
            for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk) {
                uint32_t* pairs = reinterpret_cast<uint32_t*>(tile + swizzle(first_row + 8 * row + lane() / 4, chunk));
                pairs[lane() % 4] = narrow_pair(output[chunk][2 * row] * scale, output[chunk][2 * row + 1] * scale);
            }
        }
    }
};

static_assert(HEAD == BLOCK, "`weigh` walks scores and output in one loop");

}  // namespace attend

extern "C" __global__ void __launch_bounds__(attend::THREADS) attention(AttentionArgs args) {
    using namespace attend;
    __shared__ Tile queries, keys, values;
    const half* column = args.input + blockIdx.z * args.tokens * 3 * args.channels + blockIdx.y * HEAD;
    const int first_query = blockIdx.x * BLOCK, warp_row = threadIdx.x / WARP * 16;
    const bool has_queries = first_query + warp_row < args.tokens;

    Rows rows;
    load_tile(queries, column, first_query, args);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < HEAD / 16; ++k)
        ptx::load_matrices(rows.queries[k], queries + swizzle(warp_row + lane() % 16, 2 * k + lane() / 16));

    for (int first_key = 0; first_key < args.tokens; first_key += BLOCK) {
        load_tile(keys, column + args.channels, first_key, args);
        load_tile(values, column + 2 * args.channels, first_key, args);
        __syncthreads();
        if (has_queries) rows.add(keys, values, args.tokens - first_key);
        __syncthreads();
    }
    if (!has_queries) return;

    // Out through the warp's own rows of the query tile, so that stores are whole chunks.
    rows.store(queries, warp_row);
    __syncwarp();
    for (int row = warp_row + lane() / ROW_CHUNKS; row < warp_row + 16; row += WARP / ROW_CHUNKS) {
        if (first_query + row >= args.tokens) break;
        half* target = args.output + (blockIdx.z * args.tokens + first_query + row) * args.channels + blockIdx.y * HEAD;
        reinterpret_cast<uint4*>(target)[lane() % ROW_CHUNKS] = queries[swizzle(row, lane() % ROW_CHUNKS)];
    }
}
