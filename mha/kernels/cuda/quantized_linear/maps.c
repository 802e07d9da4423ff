#include "mha/kernels/cuda/quantized_linear/maps.h"

#include "mha/kernels/cuda/tensor_map.h"

// An array with `words` words for each tile, of which `box_words` make a chunk.
static mha_boxed_tensor boxed_words(const mha_quantized_product* p, const mha_quantized_plan* plan,
                                    void* data, cuuint64_t words, cuuint32_t box_words,
                                    CUtensorMap* map) {
  const cuuint32_t halves = p->gated ? 2 : 1;
  const cuuint64_t tiles = (cuuint64_t)p->weight.tiles / halves;
  return (mha_boxed_tensor){.map = map,
                            .data = data,
                            .dtype = MHA_F32,
                            .shape = {words, tiles, halves, 1},
                            .stride_bytes = {4 * words, 4 * words * tiles, 16},
                            .box = {box_words, (cuuint32_t)plan->tiles / halves, halves, 1}};
}

mha_status mha_quantized_describe(mha_context* ctx, const mha_quantized_product* p,
                                  const mha_quantized_plan* plan, mha_quantized_maps* maps) {
  if (ctx->mode != MHA_MODE_RUN) return MHA_OK;
  const mha_packed_weight* w = &p->weight;
  const mha_boxed_tensor tensors[] = {
      {.map = &maps->x,
       .data = p->x.data,
       .dtype = w->dtype,
       .shape = {(cuuint64_t)w->inputs, (cuuint64_t)p->rows, 1, 1},
       .stride_bytes = {2 * (cuuint64_t)p->x.stride[0], 16, 16},
       .box = {MHA_BOX_COLUMNS, (cuuint32_t)mha_quantized_block_rows(p, plan), 1, 1}},
      boxed_words(p, plan, w->levels, (cuuint64_t)w->steps * MHA_STEP_WORDS,
                  MHA_CHUNK_STEPS * MHA_STEP_WORDS, &maps->levels),
      boxed_words(p, plan, w->scales, (cuuint64_t)w->groups * MHA_TILE_FEATURES,
                  (MHA_CHUNK_INPUTS >> w->group_shift) * MHA_TILE_FEATURES, &maps->scales)};
  return mha_cuda_describe(ctx, tensors, 3);
}
