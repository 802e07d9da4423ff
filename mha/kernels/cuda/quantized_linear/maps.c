#include "mha/kernels/cuda/quantized_linear/maps.h"

#include "mha/kernels/cuda/tensor_map.h"

// An array with `words` words for each tile, of which `box_words` make a chunk.
static mha_status describe_words(mha_context* ctx, const mha_quantized_product* p,
                                 const mha_quantized_plan* plan, void* data, cuuint64_t words,
                                 cuuint32_t box_words, CUtensorMap* map) {
  const cuuint32_t halves = p->gated ? 2 : 1;
  const cuuint64_t tiles = (cuuint64_t)p->weight.tiles / halves;
  const cuuint64_t shape[] = {words, tiles, halves, 1};
  const cuuint64_t stride_bytes[] = {4 * words, 4 * words * tiles, 16};
  const cuuint32_t box[] = {box_words, (cuuint32_t)plan->tiles / halves, halves, 1};
  return mha_cuda_describe_words(ctx, data, shape, stride_bytes, box, map);
}

mha_status mha_quantized_describe(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan, mha_quantized_maps* maps) {
  if (ctx->mode != MHA_MODE_RUN) return MHA_OK;
  const mha_packed_weight* w = &p->weight;
  const cuuint64_t shape[] = {(cuuint64_t)w->inputs, (cuuint64_t)p->rows, 1, 1};
  const cuuint64_t stride_bytes[] = {2 * (cuuint64_t)p->x.stride[0], 16, 16};
  MHA_TRY(mha_cuda_describe_tiles(ctx, w->dtype, p->x.data, shape, stride_bytes,
                                  mha_quantized_block_rows(p, plan), &maps->x));
  MHA_TRY(describe_words(ctx, p, plan, w->levels, (cuuint64_t)w->steps * MHA_STEP_WORDS,
                         MHA_CHUNK_STEPS * MHA_STEP_WORDS, &maps->levels));
  return describe_words(ctx, p, plan, w->scales, (cuuint64_t)w->groups * MHA_TILE_FEATURES,
                        (MHA_CHUNK_INPUTS >> w->group_shift) * MHA_TILE_FEATURES, &maps->scales);
}
