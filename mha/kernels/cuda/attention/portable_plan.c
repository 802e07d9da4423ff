#include "mha/kernels/cuda/attention/portable_plan.h"

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/architecture.h"
#include "mha/kernels/cuda/attention/portable_instances.h"
#include "mha/private/check.h"

typedef struct {
  int32_t dim;
  bool general;
  int32_t warps, tile_queries, tile_keys;
} portable_instance;

#define ROW(dim, general, warps, warp_queries, keys) \
  {dim, general, warps, (warps) * (warp_queries), keys},
static const portable_instance kForwardInstances[] = {MHA_PORTABLE_FORWARD_INSTANCES(ROW)};
#undef ROW
#define ROW(dim, general, pair_keys, queries, slice) \
  {dim, general, 2 * MHA_BACKWARD_PAIRS, queries, MHA_BACKWARD_PAIRS * (pair_keys)},
static const portable_instance kBackwardInstances[] = {MHA_PORTABLE_BACKWARD_INSTANCES(ROW)};
#undef ROW

// Of 16-bit elements. An absent view passes.
static bool rows_are_aligned(const mha_token_view* view) {
  return view->data == NULL || (view->dim == 1 && mha_is_aligned(view->data, 16) &&
                                (view->batch | view->token | view->head) % 8 == 0);
}

const char* mha_mma_refusal(const mha_attention_problem* p, int32_t architecture) {
  if (architecture < 80) return "the tensor-core kernels need code for sm_80 or later";
  if (p->dtype == MHA_F32) return "the dtype is f32";
  if (p->dim == 0 || p->value_dim == 0 || p->dim % 8 != 0 || p->value_dim % 8 != 0) {
    return "dim or value_dim is not a positive multiple of 8";
  }
  if (mha_max32(p->dim, p->value_dim) > mha_min32(MHA_MAX_TUNED_HEAD_SIZE, 256)) {
    return "dim or value_dim is above the widest tuned head";
  }
  if (!rows_are_aligned(&p->q) || !rows_are_aligned(&p->k) || !rows_are_aligned(&p->v) ||
      !rows_are_aligned(&p->out)) {
    return "a row of q, k, v or out is not dense and aligned to 16 bytes";
  }
  if (mha_has_cache(p) &&
      (!mha_cache_rows_are_aligned(&p->cache.k) || !mha_cache_rows_are_aligned(&p->cache.v) ||
       (p->dim | p->value_dim) * p->cache.k.element_bytes % 16 != 0)) {
    return "a row of the cache is not dense and made of aligned runs of 16 bytes";
  }
  return NULL;
}

// The last instance of each table covers everything.
static mha_portable_plan choose_instance(const mha_attention_problem* p,
                                         const portable_instance* instance) {
  const bool general_scores = mha_has_general_scores(p) || !(p->scale > 0);
  const bool general =
      general_scores || mha_has_dropout(p) || p->key_mask.data != NULL || mha_has_cache(p);
  while (instance->dim < mha_max32(p->dim, p->value_dim) || (general && !instance->general)) {
    ++instance;
  }
  return (mha_portable_plan){.dim = instance->dim,
                             .general = instance->general,
                             .general_scores = general_scores,
                             .threads = 32 * instance->warps,
                             .tile_queries = instance->tile_queries,
                             .tile_keys = instance->tile_keys};
}

static int32_t pairs_in_cache(const mha_gpu* gpu, int64_t pair_bytes, int32_t pairs) {
  // Large GPUs split L2 in two, and each half keeps a copy of what its SMs read.
  return (int32_t)mha_min(mha_max(gpu->l2_bytes / 3 / mha_max(pair_bytes, 1), 1), pairs);
}

mha_portable_plan mha_plan_portable_forward(const mha_attention_problem* p, const mha_gpu* gpu) {
  mha_portable_plan plan = choose_instance(p, kForwardInstances);
  plan.shared_bytes = MHA_TILE_BYTES(plan.tile_queries + 2 * plan.tile_keys, plan.dim);
  if (mha_cache_is_quantized(p->cache.dtype)) {
    plan.shared_bytes += MHA_LEVEL_TERM_BYTES(plan.tile_queries, plan.tile_keys);
  }
  plan.tiles = (int32_t)mha_ceil_div(p->queries.max_length, plan.tile_queries);
  plan.pairs = p->batch * p->heads;
  const int64_t key_bytes = (int64_t)p->keys.max_length * (p->dim + p->value_dim) * 2;
  plan.section_pairs =
      pairs_in_cache(gpu, key_bytes, p->batch * p->kv_heads) * (p->heads / p->kv_heads);
  return plan;
}

