// With added keys, the saved z and lse are those of the other keys alone, and backward merges the
// two parts again.
#include "mha/private/multi_head.h"

#include "mha/layers/attention.h"
#include "mha/layers/attention_weights.h"
#include "mha/layers/dropout.h"
#include "mha/layers/linear.h"
#include "mha/private/multi_head_added.h"
#include "mha/scratch.h"

typedef mha_multi_head_plan plan;
typedef mha_multi_head_state state;

static bool is_given(mha_tensor tensor) { return tensor.dtype != MHA_ABSENT; }

static mha_tensor batch_major(const plan* p, mha_tensor tokens) {
  return p->args->time_major ? mha_tensor_transpose(tokens, 0, 1) : tokens;
}

static mha_tensor heads_of_side(const plan* p, int side, mha_tensor tokens) {
  return mha_split_heads(batch_major(p, tokens), p->side[side].heads, p->side[side].head_size);
}

static mha_tensor heads_of_z(const plan* p, mha_tensor z) {
  return mha_split_heads(batch_major(p, z), p->side[MHA_SIDE_Q].heads,
                         p->side[MHA_SIDE_V].head_size);
}

// to = from, or to += from.
static mha_status assign(mha_context* ctx, mha_tensor to, mha_tensor from, bool add) {
  mha_dropout_args copy = {.x = from, .out = to};
  if (add) copy.residual = to;
  return mha_dropout_forward(ctx, &copy);
}

static mha_rng rng_of(const plan* p, const state* s, uint32_t site) {
  mha_rng rng = p->args->rng;
  if (rng.device_state != NULL) rng = (mha_rng){.site = rng.site, .device_state = s->rng_state};
  rng.site += site;
  return rng;
}

static mha_linear_args projection(const plan* p, int side, mha_tensor x) {
  return (mha_linear_args){.x = x,
                           .weight = mha_tensor_transpose(p->parameters.weight[side], 0, 1),
                           .bias = p->parameters.bias[side],
                           .allow_tf32 = p->args->allow_tf32};
}

static mha_dropout_args output_dropout(const plan* p, const state* s) {
  return (mha_dropout_args){.rate = p->args->training ? p->args->output_dropout : 0,
                            .rng = rng_of(p, s, 1),
                            .row_offset = p->args->batch_offset * p->queries};
}

static mha_attention_args main_attention(const plan* p, const state* s) {
  const mha_multi_head_args* args = p->args;
  mha_attention_args a = {.q = heads_of_side(p, MHA_SIDE_Q, s->projected[MHA_SIDE_Q]),
                          .k = heads_of_side(p, MHA_SIDE_K, s->projected[MHA_SIDE_K]),
                          .v = heads_of_side(p, MHA_SIDE_V, s->projected[MHA_SIDE_V]),
                          .out = heads_of_z(p, s->z),
                          .lse = s->lse,
                          .causal = args->causal,
                          .top_left = true,
                          .scale = args->scale != 0 ? args->scale : 1,
                          .query_lengths = args->query_lengths,
                          .key_lengths = args->key_lengths,
                          .key_mask = args->key_mask,
                          .key_begin = args->key_begin,
                          .key_end = args->key_end,
                          .dropout = args->training ? args->attention_dropout : 0,
                          .rng = rng_of(p, s, 0),
                          .batch_offset = args->batch_offset,
                          .deterministic = args->deterministic};
  *(args->mask.dtype == MHA_BOOL ? &a.mask : &a.bias) =
      mha_mask_covers_added_keys(p) ? mha_tensor_slice(args->mask, args->mask.rank - 1, 0, p->keys)
                                    : args->mask;
  return a;
}

// Moves s->z to the scratch, as the result over all keys.
static mha_status add_keys(mha_context* ctx, const plan* p, const mha_attention_args* main_part,
                           state* s, mha_added_keys* added) {
  if (p->added_keys == 0) return MHA_OK;
  s->z.data = NULL;
  MHA_TRY(mha_scratch_take_tensor(ctx, &s->z));
  return mha_added_keys_forward(ctx, p, main_part, heads_of_z(p, s->z), added);
}

