// Which fused kernel takes a product, and in what shape. The constants were tuned on an H200.
#include "mha/kernels/cuda/quantized_linear/plan.h"

#include "mha/kernels/cuda/architecture.h"

enum {
  kAlwaysFewRows = 16,    // whatever the weight
  kOnePassRows = 32,      // what the kernel for few rows takes in one pass over the weight
  kSmallWeight = 360000,  // weights for each SM, up to which that pass is the faster
  kMaxFewRows = 128,      // without Hopper's kernel
  kMaxManyRows = 4096,    // beyond this, expanding the weight costs less than cuBLASLt gains
  kMaxSplits = 8,
  kHopperSharedBytes = 227 * 1024
};

// Dense rows that start on a multiple of `elements`.
static bool has_aligned_rows(const mha_tensor* t, int64_t elements) {
  return t->stride[1] == 1 && t->shape[1] % elements == 0 &&
         (t->shape[0] == 1 || t->stride[0] % elements == 0) &&
         mha_is_aligned(t->data, 2 * (size_t)elements);
}

static bool suits_tensor_cores(mha_context* ctx, const mha_quantized_product* p) {
  return p->x.dtype != MHA_F32 && p->weight.inputs > 0 && has_aligned_rows(&p->x, 8) &&
         (!p->gated || p->columns % MHA_TILE_FEATURES == 0) &&
         mha_cuda_built_architecture(ctx) >= 80;
}

static bool suits_copy_engine(mha_context* ctx, const mha_quantized_product* p) {
  return mha_cuda_built_architecture(ctx) == MHA_SM_90A && p->x.stride[0] > 0 &&
         p->x.stride[0] % 8 == 0 && p->x.stride[0] < INT64_C(1) << 39;
}

static bool suits_many_rows(mha_context* ctx, const mha_quantized_product* p) {
  const bool is_small =
      (int64_t)p->weight.features * p->weight.inputs <= (int64_t)kSmallWeight * ctx->gpu.sm_count;
  return p->rows > (is_small ? kOnePassRows : kAlwaysFewRows) && p->rows <= kMaxManyRows &&
         suits_copy_engine(ctx, p) && ctx->gpu.shared_bytes >= kHopperSharedBytes;
}

static int64_t count_blocks(const mha_quantized_product* p, const mha_quantized_plan* plan) {
  return mha_ceil_div(p->weight.tiles, plan->tiles) * mha_ceil_div(p->rows, plan->rows);
}

// Large blocks are more efficient, small ones fill the last wave better, and splits fill it at the
// price of a merge. Takes the choice with the least estimated time.
static mha_quantized_plan plan_many_rows(const mha_context* ctx, const mha_quantized_product* p) {
#define MHA_SHAPE(tiles, rows, chunk_ns) {tiles, rows, chunk_ns},
  static const struct {
    int32_t tiles, rows, chunk_ns;
  } kShapes[] = {MHA_MANY_ROWS_SHAPES(MHA_SHAPE)};
#undef MHA_SHAPE
  const int64_t sms = ctx->gpu.sm_count;
  const int64_t chunks = mha_ceil_div(p->weight.steps, MHA_CHUNK_STEPS);
  mha_quantized_plan best = {0};
  double best_ns = INFINITY;
  for (size_t i = 0; i < sizeof kShapes / sizeof kShapes[0]; ++i) {
    mha_quantized_plan plan = {.tiles = kShapes[i].tiles, .rows = kShapes[i].rows};
    const double area = plan.tiles * plan.rows;
    const int64_t items = count_blocks(p, &plan);
    const int64_t rest = items % sms;
    const double store_ns = 1.3 * area * (double)mha_ceil_div(items, sms);
    // The clock drops as more SMs are busy.
    const double power_ns = 0.17 * area * (double)items * (double)chunks / (double)sms;
    const int64_t most = rest > 0 ? mha_min(mha_min(sms / rest, chunks), kMaxSplits) : 1;
    for (plan.splits = 1; plan.splits <= most; ++plan.splits) {
      const int64_t in_turn =
          items / sms * chunks + (rest > 0 ? mha_ceil_div(chunks, plan.splits) : 0);
      const double merge_ns = plan.splits > 1 ? 2500 + 0.8 * area * plan.splits : 0;
      const double ns = (double)in_turn * kShapes[i].chunk_ns + power_ns + store_ns + merge_ns;
      if (ns >= best_ns) continue;
      best_ns = ns;
      best = plan;
    }
  }
  return best;
}

// As many warps as let all blocks be resident at once, within what their registers allow an SM.
static mha_quantized_plan plan_few_rows(const mha_context* ctx, const mha_quantized_product* p) {
  mha_quantized_plan plan = {.tiles = 2, .rows = p->rows <= 8 ? 8 : p->rows <= 16 ? 16 : 32};
  const int64_t blocks = count_blocks(p, &plan);
  const int64_t on_an_sm = mha_ceil_div(blocks, ctx->gpu.sm_count);
  const int64_t most_warps = (plan.rows <= 16 ? 16 : 8) / on_an_sm;
  plan.warps = most_warps >= 8 ? 8 : most_warps >= 4 ? 4 : 2;
  // Blocks that start early crowd onto the first SMs that have room, and then finish late. So they
  // ask for enough shared memory that an SM holds no more than its share.
  if (on_an_sm > 1) {
    plan.least_shared_bytes = (int32_t)((ctx->gpu.shared_bytes + 1024) / (on_an_sm + 1));
  }
  const int64_t most = mha_min(p->weight.steps / 32, kMaxSplits);
  plan.splits = (int32_t)mha_max(mha_min(ctx->gpu.sm_count / blocks, most), 1);
  return plan;
}

typedef struct {
  const mha_quantized_product* product;
  mha_quantized_plan plan;
  bool has_many_rows;
} fused_call;

static mha_status launch(mha_context* ctx, const void* user) {
  const fused_call* call = user;
  return (call->has_many_rows ? mha_quantized_many_rows : mha_quantized_few_rows)(
      ctx, call->product, &call->plan);
}

mha_status mha_quantized_fused_cuda(mha_context* ctx, const mha_quantized_product* p, bool* done) {
  if (!suits_tensor_cores(ctx, p)) return MHA_OK;
  const bool many = suits_many_rows(ctx, p);
  if (!many && p->rows > kMaxFewRows) return MHA_OK;
  *done = true;
  mha_quantized_plan plan = many ? plan_many_rows(ctx, p) : plan_few_rows(ctx, p);
  plan.uses_copy_engine = suits_copy_engine(ctx, p);
  plan.stores_pairs = has_aligned_rows(&p->out, 2) &&
                      (p->residual.dtype == MHA_ABSENT || has_aligned_rows(&p->residual, 2));
  fused_call call = {p, plan, many};
  // Only splits need scratch, and fewer rows may have more of them.
  if (plan.splits > 1 && !mha_scratch_affords(ctx, launch, &call)) call.plan.splits = 1;
  return launch(ctx, &call);
}
