// cuBLASLt's descriptors and its choice of algorithm cost tens of microseconds, so a context keeps
// them for the shapes that it has seen last.
#include "mha/kernels/cuda/gemm_plan.h"

#include <cublasLt.h>
#include <stdlib.h>
#include <string.h>

#include "mha/private/device.h"

#define TRY_BLAS(call)                                            \
  do {                                                            \
    const cublasStatus_t blas_status = (call);                    \
    if (blas_status != CUBLAS_STATUS_SUCCESS) return blas_status; \
  } while (0)

enum { kSets = 64, kWays = 8 };

typedef struct {
  mha_blas_shape shape;  // zeroed while the slot is free
  uint64_t last_use;
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, c, d;
  cublasLtMatmulAlgo_t algorithm;
} plan;

typedef struct {
  cublasLtHandle_t handle;
  uint64_t uses;
  plan plans[kSets][kWays];
} plan_cache;

static void clear_plan(plan* p) {
  const cublasLtMatrixLayout_t layouts[] = {p->a, p->b, p->c, p->d};
  for (int i = 0; i < 4; ++i) {
    if (layouts[i] != NULL) cublasLtMatrixLayoutDestroy(layouts[i]);
  }
  if (p->operation != NULL) cublasLtMatmulDescDestroy(p->operation);
  memset(p, 0, sizeof *p);
}

static void destroy_cache(void* memory) {
  plan_cache* cache = memory;
  for (int set = 0; set < kSets; ++set) {
    for (int way = 0; way < kWays; ++way) clear_plan(&cache->plans[set][way]);
  }
  cublasLtDestroy(cache->handle);
  free(cache);
}

mha_status mha_blas_open(mha_context* ctx) {
  if (ctx->gemm_plans != NULL) return MHA_OK;
  int previous_device = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous_device));
  plan_cache* cache = calloc(1, sizeof *cache);
  const cublasStatus_t status =
      cache != NULL ? cublasLtCreate(&cache->handle) : CUBLAS_STATUS_ALLOC_FAILED;
  mha_cuda_leave(ctx, previous_device);
  if (cache == NULL) {
    return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "the host has no room for cuBLASLt's plans");
  }
  if (status != CUBLAS_STATUS_SUCCESS) {
    free(cache);
    return mha_context_fail(
        ctx, status == CUBLAS_STATUS_ALLOC_FAILED ? MHA_OUT_OF_MEMORY : MHA_DEVICE_ERROR,
        "cublasLtCreate failed: %s", cublasLtGetStatusString(status));
  }
  ctx->gemm_plans = cache;
  ctx->destroy_gemm_plans = destroy_cache;
  return MHA_OK;
}

