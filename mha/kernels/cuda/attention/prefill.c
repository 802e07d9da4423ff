// Prefill from a cache: through a gathered copy, or in place.
//
// Hopper's copy engine cannot follow page tables or dequantise, and the portable family is much
// faster when it need not. So where many queries read each key, and the copy is of modest size,
// keys and values are gathered into scratch first. The portable family reads the rest from their
// pages.
#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/architecture.h"
#include "mha/kernels/cuda/attention/decode_plan.h"
#include "mha/kernels/cuda/attention/portable_plan.h"

enum { kMinReaders = 96, kMaxScratchBytes = 512 << 20 };  // the first is from an H200

typedef struct {
  const mha_attention_problem* problem;
  mha_status (*forward)(mha_context* ctx, const mha_attention_problem* problem);
} gathered_call;

static int64_t gathered_bytes(const mha_attention_problem* p, int32_t dim) {
  return mha_size_mul((int64_t)p->batch * p->kv_heads, (int64_t)p->keys.max_length * dim * 2);
}

static mha_token_view gathered_view(const mha_attention_problem* p, void* data, int32_t dim) {
  const int64_t head = (int64_t)p->keys.max_length * dim;
  return (mha_token_view){data, p->kv_heads * head, dim, head, 1};
}

static mha_attention_problem with_tensors(const mha_attention_problem* p, void* k, void* v) {
  mha_attention_problem plain = *p;
  plain.cache = (mha_cache_view){0};
  plain.k = gathered_view(p, k, p->dim);
  plain.v = gathered_view(p, v, p->value_dim);
  return plain;
}

static const char* gather_refusal(const mha_attention_problem* p) {
  if (p->batch_invariant) return "batch_invariant reads a cache in place, whatever the batch";
  if (p->cache.queries == MHA_QUERIES_UNCACHED) return "the queries come after all the keys";
  if (p->queries.max_length <= MHA_DECODE_MAX_QUERIES ||
      (int64_t)p->queries.max_length * (p->heads / p->kv_heads) < kMinReaders) {
    return "too few queries read each key to pay for gathering the cache";
  }
  if (gathered_bytes(p, p->dim + p->value_dim) > kMaxScratchBytes) {
    return "gathering the cache could take more than 512 MiB; cache.max_length may lower that";
  }
  return NULL;
}

const char* mha_attention_prefill_refusal(mha_context* ctx, const mha_attention_problem* p,
                                          const mha_attention_gradients* grads) {
  if (!mha_has_cache(p)) return mha_attention_hopper_refusal(ctx, p, grads);
  const mha_attention_problem plain = with_tensors(p, NULL, NULL);
  const char* refusal = mha_attention_hopper_refusal(ctx, &plain, grads);
  if (refusal == NULL) refusal = mha_mma_refusal(p, mha_cuda_built_architecture(ctx));
  return refusal != NULL ? refusal : gather_refusal(p);
}

// Engines mix prompts and decoding steps in one batch. The steps go to the decode family, as they
// would by themselves, which also keeps their bits the same. This queues that work, if there may be
// any, and gives the fewest queries of the sequences that remain.
static mha_status hand_over_short_sequences(mha_context* ctx, const mha_attention_problem* p,
                                            int32_t* min_queries) {
  *min_queries = 1;
  const bool is_ragged = p->queries.lengths != NULL || p->queries.offsets != NULL;
  if (!is_ragged || p->queries.max_length <= MHA_DECODE_MAX_QUERIES || mha_has_dropout(p) ||
      !mha_decode_counts_rows(p))
    return MHA_OK;
  *min_queries = MHA_DECODE_MAX_QUERIES + 1;
  return mha_attention_decode_forward(ctx, p);
}

static mha_status gather_and_attend(mha_context* ctx, const void* user) {
  const gathered_call* call = user;
  const mha_attention_problem* p = call->problem;
  void* k = NULL;
  void* v = NULL;
  void* query_lengths = NULL;
  void* key_lengths = NULL;
  MHA_TRY(mha_scratch_take(ctx, (size_t)gathered_bytes(p, p->dim), &k));
  MHA_TRY(mha_scratch_take(ctx, (size_t)gathered_bytes(p, p->value_dim), &v));
  MHA_TRY(mha_scratch_take(ctx, (size_t)p->batch * sizeof(int32_t), &query_lengths));
  MHA_TRY(mha_scratch_take(ctx, (size_t)p->batch * sizeof(int32_t), &key_lengths));

  mha_attention_problem plain = with_tensors(p, k, v);
  plain.queries.lengths = query_lengths;
  plain.keys.lengths = key_lengths;
  plain.queries.length_stride = plain.keys.length_stride = 1;
  mha_portable_gather_params gather = {*p, plain.k, plain.v, query_lengths, key_lengths, 0};
  MHA_TRY(hand_over_short_sequences(ctx, p, &gather.min_queries));
  MHA_TRY(mha_portable_launch_gather(ctx, &gather));
  return call->forward(ctx, &plain);
}

mha_status mha_attention_prefill_forward(mha_context* ctx, const mha_attention_problem* problem) {
  if (!mha_has_cache(problem)) return mha_attention_hopper_forward(ctx, problem);
  const gathered_call call = {problem, mha_attention_hopper_forward};
  return mha_scratch_run_block(ctx, gather_and_attend, &call);
}

mha_status mha_attention_portable_forward(mha_context* ctx, const mha_attention_problem* problem) {
  if (mha_has_cache(problem) && gather_refusal(problem) == NULL) {
    const gathered_call call = {problem, mha_attention_portable_forward};
    return mha_scratch_run_block(ctx, gather_and_attend, &call);
  }
  mha_portable_forward_params params = {*problem, mha_plan_portable_forward(problem, &ctx->gpu), 1};
  if (mha_has_cache(problem)) MHA_TRY(hand_over_short_sequences(ctx, problem, &params.min_queries));
  return mha_portable_launch_forward(ctx, &params);
}
