// How the warps of a block hand buffers in shared memory to each other.
#ifndef MHA_KERNELS_CUDA_ATTENTION_HOPPER_RING_CUH_
#define MHA_KERNELS_CUDA_ATTENTION_HOPPER_RING_CUH_

#include "mha/kernels/cuda/ptx_hopper.cuh"

namespace mha::hopper {

constexpr int kGroupThreads = 128;  // a warpgroup: the four warps that run one wgmma

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// The shuffle shows the compiler that all lanes agree, so that it uses uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

// A place in a ring: the slot, and the parity of the lap.
template <int kSlots>
struct Cursor {
  int slot = 0;
  uint32_t lap = 0;

  __device__ __forceinline__ void advance(int by = 1) {
    slot += by;
    if (slot >= kSlots) {
      slot -= kSlots;
      lap ^= 1;
    }
  }
  __device__ __forceinline__ Cursor next() const {
    Cursor after = *this;
    after.advance();
    return after;
  }
};

// The barriers of kSlots buffers. Whole warps call these, and each warp counts as one arrival.
template <int kSlots>
struct Ring {
  uint64_t full[kSlots];
  uint64_t empty[kSlots];

  __device__ __forceinline__ void init(int writers, int readers) {
    for (int slot = 0; slot < kSlots; ++slot) {
      mbarrier_init(&full[slot], writers);
      mbarrier_init(&empty[slot], readers);
    }
  }

  // The writer's side. Its first lap does not wait.
  __device__ __forceinline__ void wait_empty(Cursor<kSlots> at) {
    mbarrier_wait(&empty[at.slot], at.lap ^ 1);
  }
  __device__ __forceinline__ void publish(Cursor<kSlots> at) { arrive(&full[at.slot]); }

  // The reader's side.
  __device__ __forceinline__ void wait_full(Cursor<kSlots> at) {
    mbarrier_wait(&full[at.slot], at.lap);
  }
  __device__ __forceinline__ void release(Cursor<kSlots> at) { arrive(&empty[at.slot]); }
  // For a slot that the copy engine refills. Without the fence, it can overtake the warp's loads.
  __device__ __forceinline__ void release_after_loads(Cursor<kSlots> at) {
    fence_async_shared();
    release(at);
  }

 private:
  static __device__ __forceinline__ void arrive(uint64_t* barrier) {
    __syncwarp();
    if (elect_one()) mbarrier_arrive(barrier);
  }
};

}  // namespace mha::hopper

#endif  // MHA_KERNELS_CUDA_ATTENTION_HOPPER_RING_CUH_
