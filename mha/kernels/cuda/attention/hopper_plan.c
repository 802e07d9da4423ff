#include "mha/kernels/cuda/attention/hopper_plan.h"

#include "mha/kernels/attention_score.h"
#include "mha/kernels/cuda/architecture.h"
#include "mha/kernels/cuda/tensor_map.h"

enum {
  kSharedBytes = 227 * 1024,
  kSmallestTile = 16,
  kMostParts = 16,
  kFewestSharers = 4,
  kMaxPackedBytes = 256 << 20
};

// The copy engine wants strides that are multiples of 16 bytes below 2^40.
static bool suits_copy_engine(const mha_token_view* view, int32_t tokens) {
  const int64_t strides = view->batch | view->token | view->head;
  return view->dim == 1 && mha_is_aligned(view->data, 16) && strides % 8 == 0 &&
         strides < INT64_C(1) << 39 && (view->token != 0 || tokens == 1);
}

static bool has_suitable_views(const mha_attention_problem* p, const mha_attention_gradients* g) {
  const int32_t queries = p->queries.rows;
  const int32_t keys = p->keys.rows;
  if (!suits_copy_engine(&p->q, queries) || !suits_copy_engine(&p->out, queries) ||
      !suits_copy_engine(&p->k, keys) || !suits_copy_engine(&p->v, keys)) {
    return false;
  }
  return g == NULL || (suits_copy_engine(&g->out, queries) &&
                       (g->q.data == NULL || suits_copy_engine(&g->q, queries)) &&
                       (g->k.data == NULL || suits_copy_engine(&g->k, keys)) &&
                       (g->v.data == NULL || suits_copy_engine(&g->v, keys)));
}

int64_t mha_hopper_slots(const mha_attention_problem* problem, const mha_token_layout* layout,
                         int32_t tile) {
  return layout->offsets != NULL ? layout->rows / tile + problem->batch
                                 : mha_ceil_div(layout->rows, tile);
}

static int64_t count_pairs(const mha_attention_problem* p, const mha_token_layout* layout,
                           int32_t heads) {
  return layout->offsets != NULL ? heads : (int64_t)p->batch * heads;
}

// The incomplete group counts as whole, which at most doubles the tickets.
static bool has_too_many_tiles(const mha_attention_problem* p, const mha_token_layout* layout) {
  return count_pairs(p, layout, p->heads) * mha_hopper_slots(p, layout, kSmallestTile) >= 1 << 30;
}

const char* mha_attention_hopper_refusal(mha_context* ctx, const mha_attention_problem* problem,
                                         const mha_attention_gradients* grads) {
  if (ctx->gpu.architecture != 90 || ctx->gpu.shared_bytes < kSharedBytes) {
    return "the Hopper family needs an sm_90 GPU";
  }
  if (mha_cuda_built_architecture(ctx) != MHA_SM_90A) return "this build has no sm_90a code";
  if (mha_has_cache(problem)) return "the Hopper family does not read a cache";
  if (problem->dtype == MHA_F32) return "the Hopper family needs f16 or bf16";
  const int32_t widest = mha_max32(problem->dim, problem->value_dim);
  if ((problem->dim | problem->value_dim) % 8 != 0 || problem->dim == 0 ||
      problem->value_dim == 0 || widest > 256) {
    return "the Hopper family needs dims that are multiples of 8 up to 256";
  }
  if (widest > MHA_MAX_TUNED_HEAD_SIZE) return "this build leaves out the head size";
  if (!has_suitable_views(problem, grads)) {
    return "the Hopper family needs dense rows that are aligned to 16 bytes";
  }
  if (has_too_many_tiles(problem, &problem->queries) ||
      has_too_many_tiles(problem, &problem->keys)) {
    return "the Hopper family needs fewer than 2^30 tiles";
  }
  return NULL;
}

// ---- Variants

static mha_token_view bias_as_tokens(const mha_score_view* bias) {
  return (mha_token_view){bias->data, bias->batch, bias->query, bias->head, bias->key};
}

