// Checks an attention call, and turns its arguments into the problem that kernels see.
#include <float.h>

#include "mha/private/attention.h"
#include "mha/private/cache.h"

enum { kMaxDim = 512, kMaxOperands = 26 };

// The extents that broadcast tensors follow. They come from tensors that are not checked yet, but
// those stand first in the table, so a bad one is refused before its extents are used.
typedef struct {
  int64_t batch, heads, queries, keys, kv_heads, dim, value_dim;
} extents;

typedef struct {
  size_t count;
  mha_operand rows[kMaxOperands];
} operand_table;

// Leaves absent options out, so that a call pays only for the features that it uses.
#define ADD(table, name, tensor, flags, dtypes, rank, ...)                             \
  do {                                                                                 \
    if (((flags)&MHA_OPTIONAL) && !mha_is_present(tensor)) break;                      \
    (table)->rows[(table)->count++] =                                                  \
        (mha_operand){name, tensor, flags, dtypes, rank, {__VA_ARGS__}, {NULL, NULL}}; \
  } while (0)

static int64_t longest(const mha_tensor* offsets, int64_t bound, int64_t rows) {
  return mha_is_present(offsets) && bound > 0 ? bound : rows;
}

static extents extents_of(const mha_attention_args* a, const mha_cache_view* cache) {
  const bool cached = a->cache != NULL;
  return (extents){
      .batch = mha_is_present(&a->query_offsets) ? mha_max(a->query_offsets.shape[0], 1) - 1
                                                 : a->q.shape[0],
      .heads = a->q.shape[2],
      .queries = longest(&a->query_offsets, a->max_query_length, a->q.shape[1]),
      .keys = cached ? cache->capacity : longest(&a->key_offsets, a->max_key_length, a->k.shape[1]),
      .kv_heads = cached ? cache->kv_heads : a->k.shape[2],
      .dim = a->q.shape[3],
      .value_dim = cached ? cache->value_dim : a->v.shape[3]};
}

static void list_data(operand_table* t, const mha_attention_call* call, const extents* n) {
  const mha_attention_args* a = call->args;
  const bool forward = call->grads == NULL && call->weights == NULL;
  const uint32_t i32 = MHA_ONLY(MHA_I32);
  const uint32_t type = MHA_ONLY(a->q.dtype);
  const int64_t* q = a->q.shape;
  const int64_t* k = a->k.shape;
  const int64_t fences = mha_size_add(n->batch, 1);
  ADD(t, "query_offsets", &a->query_offsets, MHA_OPTIONAL, i32, 1, fences);
  ADD(t, "q", &a->q, MHA_INPUT, MHA_FLOATS, 4, mha_is_present(&a->query_offsets) ? 1 : MHA_ANY,
      MHA_ANY, MHA_ANY, MHA_ANY);
  if (a->cache == NULL) {
    ADD(t, "key_offsets", &a->key_offsets, MHA_OPTIONAL, i32, 1, fences);
    ADD(t, "k", &a->k, MHA_INPUT, type, 4, mha_is_present(&a->key_offsets) ? 1 : n->batch, MHA_ANY,
        MHA_ANY, n->dim);
    ADD(t, "v", &a->v, MHA_INPUT, type, 4, k[0], k[1], k[2], MHA_ANY);
  }
  const uint32_t out = forward ? MHA_OUTPUT : MHA_INPUT;
  const uint32_t lse = forward ? MHA_OUTPUT | MHA_OPTIONAL : MHA_INPUT;
  ADD(t, "out", &a->out, out, type, 4, q[0], q[1], q[2], n->value_dim);
  ADD(t, "lse", &a->lse, lse, MHA_ONLY(MHA_F32), 3, q[0], q[2], q[1]);
}

static void list_features(operand_table* t, const mha_attention_args* a, const extents* n) {
  const uint32_t broadcast = MHA_OPTIONAL | MHA_BROADCAST;
  const uint32_t i32 = MHA_ONLY(MHA_I32);
  const uint32_t f32 = MHA_ONLY(MHA_F32);
  const uint32_t boolean = MHA_ONLY(MHA_BOOL);
  ADD(t, "query_lengths", &a->query_lengths, MHA_OPTIONAL, i32, 1, n->batch);
  ADD(t, "key_lengths", &a->key_lengths, MHA_OPTIONAL, i32, 1, n->batch);
  ADD(t, "key_mask", &a->key_mask, broadcast, boolean, 2, n->batch, n->keys);
  ADD(t, "key_begin", &a->key_begin, broadcast, i32, 2, n->batch, n->queries);
  ADD(t, "key_end", &a->key_end, broadcast, i32, 2, n->batch, n->queries);
  ADD(t, "mask", &a->mask, broadcast, boolean, 4, n->batch, n->heads, n->queries, n->keys);
  ADD(t, "bias", &a->bias, broadcast, f32 | MHA_ONLY(a->q.dtype), 4, n->batch, n->heads, n->queries,
      n->keys);
  ADD(t, "alibi_slopes", &a->alibi_slopes, broadcast, f32, 2, n->batch, n->heads);
  ADD(t, "sinks", &a->sinks, broadcast, f32, 1, n->heads);
}

