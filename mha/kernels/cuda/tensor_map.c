#include "mha/kernels/cuda/tensor_map.h"

#include <string.h>

#include "mha/private/device.h"

typedef CUresult (*encode_function)(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                    const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                    const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                    CUtensorMapL2promotion, CUtensorMapFloatOOBfill);

static mha_status describe(mha_context* ctx, CUtensorMapDataType type, void* data,
                           const cuuint64_t shape[4], const cuuint64_t stride_bytes[3],
                           const cuuint32_t box[4], CUtensorMapSwizzle swizzle, CUtensorMap* map) {
  if (ctx->mode != MHA_MODE_RUN) return MHA_OK;
  if (ctx->encode_tensor_map == NULL) {
    MHA_TRY(mha_cuda_find_in_driver(ctx, "cuTensorMapEncodeTiled", &ctx->encode_tensor_map));
  }
  encode_function encode = NULL;
  memcpy((void*)&encode, (const void*)&ctx->encode_tensor_map, sizeof encode);
  const cuuint32_t steps[] = {1, 1, 1, 1};
  int previous = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous));
  const CUresult result =
      encode(map, type, 4, data, shape, stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  mha_cuda_leave(ctx, previous);
  if (result == CUDA_SUCCESS) return MHA_OK;
  return mha_context_fail(ctx, MHA_DEVICE_ERROR, "cuTensorMapEncodeTiled: error %d", (int)result);
}

mha_status mha_cuda_describe_tiles(mha_context* ctx, mha_dtype dtype, void* data,
                                   const cuuint64_t shape[4], const cuuint64_t stride_bytes[3],
                                   int32_t box_rows, CUtensorMap* map) {
  const cuuint32_t box[] = {64, (cuuint32_t)box_rows, 1, 1};
  const CUtensorMapDataType type =
      dtype == MHA_F16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  return describe(ctx, type, data, shape, stride_bytes, box, CU_TENSOR_MAP_SWIZZLE_128B, map);
}

mha_status mha_cuda_describe_words(mha_context* ctx, void* data, const cuuint64_t shape[4],
                                   const cuuint64_t stride_bytes[3], const cuuint32_t box[4],
                                   CUtensorMap* map) {
  return describe(ctx, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, data, shape, stride_bytes, box,
                  CU_TENSOR_MAP_SWIZZLE_NONE, map);
}