bool mha_hopper_must_pack_bias(const mha_attention_problem* p) {
  const mha_token_view view = bias_as_tokens(&p->bias);
  return p->mask.data != NULL ||
         (view.data != NULL && !suits_copy_engine(&view, p->queries.max_length));
}

mha_hopper_extent mha_hopper_bias_extent(const mha_attention_problem* p) {
  return (mha_hopper_extent){p->keys.max_length, p->queries.max_length,
                             (p->bias.head | p->mask.head) != 0 ? p->heads : 1,
                             (p->bias.batch | p->mask.batch) != 0 ? p->batch : 1};
}

static bool is_worth_packing(const mha_attention_problem* p) {
  const mha_hopper_extent extent = mha_hopper_bias_extent(p);
  const int64_t slices = (int64_t)extent.batch * extent.heads;
  const int64_t bytes = mha_size_mul(2 * slices, mha_round_up(extent.dim, 8) * extent.tokens);
  return (int64_t)p->batch * p->heads >= kFewestSharers * slices && bytes <= kMaxPackedBytes;
}

// The choice depends on the batch and its padding, so batch_invariant forgoes it. A few keys are
// better served by the general variant's shorter steps.
static bool suits_biased_variant(const mha_attention_problem* p, bool backward) {
  return !mha_has_query_windows(p) && p->bias.dtype != MHA_F32 && !(backward && p->softcap != 0) &&
         mha_max32(p->dim, p->value_dim) <= MHA_HOPPER_MAX_BIASED_DIM && !p->batch_invariant &&
         p->keys.max_length > 64 && (!mha_hopper_must_pack_bias(p) || is_worth_packing(p));
}

mha_hopper_variant mha_hopper_variant_of(const mha_attention_problem* problem, bool backward) {
  // The plain loop finds the largest score before scaling, and divides by the scale.
  const bool ordinary_scale = problem->scale > 1e-20F && problem->scale < 1e20F;
  if (mha_has_general_scores(problem) || !ordinary_scale) {
    return suits_biased_variant(problem, backward) ? MHA_HOPPER_BIASED : MHA_HOPPER_GENERAL;
  }
  return mha_has_dropout(problem) ? MHA_HOPPER_DROPOUT : MHA_HOPPER_PLAIN;
}

// ---- Tensor maps

static mha_boxed_tensor boxed(mha_dtype dtype, const mha_token_view* view, mha_hopper_extent extent,
                              int32_t box_tokens, CUtensorMap* map) {
  return (mha_boxed_tensor){.map = map,
                            .data = view->data,
                            .dtype = dtype,
                            .shape = {(cuuint64_t)extent.dim, (cuuint64_t)extent.tokens,
                                      view->head != 0 ? (cuuint64_t)extent.heads : 1,
                                      view->batch != 0 ? (cuuint64_t)extent.batch : 1},
                            .stride_bytes = {(cuuint64_t)mha_max(2 * view->token, 16),
                                             (cuuint64_t)mha_max(2 * view->head, 16),
                                             (cuuint64_t)mha_max(2 * view->batch, 16)},
                            .box = {MHA_BOX_COLUMNS, (cuuint32_t)box_tokens, 1, 1}};
}

mha_status mha_hopper_describe(mha_context* ctx, const mha_attention_problem* problem,
                               int32_t box_queries, int32_t box_keys, const mha_token_view* dout,
                               mha_hopper_maps maps) {
  const mha_attention_problem* p = problem;
  const int32_t queries = p->queries.rows;
  const int32_t keys = p->keys.rows;
  const mha_hopper_extent q = {p->dim, queries, p->heads, p->batch};
  const mha_hopper_extent k = {p->dim, keys, p->kv_heads, p->batch};
  const mha_hopper_extent v = {p->value_dim, keys, p->kv_heads, p->batch};
  const mha_hopper_extent out = {p->value_dim, queries, p->heads, p->batch};
  mha_boxed_tensor tensors[4];
  tensors[0] = boxed(p->dtype, &p->k, k, box_keys, maps.k);
  tensors[1] = boxed(p->dtype, &p->v, v, box_keys, maps.v);
  tensors[2] = boxed(p->dtype, &p->q, q, box_queries, maps.q);
  if (dout != NULL) tensors[3] = boxed(p->dtype, dout, out, box_queries, maps.dout);
  return mha_cuda_describe(ctx, tensors, dout != NULL ? 4 : 3);
}

