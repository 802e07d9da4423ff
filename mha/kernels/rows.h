// Tensors seen as rows, for the layers that work on one row at a time: normalize, softmax, dropout
// and gate.
#ifndef MHA_KERNELS_ROWS_H_
#define MHA_KERNELS_ROWS_H_

#include <stdbool.h>
#include <stdint.h>

#include "mha/kernels/element.h"
#include "mha/private/divider.h"
#include "mha/private/philox.h"
#include "mha/private/size.h"
#include "mha/tensor.h"

// Row r starts r * stride elements in, plus a gap for each time that a leading axis has wrapped
// around. Gaps may be negative, so all this is modulo 2^64.
typedef struct {
  void* data;
  mha_dtype dtype;  // MHA_ABSENT if the tensor is not given
  bool has_gaps;
  int64_t step;  // between columns
  uint64_t stride;
  uint64_t gap[2];
  mha_divider period[2];
} mha_rows;

MHA_INLINE bool mha_has(const mha_rows* rows) { return rows->dtype != MHA_ABSENT; }

MHA_INLINE int64_t mha_row_start(const mha_rows* rows, uint32_t row) {
  uint64_t start = row * rows->stride;
  if (rows->has_gaps) {
    start += mha_quotient(row, rows->period[0]) * rows->gap[0] +
             mha_quotient(row, rows->period[1]) * rows->gap[1];
  }
  return (int64_t)start;
}

// For a checked view of fewer than 2^31 rows. An empty one is given as present, but has no address.
static inline mha_rows mha_rows_of(const mha_tensor* tensor) {
  mha_rows rows = {NULL, tensor->dtype, false, 1, 0, {0, 0}, {{0, 0}, {0, 0}}};
  if (mha_tensor_count(*tensor) == 0) return rows;
  const int32_t last = tensor->rank - 1;
  rows.data = tensor->data;
  if (tensor->shape[last] > 1) rows.step = tensor->stride[last];

  int64_t period = 1;     // rows in the axes seen so far
  uint64_t expected = 0;  // the stride that would continue them without a gap
  int gaps = 0;
  for (int32_t axis = last - 1; axis >= 0; --axis) {
    if (tensor->shape[axis] == 1) continue;
    const uint64_t stride = (uint64_t)tensor->stride[axis];
    if (period == 1) {
      rows.stride = stride;
    } else if (stride != expected) {
      rows.has_gaps = true;
      rows.gap[gaps] = stride - expected;
      rows.period[gaps++] = mha_divider_of(period);
    }
    period *= tensor->shape[axis];
    expected = stride * (uint64_t)tensor->shape[axis];
  }
  return rows;
}

// The dropout of a matrix; see mha_keep_8_columns.
typedef struct {
  bool active;
  uint32_t threshold;  // at least 1
  float scale;         // 1 / (1 - rate)
  mha_rng rng;
  mha_random_key key;  // of that rng, unless it has device state
  uint64_t row_offset, column_offset;
} mha_row_dropout;

MHA_INLINE mha_random_key mha_row_dropout_key(const mha_row_dropout* dropout) {
  const bool on_device = dropout->active && dropout->rng.device_state != NULL;
  return on_device ? mha_random_key_of(&dropout->rng) : dropout->key;
}

// A choice without a branch, which compilers vectorise even while floating point may trap.
MHA_INLINE float mha_choose(bool condition, float yes, float no) {
#ifdef __CUDA_ARCH__
  return condition ? yes : no;
#else
  const uint32_t mask = 0U - (uint32_t)condition;
  return mha_float_from_bits((mha_bits_from_float(yes) & mask) | (mha_bits_from_float(no) & ~mask));
#endif
}

#endif  // MHA_KERNELS_ROWS_H_
