// The two fused kernels of the 4-bit product, and the choices that the host makes for them.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_

#include "mha/kernels/quantized_linear.h"

#ifdef __cplusplus
extern "C" {
#endif

// Both kernels take the inputs a chunk at a time.
enum { MHA_CHUNK_STEPS = 2, MHA_CHUNK_INPUTS = MHA_CHUNK_STEPS * MHA_STEP_INPUTS };

// A block computes `tiles` tiles of features for `rows` rows at a time. Where such items are too
// few to fill the GPU, or its last wave, `splits` blocks share the inputs of each.
typedef struct {
  int32_t tiles, rows;
  int32_t warps;        // for few rows
  int32_t splits;       // at most the chunks; above 1 only if all the splits fit one wave
  bool stores_vectors;  // whether out and residual have dense rows, aligned to four elements
} mha_quantized_plan;

// Takes 2 tiles, and 8, 16 or 32 rows.
mha_status mha_quantized_few_rows(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan);

// The blocks of the kernel for many rows: tiles, rows, and the nanoseconds that a chunk takes on an
// H200 that is otherwise idle.
#define MHA_MANY_ROWS_SHAPES(X) \
  X(8, 64, 415)                 \
  X(8, 96, 455)                 \
  X(8, 128, 525)                \
  X(8, 192, 765)                \
  X(8, 256, 1035)               \
  X(12, 32, 525)                \
  X(12, 64, 565)                \
  X(12, 96, 645)                \
  X(12, 128, 785)               \
  X(12, 192, 1165)

// Needs sm_90a.
mha_status mha_quantized_many_rows(mha_context* ctx, const mha_quantized_product* p,
                                   const mha_quantized_plan* plan);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_