static void list_gradients(operand_table* t, const mha_attention_args* a,
                           const mha_attention_grads* g, const extents* n) {
  const uint32_t output = MHA_OUTPUT | MHA_OPTIONAL;
  const uint32_t type = MHA_ONLY(a->q.dtype);
  const uint32_t f32 = MHA_ONLY(MHA_F32);
  const int64_t* q = a->q.shape;
  const int64_t* k = a->k.shape;
  ADD(t, "grads.out", &g->out, MHA_INPUT, type, 4, q[0], q[1], q[2], n->value_dim);
  ADD(t, "grads.lse", &g->lse, MHA_OPTIONAL, f32, 3, q[0], q[2], q[1]);
  ADD(t, "grads.q", &g->q, output, type, 4, q[0], q[1], q[2], q[3]);
  ADD(t, "grads.k", &g->k, output, type, 4, k[0], k[1], k[2], k[3]);
  ADD(t, "grads.v", &g->v, output, type, 4, k[0], k[1], k[2], n->value_dim);
  ADD(t, "grads.bias", &g->bias, output | MHA_BROADCAST, f32 | MHA_ONLY(a->bias.dtype), 4, n->batch,
      n->heads, n->queries, n->keys);
  ADD(t, "grads.sinks", &g->sinks, output | MHA_BROADCAST, f32, 1, n->heads);
}

static mha_status check_tensors(mha_context* ctx, const mha_attention_call* call,
                                const extents* n) {
  const mha_attention_args* a = call->args;
  const mha_attention_grads* g = call->grads;
  operand_table table;
  table.count = 0;
  list_data(&table, call, n);
  list_features(&table, a, n);
  if (g != NULL) {
    MHA_REQUIRE(ctx, mha_is_present(&a->bias) || !mha_is_present(&g->bias),
                "grads.bias is given, expected it only with bias");
    MHA_REQUIRE(ctx, mha_is_present(&a->sinks) || !mha_is_present(&g->sinks),
                "grads.sinks is given, expected it only with sinks");
    list_gradients(&table, a, g, n);
  }
  if (call->weights != NULL) {
    ADD(&table, "weights", call->weights, MHA_OUTPUT, MHA_FLOATS, 4, n->batch, n->heads, n->queries,
        n->keys);
  }
  return mha_check_operands(ctx, table.rows, table.count);
}

static mha_status check_count(mha_context* ctx, const char* name, int64_t count) {
  MHA_REQUIRE(ctx, count >= 0, "%s is %" PRId64 ", expected 0 or more", name, count);
  return MHA_OK;
}

mha_status mha_attention_check_limit(mha_context* ctx, const char* name, int64_t size,
                                     int64_t limit) {
  if (size < limit) return MHA_OK;
  return mha_context_fail(ctx, MHA_UNSUPPORTED, "%s is %" PRId64 ", expected at most %" PRId64,
                          name, size, limit - 1);
}

mha_status mha_attention_check_dropout(mha_context* ctx, float dropout, const mha_rng* rng,
                                       int64_t batch_offset, int64_t head_offset) {
  MHA_TRY(mha_check_rate(ctx, "dropout", dropout));
  MHA_TRY(mha_check_rng(ctx, rng));
  MHA_TRY(check_count(ctx, "batch_offset", batch_offset));
  MHA_TRY(check_count(ctx, "head_offset", head_offset));
  MHA_TRY(mha_attention_check_limit(ctx, "batch_offset", batch_offset, MHA_TOKEN_LIMIT));
  return mha_attention_check_limit(ctx, "head_offset", head_offset, MHA_HEAD_LIMIT);
}

static mha_status check_scalars(mha_context* ctx, const mha_attention_args* a) {
  MHA_REQUIRE(ctx, fabsf(a->scale) <= FLT_MAX, "scale is %g, expected a finite number",
              (double)a->scale);
  MHA_REQUIRE(ctx, a->softcap >= 0 && a->softcap <= FLT_MAX,
              "softcap is %g, expected a finite number that is not negative", (double)a->softcap);
  MHA_TRY(check_count(ctx, "window_left", a->window_left));
  MHA_TRY(check_count(ctx, "window_right", a->window_right));
  MHA_TRY(check_count(ctx, "max_query_length", a->max_query_length));
  MHA_TRY(check_count(ctx, "max_key_length", a->max_key_length));
  MHA_REQUIRE(ctx, a->family >= MHA_ATTENTION_AUTO && a->family <= MHA_ATTENTION_CPU,
              "family is %d, expected an MHA_ATTENTION_ constant", (int)a->family);
  return mha_attention_check_dropout(ctx, a->dropout, &a->rng, a->batch_offset, a->head_offset);
}

