// Named wrappers for Hopper's instructions: memory barriers, the copy engine (TMA) and warpgroup
// matrix products (wgmma). They exist only in sm_90a code: see kHasWgmma.
#ifndef MHA_KERNELS_CUDA_PTX_HOPPER_CUH_
#define MHA_KERNELS_CUDA_PTX_HOPPER_CUH_

#include <cuda.h>

#include "mha/kernels/cuda/ptx.cuh"

namespace mha {

// A kernel that uses this header wraps its body in `if constexpr (kHasWgmma)` inside a template.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// ---- Warp roles

// True in one lane of the warp. Unlike a test of the lane, it lets the compiler use uniform
// registers for what follows.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// A warpgroup gives registers back to the block's pool, or waits for more from it.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Memory barriers
// A phase completes when `arrivals` have arrived and all the bytes expected have been copied.

__device__ __forceinline__ void mbarrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_and_expect(uint64_t* barrier, int bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the phase of this parity to complete. On a fresh barrier, parity 1 counts as complete.
__device__ __forceinline__ void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
__device__ __forceinline__ void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The same for global memory, in both directions.
__device__ __forceinline__ void fence_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// ---- The copy engine
// Coordinates run from the innermost axis. Loads fill what is out of range with zeros and count the
// whole box on the barrier; stores are clipped.

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ __forceinline__ void tma_load(void* shared, const CUtensorMap* map, int c0, int c1,
                                         int c2, int c3, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(barrier))
      : "memory");
}

// Brings a box into L2.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap* map, int c0, int c1, int c2,
                                             int c3) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(c0), "r"(c1), "r"(c2), "r"(c3));
}

__device__ __forceinline__ void tma_store(const CUtensorMap* map, int c0, int c1, int c2, int c3,
                                          const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          map),
      "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(shared))
      : "memory");
}

// Plain ranges: addresses and sizes are multiples of 16 bytes.
__device__ __forceinline__ void bulk_load(void* shared, const void* global, int bytes,
                                          uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

__device__ __forceinline__ void bulk_store(void* global, const void* shared, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

// Adds atomically, element by element.
__device__ __forceinline__ void bulk_add(float* global, const float* shared, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Stores and additions complete in groups, which belong to the thread that issued them.
__device__ __forceinline__ void bulk_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but kPending groups have read their source, which may then be reused.
template <int kPending>
__device__ __forceinline__ void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until they have also been written.
template <int kPending>
__device__ __forceinline__ void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// The inverse of load_matrices.
__device__ __forceinline__ void store_matrices(void* shared, uint32_t r0, uint32_t r1, uint32_t r2,
                                               uint32_t r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(r0), "r"(r1), "r"(r2), "r"(r3)
               : "memory");
}

// ---- Warpgroup matrix products
// The order is: fence, products, commit, wait. Until the wait, their registers and tiles are
// theirs.

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The instruction names every accumulator register, so its text is built up eight at a time.
#define MHA_TEXT_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MHA_TEXT_16 MHA_TEXT_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MHA_TEXT_24 MHA_TEXT_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MHA_TEXT_32 MHA_TEXT_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MHA_TEXT_40 MHA_TEXT_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MHA_TEXT_48 MHA_TEXT_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MHA_TEXT_56 MHA_TEXT_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MHA_TEXT_64 MHA_TEXT_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MHA_TEXT_72 MHA_TEXT_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MHA_TEXT_80 MHA_TEXT_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MHA_TEXT_88 MHA_TEXT_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MHA_TEXT_96 MHA_TEXT_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define MHA_TEXT_104 MHA_TEXT_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define MHA_TEXT_112 MHA_TEXT_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define MHA_TEXT_120 MHA_TEXT_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define MHA_TEXT_128 MHA_TEXT_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define MHA_REGS_8(i)                                                                 \
  "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), "+f"(d[(i) + 4]), \
      "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define MHA_REGS_16(i) MHA_REGS_8(i), MHA_REGS_8((i) + 8)
#define MHA_REGS_32(i) MHA_REGS_16(i), MHA_REGS_16((i) + 16)
#define MHA_REGS_64(i) MHA_REGS_32(i), MHA_REGS_32((i) + 32)

// i0 to i6 are the numbers of the seven operands that follow the accumulators.
#define MHA_WGMMA_TYPED(type, n, text, i0, i1, i2, i3, i4, i5, i6, ...)                           \
  if constexpr (std::is_pointer_v<A>) {                                                           \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #i0                                           \
                 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" text   \
                 "}, {%" #i3 ", %" #i4 ", %" #i5 ", %" #i6 "}, %" #i1 ", p, 1, 1, %" #i2 "; }"    \
                 : __VA_ARGS__                                                                    \
                 : "r"(int{add}), "l"(b), "n"(int{kTransposeB}), "r"(a[0]), "r"(a[1]), "r"(a[2]), \
                   "r"(a[3]));                                                                    \
  } else {                                                                                        \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %" #i0                                           \
                 ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" text   \
                 "}, %" #i3 ", %" #i1 ", p, 1, 1, %" #i4 ", %" #i2 "; }"                          \
                 : __VA_ARGS__                                                                    \
                 : "r"(int{add}), "l"(b), "n"(int{kTransposeB}), "l"(a), "n"(int{kTransposeA}));  \
  }
