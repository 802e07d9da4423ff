// The argument checks that the row-wise layers have in common.
#ifndef MHA_PRIVATE_ROW_CHECK_H_
#define MHA_PRIVATE_ROW_CHECK_H_

#include "mha/kernels/rows.h"
#include "mha/private/check.h"

// Checks the tensor that sets a call's shape, and counts its rows and columns.
static inline mha_status mha_check_rows(mha_context* ctx, const char* name,
                                        const mha_tensor* tensor, uint32_t dtypes,
                                        int64_t max_width, uint32_t* rows, int64_t* width) {
  const mha_operand operand = {.name = name, .tensor = tensor, .dtypes = dtypes, .rank = MHA_ANY};
  MHA_TRY(mha_check_operands(ctx, &operand, 1));
  MHA_REQUIRE(ctx, tensor->rank > 0, "%s has rank 0, expected 1 to 4", name);
  const int64_t count = mha_row_count(tensor);
  *rows = (uint32_t)count;
  *width = tensor->shape[tensor->rank - 1];
  if (count <= INT32_MAX && *width <= max_width) return MHA_OK;
  return mha_context_fail(ctx, MHA_UNSUPPORTED,
                          "%s has %" PRId64 " rows of width %" PRId64
                          ", expected fewer than 2^31 rows and a width of at most %" PRId64,
                          name, count, *width, max_width);
}

// The widest row of a layer that sums over rows, and of one that works element by element.
#define MHA_MAX_SUMMED_WIDTH (INT64_C(1) << 30)
#define MHA_MAX_ELEMENTWISE_WIDTH (INT64_C(1) << 35)

// An optional vector with one element for each column of `model`, in its dtype or f32.
static inline mha_operand mha_parameter_of(const char* name, const mha_tensor* tensor,
                                           uint32_t flags, const mha_tensor* model) {
  const mha_operand operand = {.name = name,
                               .tensor = tensor,
                               .flags = flags | MHA_OPTIONAL,
                               .dtypes = MHA_ONLY(model->dtype) | MHA_ONLY(MHA_F32),
                               .rank = 1,
                               .shape = {model->shape[model->rank - 1]}};
  return operand;
}

static inline mha_status mha_check_row_dropout(mha_context* ctx, const char* name, float rate,
                                               const mha_rng* rng, int64_t row_offset,
                                               int64_t column_offset, mha_row_dropout* dropout) {
  MHA_TRY(mha_check_rate(ctx, name, rate));
  MHA_TRY(mha_check_rng(ctx, rng));
  MHA_REQUIRE(ctx, mha_is_size(row_offset), "row_offset is %" PRId64 ", expected 0 to 2^56 - 1",
              row_offset);
  MHA_REQUIRE(ctx, mha_is_size(column_offset),
              "column_offset is %" PRId64 ", expected 0 to 2^56 - 1", column_offset);
  *dropout = (mha_row_dropout){.active = rate > 0,
                               .threshold = (uint32_t)mha_max(1, mha_keep_threshold(rate)),
                               .scale = 1 / (1 - rate),
                               .rng = *rng,
                               .row_offset = (uint64_t)row_offset,
                               .column_offset = (uint64_t)column_offset};
  if (dropout->active && rng->device_state == NULL) dropout->key = mha_random_key_of(rng);
  return MHA_OK;
}

#endif  // MHA_PRIVATE_ROW_CHECK_H_
