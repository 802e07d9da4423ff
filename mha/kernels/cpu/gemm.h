// The one fast routine beneath the CPU kernels:
//
//   out = alpha * a * b + beta * addend + bias
//
// Matrices have any strides and any of the three floating-point dtypes; the arithmetic is fp32, and
// each result is rounded once. An element's bits depend only on its row of a, its column of b and
// the processor: not on m, n, the strides or the number of threads.
//
// It is fastest when out is f32 with column stride 1. f32 rows of `a` with stride 1 are read in
// place, so of two ways to write a product prefer the one that has them.
#ifndef MHA_KERNELS_CPU_GEMM_H_
#define MHA_KERNELS_CPU_GEMM_H_

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "mha/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

// Element (i, j) is data[i * row_stride + j * column_stride].
typedef struct {
  const void* data;
  mha_dtype dtype;
  int64_t row_stride;
  int64_t column_stride;
} mha_matrix;

static inline mha_matrix mha_cpu_transposed(mha_matrix x) {
  const mha_matrix transposed = {x.data, x.dtype, x.column_stride, x.row_stride};
  return transposed;
}

static inline bool mha_has_float_rows(mha_matrix x) {
  return x.dtype == MHA_F32 && x.column_stride == 1;
}

typedef struct {
  int64_t m, n, k;    // any may be 0
  mha_matrix a;       // [m, k]
  mha_matrix b;       // [k, n]
  mha_matrix out;     // [m, n]; written
  float alpha;        // taken literally: set it
  float beta;         // with 0, the addend is not read
  mha_matrix addend;  // [m, n]; if its data is NULL, out itself
  mha_matrix bias;    // [m, n], usually with row stride 0; none if its data is NULL
} mha_cpu_gemm_args;

// The workspace for any product of at most these extents: a multiple of 64 bytes, under 2 MiB.
size_t mha_cpu_gemm_workspace_bytes(int64_t m, int64_t n, int64_t k);

// Runs on the calling thread. The workspace needs no alignment.
void mha_cpu_gemm(const mha_cpu_gemm_args* args, void* workspace);

// The product for a window of out, cut off at its edges: what one thread takes.
mha_cpu_gemm_args mha_cpu_gemm_part(const mha_cpu_gemm_args* args, int64_t row, int64_t rows,
                                    int64_t column, int64_t columns);

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_CPU_GEMM_H_
