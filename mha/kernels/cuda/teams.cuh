// A block of a row-wise kernel is one or more teams of threads, and a team works on one row at a
// time. Lane l of a team of n takes the packs l, l + n, l + 2n and so on.
#ifndef MHA_KERNELS_CUDA_TEAMS_CUH_
#define MHA_KERNELS_CUDA_TEAMS_CUH_

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/packs.cuh"

namespace mha {

struct Teams {
  int size;  // a power of two up to a warp, or whole warps
  int count;
  mha_divider by_size;

  __host__ __device__ int threads() const { return size * count; }
  __device__ __forceinline__ int index() const { return mha_quotient(threadIdx.x, by_size); }
  __device__ __forceinline__ int lane() const { return threadIdx.x - index() * size; }

  // The rest is for kernels with a team for each row. Spare teams only take part in the reductions.
  struct OwnRow {
    uint32_t row;
    bool is_spare;
  };
  LaunchShape shape_for(uint32_t rows, int shared_bytes) const {
    return {dim3(static_cast<unsigned>(mha_ceil_div(rows, count))), threads(), shared_bytes, true};
  }
  __device__ __forceinline__ OwnRow own_row(uint32_t rows) const {
    const uint32_t row = blockIdx.x * count + index();
    return {min(row, rows - 1), row >= rows};
  }
};

// A thread's packs of a row start at the columns first, first + stride and so on, up to `end`.
struct Walk {
  int first, stride, end;

  // Calls visit(k, column) with a constant k, which may therefore pick a register.
  template <int kCount, typename Visit>
  __device__ __forceinline__ void first_packs(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (first + k * stride < end) visit(k, first + k * stride);
    }
  }
  template <typename Visit>
  __device__ __forceinline__ void packs_from(int k, Visit visit) const {
#pragma unroll 1
    for (int column = first + k * stride; column < end; column += stride) visit(column);
  }
};

// Teams of at least `size` threads (at most 1024), as many as fit `threads`, which is whole warps.
inline Teams make_teams(int64_t size, int threads) {
  int rounded = size > 32 ? static_cast<int>(mha_round_up(size, 32)) : 1;
  while (rounded < size) rounded *= 2;
  return {rounded, mha_max32(1, threads / rounded), mha_divider_of(rounded)};
}

// A team for each row of `packs` packs. `per_thread` is the number that a thread should best have:
// more spread the reductions' cost. Tuned on an H200.
template <typename P>
Teams teams_for_rows(const mha_context* ctx, uint32_t rows, int64_t packs, int per_thread,
                     int max_size = 1024) {
  // With few rows, more threads for each keep the GPU busy. A team reads 64 bytes or more at once.
  const int64_t to_fill_gpu = ctx->gpu.sm_count * 512 / mha_max(rows, 1);
  const int64_t at_least = mha_min(packs, mha_max(to_fill_gpu, 64 / sizeof(P)));
  return make_teams(mha_min(mha_max(mha_ceil_div(packs, per_thread), at_least), max_size), 64);
}

// Reduces two values at once over each team. Every thread of the block must make every call.
class TeamReducer {
 public:
  // At the start of shared memory: two buffers, used in turn so that one barrier a call is enough.
  static constexpr int kSharedBytes = 2 * 32 * sizeof(float2);

  __device__ __forceinline__ explicit TeamReducer(const Teams& teams)
      : size_(teams.size), first_warp_(teams.index() * teams.size / 32) {}

  __device__ __forceinline__ float2 sum(float a, float b) {
    return reduce(make_float2(a, b), make_float2(0, 0),
                  [](float2 x, float2 y) { return make_float2(x.x + y.x, x.y + y.y); });
  }
  __device__ __forceinline__ float sum(float a) {
    return reduce(a, 0.0F, [](float x, float y) { return x + y; });
  }
  __device__ __forceinline__ float max(float a) {
    return reduce(a, -INFINITY, [](float x, float y) { return fmaxf(x, y); });
  }

 private:
  static __device__ __forceinline__ float exchange(float x, int step) {
    return __shfl_xor_sync(kAllLanes, x, step);
  }
  static __device__ __forceinline__ float2 exchange(float2 x, int step) {
    return make_float2(exchange(x.x, step), exchange(x.y, step));
  }

  template <typename Value, typename Combine>
  __device__ __forceinline__ Value reduce(Value x, Value neutral, Combine combine) {
    if (size_ < 32) {
#pragma unroll
      for (int step = 1; step < 16; step *= 2) {
        if (step < size_) x = combine(x, exchange(x, step));
      }
      return x;
    }
#pragma unroll
    for (int step = 1; step < 32; step *= 2) x = combine(x, exchange(x, step));
    if (size_ == 32) return x;
    auto* warps = reinterpret_cast<Value*>(shared_memory<float2>() + 32 * turn_);
    turn_ ^= 1;
    const int lane = threadIdx.x % 32;
    if (lane == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = lane < size_ / 32 ? warps[first_warp_ + lane] : neutral;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) x = combine(x, exchange(x, step));
    return x;
  }

  int size_, first_warp_, turn_ = 0;
};

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_TEAMS_CUH_
