// The one way in which kernels are launched. A kernel takes one struct by value.
#ifndef MHA_KERNELS_CUDA_LAUNCH_CUH_
#define MHA_KERNELS_CUDA_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "mha/kernels/cuda/architecture.h"
#include "mha/private/context.h"
#include "mha/private/size.h"

namespace mha {

struct LaunchShape {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  // Lets the kernel start while its predecessor in the stream drains, on sm_90 and later. It must
  // then call wait_for_previous_kernel() in every block before it touches global memory.
  bool early_start = false;
  int cluster = 1;  // blocks along x that form a cluster; above 1 only on sm_90 and later
};

// A block for each item, as far as a grid goes. The kernel strides over the rest.
inline dim3 grid_for(int64_t items) {
  return dim3(static_cast<unsigned>(items < INT32_MAX ? items : INT32_MAX));
}

// A thread for each item, in a grid so small that its stride fits 32 bits.
inline LaunchShape striding_shape(int64_t items, int threads) {
  const int64_t blocks = mha_min(mha_ceil_div(items, threads), 1 << 20);
  return {dim3(static_cast<unsigned>(blocks)), threads, 0, true};
}

}  // namespace mha

extern "C" mha_status mha_cuda_launch(mha_context* ctx, const void* kernel,
                                      const mha::LaunchShape* shape, const void* params);

namespace mha {

// Queues the kernel on the context's stream. Does nothing while measuring or for an empty grid.
template <typename Params>
mha_status launch(mha_context* ctx, void (*kernel)(Params), const LaunchShape& shape,
                  const Params& params) {
  return mha_cuda_launch(ctx, reinterpret_cast<const void*>(kernel), &shape, &params);
}

}  // namespace mha

#endif  // MHA_KERNELS_CUDA_LAUNCH_CUH_
