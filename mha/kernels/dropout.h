// The kernels of mha/layers/dropout.h. Arguments have been checked.
#ifndef MHA_KERNELS_DROPOUT_H_
#define MHA_KERNELS_DROPOUT_H_

#include "mha/kernels/rows.h"
#include "mha/layers/dropout.h"
#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows x, bias, residual, out;
  mha_activation activation;
  mha_row_dropout dropout;
} mha_dropout_problem;

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows x, bias;  // absent without an activation
  mha_rows d_out, d_x, d_bias;
  bool accumulate, accumulate_parameters;
  mha_activation activation;
  mha_row_dropout dropout;
} mha_dropout_grad_problem;

// Since (1 + tanh(u)) / 2 = sigmoid(2u), GELU is z * sigmoid(mha_gelu_logit(z)).
#define MHA_GELU_LINEAR 1.5957691216057308F  // 2 * sqrt(2 / pi)
#define MHA_GELU_CUBIC (0.044715F * MHA_GELU_LINEAR)

MHA_INLINE float mha_gelu_logit(float z) { return z * (MHA_GELU_LINEAR + MHA_GELU_CUBIC * z * z); }

// GELU's derivative, given that sigmoid. Where it is flat, z * z may have overflowed.
MHA_INLINE float mha_gelu_slope(float z, float sigmoid) {
  const float bend = sigmoid * (1 - sigmoid);
  const float slope = sigmoid + z * bend * (MHA_GELU_LINEAR + 3 * MHA_GELU_CUBIC * z * z);
  return mha_choose(bend > 0, slope, sigmoid);
}

// to = {seed, offset} + from, where `from` may be NULL or equal to `to`.
typedef struct {
  uint64_t seed, offset;
  const uint64_t* from;
  uint64_t* to;
} mha_rng_update;

MHA_INLINE void mha_apply_rng_update(const mha_rng_update* update) {
  update->to[0] = update->seed + (update->from != NULL ? update->from[0] : 0);
  update->to[1] = update->offset + (update->from != NULL ? update->from[1] : 0);
}

typedef mha_status mha_dropout_forward_kernel(mha_context* ctx, const mha_dropout_problem* p);
mha_dropout_forward_kernel mha_dropout_forward_cpu, mha_dropout_forward_cuda;

typedef mha_status mha_dropout_backward_kernel(mha_context* ctx, const mha_dropout_grad_problem* p);
mha_dropout_backward_kernel mha_dropout_backward_cpu, mha_dropout_backward_cuda;

typedef mha_status mha_dropout_mask_kernel(mha_context* ctx, const mha_dropout_problem* p);
mha_dropout_mask_kernel mha_dropout_mask_cpu, mha_dropout_mask_cuda;

typedef mha_status mha_dropout_update_rng_kernel(mha_context* ctx, const mha_rng_update* update);
mha_dropout_update_rng_kernel mha_dropout_update_rng_cpu, mha_dropout_update_rng_cuda;

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_DROPOUT_H_
