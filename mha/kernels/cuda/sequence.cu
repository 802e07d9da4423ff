// One thread for each item. Only the residual sum is ever large, so it alone has a vector kernel.
#include "mha/kernels/sequence.h"

#include "mha/kernels/cuda/launch.cuh"
#include "mha/kernels/cuda/ptx.cuh"

namespace mha {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) sequence_kernel(const mha_sequence_problem p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64_t item = blockIdx.x * kThreads + threadIdx.x; item < p.items;
       item += gridDim.x * kThreads) {
    mha_sequence_item(&p, item);
  }
}

template <typename T>
struct alignas(16) Vector {
  static constexpr int kCount = 16 / sizeof(T);
  T values[kCount];
};

template <typename T>
__global__ void __launch_bounds__(kThreads) add_vectors_kernel(const mha_sequence_problem p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.items / Vector<T>::kCount;
       i += gridDim.x * kThreads) {
    const auto x = bit_cast<Vector<T>>(static_cast<const uint4*>(p.from.data)[i]);
    auto sum = bit_cast<Vector<T>>(static_cast<const uint4*>(p.to.data)[i]);
#pragma unroll
    for (int n = 0; n < Vector<T>::kCount; ++n) {
      sum.values[n] = from_float<T>(to_float(sum.values[n]) + to_float(x.values[n]));
    }
    static_cast<uint4*>(p.to.data)[i] = bit_cast<uint4>(sum);
  }
}

bool is_whole_vectors(const mha_tensor& t) {
  return mha_tensor_is_contiguous(t) && mha_is_aligned(t.data, 16) && mha_tensor_bytes(t) % 16 == 0;
}

}  // namespace
}  // namespace mha

mha_status mha_sequence_cuda(mha_context* ctx, const mha_sequence_problem* p) {
  using namespace mha;
  if (p->task != MHA_SEQUENCE_ADD || !is_whole_vectors(p->from) || !is_whole_vectors(p->to)) {
    return launch(ctx, sequence_kernel, striding_shape(p->items, kThreads), *p);
  }
  return with_float_type(ctx, p->to.dtype, [&](auto zero) {
    using T = decltype(zero);
    return launch(ctx, add_vectors_kernel<T>,
                  striding_shape(p->items / Vector<T>::kCount, kThreads), *p);
  });
}
