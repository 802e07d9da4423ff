// The sums of a matrix's columns, at the speed of one read of it. cuBLASLt's bias-gradient epilogue
// costs as much on an H100, and cannot accumulate.
//
// A block takes a strip of columns and a share of the rows; each thread keeps several 16-byte loads
// in flight. Blocks leave their sums on the scratch, and the last of a strip to finish adds them up
// in a fixed order: one launch, and the same bits on every run.
#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/numeric.cuh"
#include "mha/kernels/cuda/ptx.cuh"
#include "mha/kernels/element.h"
#include "mha/kernels/linear.h"
#include "mha/private/size.h"

namespace {

constexpr int kLanes = 16;  // threads across a strip
constexpr int kDepth = 16;  // threads down it
constexpr int kThreads = kLanes * kDepth;
constexpr int kLoadsInFlight = 8;
constexpr int kBlocksPerSm = 4;
constexpr int kWidestStrip = kLanes * 8;

struct Params {
  mha_linear_column_sums args;
  float* partial;     // [gridDim.y, columns]
  uint32_t* arrived;  // one count for each strip
};

template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Vector {
  T element[kWidth];
};

using Shared = float[kDepth][kWidestStrip];

// Goes from the last row up: the GEMM that ran before has left the last rows in the L2 cache.
template <typename T, int kWidth>
__device__ void sum_rows(const mha_tensor& x, int64_t column, float (&sum)[kWidth]) {
  const T* top = static_cast<const T*>(x.data) + column * x.stride[1];
  const int64_t step = static_cast<int64_t>(gridDim.y) * kDepth;
  const int64_t last = x.shape[0] - 1 - (blockIdx.y * kDepth + threadIdx.x / kLanes);
  for (int64_t row = last; row >= 0; row -= step * kLoadsInFlight) {
    Vector<T, kWidth> loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (row < i * step) continue;
      loaded[i] = *reinterpret_cast<const Vector<T, kWidth>*>(top + (row - i * step) * x.stride[0]);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * kWidth; ++i) {
      sum[i % kWidth] += mha::to_float(loaded[i / kWidth].element[i % kWidth]);
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) sum_columns_kernel(const Params p) {
  mha::wait_for_previous_kernel();
  mha::let_next_kernel_start();
  Shared& shared = *mha::shared_memory<Shared>();
  const int64_t columns = p.args.x.shape[1];
  const int64_t strip = static_cast<int64_t>(blockIdx.x) * kLanes * kWidth;
  const int first = static_cast<int>(threadIdx.x % kLanes) * kWidth;

  float sum[kWidth] = {};
  if (strip + first < columns) sum_rows<T>(p.args.x, strip + first, sum);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) shared[threadIdx.x / kLanes][first + i] = sum[i];
  __syncthreads();

  // From here on a thread has one column.
  const int64_t column = strip + threadIdx.x;
  const bool active = threadIdx.x < kLanes * kWidth && column < columns;
  float total = 0;
  for (int i = 0; active && i < kDepth; ++i) total += shared[i][threadIdx.x];
  if (gridDim.y > 1) {
    if (active) p.partial[blockIdx.y * columns + column] = total;
    // The barriers extend thread 0's release and acquire to the whole block.
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && mha::arrive_last(p.arrived + blockIdx.x, gridDim.y);
    if (!__syncthreads_or(is_last) || !active) return;
    total = 0;
#pragma unroll 16
    for (unsigned i = 0; i < gridDim.y; ++i) total += p.partial[i * columns + column];
  }
  if (!active) return;
  const mha_tensor& sums = p.args.sums;
  const int64_t at = column * sums.stride[0];
  if (p.args.accumulate) total += mha_load(sums.data, sums.dtype, at);
  mha_store(sums.data, sums.dtype, at, total);
}

template <typename T, int kWidth>
mha_status sum_columns(mha_context* ctx, const mha_linear_column_sums& args) {
  const int64_t blocks = mha_min(int64_t{kBlocksPerSm} * ctx->gpu.sm_count, MHA_COUNTERS);
  const int64_t strips = mha_ceil_div(args.x.shape[1], int64_t{kLanes} * kWidth);
  const int64_t useful = mha_min(args.x.shape[0] / (int64_t{kDepth} * kLoadsInFlight), 64);
  const int64_t shares = mha_max(mha_min(blocks / strips, useful), 1);
  void* partial = nullptr;
  MHA_TRY(mha_scratch_take(ctx, blocks * kWidestStrip * sizeof(float), &partial));
  const dim3 grid(static_cast<unsigned>(strips), static_cast<unsigned>(shares));
  return mha::launch(ctx, sum_columns_kernel<T, kWidth>, {grid, kThreads, sizeof(Shared), true},
                     Params{args, static_cast<float*>(partial), ctx->counters});
}

}  // namespace

mha_status mha_linear_sum_columns_cuda(mha_context* ctx, const mha_linear_column_sums* args) {
  const mha_tensor& x = args->x;
  return mha::with_float_type(ctx, x.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = 16 / sizeof(T);
    const bool vectors = x.stride[1] == 1 && x.shape[1] % kWidth == 0 &&
                         x.stride[0] % kWidth == 0 && mha_is_aligned(x.data, 16);
    return vectors ? sum_columns<T, kWidth>(ctx, *args) : sum_columns<T, 1>(ctx, *args);
  });
}
