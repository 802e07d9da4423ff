// The linear layer with 4-bit weights (W4A16), for inference:
//
//   weight[o, i] = (level[o, i] - zero_point[o, i / group_size]) * scale[o, i / group_size]
//   out = x * transpose(weight) + bias + residual
//
// Levels and zero points are integers from 0 to 15. Sums are in fp32, and results are the same on
// every run that has the scratch which measuring asks for. The fused GPU kernels take f16 and bf16,
// on sm_80 and later, with rows of x that are dense and start on 16 bytes, and a gated width that
// is a multiple of 16. Other calls, and those with over 128 rows (4,096 on Hopper), expand the
// weight in the scratch and use cuBLASLt. Limit: features and rows below 2^30.
#ifndef MHA_LAYERS_QUANTIZED_LINEAR_H_
#define MHA_LAYERS_QUANTIZED_LINEAR_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/collective.h"
#include "mha/context.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// A packed weight, in the same format on every device (docs/inference.md). Both tensors are
// contiguous and start on 16 bytes. Weights whose out_features are multiples of 16 can be stacked
// by joining their tensors end to end.
typedef struct {
  mha_tensor levels;  // i32 [ceil(out_features / 16), ceil(in_features / 64), 128]
  mha_tensor scales;  // x's dtype, [ceil(out_features / 16), in_features / group_size, 16, 2]
  int64_t out_features;
  int64_t in_features;  // a multiple of group_size
  int64_t group_size;   // 32, 64 or 128
} mha_quantized_weight;

// Fills in a weight but for its two data pointers, which the caller sets to mha_tensor_bytes each.
mha_status mha_quantized_weight_describe(mha_context* ctx, mha_dtype dtype, int64_t out_features,
                                         int64_t in_features, int64_t group_size,
                                         mha_quantized_weight* weight);

typedef struct {
  mha_tensor dense;  // f32, f16 or bf16 [out_features, in_features], any strides
  mha_quantized_weight packed;
} mha_quantize_args;

// Writes `packed`: rounds to the nearest of 16 levels that span each group's values and 0.
mha_status mha_quantize_weight(mha_context* ctx, const mha_quantize_args* args);
// Writes `dense`.
mha_status mha_dequantize_weight(mha_context* ctx, const mha_quantize_args* args);

// The tensors of an AWQ checkpoint ("GEMM" version), with any strides. The nibbles of a word hold,
// from the lowest, features 0, 2, 4, 6, 1, 3, 5 and 7 of its eight.
typedef struct {
  mha_tensor qweight;           // i32 [in_features, out_features / 8]
  mha_tensor qzeros;            // i32 [in_features / group_size, out_features / 8]
  mha_tensor scales;            // f32, f16 or bf16 [in_features / group_size, out_features]
  mha_quantized_weight packed;  // output
} mha_repack_awq_args;

mha_status mha_repack_awq(mha_context* ctx, const mha_repack_awq_args* args);

typedef struct {
  // One dtype: f32, f16 or bf16. Any strides, if the leading axes can be viewed as one.
  mha_tensor x;  // [..., in_features]
  mha_quantized_weight weight;
  mha_tensor bias;      // optional [out_features]; may also be f32
  mha_tensor residual;  // optional, like out; may be `out` itself
  mha_tensor out;       // [..., out_features], or half as wide if gated

  // SiLU gating: the first half of the features are gates and the second half what they multiply,
  // bias included, and out = gate / (1 + exp(-gate)) * up + residual.
  bool gated;

  // Optional: each rank holds a run of the input features, and out, which must be contiguous, is
  // summed over the ranks. bias and residual are the same on all ranks and count once. A split by
  // output features needs no collective.
  const mha_collective* collective;
} mha_quantized_linear_args;

mha_status mha_quantized_linear_forward(mha_context* ctx, const mha_quantized_linear_args* args);

#ifdef __cplusplus
}
#endif

#endif  // MHA_LAYERS_QUANTIZED_LINEAR_H_
