// Attention's backward subtracts dot(out, d_out) from each weight's gradient. Where an added key
// has most of a query's weight the two nearly cancel, and the rounding of a 16-bit `out` would be
// all that is left. So the added keys are attended in fp32, and backward goes through the merge,
// which gives each part its own out.
#include "mha/private/multi_head_added.h"

#include "mha/layers/attention_weights.h"
#include "mha/layers/dropout.h"
#include "mha/scratch.h"

typedef mha_multi_head_plan plan;

static bool is_given(mha_tensor tensor) { return tensor.dtype != MHA_ABSENT; }

static mha_status take_like(mha_context* ctx, mha_tensor like, mha_dtype dtype, mha_tensor* taken) {
  *taken = mha_tensor_nd(NULL, dtype, like.rank, like.shape);
  return mha_scratch_take_tensor(ctx, taken);
}

static mha_tensor with_rank_4(mha_tensor t) {
  int64_t shape[] = {1, 1, 1, 1};
  for (int32_t axis = 0; axis < t.rank; ++axis) shape[axis + 4 - t.rank] = t.shape[axis];
  return mha_tensor_broadcast(t, 4, shape);
}

// to = from, in any dtypes: a merge of two equal halves.
static mha_status convert(mha_context* ctx, const mha_added_keys* added, mha_tensor to,
                          mha_tensor from) {
  const mha_tensor half = with_rank_4(from);
  const int64_t rows[] = {half.shape[0], half.shape[2], half.shape[1]};
  const mha_tensor lse = mha_tensor_broadcast(added->zero, 3, rows);
  const mha_attention_merge_args merge = {
      .a_out = half, .a_lse = lse, .b_out = half, .b_lse = lse, .out = with_rank_4(to)};
  return mha_attention_merge(ctx, &merge);
}

// Replaces a tensor of another dtype by a copy on the scratch.
static mha_status cast(mha_context* ctx, const mha_added_keys* added, mha_dtype dtype,
                       mha_tensor* tensor) {
  const mha_tensor from = *tensor;
  if (from.dtype == dtype) return MHA_OK;
  MHA_TRY(take_like(ctx, from, dtype, tensor));
  return convert(ctx, added, *tensor, from);
}

// The added keys or values, as the same rows for every sequence.
static mha_status take_rows(mha_context* ctx, const plan* p, const mha_added_keys* added, int side,
                            mha_tensor learned, mha_tensor* heads) {
  const mha_side* sizes = &p->side[side];
  mha_tensor rows = mha_tensor_2d(NULL, MHA_F32, p->added_keys, sizes->to);
  MHA_TRY(mha_scratch_take_tensor(ctx, &rows));
  MHA_TRY(mha_context_fill(ctx, rows.data, 0, mha_tensor_bytes(rows)));
  if (is_given(learned)) MHA_TRY(convert(ctx, added, mha_tensor_select(rows, 0, 0), learned));
  const int64_t shape[] = {p->batch, p->added_keys, sizes->to};
  *heads = mha_split_heads(mha_tensor_broadcast(rows, 3, shape), sizes->heads, sizes->head_size);
  return MHA_OK;
}

static mha_status set_up(mha_context* ctx, const plan* p, const mha_attention_args* main_part,
                         mha_added_keys* added) {
  added->zero = mha_tensor_1d(NULL, MHA_F32, 1);
  MHA_TRY(mha_scratch_take_tensor(ctx, &added->zero));
  MHA_TRY(mha_context_fill(ctx, added->zero.data, 0, sizeof(float)));
  mha_attention_args* a = &added->attention;
  *a =
      (mha_attention_args){.q = main_part->q,
                           .scale = main_part->scale,
                           .query_lengths = main_part->query_lengths,
                           .dropout = main_part->dropout,
                           .rng = main_part->rng,
                           .batch_offset = main_part->batch_offset,
                           .head_offset = p->side[MHA_SIDE_Q].heads,  // for dropout bits of its own
                           .deterministic = main_part->deterministic};
  if (mha_mask_covers_added_keys(p)) {
    const mha_tensor mask = p->args->mask;
    *(mask.dtype == MHA_BOOL ? &a->mask : &a->bias) =
        mha_tensor_slice(mask, mask.rank - 1, p->keys, p->added_keys);
  }
  if (is_given(a->bias)) MHA_TRY(cast(ctx, added, MHA_F32, &a->bias));
  MHA_TRY(cast(ctx, added, MHA_F32, &a->q));
  MHA_TRY(take_rows(ctx, p, added, MHA_SIDE_K, p->args->bias_k, &a->k));
  MHA_TRY(take_rows(ctx, p, added, MHA_SIDE_V, p->args->bias_v, &a->v));
  MHA_TRY(take_like(ctx, main_part->out, MHA_F32, &a->out));
  return take_like(ctx, main_part->lse, MHA_F32, &a->lse);
}

