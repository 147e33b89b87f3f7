// Inline PTX for every GPU: asynchronous copies, fragment loads and tensor-core products.
#pragma once
#include "primitives/host.cuh"

// Turing has no cp.async and no conversion with a ReLU, and multiplies only eight columns of K at a time.
#if __CUDA_ARCH__ >= 800
#define HAS_ASYNC_COPY 1
#define HAS_MMA_K16 1
#define HAS_RECTIFYING_CONVERSION 1
#else
#define HAS_ASYNC_COPY 0
#define HAS_MMA_K16 0
#define HAS_RECTIFYING_CONVERSION 0
#endif

// wgmma exists only in the sm_90a target.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUP_MMA 1
#else
#define HAS_WARPGROUP_MMA 0
#endif

namespace ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Every kernel in a graph calls this before it touches an activation. On Hopper a kernel starts while the one before
// it runs, and waits here for that one's results. It lets the next start only then, so no more than two overlap.
__device__ __forceinline__ void await_inputs() {
#if HAS_WARPGROUP_MMA
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Makes the compiler hold a value whole, where it would keep its parts and combine them again at each use.
template <class T>
__device__ __forceinline__ void keep(T*& pointer) {
    asm("" : "+l"(pointer));
}

__device__ __forceinline__ void keep(uint32_t& word) { asm("" : "+r"(word)); }

// These skip the handling of subnormals, which takes more instructions than the function.
__device__ __forceinline__ float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

#if HAS_RECTIFYING_CONVERSION
__device__ __forceinline__ uint32_t narrow_rectified(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

#if HAS_ASYNC_COPY
// Copies 16 bytes, or writes zeros without reading when `present` is false. It does nothing unless `wanted`, and says
// so with a predicate, where an `if` would become a branch.
__device__ __forceinline__ void copy_async(uint4* shared, const void* global, bool present, bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(present ? 16 : 0), "r"(static_cast<int>(wanted))
                 : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int MayBePending>
__device__ __forceinline__ void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(MayBePending) : "memory");
}
#else
// It has no branch. A read-only load could move above a barrier, among the stores that wait for earlier loads, and they
// would then wait for it too.
__device__ __forceinline__ uint4 load_or_zeros(const void* global, bool present) {
    uint4 bits = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(global), "r"(static_cast<int>(present))
                 : "memory");
    return bits;
}
#endif

// Four 8x8 matrices of halves. Lane i supplies the address of row i % 8 of matrix i / 8.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row)
                 : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const uint4* row) {
    load_matrices(matrices, shared_address(row));
}

// The same, with each matrix transposed.
__device__ __forceinline__ void load_transposed(uint32_t (&matrices)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void mma_16x8x8(float (&sums)[4], uint32_t a_top, uint32_t a_bottom, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a_top), "r"(a_bottom), "r"(b));
}

// sums (16x8, fp32) += a (16x16) * b (16x8).
__device__ __forceinline__ void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
#if HAS_MMA_K16
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
#else
    mma_16x8x8(sums, a[0], a[1], b_low);
    mma_16x8x8(sums, a[2], a[3], b_high);
#endif
}

// One product over 32 bytes of K, whose fragments lie alike in both types: sums += a * b.
__device__ __forceinline__ void multiply(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
    mma_16x8x16(sums, a, b_low, b_high);
}

// The bytes of `a` are unsigned, and those of `b` are signed.
__device__ __forceinline__ void multiply(int (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
#if HAS_MMA_K16
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(i < 2 ? b_low : b_high));
#endif
}

// A copy that the compiler must make in this branch, where it would select among all the branches' values.
__device__ __forceinline__ float copy(float x) {
    asm volatile("" : "+f"(x));
    return x;
}

}  // namespace ptx
