// Hopper's main loop for conv.cu's convolutions and linears, on the same packed weights and behind the same epilogue.
//
// Blocks are persistent. One warp feeds a ring of stages by TMA, and runs ahead into the next tile while warpgroups
// multiply and store. A stage is 64 columns of K: A's rows, two slabs of W, and with LoRA two of the down projections.
// The low-rank sums, masked by route, then stand in for A in one more stage, as in gemm.cuh.
#include "conv.cuh"
#include "ptx_hopper.cuh"
#include "route.cuh"

#if HAS_WARPGROUP_MMA
namespace hopper {

constexpr int WARPGROUP = 128, DEPTH = 2 * gemm::SLAB;
constexpr int A_ROW_BYTES = 2 * DEPTH, W_ROW_BYTES = 2 * gemm::SLAB;
constexpr int DOWN_SLAB_BYTES = 32 * W_ROW_BYTES;
// Half of a multiprocessor's, so that one warpgroup's epilogue can overlap another block's products.
constexpr int SHARED_BYTES_PER_WARPGROUP = 112 * 1024;
constexpr int SWIZZLE_ALIGNMENT = 1024;

struct Args {
    ptx::TensorMap main, shortcut, weights, down, up;
    ConvArgs conv;
};

// Warpgroups lie one below another. Each holds DOWN x ACROSS parts, which are one wgmma each.
template <int Rows, int Columns, int Warpgroups, bool HasLora = false>
struct Tile {
    static constexpr int ROWS = Rows, COLUMNS = Columns, WARPGROUPS = Warpgroups;
    static constexpr bool HAS_LORA = HasLora;
    static constexpr int THREADS = Warpgroups * WARPGROUP + WARP, BLOCKS = 2 / Warpgroups;
    static constexpr int PART_COLUMNS = Columns < 128 ? Columns : 128;
    static constexpr int DOWN = Rows / Warpgroups / 64, ACROSS = Columns / PART_COLUMNS;
    static constexpr int W_START = Rows * A_ROW_BYTES, W_SLAB_BYTES = Columns * W_ROW_BYTES;
    static constexpr int DOWN_START = W_START + 2 * W_SLAB_BYTES, STAGE_BYTES = DOWN_START + HasLora * 2 * DOWN_SLAB_BYTES;
    static constexpr int STAGES = (Warpgroups * SHARED_BYTES_PER_WARPGROUP - SWIZZLE_ALIGNMENT) / STAGE_BYTES;
    static_assert(!HasLora || DOWN == 1, "one part down holds the low-rank sums");
};

// One side's place in the ring. A stage has two barriers: full, then empty.
template <class T>
struct Cursor {
    uint32_t ring, barriers;
    int stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t memory() const { return ring + stage * T::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const { return barriers + 16 * stage; }
    __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

    __device__ __forceinline__ void advance() {
        if (++stage == T::STAGES) stage = 0, parity ^= 1;
    }

    // The producer's wait, which passes at once on the first turn.
    __device__ __forceinline__ void claim(int bytes) const {
        ptx::wait(empty(), parity ^ 1);
        ptx::arrive_expecting(full(), bytes);
    }
};

// Calls work(first_row, first_column) for this block's tiles.
template <class T, class Work>
__device__ __forceinline__ void for_each_tile(const ConvArgs& conv, const Work& work) {
    const int tiles = (conv.rows + T::ROWS - 1) / T::ROWS * conv.tiles_across;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
        work(tile / conv.tiles_across * T::ROWS, tile % conv.tiles_across * T::COLUMNS);
}

// Loads one source's stages, whose weights start at `slab`.
template <class T>
__device__ __forceinline__ void load_source(const Args& args, const ConvSource& source, const ptx::TensorMap& map, int slab,
                                            int first_row, int first_column, Cursor<T>& at) {
    const Pixel pixel = args.conv.pixel_of(first_row);
    const int top = pixel.y * source.stride_y - source.padding_y, left = pixel.x * source.stride_x - source.padding_x;
    const bool is_matrix = source.kernel_height * source.kernel_width * source.stride_y == 1 && source.padding_y == 0;
    int kx = 0, ky = 0, channel = 0;
#pragma unroll 1
    for (const int end = slab + source.slabs; slab < end; slab += 2, at.advance()) {
        at.claim(T::STAGE_BYTES);
        if (is_matrix) {
            ptx::load_box(at.memory(), map, channel, first_row, at.full());
        } else {
            ptx::load_taps(at.memory(), map, channel, left, top, pixel.image, kx, ky, at.full());
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int row = (slab + i) * args.conv.weights.padded_columns + first_column;
            ptx::load_box(at.memory() + T::W_START + i * T::W_SLAB_BYTES, args.weights, 0, row, at.full());
        }
        if constexpr (T::HAS_LORA) ptx::load_box(at.memory() + T::DOWN_START, args.down, 0, 32 * slab, at.full());
        if ((channel += DEPTH) == source.channels) {
            channel = 0;
            if (++kx == source.kernel_width) kx = 0, ++ky;
        }
    }
}

template <class T>
__device__ __forceinline__ void produce(const Args& args, Cursor<T> at) {
    const ConvArgs& conv = args.conv;
    for_each_tile<T>(conv, [&](int first_row, int first_column) {
        // The epilogue then finds its residual in L2.
        constexpr int LINE = 64, LINES = (T::COLUMNS + LINE - 1) / LINE;
        for (int i = gemm::lane(); conv.residual && i < T::ROWS * LINES; i += WARP) {
            const int row = first_row + i / LINES, column = first_column + i % LINES * LINE;
            if (row < conv.rows && column < conv.channels) ptx::prefetch_to_l2(conv.residual + row * conv.channels + column);
        }
        if (gemm::lane() == 0) {
            load_source(args, conv.main, args.main, 0, first_row, first_column, at);
            load_source(args, conv.shortcut, args.shortcut, conv.main.slabs, first_row, first_column, at);
            if constexpr (T::HAS_LORA) {
                at.claim(T::W_SLAB_BYTES);
                ptx::load_box(at.memory() + T::W_START, args.up, 0, first_column, at.full());
                at.advance();
            }
        }
        __syncwarp();
    });
}

// One warpgroup's share of a tile.
template <class T>
struct Sums {
    float parts[T::DOWN * T::ACROSS][T::PART_COLUMNS / 8][4] = {};
    // The retain adapter's, then the forget adapter's.
    float low_rank[2][4] = {};

