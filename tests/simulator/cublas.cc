// cuBLASLt. Its one algorithm relies on all the alignment and workspace that the caller promised.
#include <cublasLt.h>

#include <algorithm>

#include "tests/simulator/machine.h"

struct cublasLtContext {};

struct cublasLtMatmulDescOpaque_t {
  int32_t transpose_a = CUBLAS_OP_N, transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
};

struct cublasLtMatrixLayoutOpaque_t {
  cudaDataType_t type;
  int64_t rows, columns, leading;
  int32_t batches = 1;
  int64_t batch_stride = 0;
};

struct cublasLtMatmulPreferenceOpaque_t {
  uint32_t alignments[4] = {256, 256, 256, 256};
  uint64_t workspace_bytes = 0;
  uint32_t reductions = 0;
};

namespace mha::simulator {
namespace {

using Description = cublasLtMatmulDescOpaque_t;
using Layout = cublasLtMatrixLayoutOpaque_t;
using Preference = cublasLtMatmulPreferenceOpaque_t;

template <typename T>
cublasStatus_t create(T** object, T value = {}) {
  if (must_fail()) return CUBLAS_STATUS_ALLOC_FAILED;
  *object = new T(value);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t destroy(T* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

template <typename T>
cublasStatus_t set(T& field, const void* value, size_t bytes) {
  if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
  memcpy(&field, value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
  const void* data;
  Layout layout;

  char* column(int batch, int64_t index) const {
    const int size = layout.type == CUDA_R_32F ? 4 : 2;
    char* start = static_cast<char*>(const_cast<void*>(data)) +
                  size * (batch * layout.batch_stride + index * layout.leading);
    check_global("cublasLtMatmul", start, size * layout.rows, size);
    return start;
  }

  // Dense and column-major.
  std::vector<float> read(int batch, bool transpose = false) const {
    std::vector<float> values(layout.rows * layout.columns), line(layout.rows);
    for (int64_t j = 0; j < layout.columns && layout.rows > 0; ++j) {
      if (layout.type == CUDA_R_32F) {
        memcpy(line.data(), column(batch, j), 4 * layout.rows);
      } else {
        widen(layout.type == CUDA_R_16F ? Format::kF16 : Format::kBf16,
              reinterpret_cast<uint16_t*>(column(batch, j)), layout.rows, line.data());
      }
      for (int64_t i = 0; i < layout.rows; ++i) {
        values[transpose ? i * layout.columns + j : j * layout.rows + i] = line[i];
      }
    }
    return values;
  }

  void write(int batch, const float* values) const {
    for (int64_t j = 0; j < layout.columns; ++j, values += layout.rows) {
      void* out = column(batch, j);
      if (layout.type == CUDA_R_32F) {
        memcpy(out, values, 4 * layout.rows);
      } else if (layout.type == CUDA_R_16F) {
        std::transform(values, values + layout.rows, static_cast<__half*>(out), __float2half_rn);
      } else {
        std::transform(values, values + layout.rows, static_cast<__nv_bfloat16*>(out),
                       __float2bfloat16_rn);
      }
    }
  }
};

MHA_VECTORISED void multiply(const float* a, const float* b, int64_t m, int64_t n, int64_t k,
                             float* __restrict d) {
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t l = 0; l < k; ++l) {
      for (int64_t i = 0; i < m; ++i) d[j * m + i] += a[l * m + i] * b[j * k + l];
    }
  }
}

struct Matmul {
  Description description;
  float alpha, beta;
  Matrix a, b, c, d;

  void run(int batch) const {
    const int64_t m = d.layout.rows, n = d.layout.columns;
    const int64_t k = description.transpose_a ? a.layout.rows : a.layout.columns;
    const std::vector<float> left = a.read(batch, description.transpose_a);
    const std::vector<float> right = b.read(batch, description.transpose_b);
    std::vector<float> result(m * n);
    multiply(left.data(), right.data(), m, n, k, result.data());

    const Matrix bias = {description.bias, {d.layout.type, m, 1, 0}};
    const bool adds_bias = description.epilogue == CUBLASLT_EPILOGUE_BIAS;
    const std::vector<float> shift = adds_bias ? bias.read(0) : std::vector<float>(m);
    const std::vector<float> old = beta != 0 ? c.read(batch) : std::vector<float>(m * n);
    for (int64_t i = 0; i < m * n; ++i)
      result[i] = alpha * result[i] + beta * old[i] + shift[i % m];
    d.write(batch, result.data());
  }
};

cublasStatus_t check(const Description& product, const Layout& a, const Layout& b, const Layout& c,
                     const Layout& d) {
  const auto rows = [](const Layout& x, bool transposed) {
    return transposed ? x.columns : x.rows;
  };
  const bool ta = product.transpose_a, tb = product.transpose_b;
  for (const Layout* x : {&a, &b, &c, &d}) {
    if (x->leading < x->rows || x->batches != d.batches) return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (rows(a, ta) != d.rows || rows(a, !ta) != rows(b, tb) || rows(b, !tb) != d.columns ||
      c.rows != d.rows || c.columns != d.columns) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const bool supported =
      a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
  return supported ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

}  // namespace
}  // namespace mha::simulator

using namespace mha::simulator;

const char* cublasLtGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_INVALID_VALUE) return "invalid value";
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "injected failure";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t,
                                        cudaDataType_t scale_type) {
  return scale_type == CUDA_R_32F ? create(product) : CUBLAS_STATUS_NOT_SUPPORTED;
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return destroy(product); }
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set(product->transpose_a, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSB) return set(product->transpose_b, value, bytes);
  if (attribute == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(product->epilogue, value, bytes);
  return set(product->bias, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  return create(layout, {type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return destroy(layout);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return set(layout->batches, value, bytes);
  return set(layout->batch_stride, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference);
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy(preference);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  if (attribute < 4) return set(preference->alignments[attribute], value, bytes);
  if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) {
    return set(preference->workspace_bytes, value, bytes);
  }
  return set(preference->reductions, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  *results = {{}, preference->workspace_bytes, check(*product, *a, *b, *c, *d)};
  if (must_fail()) results->state = CUBLAS_STATUS_EXECUTION_FAILED;
  memcpy(&results->algo, preference, sizeof *preference);
  *found = results->state == CUBLAS_STATUS_SUCCESS;
  return results->state;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  const cublasStatus_t status = check(*product, *a_layout, *b_layout, *c_layout, *d_layout);
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  Preference promised;
  if (algo != nullptr) memcpy(static_cast<void*>(&promised), algo, sizeof promised);
  const void* matrices[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    if (reinterpret_cast<uintptr_t>(matrices[i]) % std::min(promised.alignments[i], 16U) == 0)
      continue;
    fail("cublasLtMatmul: matrix %c is less aligned than its algorithm was promised", 'a' + i);
  }
  if (workspace_bytes < promised.workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;

  const Matmul matmul = {*product,
                         *static_cast<const float*>(alpha),
                         *static_cast<const float*>(beta),
                         {a, *a_layout},
                         {b, *b_layout},
                         {c, *c_layout},
                         {d, *d_layout}};
  const auto work = [=] {
    if (workspace_bytes > 0) {
      check_global("cublasLtMatmul's workspace", workspace, workspace_bytes, 256);
      memset(workspace, kPoison, std::min<size_t>(workspace_bytes, 64 << 10));
    }
    for (int batch = 0; batch < matmul.d.layout.batches; ++batch) matmul.run(batch);
  };
  return enqueue(stream, work, true) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                    : CUBLAS_STATUS_EXECUTION_FAILED;
}