static cudaDataType_t cuda_type(int64_t dtype) {
  if (dtype == MHA_F32) return CUDA_R_32F;
  return dtype == MHA_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

static cublasStatus_t describe_matrix(const mha_blas_layout* layout, int64_t dtype, int64_t rows,
                                      int64_t columns, int32_t batch, cublasLtMatrixLayout_t* out) {
  TRY_BLAS(cublasLtMatrixLayoutCreate(
      out, cuda_type(dtype), (uint64_t)(layout->transposed ? columns : rows),
      (uint64_t)(layout->transposed ? rows : columns), layout->leading));
  if (batch == 1) return CUBLAS_STATUS_SUCCESS;
  TRY_BLAS(cublasLtMatrixLayoutSetAttribute(*out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                                            sizeof batch));
  return cublasLtMatrixLayoutSetAttribute(*out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                          &layout->batch_stride, sizeof layout->batch_stride);
}

static cublasStatus_t set_operation(const plan* p, cublasLtMatmulDescAttributes_t attribute,
                                    int32_t value) {
  return cublasLtMatmulDescSetAttribute(p->operation, attribute, &value, sizeof value);
}

static cublasStatus_t set_bias(const plan* p, const void* bias) {
  if (!p->shape.has_bias) return CUBLAS_STATUS_SUCCESS;
  return cublasLtMatmulDescSetAttribute(p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                        (const void*)&bias, sizeof bias);
}

static cublasStatus_t describe(plan* p) {
  const mha_blas_shape* s = &p->shape;
  TRY_BLAS(cublasLtMatmulDescCreate(
      &p->operation, s->allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
      CUDA_R_32F));
  TRY_BLAS(
      set_operation(p, CUBLASLT_MATMUL_DESC_TRANSA, s->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  TRY_BLAS(
      set_operation(p, CUBLASLT_MATMUL_DESC_TRANSB, s->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  TRY_BLAS(set_operation(p, CUBLASLT_MATMUL_DESC_EPILOGUE,
                         s->has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT));
  const int32_t batch = (int32_t)s->batch;
  TRY_BLAS(describe_matrix(&s->a, s->factor_dtype, s->m, s->k, batch, &p->a));
  TRY_BLAS(describe_matrix(&s->b, s->factor_dtype, s->k, s->n, batch, &p->b));
  TRY_BLAS(describe_matrix(&s->c, s->result_dtype, s->m, s->n, batch, &p->c));
  return describe_matrix(&s->d, s->result_dtype, s->m, s->n, batch, &p->d);
}

static cublasStatus_t prefer(cublasLtMatmulPreference_t preference,
                             cublasLtMatmulPreferenceAttributes_t attribute, uint32_t value) {
  return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
}

static cublasStatus_t choose_algorithm(cublasLtHandle_t handle,
                                       cublasLtMatmulPreference_t preference, plan* p) {
  const mha_blas_shape* s = &p->shape;
  const uint64_t workspace = (uint64_t)s->workspace_bytes;
  TRY_BLAS(cublasLtMatmulPreferenceSetAttribute(
      preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace, sizeof workspace));
  // The other schemes round the partial sums of a split over k to the output's type.
  TRY_BLAS(prefer(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
  TRY_BLAS(
      prefer(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, (uint32_t)s->a.alignment));
  TRY_BLAS(
      prefer(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, (uint32_t)s->b.alignment));
  TRY_BLAS(
      prefer(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, (uint32_t)s->c.alignment));
  TRY_BLAS(
      prefer(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, (uint32_t)s->d.alignment));
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  TRY_BLAS(cublasLtMatmulAlgoGetHeuristic(handle, p->operation, p->a, p->b, p->c, p->d, preference,
                                          1, &best, &found));
  if (found == 0) return CUBLAS_STATUS_NOT_SUPPORTED;
  p->algorithm = best.algo;
  return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t make_plan(cublasLtHandle_t handle, const void* bias, plan* p) {
  TRY_BLAS(describe(p));
  TRY_BLAS(set_bias(p, bias));
  cublasLtMatmulPreference_t preference = NULL;
  TRY_BLAS(cublasLtMatmulPreferenceCreate(&preference));
  const cublasStatus_t status = choose_algorithm(handle, preference, p);
  cublasLtMatmulPreferenceDestroy(preference);
  return status;
}

// The slot that holds the shape's plan, or else the stalest of those that may.
static plan* find_slot(plan_cache* cache, const mha_blas_shape* shape) {
  const uint64_t mixer = 0x9E3779B97F4A7C15U;
  const uint64_t hash =
      (((uint64_t)shape->m * mixer + (uint64_t)shape->n) * mixer + (uint64_t)shape->k) * mixer;
  plan* set = cache->plans[(hash >> 40) % kSets];
  plan* stalest = set;
  for (plan* p = set; p < set + kWays; ++p) {
    if (memcmp(&p->shape, shape, sizeof *shape) == 0) return p;
    if (p->last_use < stalest->last_use) stalest = p;
  }
  clear_plan(stalest);
  return stalest;
}

static cublasStatus_t multiply(plan_cache* cache, const mha_blas_shape* shape,
                               const mha_blas_data* data, cudaStream_t stream) {
  plan* p = find_slot(cache, shape);
  if (p->operation == NULL) {
    p->shape = *shape;
    const cublasStatus_t status = make_plan(cache->handle, data->bias, p);
    if (status != CUBLAS_STATUS_SUCCESS) clear_plan(p);
    TRY_BLAS(status);
  }
  p->last_use = ++cache->uses;
  TRY_BLAS(set_bias(p, data->bias));
  return cublasLtMatmul(cache->handle, p->operation, &data->alpha, data->a, p->a, data->b, p->b,
                        &data->beta, data->c, p->c, data->d, p->d, &p->algorithm, data->workspace,
                        (size_t)shape->workspace_bytes, stream);
}

mha_status mha_blas_multiply(mha_context* ctx, const mha_blas_shape* shape,
                             const mha_blas_data* data) {
  int previous_device = 0;
  MHA_TRY(mha_cuda_enter(ctx, &previous_device));
  const cublasStatus_t status = multiply(ctx->gemm_plans, shape, data, ctx->stream);
  mha_cuda_leave(ctx, previous_device);
  if (status == CUBLAS_STATUS_SUCCESS) return MHA_OK;
  return mha_context_fail(
      ctx, MHA_DEVICE_ERROR, "cuBLASLt failed on a %s product of %lld x %lld x %lld: %s",
      mha_dtype_name((mha_dtype)shape->factor_dtype), (long long)shape->n, (long long)shape->m,
      (long long)shape->k, cublasLtGetStatusString(status));
}
