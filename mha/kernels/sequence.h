// The seam of the sequence helpers. Each is a function of one item, which both devices share.
#ifndef MHA_KERNELS_SEQUENCE_H_
#define MHA_KERNELS_SEQUENCE_H_

#include "mha/kernels/element.h"
#include "mha/kernels/tokens.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  MHA_SEQUENCE_ADD,
  MHA_SEQUENCE_COPY,
  MHA_SEQUENCE_PLACE,
  MHA_SEQUENCE_GATHER,
  MHA_SEQUENCE_MASK
} mha_sequence_task;

typedef struct {
  mha_sequence_task task;
  int64_t items;  // the elements of `from`, or of the mask
  mha_tensor from, to;
  mha_integers lengths, key_lengths;
  int64_t max_context_length;
  int32_t* fault;
} mha_sequence_problem;

typedef mha_status mha_sequence_kernel(mha_context* ctx, const mha_sequence_problem* p);
mha_sequence_kernel mha_sequence_cpu, mha_sequence_cuda;

// Where element number `item`, in row-major order, lies.
MHA_INLINE int64_t mha_element_index(const mha_tensor* t, int64_t item) {
  int64_t index = 0;
  MHA_UNROLL
  for (int32_t axis = MHA_MAX_RANK - 1; axis > 0; --axis) {
    if (axis >= t->rank) continue;
    index += item % t->shape[axis] * t->stride[axis];
    item /= t->shape[axis];
  }
  return index + item * t->stride[0];
}

MHA_INLINE int32_t* mha_id_at(const mha_tensor* ids, int64_t row, int64_t column) {
  return (int32_t*)ids->data + row * ids->stride[0] + column * ids->stride[1];
}

MHA_INLINE void mha_add_item(const mha_sequence_problem* p, int64_t item) {
  const int64_t to = mha_element_index(&p->to, item);
  const float x = mha_load(p->from.data, p->to.dtype, mha_element_index(&p->from, item));
  mha_store(p->to.data, p->to.dtype, to, mha_load(p->to.data, p->to.dtype, to) + x);
}

MHA_INLINE void mha_copy_item(const mha_sequence_problem* p, int64_t item) {
  const int64_t from = mha_element_index(&p->from, item);
  const int64_t to = mha_element_index(&p->to, item);
  if (p->to.dtype == MHA_I32) {
    ((int32_t*)p->to.data)[to] = ((const int32_t*)p->from.data)[from];
  } else {
    ((int64_t*)p->to.data)[to] = ((const int64_t*)p->from.data)[from];
  }
}

MHA_INLINE void mha_place_item(const mha_sequence_problem* p, int64_t item) {
  const int64_t batch = item / p->from.shape[1];
  const int64_t step = item % p->from.shape[1];
  const int64_t most = mha_min(p->from.shape[1], p->to.shape[0]);
  if (step < mha_length_at(p->lengths, batch, most, p->fault)) {
    *mha_id_at(&p->to, step, batch) = *mha_id_at(&p->from, batch, step);
  }
}

MHA_INLINE void mha_gather_item(const mha_sequence_problem* p, int64_t item) {
  const int64_t step = item / p->from.shape[1];
  const int64_t batch = item % p->from.shape[1];
  const int64_t context = mha_length_at(p->lengths, batch, p->max_context_length, p->fault);
  if (step >= context && step < p->max_context_length) return;
  const int64_t column = step < context ? step : step - (p->max_context_length - context);
  if (column < p->to.shape[1]) {
    *mha_id_at(&p->to, batch, column) = *mha_id_at(&p->from, step, batch);
  } else {
    *p->fault = MHA_FAULT_LENGTH;
  }
}

MHA_INLINE void mha_mask_item(const mha_sequence_problem* p, int64_t item) {
  const mha_tensor* mask = &p->to;
  const int64_t key = item % mask->shape[2];
  const int64_t query = item / mask->shape[2] % mask->shape[1];
  const int64_t batch = item / mask->shape[2] / mask->shape[1];
  const int64_t queries = mha_length_at(p->lengths, batch, mask->shape[1], p->fault);
  const int64_t keys = mha_length_at(p->key_lengths, batch, mask->shape[2], p->fault);
  const bool keep = query < queries && key <= query + keys - queries;
  const int64_t at = batch * mask->stride[0] + query * mask->stride[1] + key * mask->stride[2];
  if (mask->dtype == MHA_BOOL) {
    ((uint8_t*)mask->data)[at] = keep;
  } else {
    mha_store(mask->data, mask->dtype, at, keep ? 1.0F : 0.0F);
  }
}

MHA_INLINE void mha_sequence_item(const mha_sequence_problem* p, int64_t item) {
  switch (p->task) {
    case MHA_SEQUENCE_ADD:
      mha_add_item(p, item);
      break;
    case MHA_SEQUENCE_COPY:
      mha_copy_item(p, item);
      break;
    case MHA_SEQUENCE_PLACE:
      mha_place_item(p, item);
      break;
    case MHA_SEQUENCE_GATHER:
      mha_gather_item(p, item);
      break;
    case MHA_SEQUENCE_MASK:
      mha_mask_item(p, item);
      break;
  }
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_SEQUENCE_H_
