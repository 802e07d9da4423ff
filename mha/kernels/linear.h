// What the linear layer needs beside a GEMM: the gradient of its bias.
#ifndef MHA_KERNELS_LINEAR_H_
#define MHA_KERNELS_LINEAR_H_

#include <stdbool.h>

#include "mha/private/context.h"

#ifdef __cplusplus
extern "C" {
#endif

// sums[j] = the sum over i of x[i, j], in fp32 and in a fixed order.
typedef struct {
  mha_tensor x;     // [rows, columns]; there is at least one column
  mha_tensor sums;  // [columns]
  bool accumulate;
} mha_linear_column_sums;

typedef mha_status mha_linear_sum_columns_kernel(mha_context* ctx,
                                                 const mha_linear_column_sums* args);
mha_linear_sum_columns_kernel mha_linear_sum_columns_cpu, mha_linear_sum_columns_cuda;

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_LINEAR_H_
