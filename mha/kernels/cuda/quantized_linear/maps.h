// Descriptions of a product's operands for Hopper's copy engine.
#ifndef MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MAPS_H_
#define MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MAPS_H_

#include <cuda.h>

#include "mha/kernels/cuda/quantized_linear/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

// A box is one chunk of the inputs, of a block's rows of x or of its tiles of the weight. The
// weight's coordinates are a 32-bit word within a tile, and the tile. When gated, half of a box's
// tiles are gates, and the tiles that they multiply follow them.
typedef struct {
  CUtensorMap x;  // in two boxes, one for each step
  CUtensorMap levels, scales;
} mha_quantized_maps;

// Does nothing while measuring.
mha_status mha_quantized_describe(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan, mha_quantized_maps* maps);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_QUANTIZED_LINEAR_MAPS_H_
