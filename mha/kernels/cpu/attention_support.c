// The CPU's share of attention_support.h that needs no tiles, and the merge.
#include "mha/kernels/attention_support.h"

#include "mha/kernels/attention_merge.h"
#include "mha/kernels/cpu/attention_tile.h"
#include "mha/private/check.h"

static void clear_row(const mha_attention_problem* p, const mha_token_view* view, int32_t slice,
                      int32_t token, int32_t heads, int32_t dim) {
  for (int32_t head = 0; view->data != NULL && head < heads; ++head) {
    const int64_t start = mha_token_index(view, slice, token, head);
    for (int32_t d = 0; d < dim; ++d) mha_store(view->data, p->dtype, start + d * view->dim, 0);
  }
}

static void clear_query_padding(const mha_attention_problem* p, const mha_padded_outputs* o) {
  for (int32_t slice = 0; slice < mha_slice_count(p, &p->queries); ++slice) {
    for (int32_t token = 0; token < p->queries.rows; ++token) {
      if (!mha_row_is_padding(p, &p->queries, slice, token)) continue;
      clear_row(p, &o->by_query, slice, token, p->heads, o->by_query_dim);
      for (int32_t head = 0; o->lse.data != NULL && head < p->heads; ++head) {
        o->lse.data[slice * o->lse.batch + head * o->lse.head + token * o->lse.token] = -INFINITY;
      }
    }
  }
}

static void clear_key_padding(const mha_attention_problem* p, const mha_padded_outputs* o) {
  for (int32_t slice = 0; slice < mha_slice_count(p, &p->keys); ++slice) {
    for (int32_t token = 0; token < p->keys.rows; ++token) {
      if (!mha_row_is_padding(p, &p->keys, slice, token)) continue;
      clear_row(p, &o->k, slice, token, p->kv_heads, p->dim);
      clear_row(p, &o->v, slice, token, p->kv_heads, p->value_dim);
    }
  }
}

static void find_key_range(const mha_attention_problem* p, int32_t batch) {
  const int32_t keys = mha_key_count(p, batch);
  uint32_t* bits = (uint32_t*)p->key_bits;
  const int64_t first_word = (int64_t)batch * p->key_words;
  for (int32_t word = 0; word < p->key_words; ++word) bits[first_word + word] = 0;
  mha_key_range range = {0, 0, 0};
  for (int32_t key = 0; key < keys; ++key) {
    if (!((const uint8_t*)p->key_mask.data)[mha_score_index(&p->key_mask, batch, 0, 0, key)]) {
      continue;
    }
    bits[first_word + key / 32] |= 1U << key % 32;
    if (range.end == 0) range.begin = range.end = key;
    range.has_holes |= range.end != key;
    range.end = key + 1;
  }
  ((mha_key_range*)p->key_ranges)[batch] = range;
}

static float find_bias_shift(const mha_attention_problem* p, const mha_sequence* s, int32_t head,
                             int32_t query) {
  const mha_score_row row = {head, query, mha_key_interval(p, s, query), 0, 0};
  if (mha_finds_ordinary_bias(p, s, &row)) return 0;
  float largest = -INFINITY;
  for (int32_t key = row.keys.begin; key < row.keys.end; ++key) {
    const float bias = mha_visible_bias(p, s, &row, key);
    if (mha_is_ordinary_bias(bias)) return 0;
    if (bias > largest) largest = bias;
  }
  return isinf(largest) ? 0 : largest;
}

mha_status mha_attention_prepare_cpu(mha_context* ctx, const mha_attention_problem* p,
                                     const mha_padded_outputs* outputs) {
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;
  if (mha_may_have_padding(&p->queries)) clear_query_padding(p, outputs);
  if (mha_may_have_padding(&p->keys)) clear_key_padding(p, outputs);
  for (int32_t batch = 0; batch < p->batch; ++batch) {
    if (p->key_ranges != NULL) find_key_range(p, batch);
    const mha_sequence s = mha_sequence_of(p, batch);
    for (int32_t head = 0; p->bias.data != NULL && head < p->heads; ++head) {
      for (int32_t query = 0; query < s.queries; ++query) {
        *mha_row_of(&p->bias_shift, &s, head, query) = find_bias_shift(p, &s, head, query);
      }
    }
  }
  return MHA_OK;
}