mha_status mha_hopper_describe_bias(mha_context* ctx, const mha_attention_problem* problem,
                                    int32_t box_queries, CUtensorMap* map) {
  if (problem->bias.data == NULL) return MHA_OK;
  const mha_token_view view = bias_as_tokens(&problem->bias);
  const mha_boxed_tensor bias =
      boxed(problem->dtype, &view, mha_hopper_bias_extent(problem), box_queries, map);
  return mha_cuda_describe(ctx, &bias, 1);
}

// ---- The order of work

static bool batch_shares_bias(const mha_attention_problem* p, const mha_token_layout* layout) {
  return p->bias.batch == 0 && p->bias.head != 0 && p->bias.query != 0 && layout->offsets == NULL;
}

static mha_hopper_order make_order(const mha_context* ctx, const mha_attention_problem* p,
                                   const mha_token_layout* layout, int32_t heads,
                                   mha_hopper_cut cut, int64_t group) {
  const int64_t pairs = count_pairs(p, layout, heads);
  const int64_t slots = mha_hopper_slots(p, layout, cut.tile);
  group = mha_ceil_div(pairs, mha_max(pairs / mha_max(group, 1), 1));
  const int64_t missing = mha_round_up(pairs, group) - pairs;
  const int32_t sequences = batch_shares_bias(p, layout) ? p->batch : 1;
  return (mha_hopper_order){.tickets = (uint32_t)(pairs * slots * cut.parts),
                            .tile = cut.tile,
                            .parts = cut.parts,
                            .slots = (uint32_t)slots,
                            .heads = (uint32_t)heads,
                            .sequences = (uint32_t)sequences,
                            .heads_per_kv_head = heads / p->kv_heads,
                            .group = (uint32_t)group,
                            .missing = (uint32_t)missing,
                            .next_ticket = ctx->counters,
                            .by_tile = mha_divider_of(cut.tile),
                            .by_parts = mha_divider_of(cut.parts),
                            .by_heads = mha_divider_of(heads),
                            .by_sequences = mha_divider_of(sequences),
                            .by_heads_per_kv_head = mha_divider_of(heads / p->kv_heads),
                            .by_group = mha_divider_of(group),
                            .by_first_group = mha_divider_of(group - missing),
                            .by_group_tickets = mha_divider_of(group * slots)};
}

static bool has_uneven_tiles(const mha_attention_problem* p) {
  return p->window_right < MHA_NO_WINDOW || p->queries.offsets != NULL || p->keys.offsets != NULL;
}

// Even tiles go head by head, so that a head's keys are read from memory once. Uneven ones go
// longest first, within groups of heads whose keys and values stay in a third of L2.
mha_hopper_order mha_hopper_forward_order(const mha_context* ctx,
                                          const mha_attention_problem* problem,
                                          mha_hopper_cut cut) {
  const int64_t head_bytes =
      2 * (int64_t)problem->keys.max_length * (problem->dim + problem->value_dim);
  const int64_t kv_heads = has_uneven_tiles(problem) ? ctx->gpu.l2_bytes / 3 / head_bytes : 1;
  return make_order(ctx, problem, &problem->queries, problem->heads, cut,
                    mha_max(kv_heads, 1) * (problem->heads / problem->kv_heads));
}

// The heads of a tile are neighbours, as they usually are in memory.
mha_hopper_order mha_hopper_plain_order(const mha_context* ctx,
                                        const mha_attention_problem* problem,
                                        const mha_token_layout* layout, int32_t heads,
                                        int32_t tile) {
  return make_order(ctx, problem, layout, heads, (mha_hopper_cut){tile, 1}, heads);
}