static mha_status check_extents(mha_context* ctx, const mha_attention_args* a, const extents* n) {
  MHA_REQUIRE(ctx, n->heads == 0 || (n->kv_heads > 0 && n->heads % n->kv_heads == 0),
              "%s has %" PRId64 " heads, expected a divisor of the %" PRId64 " of q",
              a->cache != NULL ? "cache.k" : "k", n->kv_heads, n->heads);
  const int64_t heads = mha_max(n->heads, n->kv_heads);
  const struct {
    const char* name;
    int64_t size, limit;
  } limits[] = {{"the dim of q", n->dim, kMaxDim + 1},
                {"the dim of v", n->value_dim, kMaxDim + 1},
                {"the number of tokens of q", a->q.shape[1], MHA_TOKEN_LIMIT},
                {"the number of tokens of k", a->cache ? 0 : a->k.shape[1], MHA_TOKEN_LIMIT},
                {"max_query_length", n->queries, MHA_TOKEN_LIMIT},
                {"max_key_length", n->keys, MHA_TOKEN_LIMIT},
                {"the number of heads of q or k", heads, MHA_HEAD_LIMIT},
                {"batch * heads of q", mha_size_mul(n->batch, mha_max(heads, 1)), MHA_TOKEN_LIMIT}};
  for (size_t i = 0; i < MHA_COUNT(limits); ++i) {
    MHA_TRY(mha_attention_check_limit(ctx, limits[i].name, limits[i].size, limits[i].limit));
  }
  return MHA_OK;
}

static mha_status check_use_of_cache(mha_context* ctx, const mha_attention_call* call,
                                     const extents* n) {
  const mha_attention_args* a = call->args;
  const mha_cache_view* cache = &call->problem.cache;
  MHA_REQUIRE(ctx, call->grads == NULL && call->weights == NULL,
              "cache is set, expected it in forward only");
  const char* rival = mha_is_present(&a->k)             ? "k"
                      : mha_is_present(&a->v)           ? "v"
                      : mha_is_present(&a->key_lengths) ? "key_lengths"
                      : mha_is_present(&a->key_offsets) ? "key_offsets"
                                                        : NULL;
  MHA_REQUIRE(ctx, rival == NULL, "%s is given, expected it to be absent beside cache", rival);
  MHA_REQUIRE(ctx, cache->dtype == a->q.dtype || mha_cache_is_quantized(cache->dtype),
              "cache.k has dtype %s, expected i8, u8 or the %s of q", mha_dtype_name(cache->dtype),
              mha_dtype_name(a->q.dtype));
  MHA_REQUIRE(ctx, cache->dim == n->dim, "cache.k has dim %d, expected the %" PRId64 " of q",
              (int)cache->dim, n->dim);
  MHA_REQUIRE(ctx, cache->batch == n->batch,
              "cache.lengths has %d sequences, expected the %" PRId64 " of q", (int)cache->batch,
              n->batch);
  MHA_TRY(mha_check_apart_from_cache(ctx, "out", &a->out, a->cache));
  return mha_check_apart_from_cache(ctx, "lse", &a->lse, a->cache);
}

// Kernels take NULL for absent, so a tensor that is empty or only being measured gets a made-up,
// aligned address. Its strides go unchecked if it is empty, and are never used.
static void* data_of(const mha_tensor* t) {
  if (!mha_is_present(t)) return NULL;
  return t->data != NULL ? t->data : (void*)(uintptr_t)MHA_SCRATCH_ALIGNMENT;
}

static bool has_elements(const mha_tensor* t) {
  if (!mha_is_present(t)) return false;
  for (int32_t axis = 0; axis < t->rank; ++axis) {
    if (t->shape[axis] == 0) return false;
  }
  return true;
}

mha_token_view mha_token_view_of(const mha_tensor* tensor, bool packed) {
  const int64_t* s = tensor->stride;
  if (!has_elements(tensor)) return (mha_token_view){data_of(tensor), 0, 0, 0, 0};
  return (mha_token_view){data_of(tensor), packed ? 0 : s[0], s[1], s[2], s[3]};
}

mha_row_view mha_row_view_of(const mha_tensor* tensor, bool packed) {
  const int64_t* s = tensor->stride;
  if (!has_elements(tensor)) return (mha_row_view){data_of(tensor), 0, 0, 0};
  return (mha_row_view){data_of(tensor), packed ? 0 : s[0], s[1], s[2]};
}

