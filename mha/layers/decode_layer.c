#include "mha/private/decode_layer.h"

#include <inttypes.h>

#include "mha/layers/attention.h"
#include "mha/layers/attention_merge.h"
#include "mha/layers/kv_cache.h"
#include "mha/layers/linear.h"
#include "mha/scratch.h"

enum { kMaxExtent = 1 << 30 };

// One call, with its temporaries in the scratch.
typedef struct {
  const mha_decode_layer_args* args;
  int64_t heads;       // of this rank
  mha_tensor qkv;      // the first projection
  mha_tensor q, k, v;  // its parts, [batch, tokens, heads, dim]
  mha_tensor context;  // [batch, tokens, heads, value_dim]
} step;

static bool is_given(const mha_tensor* t) { return t->dtype != MHA_ABSENT; }

// Says in which part a layer below found a fault, since its message uses its own field names.
static mha_status within(mha_context* ctx, const char* part, mha_status status) {
  if (status != MHA_INVALID_ARGUMENT && status != MHA_UNSUPPORTED) return status;
  return mha_context_fail(ctx, status, "%s: %s", part, mha_context_error(ctx));
}

// What this file itself relies on. The layers below check the rest.
static mha_status check_shapes(mha_context* ctx, const mha_decode_layer_args* a, int64_t* heads) {
  if (a->x.rank != 2 && a->x.rank != 3) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "x has rank %d, expected 2 or 3",
                            (int)a->x.rank);
  }
  if (a->x.dtype != MHA_F32 && a->x.dtype != MHA_F16 && a->x.dtype != MHA_BF16) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "x has dtype %s, expected f32, f16 or bf16",
                            mha_dtype_name(a->x.dtype));
  }
  if (mha_tensor_count(a->x) < 0) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT,
                            "x has a negative extent, or a size that overflows 2^56");
  }
  // A gather into nothing checks the cache.
  const mha_kv_cache_gather_args nothing = {.cache = a->cache};
  MHA_TRY(mha_kv_cache_gather(ctx, &nothing));
  mha_head_share share;
  const int64_t kv_heads = a->kv_heads != 0 ? a->kv_heads : a->heads;
  MHA_TRY(mha_collective_share_heads(ctx, a->collective, a->heads, kv_heads, &share));
  if (share.heads >= kMaxExtent) {
    return mha_context_fail(ctx, MHA_UNSUPPORTED, "heads is %" PRId64 ", expected fewer than 2^30",
                            a->heads);
  }
  if (a->cache->k.shape[2] != share.kv_heads) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT,
                            "cache.k has %" PRId64 " heads, expected this rank's %" PRId64
                            " of kv_heads",
                            a->cache->k.shape[2], share.kv_heads);
  }
  *heads = share.heads;
  return MHA_OK;
}

// Shaped like x but for its last axis.
static mha_tensor rows_like(const mha_tensor* x, void* data, int64_t width) {
  return x->rank == 2 ? mha_tensor_2d(data, x->dtype, x->shape[0], width)
                      : mha_tensor_3d(data, x->dtype, x->shape[0], x->shape[1], width);
}

static mha_tensor heads_of(mha_tensor rows, int64_t first, int64_t heads, int64_t dim) {
  const int64_t shape[] = {rows.shape[0], rows.rank == 3 ? rows.shape[1] : 1, heads, dim};
  return mha_tensor_reshape(mha_tensor_slice(rows, rows.rank - 1, first, heads * dim), 4, shape);
}

// Linear would blame its `out`, which the caller has never seen.
static mha_status check_qkv_width(mha_context* ctx, const mha_projection* qkv, int64_t width) {
  const bool dense = is_given(&qkv->weight);
  const int64_t found = dense ? qkv->weight.shape[0] : qkv->quantized.out_features;
  if (found == width || dense == is_given(&qkv->quantized.levels)) return MHA_OK;
  return mha_context_fail(ctx, MHA_INVALID_ARGUMENT,
                          "qkv.%s has %" PRId64 " output features, expected %" PRId64
                          " for this rank's heads of q, k and v",
                          dense ? "weight" : "quantized", found, width);
}

