// The seams of the 4-bit linear layer.
#ifndef MHA_KERNELS_QUANTIZED_LINEAR_H_
#define MHA_KERNELS_QUANTIZED_LINEAR_H_

#include "mha/kernels/quantized_linear_format.h"
#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  mha_packed_weight weight;
  mha_tensor x, residual, out;  // [rows, ...]; NULL data if absent
  mha_tensor bias;
  int32_t rows;
  int32_t columns;  // of out
  bool gated;
} mha_quantized_product;

typedef mha_status mha_quantized_convert_kernel(mha_context* ctx, const mha_conversion* c);
mha_quantized_convert_kernel mha_quantized_convert_cpu, mha_quantized_convert_cuda;

// The whole product straight from the packed weight. If no kernel suits it, `done` stays false, and
// the layer expands the weight instead. What they take from the scratch the caller releases.
typedef mha_status mha_quantized_fused_kernel(mha_context* ctx, const mha_quantized_product* p,
                                              bool* done);
mha_quantized_fused_kernel mha_quantized_fused_cpu, mha_quantized_fused_cuda;

// Bias, gating and residual for the sums of an ordinary product, a contiguous [rows, features].
typedef mha_status mha_quantized_gate_kernel(mha_context* ctx, const mha_quantized_product* p,
                                             const mha_tensor* sums);
mha_quantized_gate_kernel mha_quantized_gate_cpu, mha_quantized_gate_cuda;

MHA_INLINE float mha_quantized_bias(const mha_quantized_product* p, int32_t feature) {
  const mha_tensor* bias = &p->bias;
  return bias->data != NULL ? mha_load(bias->data, bias->dtype, feature * bias->stride[0]) : 0.0F;
}

MHA_INLINE float mha_silu_gate(float gate, float up) { return gate / (1.0F + expf(-gate)) * up; }

// Writes one element of out from its sum and, if gated, that of the feature which it gates.
MHA_INLINE void mha_quantized_finish(const mha_quantized_product* p, int32_t row, int32_t column,
                                     float sum, float up_sum) {
  const float residual = p->residual.data != NULL ? mha_matrix_at(&p->residual, row, column) : 0.0F;
  float y = sum + mha_quantized_bias(p, column);
  if (p->gated) y = mha_silu_gate(y, up_sum + mha_quantized_bias(p, p->columns + column));
  mha_store(p->out.data, p->out.dtype, row * p->out.stride[0] + column * p->out.stride[1],
            y + residual);
}

MHA_INLINE void mha_quantized_gate_item(const mha_quantized_product* p, const mha_tensor* sums,
                                        int64_t item) {
  const int32_t row = (int32_t)(item / p->columns);
  const int32_t column = (int32_t)(item % p->columns);
  mha_quantized_finish(p, row, column, mha_matrix_at(sums, row, column),
                       mha_matrix_at(sums, row, p->columns + column));
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_QUANTIZED_LINEAR_H_