mha_portable_plan mha_plan_portable_backward(const mha_attention_problem* p, const mha_gpu* gpu) {
  mha_portable_plan plan = choose_instance(p, kBackwardInstances);
  // In the order of BackwardMemory, in portable_backward.cu.
  plan.shared_bytes = MHA_TILE_BYTES(plan.tile_keys + 4 * plan.tile_queries, plan.dim) +
                      MHA_TILE_BYTES(plan.tile_keys, 2 * plan.tile_queries) +
                      16 * plan.tile_queries;
  if (plan.general) plan.shared_bytes += 8 * plan.threads + 2 * plan.tile_keys * plan.tile_queries;
  if (p->bias.data != NULL) plan.shared_bytes += 2 * plan.tile_keys * plan.tile_queries;
  plan.tiles = (int32_t)mha_ceil_div(p->keys.max_length, plan.tile_keys);
  plan.pairs = p->batch * p->kv_heads;
  const int64_t query_bytes = (int64_t)p->queries.max_length * (6 * p->dim + 2 * p->value_dim);
  plan.section_pairs = pairs_in_cache(gpu, query_bytes, plan.pairs);
  return plan;
}

// Room for all the tiles of queries of one head, when each sequence starts a tile of its own.
static int64_t head_tiles(const mha_attention_problem* p, const mha_portable_plan* plan) {
  if (p->queries.offsets != NULL) return (int64_t)p->queries.rows / plan->tile_queries + p->batch;
  return mha_ceil_div(p->queries.max_length, plan->tile_queries) * p->batch;
}

const char* mha_attention_portable_refusal(mha_context* ctx, const mha_attention_problem* p,
                                           const mha_attention_gradients* grads) {
  const char* refusal = mha_mma_refusal(p, mha_cuda_built_architecture(ctx));
  if (refusal != NULL) return refusal;
  if (grads != NULL && (!rows_are_aligned(&grads->out) || !rows_are_aligned(&grads->q) ||
                        !rows_are_aligned(&grads->k) || !rows_are_aligned(&grads->v))) {
    return "a row of a gradient is not dense and aligned to 16 bytes";
  }
  const mha_portable_plan plan = grads != NULL ? mha_plan_portable_backward(p, &ctx->gpu)
                                               : mha_plan_portable_forward(p, &ctx->gpu);
  if (plan.shared_bytes > ctx->gpu.shared_bytes) return "the GPU has too little shared memory";
  const int64_t query_tiles = mha_max(
      mha_ceil_div(p->queries.max_length, plan.tile_queries) * p->batch, head_tiles(p, &plan));
  if (mha_max((int64_t)plan.tiles * plan.pairs, mha_size_mul(query_tiles, p->heads)) > INT32_MAX) {
    return "there are more tiles than a grid has blocks";
  }
  return NULL;
}

static mha_status take_floats(mha_context* ctx, int64_t tiles, int64_t per_tile, void** memory) {
  return mha_scratch_take(ctx, (size_t)mha_size_mul(tiles, 4 * per_tile), memory);
}

static mha_status take_workspace(mha_context* ctx, mha_portable_backward_params* params) {
  const mha_attention_problem* p = &params->problem;
  const int32_t rows = params->plan.tile_queries;
  mha_portable_workspace* w = &params->workspace;
  w->ticket = ctx->counters;
  w->tile_floats = rows * (int32_t)mha_round_up(p->dim, 32);
  w->sequence_tiles = (int32_t)mha_ceil_div(p->queries.max_length, rows);
  w->head_tiles = (int32_t)head_tiles(p, &params->plan);
  const int64_t tiles = (int64_t)w->head_tiles * p->heads;
  void* statistics = NULL;
  void* sums = NULL;
  void* turns = NULL;
  MHA_TRY(take_floats(ctx, tiles, 2 * rows, &statistics));
  if (params->grads.q.data != NULL) {
    MHA_TRY(take_floats(ctx, tiles, w->tile_floats, &sums));
    if (p->deterministic || p->batch_invariant) MHA_TRY(take_floats(ctx, tiles, 1, &turns));
  }
  w->statistics = statistics;
  w->sums = sums;
  w->turns = turns;
  return MHA_OK;
}

mha_status mha_attention_portable_backward(mha_context* ctx, const mha_attention_problem* problem,
                                           const mha_attention_gradients* grads) {
  mha_portable_backward_params params;
  params.problem = *problem;
  params.grads = *grads;
  params.plan = mha_plan_portable_backward(problem, &ctx->gpu);
  MHA_TRY(take_workspace(ctx, &params));
  MHA_TRY(mha_portable_launch_prepare(ctx, &params));
  MHA_TRY(mha_portable_launch_backward(ctx, &params));
  return grads->q.data != NULL ? mha_portable_launch_finish(ctx, &params) : MHA_OK;
}