mha_status mha_added_keys_forward(mha_context* ctx, const mha_multi_head_plan* p,
                                  const mha_attention_args* main_part, mha_tensor whole,
                                  mha_added_keys* added) {
  MHA_TRY(set_up(ctx, p, main_part, added));
  MHA_TRY(mha_attention_forward(ctx, &added->attention));
  added->merge = (mha_attention_merge_args){.a_out = main_part->out,
                                            .a_lse = main_part->lse,
                                            .b_out = added->attention.out,
                                            .b_lse = added->attention.lse,
                                            .out = whole};
  return mha_attention_merge(ctx, &added->merge);
}

// Scales one part's weights by its share of the whole: a merge with zeros.
static mha_status share_out(mha_context* ctx, const mha_added_keys* added, mha_tensor weights,
                            mha_tensor own_lse, mha_tensor other_lse) {
  const mha_tensor rows = mha_tensor_transpose(weights, 1, 2);
  const mha_attention_merge_args merge = {.a_out = rows,
                                          .a_lse = own_lse,
                                          .b_out = mha_tensor_broadcast(added->zero, 4, rows.shape),
                                          .b_lse = other_lse,
                                          .out = rows};
  return mha_attention_merge(ctx, &merge);
}

mha_status mha_added_keys_weights(mha_context* ctx, const mha_multi_head_plan* p,
                                  const mha_added_keys* added) {
  const mha_tensor all = p->args->attention_weights;
  const mha_attention_merge_args* parts = &added->merge;
  const mha_attention_weights_args own = {&added->attention,
                                          mha_tensor_slice(all, 3, p->keys, p->added_keys)};
  MHA_TRY(mha_attention_weights(ctx, &own));
  MHA_TRY(share_out(ctx, added, own.weights, parts->b_lse, parts->a_lse));
  return share_out(ctx, added, mha_tensor_slice(all, 3, 0, p->keys), parts->a_lse, parts->b_lse);
}

// Sums the gradient of the first added key or value over the batch, and over heads that share it.
static mha_status learned_backward(mha_context* ctx, const plan* p, const mha_added_keys* added,
                                   int side, mha_tensor d_added, mha_tensor d_learned) {
  if (!is_given(d_learned)) return MHA_OK;
  const int64_t whole_heads[] = {p->batch, p->side[side].to};
  mha_dropout_grads sum = {.out = mha_tensor_select(d_added, 1, 0),
                           .bias = d_learned,
                           .accumulate = p->grads->accumulate || p->grads->accumulate_parameters};
  if (p->side[side].projects) sum.out = mha_tensor_reshape(sum.out, 2, whole_heads);
  MHA_TRY(cast(ctx, added, MHA_F32, &sum.bias));
  const mha_dropout_args identity = {0};
  MHA_TRY(mha_dropout_backward(ctx, &identity, &sum));
  return d_learned.dtype == MHA_F32 ? MHA_OK : convert(ctx, added, d_learned, sum.bias);
}

mha_status mha_added_keys_backward(mha_context* ctx, const mha_multi_head_plan* p,
                                   const mha_attention_args* main_part, const mha_added_keys* added,
                                   const mha_attention_grads* grads) {
  const mha_attention_args* a = &added->attention;
  mha_attention_grads d_main = *grads;
  mha_attention_grads d_added = {0};
  MHA_TRY(take_like(ctx, a->out, p->dtype, &d_main.out));
  MHA_TRY(take_like(ctx, a->lse, MHA_F32, &d_main.lse));
  MHA_TRY(take_like(ctx, a->out, MHA_F32, &d_added.out));
  MHA_TRY(take_like(ctx, a->lse, MHA_F32, &d_added.lse));
  const mha_attention_merge_grads d_parts = {.out = grads->out,
                                             .a_out = d_main.out,
                                             .a_lse = d_main.lse,
                                             .b_out = d_added.out,
                                             .b_lse = d_added.lse};
  MHA_TRY(mha_attention_merge_backward(ctx, &added->merge, &d_parts));
  MHA_TRY(mha_attention_backward(ctx, main_part, &d_main));

  MHA_TRY(take_like(ctx, a->q, MHA_F32, &d_added.q));
  MHA_TRY(take_like(ctx, a->k, MHA_F32, &d_added.k));
  MHA_TRY(take_like(ctx, a->v, MHA_F32, &d_added.v));
  MHA_TRY(mha_attention_backward(ctx, a, &d_added));
  MHA_TRY(learned_backward(ctx, p, added, MHA_SIDE_K, d_added.k, p->grads->bias_k));
  MHA_TRY(learned_backward(ctx, p, added, MHA_SIDE_V, d_added.v, p->grads->bias_v));
  MHA_TRY(cast(ctx, added, p->dtype, &d_added.q));
  const mha_dropout_args sum = {.x = d_added.q, .out = grads->q, .residual = grads->q};
  return mha_dropout_forward(ctx, &sum);
}