    static __device__ __forceinline__ int first_row() { return threadIdx.x / WARPGROUP * T::DOWN * 64; }
    static __device__ __forceinline__ int own_row() { return first_row() + threadIdx.x % WARPGROUP / WARP * 16 + gemm::lane() / 4; }

    __device__ __forceinline__ void pin() {
#pragma unroll
        for (auto& part : parts) ptx::pin(part);
        if constexpr (T::HAS_LORA) ptx::pin(low_rank);
    }

    // Issues the products of the first `Steps` times 16 columns of a stage.
    template <int Steps, bool WithDown>
    __device__ __forceinline__ void multiply(uint32_t stage) {
        pin();
        ptx::begin_products();
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
            const uint32_t a = stage + first_row() * A_ROW_BYTES + 32 * step;
            const uint32_t w = stage + T::W_START + step / 2 * T::W_SLAB_BYTES + step % 2 * 32;
#pragma unroll
            for (int i = 0; i < T::DOWN * T::ACROSS; ++i) {
                ptx::wgmma(parts[i], ptx::describe<A_ROW_BYTES>(a + i / T::ACROSS * 64 * A_ROW_BYTES),
                           ptx::describe<W_ROW_BYTES>(w + i % T::ACROSS * T::PART_COLUMNS * W_ROW_BYTES));
            }
            if constexpr (WithDown) {
                // Each adapter has 16 rows, of which rank 8 fills the first set.
                const uint32_t down = stage + T::DOWN_START + step / 2 * DOWN_SLAB_BYTES + step % 2 * 32;
                ptx::wgmma(low_rank, ptx::describe<A_ROW_BYTES>(a), ptx::describe<W_ROW_BYTES>(down, 16 * W_ROW_BYTES));
            }
        }
        ptx::commit_products();
    }

