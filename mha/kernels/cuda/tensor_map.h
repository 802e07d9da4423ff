// Descriptions of tensors for Hopper's copy engine.
#ifndef MHA_KERNELS_CUDA_TENSOR_MAP_H_
#define MHA_KERNELS_CUDA_TENSOR_MAP_H_

#include <cuda.h>

#include "mha/private/context.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Axes run from the innermost, which is dense. The strides of the other three are in bytes, and are
// multiples of 16 below 2^40. A box is `box_rows` rows of 64 16-bit elements, swizzled as wgmma
// reads them. Does nothing while measuring.
mha_status mha_cuda_describe_tiles(mha_context* ctx, mha_dtype dtype, void* data,
                                   const cuuint64_t shape[4], const cuuint64_t stride_bytes[3],
                                   int32_t box_rows, CUtensorMap* map);

// The same for 32-bit words, in any box, which arrives as it lies.
mha_status mha_cuda_describe_words(mha_context* ctx, void* data, const cuuint64_t shape[4],
                                   const cuuint64_t stride_bytes[3], const cuuint32_t box[4],
                                   CUtensorMap* map);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_TENSOR_MAP_H_
