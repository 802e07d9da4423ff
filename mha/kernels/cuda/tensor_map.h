// Descriptions of tensors for Hopper's copy engine.
#ifndef MHA_KERNELS_CUDA_TENSOR_MAP_H_
#define MHA_KERNELS_CUDA_TENSOR_MAP_H_

#include <cuda.h>

#include "mha/private/context.h"
#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MHA_BOX_COLUMNS = 64 };

// Axes run from the innermost, which is dense. The strides of the other three are in bytes, and are
// multiples of 16 below 2^40.
typedef struct {
  CUtensorMap* map;  // gets the description
  void* data;
  // With f16 and bf16 a box has MHA_BOX_COLUMNS columns, and arrives swizzled as wgmma reads it.
  // f32 stands for any 32-bit words, whose box arrives as it lies.
  mha_dtype dtype;
  cuuint64_t shape[4], stride_bytes[3];
  cuuint32_t box[4];
} mha_boxed_tensor;

// It takes less time for a tensor that lies as the one before it does. Does nothing while
// measuring.
mha_status mha_cuda_describe(mha_context* ctx, const mha_boxed_tensor* tensors, size_t count);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CUDA_TENSOR_MAP_H_