    // Writes the low-rank sums of each row's adapter, and zeros for the other, as the first 16 columns of A.
    __device__ __forceinline__ void store_low_rank(const ConvArgs& conv, int tile_row, uint32_t stage) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int row = own_row() + i % 2 * 8, adapter = i / 2;
            const bool is_forgotten = conv.lora.routes[ROUTE_FIELDS * conv.pixel_of(tile_row + row).image] == ROUTE_FORGET;
            const float scale = adapter ? conv.lora.forget_scale : conv.lora.retain_scale, *pair = &low_rank[adapter][i % 2 * 2];
            auto* chunk = static_cast<uint32_t*>(__cvta_shared_to_generic(stage + row * A_ROW_BYTES + (adapter ^ row % 8) * 16));
            chunk[gemm::lane() % 4] = is_forgotten == adapter ? narrow_pair(scale * pair[0], scale * pair[1]) : 0;
        }
        ptx::publish_shared();
        ptx::sync_warpgroup(threadIdx.x / WARPGROUP);
    }

    __device__ __forceinline__ void finish(const ConvArgs& conv, int tile_row, int tile_column) const {
        constexpr int GROUPS = T::PART_COLUMNS / gemm::CHANNEL_GROUP, TOGETHER = GROUPS < 2 ? 1 : 2;
#pragma unroll
        for (int i = 0; i < T::DOWN * T::ACROSS; ++i) {
#pragma unroll
            for (int group = 0; group < GROUPS; group += TOGETHER) {
                Chunk chunks[TOGETHER][2];
#pragma unroll
                for (int j = 0; j < 2 * TOGETHER; ++j) chunks[j / 2][j % 2] = gemm::chunk_of(parts[i], group + j / 2, j % 2);
                const int column = i % T::ACROSS * T::PART_COLUMNS + group * gemm::CHANNEL_GROUP + gemm::lane() % 4 * CHUNK;
                BiasResidualActivation{conv}(chunks, tile_row + own_row() + i / T::ACROSS * 64, tile_column + column);
            }
        }
    }
};

__device__ __forceinline__ void release(uint32_t empty) {
    if (gemm::lane() == 0) ptx::arrive(empty);
}

template <class T>
__device__ __forceinline__ void consume(const ConvArgs& conv, Cursor<T> at) {
    for_each_tile<T>(conv, [&](int first_row, int first_column) {
        Sums<T> sums;
        // A stage is released once the products of the one after it are under way.
        uint32_t in_use = 0;
#pragma unroll 1
        for (int slab = 0; slab < conv.weights.slabs; slab += 2, at.advance()) {
            ptx::wait(at.full(), at.parity);
            sums.template multiply<DEPTH / 16, T::HAS_LORA>(at.memory());
            ptx::wait_for_products<1>();
            if (slab > 0) release(in_use);
            in_use = at.empty();
        }
        ptx::wait_for_products<0>();
        sums.pin();
        release(in_use);

        if constexpr (T::HAS_LORA) {
            ptx::wait(at.full(), at.parity);
            sums.store_low_rank(conv, first_row, at.memory());
            sums.template multiply<1, false>(at.memory());
            ptx::wait_for_products<0>();
            sums.pin();
            release(at.empty());
            at.advance();
        }
        sums.finish(conv, first_row, first_column);
    });
}

template <class T>
__device__ __forceinline__ void run(const Args& args) {
    extern __shared__ uint4 hopper_ring[];
    __shared__ uint64_t barriers[2 * T::STAGES];
    const Cursor<T> start{(ptx::shared_address(hopper_ring) + SWIZZLE_ALIGNMENT - 1) / SWIZZLE_ALIGNMENT * SWIZZLE_ALIGNMENT,
                          ptx::shared_address(barriers)};
    if (threadIdx.x < 2 * T::STAGES) {
        const bool is_empty = threadIdx.x % 2;
        ptx::init_barrier(start.barriers + 8 * threadIdx.x, is_empty ? T::WARPGROUPS * WARPGROUP / WARP : 1);
        ptx::publish_shared();
    }
    __syncthreads();
    // The shuffle tells the compiler that a whole warp goes one way.
    if (__shfl_sync(~0u, threadIdx.x / WARPGROUP, 0) == T::WARPGROUPS) {
        produce(args, start);
    } else {
        consume(args.conv, start);
    }
}

}  // namespace hopper

#define HOPPER_KERNEL(name, ...)                                                                                  \
    extern "C" __global__ void __launch_bounds__(hopper::Tile<__VA_ARGS__>::THREADS, hopper::Tile<__VA_ARGS__>::BLOCKS) \
        name(const __grid_constant__ hopper::Args args) {                                                         \
        hopper::run<hopper::Tile<__VA_ARGS__>>(args);                                                             \
    }

HOPPER_KERNEL(conv_hopper_128x256, 128, 256, 2)
HOPPER_KERNEL(conv_hopper_128x128, 128, 128, 1)
HOPPER_KERNEL(conv_hopper_128x64, 128, 64, 1)
HOPPER_KERNEL(conv_hopper_64x128, 64, 128, 1)
HOPPER_KERNEL(conv_hopper_64x64, 64, 64, 1)
HOPPER_KERNEL(conv_hopper_64x32, 64, 32, 1)
HOPPER_KERNEL(lora8_hopper_128x256, 128, 256, 2, true)
HOPPER_KERNEL(lora8_hopper_64x128, 64, 128, 1, true)
#endif
