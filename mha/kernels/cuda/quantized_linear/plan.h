// The two fused kernels of the 4-bit product, and the choices that the host makes for them.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_

#include "mha/kernels/quantized_linear.h"

#ifdef __cplusplus
extern "C" {
#endif

// Both kernels take the inputs a chunk at a time.
enum { MHA_CHUNK_STEPS = 2, MHA_CHUNK_INPUTS = MHA_CHUNK_STEPS * MHA_STEP_INPUTS };

// A block computes `tiles` tiles of features for up to `rows` rows at a time. Where such items are
// too few to fill the GPU, or its last wave, `splits` blocks share the inputs of each.
typedef struct {
  int32_t tiles, rows;
  int32_t splits;  // at most the chunks; above 1 only if all the splits fit one wave
  int32_t warps, least_shared_bytes;  // of a block for few rows
  bool uses_copy_engine;
  bool stores_pairs;  // whether out and residual have dense rows, aligned to two elements
} mha_quantized_plan;

// Blocks share the rows evenly, since the copy engine is slow to fill in rows that do not exist.
MHA_INLINE int32_t mha_quantized_block_rows(const mha_quantized_product* p,
                                            const mha_quantized_plan* plan) {
  return (int32_t)mha_ceil_div(p->rows, mha_ceil_div(p->rows, plan->rows));
}

// Takes 2 tiles, 2 to 8 warps, and 8, 16 or 32 rows.
mha_status mha_quantized_few_rows(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan);

// The blocks of the kernel for many rows: tiles, rows, and the nanoseconds that a chunk takes on an
// H200 that is otherwise idle.
#define MHA_MANY_ROWS_SHAPES(X) \
  X(8, 64, 470)                 \
  X(8, 96, 495)                 \
  X(8, 128, 600)                \
  X(8, 144, 650)                \
  X(8, 160, 695)                \
  X(8, 176, 765)                \
  X(8, 192, 840)                \
  X(8, 208, 905)                \
  X(8, 224, 975)                \
  X(8, 256, 1115)               \
  X(12, 32, 590)                \
  X(12, 64, 610)                \
  X(12, 96, 710)                \
  X(12, 128, 850)               \
  X(12, 160, 1030)              \
  X(12, 192, 1285)

// Needs the copy engine.
mha_status mha_quantized_many_rows(mha_context* ctx, const mha_quantized_product* p,
                                   const mha_quantized_plan* plan);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_PLAN_H_
