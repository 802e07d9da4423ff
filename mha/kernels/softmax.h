// The kernels of mha/layers/softmax.h. Arguments have been checked, and no tensor is empty.
#ifndef MHA_KERNELS_SOFTMAX_H_
#define MHA_KERNELS_SOFTMAX_H_

#include "mha/kernels/rows.h"
#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows x, mask, out;
  float scale;
  // Query i sees the first i + first_visible keys: all of them, unless the call is causal.
  int64_t first_visible;
  uint32_t queries;
  mha_divider by_queries;
} mha_softmax_problem;

MHA_INLINE int64_t mha_softmax_visible(const mha_softmax_problem* p, uint32_t row) {
  const uint32_t query = row - mha_quotient(row, p->by_queries) * p->queries;
  return mha_max(0, mha_min(query + p->first_visible, p->width));
}

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows out, d_out, d_x;
  float scale;
  bool accumulate;
} mha_softmax_grad_problem;

typedef mha_status mha_softmax_forward_kernel(mha_context* ctx, const mha_softmax_problem* p);
mha_softmax_forward_kernel mha_softmax_forward_cpu, mha_softmax_forward_cuda;

typedef mha_status mha_softmax_backward_kernel(mha_context* ctx, const mha_softmax_grad_problem* p);
mha_softmax_backward_kernel mha_softmax_backward_cpu, mha_softmax_backward_cuda;

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_SOFTMAX_H_
