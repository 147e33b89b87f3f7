// What Hopper's kernels share. Blocks are persistent: one thread feeds a ring of stages by TMA, and runs ahead into the
// next tile while warpgroups multiply and store.
//
// A stage is 64 columns of K. Weights are packed as [K / 64][N][64] and swizzled beforehand, so a tile of them is one
// plain copy. N is permuted as in products/gemm.cuh, which leaves each thread eight neighbouring channels.
#pragma once
#include "hopper/ptx.cuh"
#include "products/conv.cuh"

#if HAS_WARPGROUP_MMA
namespace hopper {

HOST_VISIBLE constexpr int WARPGROUP = 128, WARPGROUP_ROWS = 64;
HOST_VISIBLE constexpr int DEPTH = 64, ROW_BYTES = 2 * DEPTH, PRODUCTS = DEPTH / 16;
// What a descriptor gains from one product of 16 columns to the next.
constexpr int NEXT_PRODUCT = 2;

// The ring of a block that has its multiprocessor to itself, and of one that shares it with another.
HOST_VISIBLE constexpr int LONE_RING_BYTES = 224 * 1024, PAIRED_RING_BYTES = 111 * 1024;
// A swizzle's pattern starts every so many bytes.
HOST_VISIBLE constexpr int RING_ALIGNMENT = 1024;

__host__ __device__ constexpr uint32_t aligned(uint32_t bytes) {
    return (bytes + (RING_ALIGNMENT - 1)) / RING_ALIGNMENT * RING_ALIGNMENT;
}

template <class T>
__device__ __forceinline__ const T* shared(uint32_t address) {
    return static_cast<const T*>(__cvta_shared_to_generic(address));
}

// `Consumers` warpgroups multiply, and `Readers` of them read each stage.
template <int Consumers, int Readers, int StageBytes, int BlocksPerMultiprocessor>
struct Block {
    static constexpr int CONSUMERS = Consumers, READERS = Readers, STAGE_BYTES = StageBytes,
                         BLOCKS = BlocksPerMultiprocessor;
    // Only a whole warpgroup can give its registers away.
    static constexpr int THREADS = Consumers * WARPGROUP + (Consumers > 1 ? WARPGROUP : WARP);
    static constexpr int CONSUMER_REGISTERS = Consumers == 2 ? 240 : 160;
    static constexpr int PRODUCER_REGISTERS = Consumers == 2 ? 24 : 32;
    static constexpr int STAGES = (BLOCKS == 1 ? LONE_RING_BYTES : PAIRED_RING_BYTES) / StageBytes;
    static_assert(Consumers <= 3, "more would have too few registers");
};

// One side's place in the ring. A stage has two barriers: full, then empty.
template <class B>
struct Cursor {
    uint32_t ring, barriers;
    int stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t memory() const { return ring + stage * B::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const { return barriers + 16 * stage; }
    __device__ __forceinline__ uint32_t empty() const { return full() + 8; }

    __device__ __forceinline__ void advance() {
        if (++stage == B::STAGES) stage = 0, parity ^= 1;
    }

    __device__ __forceinline__ void skip(unsigned stages) {
        parity ^= (stage + stages) / B::STAGES % 2;
        stage = (stage + stages) % B::STAGES;
    }

    // The producer's wait, which passes at once on the first turn.
    __device__ __forceinline__ void claim(int bytes) const {
        ptx::wait(empty(), parity ^ 1);
        ptx::arrive_expecting(full(), bytes);
    }

    __device__ __forceinline__ void await() const { ptx::wait(full(), parity); }
};

__device__ __forceinline__ void release(uint32_t empty) {
    if (gemm::lane() == 0) ptx::arrive(empty);
}

// Tells the compiler that a whole warp has one value, and keeps it from working that out again in every loop.
__device__ __forceinline__ uint32_t uniform(uint32_t value) { return __shfl_sync(~0u, value, 0); }

__device__ __forceinline__ int warpgroup() { return uniform(threadIdx.x / WARPGROUP); }

// Runs `Kernel::warm`, `produce` and `consume`. The first may overlap the kernel before, so it touches only constants.
template <class Kernel, class Args>
__device__ __forceinline__ void run(const Args& args) {
    using B = typename Kernel::Block;
    extern __shared__ uint4 hopper_ring[];
    __shared__ uint64_t barriers[2 * B::STAGES];
    const Cursor<B> start{uniform(aligned(ptx::shared_address(hopper_ring))), uniform(ptx::shared_address(barriers))};
    if (threadIdx.x < 2 * B::STAGES) {
        const bool is_empty = threadIdx.x % 2;
        ptx::init_barrier(start.barriers + 8 * threadIdx.x, is_empty ? B::READERS * WARPGROUP / WARP : 1);
        ptx::publish_shared();
    }
    __syncthreads();
    if (warpgroup() == B::CONSUMERS) {
        if constexpr (B::CONSUMERS > 1) ptx::shrink_registers<B::PRODUCER_REGISTERS>();
        if (threadIdx.x % WARPGROUP < WARP && ptx::is_elected()) {
            Kernel::warm(args);
            ptx::await_inputs();
            Kernel::produce(args, start);
        }
    } else {
        if constexpr (B::CONSUMERS > 1) ptx::grow_registers<B::CONSUMER_REGISTERS>();
        ptx::await_inputs();
        Kernel::consume(args, start);
    }
}

// The blocks share out the fetching of all weights into L2, which a small batch would otherwise wait for stage by
// stage.
__device__ __forceinline__ void prefetch_share(const gemm::Weights& weights) {
    const int rows = weights.slabs / 2 * weights.padded_columns, share = (rows + gridDim.x - 1) / gridDim.x,
              first = blockIdx.x * share;
    if (first < rows) ptx::prefetch_bytes(weights.packed + first * DEPTH, min(share, rows - first) * ROW_BYTES);
}

// Fills a stage for each 64 columns of one source's windows. `load_weights` adds the rest of each.
template <class B, class LoadWeights>
__device__ __forceinline__ void load_source(const ConvArgs& conv, const ConvSource& source, const ptx::TensorMap& map,
                                            int first_row, int first_column, Cursor<B>& at,
                                            const LoadWeights& load_weights) {
    const Pixel pixel = conv.pixel_of(first_row);
    const int top = pixel.y * source.stride_y - source.padding_y, left = pixel.x * source.stride_x - source.padding_x;
    const int band = first_column & source.band_mask;
#pragma unroll 1
    for (int ky = 0; ky < source.kernel_height; ++ky) {
#pragma unroll 1
        for (int kx = 0; kx < source.kernel_width; ++kx) {
#pragma unroll 1
            for (int channel = band; channel < band + source.channels; channel += DEPTH, at.advance()) {
                at.claim(B::STAGE_BYTES);
                if (source.is_matrix) {
                    ptx::load_box(at.memory(), map, channel, first_row, at.full());
                } else {
                    ptx::load_taps(at.memory(), map, channel, left, top, pixel.image, kx, ky, at.full());
                }
                load_weights();
            }
        }
    }
}

}  // namespace hopper

// A variant lists its threads and its blocks on a multiprocessor for the host, which launches it.
#define HOPPER_KERNEL(name, threads, blocks, Args, ...)                                                     \
    static_assert(threads == __VA_ARGS__::Block::THREADS && blocks == __VA_ARGS__::Block::BLOCKS, #name);   \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args) { \
        hopper::run<__VA_ARGS__>(args);                                                                     \
    }
#endif
