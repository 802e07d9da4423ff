// Parameter gradients: sums over all rows, in fp32 and in a fixed order. Threads add up their rows
// in registers, each block writes one partial sum for each of its columns, and a small second
// kernel adds up those of the groups (tiles.cuh).
#ifndef MHA_KERNELS_CUDA_COLUMN_SUMS_CUH_
#define MHA_KERNELS_CUDA_COLUMN_SUMS_CUH_

#include "mha/kernels/cuda/tiles.cuh"

namespace mha {

// The partial sums are [groups, width]; NULL if the gradient is absent.
inline mha_status take_partial_sums(mha_context* ctx, const Tiling& tiling, int64_t width,
                                    const mha_rows& gradient, float** partial) {
  void* memory = nullptr;
  if (mha_has(&gradient)) {
    MHA_TRY(mha_scratch_take(ctx, tiling.groups * width * sizeof(float), &memory));
  }
  *partial = static_cast<float*>(memory);
  return MHA_OK;
}

inline int partial_sums_shared_bytes(const Tiling& tiling) {
  return tiling.teams.count * tiling.tile_width * static_cast<int>(sizeof(float));
}

// The whole block calls this. It takes over shared memory, to which no copy may be under way.
template <int N, int kPacks>
__device__ __forceinline__ void write_partial_sums(const Tiling& tiling, int64_t width,
                                                   const Floats<N> (&sums)[kPacks],
                                                   float* partial) {
  if (partial == nullptr) return;
  float* shared = shared_memory<float>();
  float* mine = shared + tiling.teams.index() * tiling.tile_width + tiling.teams.lane() * N;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPacks; ++k) {
    store_floats(reinterpret_cast<FloatPack<N>*>(mine + k * tiling.teams.size * N), 1, sums[k]);
  }
  __syncthreads();
  using F = FloatPack<N>;
  const int64_t first = tiling.first_column();
  const int count = static_cast<int>(mha_min(tiling.tile_width, width - first));
  float* own = partial + tiling.group() * width + first;
#pragma unroll 1
  for (int column = threadIdx.x * F::kSize; column < count; column += blockDim.x * F::kSize) {
    typename F::Values sum = {};
#pragma unroll 4
    for (int team = 0; team < tiling.teams.count; ++team) {
      sum += F{reinterpret_cast<F*>(shared + team * tiling.tile_width + column)->bits}.floats();
    }
    reinterpret_cast<F*>(own + column)->bits = F::of(sum).bits;
  }
}

template <int kCount>
struct ColumnSums {
  struct {
    const float* partial;
    void* data;
    int64_t step;
    mha_dtype dtype;
  } gradients[kCount];
  int64_t width;
  uint32_t groups;
  bool accumulate;
};

constexpr int kColumnSumWarps = 8;

// A block takes 32 columns of one gradient, and its warps share out the groups.
template <int kCount>
__global__ void __launch_bounds__(32 * kColumnSumWarps)
    add_partial_sums(const __grid_constant__ ColumnSums<kCount> p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  constexpr int kBatch = 17;  // loads in flight: one batch covers a group for each of 132 SMs
  const auto gradient = p.gradients[kCount > 1 ? blockIdx.y : 0];
  const int64_t column = blockIdx.x * int64_t{32} + threadIdx.x % 32;
  const uint32_t groups = column < p.width ? p.groups : 0;
  float sum = 0;
  for (uint32_t first = threadIdx.x / 32; first < groups; first += kBatch * kColumnSumWarps) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t group = first + i * kColumnSumWarps;
      sum += group < groups ? gradient.partial[group * p.width + column] : 0;
    }
  }
  float* shared = shared_memory<float>();
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || column >= p.width) return;
#pragma unroll
  for (int warp = 1; warp < kColumnSumWarps; ++warp) sum += shared[32 * warp + threadIdx.x];
  if (p.accumulate) sum += mha_load(gradient.data, gradient.dtype, column * gradient.step);
  mha_store(gradient.data, gradient.dtype, column * gradient.step, sum);
}

// Finishes those of kCount gradients that are present.
template <int kCount>
mha_status finish_column_sums(mha_context* ctx, const Tiling& tiling, int64_t width,
                              float* const* partials, const mha_rows* gradients, bool accumulate) {
  ColumnSums<kCount> p = {{}, width, tiling.groups, accumulate};
  unsigned count = 0;
  for (int i = 0; i < kCount; ++i) {
    const mha_rows& g = gradients[i];
    if (mha_has(&g)) p.gradients[count++] = {partials[i], g.data, g.step, g.dtype};
  }
  const dim3 grid(static_cast<unsigned>(mha_ceil_div(width, 32)), count);
  constexpr int kThreads = 32 * kColumnSumWarps;
  return launch(ctx, add_partial_sums<kCount>, {grid, kThreads, kThreads * sizeof(float), true}, p);
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_COLUMN_SUMS_CUH_
