#include "mha/kernels/cuda/attention/decode_plan.h"

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/architecture.h"
#include "mha/kernels/cuda/attention/portable_instances.h"
#include "mha/kernels/cuda/attention/portable_plan.h"
#include "mha/private/check.h"

enum { kMaxSplits = 64, kCluster = 8, kMaxPartBytes = 32 << 20, kMaxGridRows = 65535 };

typedef struct {
  int32_t dim;
  bool general;
  int32_t element_bytes, keys;
} decode_instance;

#define ROW(dim, general, element_bytes, keys) {dim, general, element_bytes, keys},
static const decode_instance kInstances[] = {MHA_DECODE_INSTANCES(ROW)};
#undef ROW

// All that a plain instance has code for; see with_usual_layout.
static bool has_usual_layout(const mha_attention_problem* p) {
  return p->queries.offsets == NULL && p->queries.lengths == NULL && p->keys.offsets == NULL &&
         p->cache.page_offsets == NULL && p->cache.k.pointers == NULL && p->cache.page_shift >= 0;
}

// NULL for the plain kernel.
static const decode_instance* find_instance(const mha_attention_problem* p,
                                            const mha_decode_plan* plan, int64_t rows,
                                            int32_t architecture) {
  if (mha_mma_refusal(p, architecture) != NULL) return NULL;
  const int32_t element_bytes = mha_cache_is_quantized(p->cache.dtype) ? 1 : 2;
  const bool general = plan->general_scores || plan->run_keys == 1 || p->batch_invariant ||
                       !has_usual_layout(p) || rows > MHA_DECODE_MMA_ROWS(false);
  const decode_instance* instance = kInstances;
  while (instance->element_bytes != element_bytes || (general && !instance->general) ||
         instance->dim < mha_max32(p->dim, p->value_dim)) {
    ++instance;
  }
  return instance;
}

// A warp's shared memory holds its stages, and afterwards its result. The plain kernel has no
// stages, but keeps the queries there too.
static int32_t warp_bytes(const mha_attention_problem* p, const mha_decode_plan* plan,
                          const decode_instance* instance) {
  const int32_t result = plan->tile_rows * plan->part_floats * 4;
  if (instance == NULL) return result + plan->tile_rows * p->dim * 4;
  const int32_t quantizers = instance->element_bytes == 1 ? 16 : 0;
  const int32_t key_bytes =
      2 * MHA_DECODE_ROW_BYTES(instance->dim, instance->element_bytes) + quantizers;
  return (int32_t)mha_round_up(mha_max32(MHA_DECODE_STAGES * instance->keys * key_bytes, result),
                               128);
}

static int32_t split_bytes(const mha_decode_plan* plan) {
  return plan->tile_rows * plan->part_floats * 4;
}

static int64_t most_keys(const mha_attention_problem* p) {
  const int64_t band = (int64_t)p->window_left + p->window_right + MHA_DECODE_MAX_QUERIES;
  return mha_max(mha_min(p->keys.max_length, band), 1);
}

// A sequence's parts, and so its bits, then depend on its own length alone.
static void choose_invariant_splits(const mha_attention_problem* p, mha_decode_plan* plan) {
  plan->warps = 4;
  plan->min_keys_log2 = 9;
  plan->splits = (int32_t)mha_min(mha_ceil_div(most_keys(p), 1 << plan->min_keys_log2), 32);
  plan->extra = 1;
}

