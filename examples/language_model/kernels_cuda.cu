// One thread for each item of kernels.h, queued on the context's stream. <<<...>>> would do as well
// as cudaLaunchKernelExC, except in the tests' simulator.
#include <cuda_runtime.h>

#include "examples/language_model/kernels.h"
#include "mha/scratch.h"

namespace {

constexpr int kThreads = 128;

// An item is an element of the table's gradient. It gathers its own terms: scattering them with
// atomic additions would sum in another order on each run, and on each rank.
MHA_INLINE void embed_backward_item(const embedding_args* a, int64_t i) {
  const int64_t length = a->x.shape[1];
  const int64_t hidden = a->x.shape[2];
  const int64_t rows = a->x.shape[0] * length;
  const int64_t entry = i / hidden;
  const auto term = [&](int64_t row) {
    return mha_load(a->x.data, a->x.dtype, row * hidden + i % hidden);
  };
  float sum = 0;
  if (entry < VOCABULARY) {
    for (int64_t row = 0; row < rows; ++row) {
      if (a->tokens[row] == entry) sum += term(row);
    }
  } else if (entry - VOCABULARY < length) {
    for (int64_t row = entry - VOCABULARY; row < rows; row += length) sum += term(row);
  }
  static_cast<float*>(a->table.data)[i] = sum;
}

template <typename Args>
struct Items {
  Args args;
  int64_t count;
};

template <typename Args, void (*kItem)(const Args*, int64_t)>
__global__ void item_kernel(const Items<Args> items) {
  const int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (i < items.count) kItem(&items.args, i);
}

template <typename Args, void (*kItem)(const Args*, int64_t)>
mha_status for_each_item(mha_context* ctx, const Args* args, int64_t count) {
  if (count == 0 || mha_scratch_is_measuring(ctx)) return MHA_OK;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>((count + kThreads - 1) / kThreads));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(mha_context_stream(ctx));
  Items<Args> items = {*args, count};
  void* arguments[] = {&items};
  const cudaError_t error = cudaLaunchKernelExC(
      &config, reinterpret_cast<const void*>(item_kernel<Args, kItem>), arguments);
  if (error == cudaSuccess) return MHA_OK;
  return mha_context_fail(ctx, MHA_DEVICE_ERROR, "launching a kernel: %s",
                          cudaGetErrorString(error));
}

}  // namespace

mha_status embed_cuda(mha_context* ctx, const embedding_args* args) {
  return for_each_item<embedding_args, embed_item>(ctx, args, mha_tensor_count(args->x));
}

mha_status embed_backward_cuda(mha_context* ctx, const embedding_args* args) {
  return for_each_item<embedding_args, embed_backward_item>(ctx, args,
                                                            mha_tensor_count(args->table));
}

mha_status cross_entropy_cuda(mha_context* ctx, const loss_args* args) {
  return for_each_item<loss_args, loss_item>(ctx, args, args->logits.shape[0]);
}

mha_status adamw_cuda(mha_context* ctx, const adamw_args* args) {
  return for_each_item<adamw_args, adamw_item>(ctx, args, mha_tensor_count(args->value));
}
