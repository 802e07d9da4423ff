// For kernels that pass over a row twice, around a reduction. Each thread copies its own packs to
// shared memory, all at once and without using registers, so no barrier guards them and one kernel
// serves every width. What does not fit is read from global memory in each pass.
#ifndef MHA_KERNELS_CUDA_STASH_CUH_
#define MHA_KERNELS_CUDA_STASH_CUH_

#include "mha/kernels/cuda/teams.cuh"

namespace mha {

struct StashPlan {
  Teams teams;
  int slots;  // the packs of one tensor that a thread can keep
};

// One team for each row, as teams_for_rows, of which `tensors` are kept.
template <typename P>
StashPlan plan_stash(const mha_context* ctx, uint32_t rows, int64_t packs, int tensors,
                     int per_thread, LaunchShape* shape) {
  const Teams teams = teams_for_rows<P>(ctx, rows, packs, per_thread * (P::kSize == 1 ? 4 : 1));
  const int slot_bytes = teams.threads() * tensors * static_cast<int>(sizeof(P));
  // With one tensor it pays to leave room for a second block, whose loads overlap this one's
  // stores, and to read the rest of a long row from L2. Each block costs 1 KiB more.
  const int budget = tensors == 1 ? ctx->gpu.shared_bytes / 2 - 1024 : ctx->gpu.shared_bytes;
  const int room = (budget - TeamReducer::kSharedBytes) / slot_bytes;
  const int slots = static_cast<int>(mha_min(mha_ceil_div(packs, teams.size), room));
  *shape = teams.shape_for(rows, TeamReducer::kSharedBytes + slots * slot_bytes);
  return {teams, slots};
}

template <typename P>
class Stash {
 public:
  // `which` numbers the tensors that are kept.
  __device__ __forceinline__ Stash(const StashPlan& plan, int which)
      : slots_(reinterpret_cast<P*>(shared_memory() + TeamReducer::kSharedBytes) +
               (which * plan.slots * blockDim.x + threadIdx.x)),
        count_(plan.slots) {}

  __device__ __forceinline__ bool holds(int slot) const { return slot < count_; }
  __device__ __forceinline__ P load(int slot) const { return {slots_[slot * blockDim.x].bits}; }
  __device__ __forceinline__ void store(int slot, P pack) const {
    slots_[slot * blockDim.x].bits = pack.bits;
  }

  // Starts to copy the packs of the walk that lie wholly in [0, width). See await_fetches.
  __device__ __forceinline__ void fetch(const Row<P>& row, Walk walk, int width) const {
    const int end = min(min(walk.end, width - P::kSize + 1), walk.first + count_ * walk.stride);
    int slot = walk.first < 0 ? 1 : 0;
    int column = walk.first + slot * walk.stride;
    if constexpr (kHasMma && sizeof(P) == 16) {
#pragma unroll 1
      for (; column < end; ++slot, column += walk.stride) {
        copy_async(slots_ + slot * blockDim.x, row.address(column));
      }
    } else {
      constexpr int kBatch = sizeof(P) == 16 ? 4 : 8;  // loads in flight
#pragma unroll 1
      for (; column < end; slot += kBatch, column += kBatch * walk.stride) {
        P packs[kBatch] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (column + i * walk.stride < end) packs[i] = row.load(column + i * walk.stride);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (column + i * walk.stride < end) store(slot + i, packs[i]);
        }
      }
    }
  }

 private:
  P* slots_;
  int count_;
};

// Waits for all but this thread's kPending latest calls' worth of copies.
template <typename P, int kPending = 0>
__device__ __forceinline__ void await_fetches() {
  if constexpr (kHasMma && sizeof(P) == 16) {
    copy_async_commit();
    copy_async_wait<kPending>();
  }
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_STASH_CUH_