static mha_status attend(mha_context* ctx, const plan* p, state* s) {
  const mha_attention_args main_part = main_attention(p, s);
  MHA_TRY(mha_attention_forward(ctx, &main_part));
  mha_added_keys added;
  MHA_TRY(add_keys(ctx, p, &main_part, s, &added));
  if (!is_given(p->args->attention_weights)) return MHA_OK;
  const mha_attention_weights_args weights = {
      &main_part, mha_tensor_slice(p->args->attention_weights, 3, 0, p->keys)};
  MHA_TRY(mha_attention_weights(ctx, &weights));
  return p->added_keys > 0 ? mha_added_keys_weights(ctx, p, &added) : MHA_OK;
}

static mha_status write_output(mha_context* ctx, const plan* p, const state* s) {
  const mha_multi_head_args* args = p->args;
  mha_dropout_args drop = output_dropout(p, s);
  drop.x = batch_major(p, s->z);
  drop.out = batch_major(p, args->out);
  if (args->residual) drop.residual = batch_major(p, args->q);
  if (p->side[MHA_SIDE_OUT].projects) {
    mha_linear_args linear = projection(p, MHA_SIDE_OUT, s->z);
    linear.out = args->out;
    MHA_TRY(mha_linear_forward(ctx, &linear));
    if (drop.rate == 0 && !args->residual) return MHA_OK;
    drop.x = drop.out;
  }
  return mha_dropout_forward(ctx, &drop);
}

static mha_status run_forward(mha_context* ctx, const void* user) {
  const plan* p = user;
  const mha_multi_head_args* args = p->args;
  void* memory = args->saved;
  if (args->saved_bytes == 0) MHA_TRY(mha_scratch_take(ctx, p->saved_bytes, &memory));
  state s;
  mha_multi_head_lay_out(p, memory, &s);
  if (args->rng.device_state != NULL) {
    MHA_TRY(mha_dropout_snapshot_rng(ctx, &args->rng, s.rng_state));
  }
  const mha_tensor inputs[] = {args->q, args->k, args->v};
  for (int side = 0; side < MHA_SIDE_OUT; ++side) {
    if (!p->side[side].projects) continue;
    mha_linear_args linear = projection(p, side, inputs[side]);
    linear.out = s.projected[side];
    MHA_TRY(mha_linear_forward(ctx, &linear));
  }
  MHA_TRY(attend(ctx, p, &s));
  return write_output(ctx, p, &s);
}

mha_status mha_multi_head_forward(mha_context* ctx, const mha_multi_head_args* args) {
  plan p;
  MHA_TRY(mha_multi_head_plan_forward(ctx, args, &p));
  return mha_scratch_run_block(ctx, run_forward, &p);
}

static mha_linear_grads projection_grads(const plan* p, int side, mha_tensor d_out,
                                         mha_tensor d_x) {
  return (mha_linear_grads){
      .out = d_out,
      .x = d_x,
      .weight = mha_tensor_transpose(p->d_parameters.weight[side], 0, 1),
      .bias = p->d_parameters.bias[side],
      .accumulate_parameters = p->grads->accumulate || p->grads->accumulate_parameters};
}

static mha_status output_backward(mha_context* ctx, const plan* p, const state* s,
                                  mha_tensor* d_z) {
  *d_z = p->grads->out;
  const mha_dropout_args drop = output_dropout(p, s);
  if (drop.rate > 0) {
    *d_z = mha_tokens_like(&s->z, p->side[MHA_SIDE_OUT].to);
    MHA_TRY(mha_scratch_take_tensor(ctx, d_z));
    const mha_dropout_grads grads = {.out = batch_major(p, p->grads->out),
                                     .x = batch_major(p, *d_z)};
    MHA_TRY(mha_dropout_backward(ctx, &drop, &grads));
  }
  if (!p->side[MHA_SIDE_OUT].projects) return MHA_OK;
  const mha_tensor d_projected = *d_z;
  *d_z = mha_tokens_like(&s->z, p->side[MHA_SIDE_OUT].from);
  MHA_TRY(mha_scratch_take_tensor(ctx, d_z));
  const mha_linear_args linear = projection(p, MHA_SIDE_OUT, s->z);
  const mha_linear_grads grads = projection_grads(p, MHA_SIDE_OUT, d_projected, *d_z);
  return mha_linear_backward(ctx, &linear, &grads);
}

