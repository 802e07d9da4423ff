#include "mha/kernels/cuda/tensor_map.h"

#include <string.h>

#include "mha/private/device.h"

typedef CUresult (*encode_function)(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                    const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                    const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                    CUtensorMapL2promotion, CUtensorMapFloatOOBfill);

static CUresult encode(const mha_context* ctx, const mha_boxed_tensor* t) {
  encode_function function = NULL;
  memcpy((void*)&function, (const void*)&ctx->encode_tensor_map, sizeof function);
  const CUtensorMapDataType type = t->dtype == MHA_F32   ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                   : t->dtype == MHA_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                         : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const cuuint32_t steps[] = {1, 1, 1, 1};
  return function(t->map, type, 4, t->data, t->shape, t->stride_bytes, t->box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE,
                  t->dtype == MHA_F32 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static bool lie_alike(const mha_boxed_tensor* a, const mha_boxed_tensor* b) {
  return a->dtype == b->dtype && memcmp(a->box, b->box, sizeof a->box) == 0 &&
         memcmp(a->shape, b->shape, sizeof a->shape) == 0 &&
         memcmp(a->stride_bytes, b->stride_bytes, sizeof a->stride_bytes) == 0;
}

static CUresult copy_map(const mha_context* ctx, const CUtensorMap* from,
                         const mha_boxed_tensor* t) {
  CUresult (*replace_address)(CUtensorMap*, void*) = NULL;
  memcpy((void*)&replace_address, (const void*)&ctx->replace_map_address, sizeof replace_address);
  *t->map = *from;
  return replace_address(t->map, t->data);
}

mha_status mha_cuda_describe(mha_context* ctx, const mha_boxed_tensor* tensors, size_t count) {
  if (ctx->mode != MHA_MODE_RUN) return MHA_OK;
  if (ctx->replace_map_address == NULL) {
    MHA_TRY(mha_cuda_find_in_driver(ctx, "cuTensorMapEncodeTiled", &ctx->encode_tensor_map));
    MHA_TRY(mha_cuda_find_in_driver(ctx, "cuTensorMapReplaceAddress", &ctx->replace_map_address));
  }
  int previous = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous));
  CUresult result = CUDA_SUCCESS;
  for (size_t i = 0; i < count && result == CUDA_SUCCESS; ++i) {
    const mha_boxed_tensor* t = &tensors[i];
    result = i > 0 && lie_alike(t - 1, t) ? copy_map(ctx, t[-1].map, t) : encode(ctx, t);
  }
  mha_cuda_leave(ctx, previous);
  if (result == CUDA_SUCCESS) return MHA_OK;
  return mha_context_fail(ctx, MHA_DEVICE_ERROR, "making a tensor map: error %d", (int)result);
}
