// The batched matrix product behind the linear and the strided batch GEMM layers:
//
//   out = alpha * a * b + beta * addend + bias
#ifndef MHA_KERNELS_GEMM_H_
#define MHA_KERNELS_GEMM_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/private/check.h"

#ifdef __cplusplus
extern "C" {
#endif

// The tensors have four axes, of which the first two count the batch, and any strides.
typedef struct {
  mha_tensor a;       // [.., .., m, k]
  mha_tensor b;       // [.., .., k, n], of a's dtype
  mha_tensor out;     // [.., .., m, n], of a's dtype or f32
  mha_tensor addend;  // optional, like out; may be out itself
  mha_tensor bias;    // optional [n], of any float dtype
  float alpha;
  float beta;  // not 0 if there is an addend
  bool allow_tf32;
} mha_gemm;

// Both leave what they take from the scratch to be released by the caller. It never shrinks as an
// extent grows, so the largest shape bounds all others.
typedef mha_status mha_gemm_kernel(mha_context* ctx, const mha_gemm* gemm);
mha_gemm_kernel mha_gemm_cpu, mha_gemm_cuda;

static inline mha_status mha_gemm_run(mha_context* ctx, const mha_gemm* gemm) {
  if (mha_tensor_count(gemm->out) == 0) return MHA_OK;
  const size_t mark = mha_scratch_mark(ctx);
  const mha_status status = MHA_ON_DEVICE(ctx, mha_gemm_cpu, mha_gemm_cuda)(ctx, gemm);
  mha_scratch_release(ctx, mark);
  return status;
}

// A view of two to four axes as one of four.
static inline mha_tensor mha_gemm_operand(mha_tensor tensor) {
  if (!mha_is_present(&tensor)) return tensor;
  int64_t shape[MHA_MAX_RANK] = {1, 1, 1, 1};
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    shape[axis + MHA_MAX_RANK - tensor.rank] = tensor.shape[axis];
  }
  return mha_tensor_broadcast(tensor, MHA_MAX_RANK, shape);
}

static inline mha_tensor mha_gemm_transposed(mha_tensor operand) {
  return mha_tensor_transpose(operand, 2, 3);
}

// cuBLAS counts in 32 bits. The CPU keeps the same limit, so that a program runs on both.
static inline mha_status mha_gemm_check_extents(mha_context* ctx, const char* name,
                                                const mha_tensor* operand) {
  for (int32_t axis = 0; axis < operand->rank; ++axis) {
    if (operand->shape[axis] <= INT32_MAX) continue;
    return mha_context_fail(ctx, MHA_UNSUPPORTED,
                            "%s has an extent of %" PRId64 ", expected less than 2^31", name,
                            operand->shape[axis]);
  }
  return MHA_OK;
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_GEMM_H_