// From d_heads, the heads' gradients side by side, to that of the input and of its projection.
static mha_status input_backward(mha_context* ctx, const plan* p, int side, mha_tensor x,
                                 mha_tensor d_heads, mha_tensor d_x) {
  const mha_side* sizes = &p->side[side];
  if (sizes->projects) {
    const mha_linear_args linear = projection(p, side, x);
    mha_linear_grads grads = projection_grads(p, side, d_heads, d_x);
    grads.accumulate = p->grads->accumulate;
    return mha_linear_backward(ctx, &linear, &grads);
  }
  if (!is_given(d_x)) return MHA_OK;
  // Every head saw the whole input. Folding them in halves keeps launches and roundings few.
  const mha_tensor heads = mha_split_heads(d_heads, sizes->heads, sizes->head_size);
  for (int64_t left = sizes->heads; left > 1; left -= left / 2) {
    MHA_TRY(assign(ctx, mha_tensor_slice(heads, 2, 0, left / 2),
                   mha_tensor_slice(heads, 2, left - left / 2, left / 2), true));
  }
  return assign(ctx, d_x, mha_tensor_select(heads, 2, 0), p->grads->accumulate);
}

static mha_status run_backward(mha_context* ctx, const void* user) {
  const plan* p = user;
  const mha_tensor inputs[] = {p->args->q, p->args->k, p->args->v};
  const mha_tensor d_inputs[] = {p->grads->q, p->grads->k, p->grads->v};
  state s;
  mha_multi_head_lay_out(p, p->args->saved, &s);
  const mha_attention_args main_part = main_attention(p, &s);
  mha_added_keys added;
  MHA_TRY(add_keys(ctx, p, &main_part, &s, &added));
  mha_tensor d_z;
  MHA_TRY(output_backward(ctx, p, &s, &d_z));

  mha_tensor d_heads[MHA_SIDE_OUT];
  for (int side = 0; side < MHA_SIDE_OUT; ++side) {
    d_heads[side] = mha_tokens_like(&inputs[side], p->side[side].heads * p->side[side].head_size);
    MHA_TRY(mha_scratch_take_tensor(ctx, &d_heads[side]));
  }
  const mha_attention_grads grads = {.out = heads_of_z(p, d_z),
                                     .q = heads_of_side(p, MHA_SIDE_Q, d_heads[MHA_SIDE_Q]),
                                     .k = heads_of_side(p, MHA_SIDE_K, d_heads[MHA_SIDE_K]),
                                     .v = heads_of_side(p, MHA_SIDE_V, d_heads[MHA_SIDE_V])};
  MHA_TRY(p->added_keys > 0 ? mha_added_keys_backward(ctx, p, &main_part, &added, &grads)
                            : mha_attention_backward(ctx, &main_part, &grads));

  for (int side = 0; side < MHA_SIDE_OUT; ++side) {
    MHA_TRY(input_backward(ctx, p, side, inputs[side], d_heads[side], d_inputs[side]));
  }
  if (!p->args->residual || !is_given(p->grads->q)) return MHA_OK;
  return assign(ctx, p->grads->q, p->grads->out, true);
}

mha_status mha_multi_head_backward(mha_context* ctx, const mha_multi_head_args* args,
                                   const mha_multi_head_grads* grads) {
  plan p;
  MHA_TRY(mha_multi_head_plan_backward(ctx, args, grads, &p));
  return mha_scratch_run_block(ctx, run_backward, &p);
}
