// The kernels of mha/layers/normalize.h. Arguments have been checked.
#ifndef MHA_KERNELS_NORMALIZE_H_
#define MHA_KERNELS_NORMALIZE_H_

#include "mha/kernels/rows.h"
#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows x, x_bias, residual, weight, bias;
  mha_rows sum, out;
  float* mean;  // either may be NULL
  float* rstd;
  bool rms;
  float epsilon;
  mha_row_dropout dropout;
} mha_normalize_problem;

// Whether the rows to normalise have to be computed first, instead of just read from x.
MHA_INLINE bool mha_normalize_adds(const mha_normalize_problem* p) {
  return mha_has(&p->x_bias) || mha_has(&p->residual) || p->dropout.active;
}

// The gradients that are sums over all rows.
enum { MHA_NORM_WEIGHT, MHA_NORM_BIAS, MHA_NORM_X_BIAS, MHA_NORM_PARAMETERS };

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows sum, weight, d_out, d_sum;
  const float* mean;  // NULL for RMSNorm
  const float* rstd;
  mha_rows d_x, d_residual, d_parameters[MHA_NORM_PARAMETERS];
  bool accumulate, accumulate_parameters;
  mha_row_dropout dropout;
} mha_normalize_grad_problem;

typedef mha_status mha_normalize_forward_kernel(mha_context* ctx, const mha_normalize_problem* p);
mha_normalize_forward_kernel mha_normalize_forward_cpu, mha_normalize_forward_cuda;

typedef mha_status mha_normalize_backward_kernel(mha_context* ctx,
                                                 const mha_normalize_grad_problem* p);
mha_normalize_backward_kernel mha_normalize_backward_cpu, mha_normalize_backward_cuda;

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_NORMALIZE_H_
