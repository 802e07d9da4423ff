// The small kernels that run before and after an attention family.
#ifndef MHA_KERNELS_ATTENTION_SUPPORT_H_
#define MHA_KERNELS_ATTENTION_SUPPORT_H_

#include "mha/kernels/attention_score.h"

#ifdef __cplusplus
extern "C" {
#endif

// The outputs whose rows outside every sequence are cleared: to 0, and lse to -inf.
typedef struct {
  mha_token_view by_query;  // out, or the gradient of q
  int32_t by_query_dim;
  mha_row_view lse;
  mha_token_view k, v;  // gradients
} mha_padded_outputs;

MHA_INLINE bool mha_may_have_padding(const mha_token_layout* layout) {
  return layout->lengths != NULL || layout->offsets != NULL;
}

// Whether every head of every token is a whole number of aligned 16-byte vectors.
MHA_INLINE bool mha_has_vector_rows(const mha_token_view* view, mha_dtype dtype, int32_t dim) {
  return view->dim == 1 && mha_is_aligned(view->data, 16) &&
         (view->batch | view->token | view->head | dim) % (dtype == MHA_F32 ? 4 : 8) == 0;
}

// The extent of the batch axis of the tensors that follow this layout.
MHA_INLINE int32_t mha_slice_count(const mha_attention_problem* p, const mha_token_layout* layout) {
  return layout->offsets != NULL ? 1 : p->batch;
}

// Whether a row of such a tensor belongs to no sequence.
MHA_INLINE bool mha_row_is_padding(const mha_attention_problem* p, const mha_token_layout* layout,
                                   int32_t slice, int32_t token) {
  if (p->batch == 0) return true;
  int32_t batch = slice;
  if (layout->offsets != NULL) {
    // Bisect for the last sequence that starts no later.
    for (int32_t end = p->batch; end - batch > 1;) {
      const int32_t middle = batch + (end - batch) / 2;
      const bool starts_later = layout->offsets[middle * layout->offset_stride] > token;
      end = starts_later ? middle : end;
      batch = starts_later ? batch : middle;
    }
  }
  const mha_interval rows = mha_sequence_rows(layout, batch, p->fault);
  return token < rows.begin || token >= rows.end;
}

// How many keys a sequence has, while key_ranges is still being made.
MHA_INLINE int32_t mha_key_count(const mha_attention_problem* p, int32_t batch) {
  const mha_interval queries = mha_sequence_rows(&p->queries, batch, p->fault);
  const mha_interval keys = mha_sequence_rows(&p->keys, batch, p->fault);
  if (!mha_has_cache(p)) return keys.end - keys.begin;
  return mha_cache_sequence(&p->cache, batch, queries.end - queries.begin, p->fault).keys;
}

// The bias of a score, or -inf if the key is not visible.
MHA_INLINE float mha_visible_bias(const mha_attention_problem* p, const mha_sequence* s,
                                  const mha_score_row* row, int32_t key) {
  if (!mha_is_visible(p, s, row, key)) return -INFINITY;
  return mha_load(p->bias.data, p->bias.dtype,
                  mha_score_index(&p->bias, s->batch, row->head, row->query, key));
}

// A row needs a shift unless one of its visible biases is ordinary: so small that adding it costs a
// score under 1e-5. Then the search for the largest ends early.
MHA_INLINE bool mha_is_ordinary_bias(float bias) { return fabsf(bias) < 256.0F; }

// Tries the keys that common masks leave: the query's own, the first and the last.
MHA_INLINE bool mha_finds_ordinary_bias(const mha_attention_problem* p, const mha_sequence* s,
                                        const mha_score_row* row) {
  return mha_is_ordinary_bias(mha_visible_bias(p, s, row, row->query + s->shift)) ||
         mha_is_ordinary_bias(mha_visible_bias(p, s, row, row->keys.begin)) ||
         mha_is_ordinary_bias(mha_visible_bias(p, s, row, row->keys.end - 1));
}

// A row's lse less its bias shift, from what mha_close_softmax takes.
MHA_INLINE float mha_relative_lse(const mha_attention_problem* p, int32_t head, float bias_shift,
                                  float max, float sum) {
  const float keys = max + logf(sum);
  if (p->sinks.data == NULL) return keys;
  const float sink = ((const float*)p->sinks.data)[head * p->sinks.head] - bias_shift;
  if (sink == -INFINITY) return keys;
  return fmaxf(keys, sink) + log1pf(expf(-fabsf(keys - sink)));
}

// One query's share of its sink's gradient. `delta` is dot(out, d_out) - d_lse.
MHA_INLINE float mha_sink_term(const mha_attention_problem* p, int32_t head, float lse,
                               float delta) {
  const float sink = ((const float*)p->sinks.data)[head * p->sinks.head];
  return sink == -INFINITY ? 0.0F : -expf(sink - lse) * delta;
}

// The gradient of a bias that all of a query's scores share. Only the sink and lse can tell that
// it is there, so the scores' own gradients cancel, and their sum keeps the rounding errors of all.
// With a sink of share s the answer is d_lse + s * delta, which in turn fails as s nears 1. The
// error that a rounded `out` puts into delta enters that s times and the sum s - 1 times, so this
// mix of the two has none of it.
MHA_INLINE float mha_row_bias_gradient(const mha_attention_problem* p, int32_t head, float lse,
                                       float d_lse, float delta, float sum_over_scores) {
  if (lse == -INFINITY) return 0.0F;
  if (p->sinks.data == NULL) return d_lse;
  const float s = expf(((const float*)p->sinks.data)[head * p->sinks.head] - lse);
  return s * sum_over_scores + (1.0F - s) * (d_lse + s * delta);
}

// Fills the problem's key_ranges, key_bits and bias_shift, where it has them, and clears padding.
typedef mha_status mha_attention_prepare_kernel(mha_context* ctx, const mha_attention_problem* p,
                                                const mha_padded_outputs* outputs);
mha_attention_prepare_kernel mha_attention_prepare_cpu, mha_attention_prepare_cuda;

// Writes p->lse less the bias shift. A shifted row's is computed afresh: its lse has lost the bits.
typedef mha_status mha_attention_relative_lse_kernel(mha_context* ctx,
                                                     const mha_attention_problem* p,
                                                     const mha_row_view* relative);
mha_attention_relative_lse_kernel mha_attention_relative_lse_cpu, mha_attention_relative_lse_cuda;

// Writes mha_sink_term for the queries of every sequence.
typedef mha_status mha_attention_sink_terms_kernel(mha_context* ctx, const mha_attention_problem* p,
                                                   const mha_attention_gradients* grads,
                                                   const mha_row_view* terms);
mha_attention_sink_terms_kernel mha_attention_sink_terms_cpu, mha_attention_sink_terms_cuda;

// Replaces each query's float in `rows`, the sum over its scores, by mha_row_bias_gradient.
typedef mha_status mha_attention_row_bias_kernel(mha_context* ctx, const mha_attention_problem* p,
                                                 const mha_attention_gradients* grads,
                                                 const mha_score_view* rows);
mha_attention_row_bias_kernel mha_attention_row_bias_cpu, mha_attention_row_bias_cuda;

// Sums `from`, in a fixed order, over the axes where `to` has extent 1. Both have rank 4, and an
// absent `from` sums to 0.
typedef mha_status mha_attention_sum_kernel(mha_context* ctx, const mha_tensor* to,
                                            const mha_tensor* from, bool accumulate);
mha_attention_sum_kernel mha_attention_sum_cpu, mha_attention_sum_cuda;

// Writes the weights within each query's interval of keys; the others must be 0 already.
typedef mha_status mha_attention_weights_kernel(mha_context* ctx, const mha_attention_problem* p,
                                                const mha_score_view* weights);
mha_attention_weights_kernel mha_attention_weights_cpu, mha_attention_weights_cuda;

// Of the problem, reads only batch, heads, the two max_length and the fields of dropout.
typedef mha_status mha_attention_dropout_mask_kernel(mha_context* ctx,
                                                     const mha_attention_problem* p,
                                                     const mha_score_view* keep);
mha_attention_dropout_mask_kernel mha_attention_dropout_mask_cpu, mha_attention_dropout_mask_cuda;

// The masks of one class of one slab (philox.h), which is item `index` of all those of a problem.
MHA_INLINE int64_t mha_dropout_mask_items(const mha_attention_problem* p) {
  return (int64_t)p->batch * p->heads * mha_ceil_div(p->queries.max_length, 16) *
         mha_ceil_div(p->keys.max_length, 128) * 16;
}

MHA_INLINE void mha_write_dropout_mask_item(const mha_attention_problem* p, mha_random_key random,
                                            const mha_score_view* keep, int64_t index) {
  const int64_t key_slabs = mha_ceil_div(p->keys.max_length, 128);
  const int64_t query_slabs = mha_ceil_div(p->queries.max_length, 16);
  const int32_t first_key = (int32_t)(index / 16 % key_slabs * 128 + index % 4 * 2);
  const int32_t first_query =
      (int32_t)(index / 16 / key_slabs % query_slabs * 16 + index % 16 / 4 * 2);
  const int32_t head = (int32_t)(index / 16 / key_slabs / query_slabs % p->heads);
  const int32_t batch = (int32_t)(index / 16 / key_slabs / query_slabs / p->heads);
  mha_words words = {{~0U, ~0U, ~0U, ~0U}};
  if (mha_has_dropout(p)) {
    words = mha_attention_keep(p, random, batch, head, (uint32_t)first_query, (uint32_t)first_key);
  }
  for (int32_t i = 0; i < 128; ++i) {
    const int32_t query = first_query + i / 64 * 8 + i / 32 % 2;
    const int32_t key = first_key + i % 32 / 2 * 8 + i % 2;
    if (query >= p->queries.max_length || key >= p->keys.max_length) continue;
    ((uint8_t*)keep->data)[mha_score_index(keep, batch, head, query, key)] =
        words.word[mha_score_word((uint32_t)key)] >> mha_score_bit((uint32_t)query, (uint32_t)key) &
        1U;
  }
}

#ifdef __cplusplus
}
#endif

#endif  // MHA_KERNELS_ATTENTION_SUPPORT_H_
