// Named wrappers for the special instructions that are not Hopper's alone. With ptx_hopper.cuh this
// is all the assembly in the library. "Shared" pointers are ordinary pointers into shared memory.
#ifndef MHA_KERNELS_CUDA_PTX_CUH_
#define MHA_KERNELS_CUDA_PTX_CUH_

#include <cstdint>

#include "mha/kernels/cuda/numeric.cuh"

namespace mha {

// Whether the code being compiled may use mma, load_matrices and copy_async. A kernel that needs
// them wraps its body in `if constexpr (kHasMma)` inside a template.
#if __CUDA_ARCH__ >= 800
constexpr bool kHasMma = true;
#else
constexpr bool kHasMma = false;
#endif

// The block's shared memory, of the size given at launch, aligned to 1024 bytes.
template <typename T = unsigned char>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(1024) unsigned char mha_shared_bytes[];
  return reinterpret_cast<T*>(mha_shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// ---- Arithmetic

// One special-function instruction each: about 2 ulp, subnormals flushed.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Errs by 2^-11 of its result at most.
__device__ __forceinline__ float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Nibble n of the selector picks byte n of the result from the eight of (low, high). With its top
// bit set, the nibble gives eight copies of that byte's sign instead.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t y;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(y) : "r"(low), "r"(high), "r"(selector));
  return y;
}

// a - b for both halves of two packed pairs.
template <typename T>
__device__ __forceinline__ uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t y;
  if constexpr (std::is_same_v<T, f16>) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  } else {  // b * -1 + a, since sm_80 has no bf16 subtraction
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(y) : "r"(a), "r"(b), "r"(0xBF80BF80U));
  }
  return y;
}

// (bits & mask) | fill in one instruction, which the compiler does not find for two constants.
__device__ __forceinline__ uint32_t mask_and_fill(uint32_t bits, uint32_t mask, uint32_t fill) {
  uint32_t y;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(y) : "r"(bits), "r"(mask), "r"(fill));
  return y;
}

// ---- Order

// Barrier `id` (1 to 15) completes when `threads` threads, in whole warps, have waited or arrived.
__device__ __forceinline__ void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Emits nothing, but keeps the compiler from moving uses of the register across a fence or a wait.
__device__ __forceinline__ void pin(float& r) { asm volatile("" : "+f"(r)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& r) { asm volatile("" : "+r"(r)::"memory"); }
// For an address: it also keeps a chain of additions from being turned into multiplications.
__device__ __forceinline__ void pin(int64_t& r) { asm volatile("" : "+l"(r)); }
template <typename T>
__device__ __forceinline__ void pin(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// For flags between blocks: what came before a release is visible after the acquire that reads it.
__device__ __forceinline__ uint32_t load_acquire(const uint32_t* global) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

__device__ __forceinline__ void add_release(uint32_t* global, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(global), "r"(value) : "memory");
}

// Counts an arrival, with release and acquire. True for the last of `count`, which leaves 0 behind.
__device__ __forceinline__ bool arrive_last(uint32_t* global, uint32_t count) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(global), "r"(count - 1)
               : "memory");
  return before == count - 1;
}

// See LaunchShape::early_start. Both do nothing before sm_90.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Clusters (sm_90; see LaunchShape::cluster)

// A barrier for whole warps, among the cluster's threads that have not exited. Each arrival is
// followed by a wait or by the thread's exit. They release and acquire, unless kOrders is false.
template <bool kOrders = true>
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  if constexpr (kOrders) {
    asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
#endif
}

__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
#endif
}

// The same place in the shared memory of the cluster's first block, which must be running.
__device__ __forceinline__ float* in_first_block(float* shared) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, 0;" : "+l"(shared));
#endif
  return shared;
}

// ---- Asynchronous copies (sm_80)

// Copies 16 bytes, or writes 16 zero bytes and reads nothing if !valid. It takes no eviction hint:
// with one, CUDA 13's ptxas can emit an illegal instruction for sm_90.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_async_float(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

__device__ __forceinline__ void copy_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's newest groups are unfinished.
template <int kPending>
__device__ __forceinline__ void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Warp-wide matrices (sm_80)

// Loads four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l /
// 8, and gets from each matrix row l / 4, columns 2 * (l % 4) and the next (of its transpose, if
// asked).
template <bool kTranspose = false>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], const void* shared) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(shared))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(shared))
                 : "memory");
  }
}

// d (16x8) += a (16x16) * b (16x8). With g = lane / 4 and c = 2 * (lane % 4):
//   d[i] is row g + 8 * (i / 2), column c + i % 2;
//   a[i] is row g + 8 * (i % 2), columns c + 8 * (i / 2) and the next;
//   b0 is rows c and the next of column g, and b1 is eight rows further down.
template <typename T>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define MHA_MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>) {
    MHA_MMA("f16");
  } else {
    MHA_MMA("bf16");
  }
#undef MHA_MMA
}

// d (16x8) += a (16x8) * b (8x8), ignoring each operand's low 13 bits. With t = lane % 4, a[i] is
// row g + 8 * (i % 2), column t + 4 * (i / 2); b0 and b1 are rows t and t + 4 of column g.
__device__ __forceinline__ void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_PTX_CUH_
