// What a kernel can ask of the simulated machine: CUDA's built-ins that involve other threads, and
// a twin for each wrapper in ptx.cuh and ptx_hopper.cuh, which say what they mean.
#ifndef TESTS_SIMULATOR_INSTRUCTIONS_H_
#define TESTS_SIMULATOR_INSTRUCTIONS_H_

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

unsigned __ballot_sync(unsigned mask, int vote);
int __syncthreads_count(int vote);
void __nanosleep(unsigned nanoseconds);
void __trap();

namespace mha::simulator {

enum class Shuffle { kIndex, kXor, kUp, kDown };
enum class Format { kF16, kBf16 };

template <typename T>
constexpr Format kFormatOf = std::is_same_v<T, __half> ? Format::kF16 : Format::kBf16;

// The operands of a wgmma that the whole warp shares.
struct ProductShape {
  Format format;
  bool transpose_a, transpose_b, add;
  int columns;
  uint64_t a, b;  // descriptors
};

void note_progress();  // something has changed that a polling thread may be waiting for
void* shared_base();
void sincospi(float x, float* sine, float* cosine);
uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t value, int operand, int width);
void arrive_in_cluster();
void wait_for_copies(int pending);
void wait_for_stores(int pending, bool written);
void wait_for_products(int pending);
void set_registers(int count, bool grow);
void load_matrices(bool transpose, uint32_t* r, const void* shared);
void mma(Format format, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);
void wgmma(const ProductShape& shape, float* d, const uint32_t* a_registers);

}  // namespace mha::simulator

namespace mha {

// ---- ptx.cuh
// Everything is compiled; an instruction that the posed GPU lacks is reported when it runs.

constexpr bool kHasMma = true;

template <typename T = unsigned char>
T* shared_memory() {
  return static_cast<T*>(simulator::shared_base());
}
uint32_t shared_address(const void* shared);

__attribute__((const)) float fast_exp2(float x);
__attribute__((const)) float fast_reciprocal(float x);
__attribute__((const)) float fast_tanh(float x);
__attribute__((const)) uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector);
template <typename T>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  return __builtin_bit_cast(uint32_t,
                            __hsub2(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b)));
}

void barrier_sync(int id, int threads);
void barrier_arrive(int id, int threads);
inline void pin(float&) {}
inline void pin(uint32_t&) {}
inline void pin(int64_t&) {}
uint32_t load_acquire(const uint32_t* global);
void add_release(uint32_t* global, uint32_t value);
bool arrive_last(uint32_t* global, uint32_t count);
void wait_for_previous_kernel();
inline void let_next_kernel_start() {}
template <typename T>
void pin(T*& /*pointer*/) {}
inline uint32_t mask_and_fill(uint32_t bits, uint32_t mask, uint32_t fill) {
  return (bits & mask) | fill;
}

template <bool kOrders = true>
void cluster_arrive() {
  simulator::arrive_in_cluster();
}
void cluster_wait();
float* in_first_block(float* shared);

void copy_async(void* shared, const void* global, bool valid = true);
void copy_async_float(float* shared, const float* global);
void copy_async_commit();
template <int kPending>
void copy_async_wait() {
  simulator::wait_for_copies(kPending);
}

template <bool kTranspose = false>
void load_matrices(uint32_t (&r)[4], const void* shared) {
  simulator::load_matrices(kTranspose, r, shared);
}
template <typename T>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simulator::mma(simulator::kFormatOf<T>, d, a, b0, b1);
}
void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1);

// ---- ptx_hopper.cuh

constexpr bool kHasWgmma = true;

bool elect_one();
template <int kRegisters>
void shrink_registers() {
  simulator::set_registers(kRegisters, false);
}
template <int kRegisters>
void grow_registers() {
  simulator::set_registers(kRegisters, true);
}

void mbarrier_init(uint64_t* barrier, int arrivals);
void mbarrier_arrive(uint64_t* barrier);
void mbarrier_arrive_and_expect(uint64_t* barrier, int bytes);
void mbarrier_wait(uint64_t* barrier, uint32_t parity);
void fence_async_shared();
inline void fence_async_global() {}

inline void prefetch_tensor_map(const CUtensorMap*) {}
inline void tma_prefetch(const CUtensorMap*, int, int, int, int) {}
void tma_load(void* shared, const CUtensorMap* map, int c0, int c1, int c2, int c3,
              uint64_t* barrier);
void tma_store(const CUtensorMap* map, int c0, int c1, int c2, int c3, const void* shared);
void bulk_load(void* shared, const void* global, int bytes, uint64_t* barrier);
void bulk_store(void* global, const void* shared, int bytes);
void bulk_add(float* global, const float* shared, int bytes);
void bulk_commit();
template <int kPending>
void bulk_wait_read() {
  simulator::wait_for_stores(kPending, false);
}
template <int kPending>
void bulk_wait() {
  simulator::wait_for_stores(kPending, true);
}
void store_matrices(void* shared, uint32_t r0, uint32_t r1, uint32_t r2, uint32_t r3);

void wgmma_fence();
void wgmma_commit();
template <int kPending>
void wgmma_wait() {
  simulator::wait_for_products(kPending);
}

template <typename T, bool kTransposeA, bool kTransposeB, int kCount, typename A>
void wgmma(float (&d)[kCount], A a, uint64_t b, bool add) {
  static_assert(kCount % 4 == 0 && kCount <= 128);
  constexpr simulator::Format kFormat = simulator::kFormatOf<T>;
  if constexpr (std::is_pointer_v<A>) {
    simulator::wgmma({kFormat, false, kTransposeB, add, 2 * kCount, 0, b}, d, a);
  } else {
    simulator::wgmma({kFormat, kTransposeA, kTransposeB, add, 2 * kCount, a, b}, d, nullptr);
  }
}

}  // namespace mha

#endif  // TESTS_SIMULATOR_INSTRUCTIONS_H_
