// The kernels of mha/layers/gate.h. Arguments have been checked.
#ifndef MHA_KERNELS_GATE_H_
#define MHA_KERNELS_GATE_H_

#include "mha/kernels/rows.h"
#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows gate, up, out;
} mha_gate_problem;

typedef struct {
  uint32_t rows;
  int64_t width;
  mha_rows gate, up, d_out, d_gate, d_up;
  bool accumulate;
} mha_gate_grad_problem;

// The derivative of z * sigmoid(z), given that sigmoid.
MHA_INLINE float mha_silu_slope(float z, float sigmoid) {
  return sigmoid * (1 + z * (1 - sigmoid));
}

typedef mha_status mha_gate_forward_kernel(mha_context* ctx, const mha_gate_problem* p);
mha_gate_forward_kernel mha_gate_forward_cpu, mha_gate_forward_cuda;

typedef mha_status mha_gate_backward_kernel(mha_context* ctx, const mha_gate_grad_problem* p);
mha_gate_backward_kernel mha_gate_backward_cpu, mha_gate_backward_cuda;

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_GATE_H_
