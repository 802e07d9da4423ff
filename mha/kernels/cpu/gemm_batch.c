// Cuts a batch of products into pieces, one for each thread at least.
#include "mha/kernels/cpu/gemm.h"
#include "mha/kernels/cpu/threads.h"
#include "mha/kernels/gemm.h"

enum {
  kWorkPerThread = 1 << 19,  // multiply-adds: fewer take less time than waking a thread does
  kPieceRows = 6,            // pieces are whole tiles
  kPieceColumns = 64
};

static mha_matrix matrix_at(const mha_tensor* t, int64_t index) {
  if (!mha_is_present(t)) return (mha_matrix){0};
  const int64_t offset = index / t->shape[1] * t->stride[0] + index % t->shape[1] * t->stride[1];
  return (mha_matrix){mha_offset_pointer(t->data, offset * (int64_t)mha_dtype_size(t->dtype)),
                      t->dtype, t->stride[2], t->stride[3]};
}

static mha_cpu_gemm_args product_at(const mha_gemm* g, int64_t index) {
  mha_cpu_gemm_args product = {.m = g->out.shape[2],
                               .n = g->out.shape[3],
                               .k = g->a.shape[3],
                               .a = matrix_at(&g->a, index),
                               .b = matrix_at(&g->b, index),
                               .out = matrix_at(&g->out, index),
                               .alpha = g->alpha,
                               .beta = mha_is_present(&g->addend) ? g->beta : 0,
                               .addend = matrix_at(&g->addend, index)};
  if (mha_is_present(&g->bias)) {
    product.bias = (mha_matrix){g->bias.data, g->bias.dtype, 0, g->bias.stride[0]};
  }
  return product;
}

// Into how many runs to cut the rows, of `pieces` in all: the squarer a piece, the less it packs.
static int64_t row_cuts(int64_t m, int64_t n, int64_t pieces) {
  int64_t best = 1;
  for (int64_t cuts = 2; cuts <= pieces; ++cuts) {
    if (pieces % cuts != 0) continue;
    if (m / cuts + n * cuts / pieces <= m / best + n * best / pieces) best = cuts;
  }
  return best;
}

mha_status mha_gemm_cpu(mha_context* ctx, const mha_gemm* gemm) {
  const int64_t batch = gemm->out.shape[0] * gemm->out.shape[1];
  const int64_t m = gemm->out.shape[2];
  const int64_t n = gemm->out.shape[3];
  const int64_t k = gemm->a.shape[3];
  const int64_t work = mha_size_mul(mha_tensor_count(gemm->out), k);
  const int threads = (int)mha_min(omp_get_max_threads(), work / kWorkPerThread + 1);

  const size_t bytes = mha_cpu_gemm_workspace_bytes(m, n, k);
  void* workspace = NULL;
  MHA_TRY(mha_scratch_take(ctx, bytes * (size_t)threads, &workspace));
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;

  const int64_t wanted = mha_ceil_div(threads, batch);
  const int64_t cuts = row_cuts(m, n, wanted);
  const int64_t rows = mha_round_up(mha_ceil_div(m, cuts), kPieceRows);
  const int64_t columns = mha_round_up(mha_ceil_div(n, wanted / cuts), kPieceColumns);
  const int64_t across = mha_ceil_div(n, columns);
  const int64_t pieces = mha_ceil_div(m, rows) * across;
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static)
#endif
  for (int64_t task = 0; task < batch * pieces; ++task) {
    const mha_cpu_gemm_args product = product_at(gemm, task / pieces);
    const mha_cpu_gemm_args piece = mha_cpu_gemm_part(&product, task % pieces / across * rows, rows,
                                                      task % across * columns, columns);
    mha_cpu_gemm(&piece, (char*)workspace + bytes * (size_t)omp_get_thread_num());
  }
  return MHA_OK;
}