// Tuned on an H200. Memory is saturated well before every SM is busy, so splitting only has to
// spread the work over most of them. Warps are few enough that all blocks run at once, if they can:
// a last wave that is partly empty leaves memory idle.
static void choose_splits(const mha_attention_problem* p, const mha_gpu* gpu,
                          mha_decode_plan* plan) {
  const int64_t keys = most_keys(p);
  const int64_t blocks = (int64_t)gpu->sm_count * (plan->mma_dim != 0 ? 1 : 2);
  // NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): warp_bytes is positive.
  const int32_t fitting = gpu->shared_bytes / plan->warp_bytes;
  const int32_t room = mha_min32(
      fitting, plan->mma_dim != 0 ? MHA_DECODE_MMA_WARPS(plan->general) : MHA_DECODE_PLAIN_WARPS);
  const int64_t resident = mha_ceil_div(plan->items, gpu->sm_count);
  plan->warps = (int32_t)mha_min(resident <= room ? room / resident : 4, 8);
  plan->warps = (int32_t)mha_min(plan->warps, mha_ceil_div(keys, 32));
  plan->min_keys_log2 = 7;
  const int64_t useful = mha_min(mha_ceil_div(keys, 1 << plan->min_keys_log2), kMaxSplits);
  plan->splits = (int32_t)mha_max(mha_min(blocks / plan->items, useful), 1);

  // The lengths are on the device, and one long sequence among short ones must not be left to a few
  // blocks. Blocks that turn out to have no keys are cheap, but not free.
  const int64_t wanted = mha_ceil_div(keys, (int64_t)plan->splits * MHA_DECODE_LONG_SPLIT);
  const int64_t affordable = mha_min(32 * blocks / plan->items, kMaxSplits) / plan->splits;
  plan->extra = (int32_t)mha_max(mha_min(mha_min(wanted, affordable), p->batch), 1);
}

// In a short call, a quick merge is worth more than half the SMs. Clusters that need more than half
// find room at once, however the SMs are grouped, only if two blocks can share an SM; and that pays
// only where a block has as little to compute as with 16-bit keys on the tensor cores.
static void consider_clusters(const mha_attention_problem* p, const mha_gpu* gpu,
                              mha_decode_plan* plan) {
  const bool is_short = most_keys(p) <= 1024 * kCluster && plan->extra == 1;
  if (!is_short || plan->splits == 1 || plan->splits > 2 * kCluster) return;
  const int32_t size = mha_min32(plan->splits, kCluster);
  const bool is_crowded = 2 * plan->items * size > gpu->sm_count;
  if (is_crowded && (plan->mma_dim == 0 || mha_cache_is_quantized(p->cache.dtype))) return;
  const int32_t warps = is_crowded ? mha_min32(plan->warps, 4) : plan->warps;
  const int32_t room = is_crowded ? gpu->shared_bytes / 2 - 1024 : gpu->shared_bytes;
  if (warps * plan->warp_bytes + size * split_bytes(plan) > room) return;
  plan->clustered = true;
  plan->splits = size;
  plan->warps = warps;
}

// Of scratch.
static int64_t part_bytes_per_item(const mha_decode_plan* plan) {
  const int64_t parts = (int64_t)plan->splits * plan->extra;
  return parts == 1 || plan->clustered ? 0 : parts * split_bytes(plan);
}

static void describe_keys(const mha_attention_problem* p, mha_decode_plan* plan) {
  const mha_cache_view* cache = &p->cache;
  const bool cached = mha_has_cache(p);
  const bool has_runs =
      !cached || cache->page_size % MHA_DECODE_RUN == 0 || cache->page_size >= cache->capacity;
  plan->run_keys = has_runs && p->key_mask.data == NULL ? MHA_DECODE_RUN : 1;
  plan->k_token_bytes = cached ? cache->k.token * cache->k.element_bytes : p->k.token * 2;
  plan->v_token_bytes = cached ? cache->v.token * cache->v.element_bytes : p->v.token * 2;
  plan->general_scores = mha_has_general_scores(p) || p->key_mask.data != NULL || !(p->scale > 0);
}

static void prepare_divisions(const mha_attention_problem* p, mha_decode_plan* plan) {
  plan->by_row_tiles = mha_divider_of(plan->row_tiles);
  plan->by_kv_heads = mha_divider_of(p->kv_heads);
  plan->by_group = mha_divider_of(plan->group);
  plan->by_splits = mha_divider_of(plan->splits);
  plan->by_quads = mha_divider_of(plan->quads);
}