static mha_status take_temporaries(mha_context* ctx, step* s) {
  const mha_kv_cache* cache = s->args->cache;
  const int64_t kv_heads = cache->k.shape[2];
  const int64_t dim = cache->k.shape[3];
  const int64_t value_dim = cache->v.shape[3];
  const int64_t v_start = (s->heads + kv_heads) * dim;
  const int64_t width = v_start + kv_heads * value_dim;
  MHA_TRY(check_qkv_width(ctx, &s->args->qkv, width));
  s->qkv = rows_like(&s->args->x, NULL, width);
  MHA_TRY(mha_scratch_take_tensor(ctx, &s->qkv));
  s->q = heads_of(s->qkv, 0, s->heads, dim);
  s->k = heads_of(s->qkv, s->heads * dim, kv_heads, dim);
  s->v = heads_of(s->qkv, v_start, kv_heads, value_dim);
  s->context = mha_tensor_4d(NULL, s->q.dtype, s->q.shape[0], s->q.shape[1], s->heads, value_dim);
  return mha_scratch_take_tensor(ctx, &s->context);
}

// `linear` has all but the weight and the bias.
static mha_status project(mha_context* ctx, const mha_projection* projection,
                          mha_linear_args linear) {
  if (is_given(&projection->weight) == is_given(&projection->quantized.levels)) {
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT,
                            "weight and quantized are both %s, expected one of them",
                            is_given(&projection->weight) ? "given" : "absent");
  }
  if (is_given(&projection->weight)) {
    linear.weight = projection->weight;
    linear.bias = projection->bias;
    return mha_linear_forward(ctx, &linear);
  }
  const mha_quantized_linear_args quantized = {.x = linear.x,
                                               .weight = projection->quantized,
                                               .bias = projection->bias,
                                               .residual = linear.residual,
                                               .out = linear.out,
                                               .collective = linear.collective};
  return mha_quantized_linear_forward(ctx, &quantized);
}

static mha_status rotate_and_append(mha_context* ctx, const step* s) {
  const mha_decode_layer_args* a = s->args;
  const mha_rotary_args rotary = {.q = s->q,
                                  .k = s->k,
                                  .q_out = s->q,
                                  .k_out = s->k,
                                  .rotation = a->rotation,
                                  .starts = a->cache->lengths,
                                  .token_offsets = a->token_offsets};
  if (!a->skip_rotation) MHA_TRY(within(ctx, "rotation", mha_rotary_forward(ctx, &rotary)));
  const mha_kv_cache_append_args append = {.cache = a->cache,
                                           .k = s->k,
                                           .v = s->v,
                                           .token_lengths = a->token_lengths,
                                           .token_offsets = a->token_offsets,
                                           .compute_scales = a->compute_scales};
  return within(ctx, "append", mha_kv_cache_append(ctx, &append));
}

static mha_status take_lse(mha_context* ctx, const mha_tensor* q, mha_tensor* lse) {
  *lse = mha_tensor_3d(NULL, MHA_F32, q->shape[0], q->shape[2], q->shape[1]);
  return mha_scratch_take_tensor(ctx, lse);
}

// The new tokens as an empty cache that they were just appended to. Packed tokens are pages of one.
static mha_status view_as_cache(mha_context* ctx, const step* s, mha_kv_cache* cache) {
  const mha_decode_layer_args* a = s->args;
  mha_tensor zero = mha_tensor_1d(NULL, MHA_I32, 1);
  MHA_TRY(mha_scratch_take_tensor(ctx, &zero));
  const bool packed = is_given(&a->token_offsets);
  *cache = (mha_kv_cache){.k = packed ? mha_tensor_transpose(s->k, 0, 1) : s->k,
                          .v = packed ? mha_tensor_transpose(s->v, 0, 1) : s->v,
                          .lengths = mha_tensor_broadcast(zero, 1, a->cache->lengths.shape),
                          .page_offsets = a->token_offsets,
                          .finished = a->cache->finished,
                          .queries = MHA_QUERIES_APPENDED,
                          .max_length = packed ? a->max_tokens : 0};
  return mha_context_fill(ctx, zero.data, 0, mha_tensor_bytes(zero));
}