mha_score_view mha_score_view_of(const mha_tensor* tensor, int32_t rank) {
  if (!mha_is_present(tensor)) return (mha_score_view){0};
  int64_t s[MHA_MAX_RANK] = {0};
  for (int32_t axis = 0; has_elements(tensor) && axis < tensor->rank; ++axis) {
    if (tensor->shape[axis] > 1) s[axis + rank - tensor->rank] = tensor->stride[axis];
  }
  return (mha_score_view){data_of(tensor), tensor->dtype, s[0], s[1], s[2], s[3]};
}

static mha_token_layout layout_of(int64_t rows, int64_t bound, const mha_tensor* lengths,
                                  const mha_tensor* offsets) {
  return (mha_token_layout){.rows = (int32_t)rows,
                            .max_length = (int32_t)mha_min(bound, rows),
                            .lengths = data_of(lengths),
                            .offsets = data_of(offsets),
                            .length_stride = lengths->stride[0],
                            .offset_stride = offsets->stride[0]};
}

static int32_t window_of(int64_t window) {
  return window == 0 ? MHA_NO_WINDOW : (int32_t)mha_min(window, MHA_NO_WINDOW);
}

static void describe_data(const mha_attention_args* a, const extents* n, mha_attention_problem* p) {
  p->dtype = a->q.dtype;
  p->batch = (int32_t)n->batch;
  p->heads = (int32_t)n->heads;
  p->kv_heads = (int32_t)n->kv_heads;
  p->dim = (int32_t)n->dim;
  p->value_dim = (int32_t)n->value_dim;
  p->queries = layout_of(a->q.shape[1], n->queries, &a->query_lengths, &a->query_offsets);
  p->keys = layout_of(a->cache != NULL ? n->keys : a->k.shape[1], n->keys, &a->key_lengths,
                      &a->key_offsets);
  p->q = mha_token_view_of(&a->q, mha_is_packed(&p->queries));
  p->k = mha_token_view_of(&a->k, mha_is_packed(&p->keys));
  p->v = mha_token_view_of(&a->v, mha_is_packed(&p->keys));
  p->out = mha_token_view_of(&a->out, mha_is_packed(&p->queries));
  p->lse = mha_row_view_of(&a->lse, mha_is_packed(&p->queries));
}

static void describe_scores(const mha_attention_args* a, mha_attention_problem* p) {
  p->top_left = a->top_left;
  p->window_left = window_of(a->window_left);
  p->window_right = a->causal ? 1 : window_of(a->window_right);
  // The second axis of these three is not the head.
  const mha_score_view begin = mha_score_view_of(&a->key_begin, 2);
  const mha_score_view end = mha_score_view_of(&a->key_end, 2);
  const mha_score_view keys = mha_score_view_of(&a->key_mask, 2);
  p->key_begin = (mha_score_view){begin.data, begin.dtype, begin.batch, 0, begin.head, 0};
  p->key_end = (mha_score_view){end.data, end.dtype, end.batch, 0, end.head, 0};
  p->key_mask = (mha_score_view){keys.data, keys.dtype, keys.batch, 0, 0, keys.head};
  p->mask = mha_score_view_of(&a->mask, 4);
  if (p->key_mask.data == NULL && p->mask.head == 0 && p->mask.query == 0) {
    p->key_mask = p->mask;  // the padding mask as frameworks spell it
    p->mask = (mha_score_view){0};
  }
  p->bias = mha_score_view_of(&a->bias, 4);
  p->alibi_slopes = mha_score_view_of(&a->alibi_slopes, 2);
  p->sinks = mha_score_view_of(&a->sinks, 2);
  p->scale = a->scale != 0 ? a->scale : (float)(1 / sqrt((double)mha_max32(p->dim, 1)));
  p->softcap = a->softcap;

  p->keep_threshold = mha_keep_threshold(a->dropout);
  p->keep_scale = 1 / (1 - a->dropout);
  p->rng = a->rng;
  p->batch_offset = (uint32_t)a->batch_offset;
  p->head_offset = (uint32_t)a->head_offset;
}

mha_status mha_attention_check(mha_context* ctx, mha_attention_call* call) {
  const mha_attention_args* a = call->args;
  mha_attention_problem* p = &call->problem;
  MHA_TRY(check_scalars(ctx, a));
  if (a->cache != NULL) MHA_TRY(mha_check_cache(ctx, a->cache, MHA_CACHE_READ, &p->cache));
  const extents n = extents_of(a, &p->cache);
  MHA_TRY(check_tensors(ctx, call, &n));
  if (a->cache != NULL) MHA_TRY(check_use_of_cache(ctx, call, &n));
  MHA_TRY(check_extents(ctx, a, &n));
  describe_data(a, &n, p);
  describe_scores(a, p);
  p->deterministic = a->deterministic || a->batch_invariant;
  p->batch_invariant = a->batch_invariant;
  p->fault = ctx->fault;
  return MHA_OK;
}