mha_status mha_attention_sink_terms_cpu(mha_context* ctx, const mha_attention_problem* p,
                                        const mha_attention_gradients* grads,
                                        const mha_row_view* terms) {
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;
  for (int32_t batch = 0; batch < p->batch; ++batch) {
    const mha_sequence s = mha_sequence_of(p, batch);
    for (int32_t head = 0; head < p->heads; ++head) {
      for (int32_t query = 0; query < s.queries; ++query) {
        *mha_row_of(terms, &s, head, query) =
            mha_sink_term(p, head, *mha_row_of(&p->lse, &s, head, query),
                          mha_cpu_delta(p, grads, &s, head, query));
      }
    }
  }
  return MHA_OK;
}

mha_status mha_attention_row_bias_cpu(mha_context* ctx, const mha_attention_problem* p,
                                      const mha_attention_gradients* grads,
                                      const mha_score_view* rows) {
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;
  for (int32_t batch = 0; batch < p->batch; ++batch) {
    const mha_sequence s = mha_sequence_of(p, batch);
    for (int32_t head = 0; head < p->heads; ++head) {
      for (int32_t query = 0; query < s.queries; ++query) {
        float* row = (float*)rows->data + mha_score_index(rows, batch, head, query, 0);
        const float d_lse = grads->lse.data != NULL ? *mha_row_of(&grads->lse, &s, head, query) : 0;
        *row = mha_row_bias_gradient(p, head, *mha_row_of(&p->lse, &s, head, query), d_lse,
                                     mha_cpu_delta(p, grads, &s, head, query), *row);
      }
    }
  }
  return MHA_OK;
}

// The sum of a block of a tensor, of the given extents, that starts at element `start`.
static double sum_block(const mha_tensor* t, int64_t start, const int64_t* extent) {
  const int64_t* s = t->stride;
  double sum = 0;
  for (int64_t i = 0; i < extent[0]; ++i) {
    for (int64_t j = 0; j < extent[1]; ++j) {
      for (int64_t k = 0; k < extent[2]; ++k) {
        for (int64_t l = 0; l < extent[3]; ++l) {
          sum += mha_load(t->data, t->dtype, start + i * s[0] + j * s[1] + k * s[2] + l * s[3]);
        }
      }
    }
  }
  return sum;
}

mha_status mha_attention_sum_cpu(mha_context* ctx, const mha_tensor* to, const mha_tensor* from,
                                 bool accumulate) {
  if (mha_scratch_is_measuring(ctx) || mha_tensor_count(*to) == 0) return MHA_OK;
  const int64_t* n = to->shape;
  int64_t summed[4];
  for (int axis = 0; axis < 4; ++axis) summed[axis] = n[axis] == 1 ? from->shape[axis] : 1;
  if (!mha_is_present(from)) summed[0] = 0;
  for (int64_t row = 0; row < n[0] * n[1] * n[2]; ++row) {
    const int64_t index[] = {row / n[2] / n[1], row / n[2] % n[1], row % n[2]};
    int64_t at = 0;
    int64_t start = 0;
    for (int axis = 0; axis < 3; ++axis) {
      at += index[axis] * to->stride[axis];
      start += index[axis] * from->stride[axis];
    }
    for (int64_t i = 0; i < n[3]; ++i) {
      const double old = accumulate ? mha_load(to->data, to->dtype, at + i * to->stride[3]) : 0;
      const double sum = old + sum_block(from, start + i * from->stride[3], summed);
      mha_store(to->data, to->dtype, at + i * to->stride[3], (float)sum);
    }
  }
  return MHA_OK;
}

mha_status mha_attention_dropout_mask_cpu(mha_context* ctx, const mha_attention_problem* p,
                                          const mha_score_view* keep) {
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;
  const mha_random_key random = mha_random_key_of(&p->rng);
  const int64_t items = mha_dropout_mask_items(p);
  for (int64_t i = 0; i < items; ++i) mha_write_dropout_mask_item(p, random, keep, i);
  return MHA_OK;
}

mha_status mha_attention_merge_cpu(mha_context* ctx, const mha_merge_problem* p) {
  if (mha_scratch_is_measuring(ctx)) return MHA_OK;
  for (int64_t i = 0; i < p->batch * p->queries * p->heads; ++i) {
    const mha_merge_row row = mha_merge_row_at(p, i);
    mha_merge_finish(p, &row, mha_merge_elements(p, &row, 0, 1));
  }
  return MHA_OK;
}