static int64_t count_items(const mha_attention_problem* p, int32_t tile) {
  return count_pairs(p, &p->queries, p->heads) * mha_hopper_slots(p, &p->queries, tile);
}

// Parts have 512 keys or more, and their results stay about as small as the keys and values.
static int32_t count_parts(const mha_context* ctx, const mha_attention_problem* p) {
  const int64_t queries = p->queries.max_length;
  const int64_t keys = mha_min(p->keys.max_length, queries + p->window_left + p->window_right);
  if (keys <= 1024 || p->bias.data != NULL) return 1;  // Parts carry no bias shift.
  // A causal tile has half the keys, on average.
  const int64_t wanted = (p->window_right == 1 && queries >= keys ? 2 : 1) * ctx->gpu.sm_count;
  const int64_t parts = mha_min(wanted / count_items(p, 128), 3 * keys / queries);
  return 2 * count_items(p, 128) > ctx->gpu.sm_count
             ? 1
             : (int32_t)mha_max(mha_min(parts, mha_min(keys / 512, kMostParts)), 1);
}

// Tuned on an H200, where an item takes as long as its queries and 64 more would. A smaller tile
// leaves warpgroups free to begin the next item, which counts most where items are short.
mha_hopper_cut mha_hopper_choose_cut(const mha_context* ctx, const mha_attention_problem* p,
                                     mha_hopper_variant variant) {
  const int32_t widest = 64 * MHA_HOPPER_GROUPS(mha_max32(p->dim, p->value_dim), variant);
  if (p->batch_invariant) return (mha_hopper_cut){widest, 1};
  mha_hopper_cut best = {128, p->uncut ? 1 : count_parts(ctx, p)};
  if (best.parts > 1) return best;
  int64_t least = INT64_MAX;
  for (int32_t tile = p->keys.max_length > 256 ? widest : 128; tile > 0; tile -= 64) {
    const int64_t time = mha_ceil_div(count_items(p, tile), ctx->gpu.sm_count) * (tile + 64);
    if (time < least) best.tile = tile;
    least = mha_min(least, time);
  }
  return best;
}

int32_t mha_hopper_group_parts(const mha_context* ctx, const mha_attention_problem* problem,
                               int32_t key_tile) {
  if (problem->batch_invariant) return 1;
  const int32_t group = problem->heads / problem->kv_heads;
  const int64_t items = count_pairs(problem, &problem->keys, problem->kv_heads) *
                        mha_hopper_slots(problem, &problem->keys, key_tile);
  int32_t parts = 1;
  while (parts < group &&
         (group % parts != 0 || 2 * items * parts < 7 * (int64_t)ctx->gpu.sm_count)) {
    ++parts;
  }
  return parts;
}

// Each key tile adds to the sums for dq after the one before it. Groups are wide enough that it
// starts a few steps later, and so need not wait. Uneven tiles go longest first, and a group has
// enough short ones to even out the long.
mha_hopper_order mha_hopper_backward_order(const mha_context* ctx,
                                           const mha_attention_problem* problem, int32_t query_tile,
                                           int32_t key_tile) {
  const int32_t heads = problem->kv_heads * mha_hopper_group_parts(ctx, problem, key_tile);
  const int64_t steps =
      mha_ceil_div(problem->queries.max_length, query_tile) * (problem->heads / heads);
  const int64_t blocks = ctx->gpu.sm_count;
  int64_t group = mha_ceil_div(2 * blocks, steps);
  if (has_uneven_tiles(problem)) {
    const int64_t slots = mha_hopper_slots(problem, &problem->keys, key_tile);
    group = mha_max(mha_ceil_div(3 * blocks, steps), mha_ceil_div(2 * blocks, slots));
  }
  return make_order(ctx, problem, &problem->keys, heads, (mha_hopper_cut){key_tile, 1}, group);
}