#define MHA_WGMMA(n, ...)                                      \
  if constexpr (kCount * 2 == (n) && std::is_same_v<T, f16>) { \
    MHA_WGMMA_TYPED("f16", n, __VA_ARGS__)                     \
  } else if constexpr (kCount * 2 == (n)) {                    \
    MHA_WGMMA_TYPED("bf16", n, __VA_ARGS__)                    \
  }

// d (64 x n) = a (64 x 16) * b (16 x n), plus d if `add`; n is twice the length of d.
//
// b is the descriptor (uint64_t) of a tile in shared memory, whose rows run along the summed axis
// unless it is transposed. a is either the same, or points to four registers laid out as mma's a.
// Warp w holds rows 16 * w on; its d[4 * j + i] is mma's d[i] for columns 8 * j on.
template <typename T, bool kTransposeA, bool kTransposeB, int kCount, typename A>
__device__ __forceinline__ void wgmma(float (&d)[kCount], A a, uint64_t b, bool add) {
  static_assert(kCount == 16 || kCount == 32 || kCount == 40 || kCount == 48 || kCount == 64 ||
                kCount == 72 || kCount == 80 || kCount == 88 || kCount == 96 || kCount == 104 ||
                kCount == 112 || kCount == 128);
  MHA_WGMMA(32, MHA_TEXT_16, 16, 17, 18, 19, 20, 21, 22, MHA_REGS_16(0))
  MHA_WGMMA(64, MHA_TEXT_32, 32, 33, 34, 35, 36, 37, 38, MHA_REGS_32(0))
  MHA_WGMMA(80, MHA_TEXT_40, 40, 41, 42, 43, 44, 45, 46, MHA_REGS_32(0), MHA_REGS_8(32))
  MHA_WGMMA(96, MHA_TEXT_48, 48, 49, 50, 51, 52, 53, 54, MHA_REGS_32(0), MHA_REGS_16(32))
  MHA_WGMMA(128, MHA_TEXT_64, 64, 65, 66, 67, 68, 69, 70, MHA_REGS_64(0))
  MHA_WGMMA(144, MHA_TEXT_72, 72, 73, 74, 75, 76, 77, 78, MHA_REGS_64(0), MHA_REGS_8(64))
  MHA_WGMMA(160, MHA_TEXT_80, 80, 81, 82, 83, 84, 85, 86, MHA_REGS_64(0), MHA_REGS_16(64))
  MHA_WGMMA(176, MHA_TEXT_88, 88, 89, 90, 91, 92, 93, 94, MHA_REGS_64(0), MHA_REGS_16(64),
            MHA_REGS_8(80))
  MHA_WGMMA(192, MHA_TEXT_96, 96, 97, 98, 99, 100, 101, 102, MHA_REGS_64(0), MHA_REGS_32(64))
  MHA_WGMMA(208, MHA_TEXT_104, 104, 105, 106, 107, 108, 109, 110, MHA_REGS_64(0), MHA_REGS_32(64),
            MHA_REGS_8(96))
  MHA_WGMMA(224, MHA_TEXT_112, 112, 113, 114, 115, 116, 117, 118, MHA_REGS_64(0), MHA_REGS_32(64),
            MHA_REGS_16(96))
  MHA_WGMMA(256, MHA_TEXT_128, 128, 129, 130, 131, 132, 133, 134, MHA_REGS_64(0), MHA_REGS_64(64))
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_PTX_HOPPER_CUH_