mha_decode_plan mha_plan_decode(const mha_attention_problem* p, const mha_gpu* gpu,
                                int32_t architecture) {
  mha_decode_plan plan = {.group = p->heads / p->kv_heads};
  describe_keys(p, &plan);
  const int64_t rows = mha_min(p->queries.max_length, MHA_DECODE_MAX_QUERIES) * plan.group;
  const decode_instance* instance = find_instance(p, &plan, rows, architecture);
  if (instance != NULL) {
    plan.mma_dim = instance->dim;
    plan.general = instance->general;
  }
  plan.tile_rows = (int32_t)(instance != NULL ? mha_min(rows, MHA_DECODE_MMA_ROWS(plan.general))
                                              : MHA_DECODE_PLAIN_ROWS);
  plan.row_tiles = (int32_t)mha_ceil_div(rows, plan.tile_rows);
  plan.items = (int64_t)p->batch * p->kv_heads * plan.row_tiles;
  plan.quads = (int32_t)mha_ceil_div(p->value_dim, 4);
  plan.part_floats = (instance != NULL ? instance->dim : 4 * plan.quads) + 4;
  plan.warp_bytes = warp_bytes(p, &plan, instance);
  if (p->batch_invariant) {
    choose_invariant_splits(p, &plan);
  } else {
    choose_splits(p, gpu, &plan);
    if (architecture >= 90) consider_clusters(p, gpu, &plan);
  }
  plan.warps = mha_min32(plan.warps, gpu->shared_bytes / plan.warp_bytes);
  plan.shared_bytes =
      plan.warps * plan.warp_bytes + (plan.clustered ? plan.splits * split_bytes(&plan) : 0);

  const int64_t part_bytes = part_bytes_per_item(&plan);
  const int64_t limit =
      part_bytes == 0 ? kMaxGridRows : mha_min(kMaxPartBytes / part_bytes, MHA_COUNTERS);
  plan.items_per_launch = mha_min(plan.items, limit);
  prepare_divisions(p, &plan);
  return plan;
}

const char* mha_attention_decode_refusal(mha_context* ctx, const mha_attention_problem* p,
                                         const mha_attention_gradients* grads) {
  if (grads != NULL) return "the decode family has no backward";
  if (p->queries.max_length > MHA_DECODE_MAX_QUERIES) return "there are more than 16 queries";
  if (mha_has_dropout(p)) return "the decode family has no dropout";
  if (!mha_decode_counts_rows(p)) return "there are 2^31 rows or more";
  // A batch with more queries would go to another family. Only the portable one, reading a cache,
  // then hands the short sequences back.
  if (p->batch_invariant &&
      (!mha_has_cache(p) || mha_mma_refusal(p, mha_cuda_built_architecture(ctx)) != NULL)) {
    return "batch_invariant splits keys only for a cache that the tensor cores can read";
  }
  return NULL;
}

// Sequences with more than MHA_DECODE_MAX_QUERIES queries are left untouched.
mha_status mha_attention_decode_forward(mha_context* ctx, const mha_attention_problem* problem) {
  mha_decode_params params;
  params.problem = *problem;
  // One page for each sequence is as easily found as one of 2^30 tokens.
  mha_cache_view* cache = &params.problem.cache;
  if (cache->page_size >= cache->capacity) cache->page_shift = 30;
  params.plan = mha_plan_decode(&params.problem, &ctx->gpu, mha_cuda_built_architecture(ctx));
  params.arrivals = ctx->counters;
  const mha_decode_plan* plan = &params.plan;
  void* parts = NULL;
  MHA_TRY(
      mha_scratch_take(ctx, (size_t)(plan->items_per_launch * part_bytes_per_item(plan)), &parts));
  params.parts = parts;
  for (params.first_item = 0; params.first_item < plan->items;
       params.first_item += plan->items_per_launch) {
    MHA_TRY((plan->mma_dim != 0 ? mha_decode_launch_mma : mha_decode_launch_plain)(ctx, &params));
  }
  return MHA_OK;
}