// Attends to the new tokens as they were before the cache rounded them, and merges that into the
// result over the earlier ones.
static mha_status add_new_tokens(mha_context* ctx, const step* s, const mha_attention_args* old) {
  mha_attention_args fresh = *old;
  mha_kv_cache cache;
  if (is_given(&old->cache->finished)) {  // Only a cache can tell attention of these.
    MHA_TRY(view_as_cache(ctx, s, &cache));
    fresh.cache = &cache;
  } else {
    fresh.cache = NULL;
    fresh.k = s->k;
    fresh.v = s->v;
    fresh.key_lengths = old->query_lengths;
    fresh.key_offsets = old->query_offsets;
    fresh.max_key_length = old->max_query_length;
  }
  fresh.sinks = (mha_tensor){0};
  fresh.out.data = NULL;
  MHA_TRY(mha_scratch_take_tensor(ctx, &fresh.out));
  MHA_TRY(take_lse(ctx, &s->q, &fresh.lse));
  MHA_TRY(mha_attention_forward(ctx, &fresh));
  const mha_attention_merge_args merge = {.a_out = old->out,
                                          .a_lse = old->lse,
                                          .b_out = fresh.out,
                                          .b_lse = fresh.lse,
                                          .out = old->out};
  return mha_attention_merge(ctx, &merge);
}

static mha_status attend(mha_context* ctx, const step* s) {
  const mha_decode_layer_args* a = s->args;
  mha_kv_cache cache = *a->cache;
  const bool apart =
      (cache.k.dtype == MHA_I8 || cache.k.dtype == MHA_U8) && !a->quantize_new_tokens;
  cache.queries = apart ? MHA_QUERIES_UNCACHED : MHA_QUERIES_APPENDED;
  mha_attention_args attention = {.q = s->q,
                                  .out = s->context,
                                  .causal = true,
                                  .scale = a->scale,
                                  .window_left = a->window_left,
                                  .query_lengths = a->token_lengths,
                                  .query_offsets = a->token_offsets,
                                  .max_query_length = a->max_tokens,
                                  .softcap = a->softcap,
                                  .alibi_slopes = a->alibi_slopes,
                                  .sinks = a->sinks,
                                  .cache = &cache};
  if (!apart || mha_tensor_count(s->q) == 0) return mha_attention_forward(ctx, &attention);
  MHA_TRY(take_lse(ctx, &s->q, &attention.lse));
  MHA_TRY(mha_attention_forward(ctx, &attention));
  return add_new_tokens(ctx, s, &attention);
}

static mha_status run_step(mha_context* ctx, const void* user) {
  step s = *(const step*)user;
  const mha_decode_layer_args* a = s.args;
  MHA_TRY(take_temporaries(ctx, &s));
  MHA_TRY(within(ctx, "qkv", project(ctx, &a->qkv, (mha_linear_args){.x = a->x, .out = s.qkv})));
  MHA_TRY(rotate_and_append(ctx, &s));
  MHA_TRY(within(ctx, "attention", attend(ctx, &s)));
  const mha_linear_args output = {
      .x = rows_like(&a->x, s.context.data, s.heads * s.context.shape[3]),
      .residual = a->residual,
      .out = a->out,
      .split = MHA_SPLIT_ROWS,
      .collective = a->collective};
  return within(ctx, "output", project(ctx, &a->output, output));
}

mha_status mha_decode_layer_forward(mha_context* ctx, const mha_decode_layer_args* args) {
  if (ctx == NULL || args == NULL)
    return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "args is NULL");
  step s = {.args = args};
  MHA_TRY(check_shapes(ctx, args, &s.heads));
  MHA_TRY(mha_decode_layer_check_overlap(ctx, args));
  return mha_scratch_run_block(ctx, run_step, &s);
}
