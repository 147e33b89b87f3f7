// Hopper's inline PTX: memory barriers, the tensor memory accelerator (TMA), and warpgroup products.
// Shared memory is given by its 32-bit address.
#pragma once
#include "ptx.cuh"

#if HAS_WARPGROUP_MMA
namespace ptx {

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits until the phase of this parity has ended.
__device__ __forceinline__ void wait(uint32_t barrier, int parity) {
    asm volatile(
        "{\n.reg .pred ended;\nagain:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again;\n}" ::"r"(barrier), "r"(parity)
        : "memory");
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void sync_warpgroup(int index) { asm volatile("bar.sync %0, 128;" ::"r"(1 + index) : "memory"); }

__device__ __forceinline__ void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

__device__ __forceinline__ void load_box(uint32_t shared, const TensorMap& map, int column, int row, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared), "l"(&map), "r"(column), "r"(row), "r"(barrier)
                 : "memory");
}

// One tap (kx, ky) of successive windows, from the one whose corner is (x, y) on.
__device__ __forceinline__ void load_taps(uint32_t shared, const TensorMap& map, int channel, int x, int y, int image,
                                          uint16_t kx, uint16_t ky, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
                 :
                 : "r"(shared), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(image), "r"(barrier), "h"(kx), "h"(ky)
                 : "memory");
}

// A matrix whose rows are `RowBytes` long and swizzled over that span. Its sets of eight rows are `set_pitch` apart.
template <int RowBytes>
__device__ __forceinline__ uint64_t describe(uint32_t shared, int set_pitch = 8 * RowBytes) {
    static_assert(RowBytes == 128 || RowBytes == 64, "these are the swizzles in use");
    constexpr uint64_t SWIZZLE = RowBytes == 128 ? 1 : 2;
    return (shared & 0x3ffff) >> 4 | 1 << 16 | static_cast<uint64_t>(set_pitch >> 4) << 32 | SWIZZLE << 62;
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int MayBePending>
__device__ __forceinline__ void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(MayBePending) : "memory");
}

// The compiler takes a wgmma to be done when it is issued. This keeps it from moving a use of the sums across here.
template <int Fragments>
__device__ __forceinline__ void pin(float (&sums)[Fragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * Fragments; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define SUMS_1(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
#define SUMS_2(j) SUMS_1(j), SUMS_1(j + 1)
#define SUMS_4(j) SUMS_2(j), SUMS_2(j + 2)
#define SUMS_8(j) SUMS_4(j), SUMS_4(j + 4)
#define SUMS_16(j) SUMS_8(j), SUMS_8(j + 8)
#define NAMES_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_4 NAMES_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_8 NAMES_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_16                                                                               \
    NAMES_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
            ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// sums (64 x columns, fp32) += a (64x16) * b (columns x 16)^T. Each warp holds 16 rows, laid out as mma.sync's are.
#define WARPGROUP_MMA(columns, fragments, descriptors)                                                      \
    __device__ __forceinline__ void wgmma(float (&sums)[fragments][4], uint64_t a, uint64_t b) {            \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" NAMES_##fragments "}, " \
                     descriptors ", 1, 1, 1, 0, 0;"                                                         \
                     : SUMS_##fragments(0)                                                                  \
                     : "l"(a), "l"(b));                                                                     \
    }

WARPGROUP_MMA(16, 2, "%8, %9")
WARPGROUP_MMA(32, 4, "%16, %17")
WARPGROUP_MMA(64, 8, "%32, %33")
WARPGROUP_MMA(128, 16, "%64, %65")

}  // namespace ptx
#endif
