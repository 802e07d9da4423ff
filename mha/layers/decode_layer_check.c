// Which of the decode layer's arguments may share memory.
#include "mha/private/cache.h"
#include "mha/private/decode_layer.h"

// The layers below check its dtype and shape.
static mha_operand operand(const char* name, const mha_tensor* tensor, uint32_t flags) {
  return (mha_operand){name, tensor, flags | MHA_OPTIONAL, ~0U, MHA_ANY, {0}, {NULL}};
}

mha_status mha_decode_layer_check_overlap(mha_context* ctx, const mha_decode_layer_args* args) {
  static const mha_tensor absent = {0};
  const mha_kv_cache* cache = args->cache;
  const bool has_pools = !mha_is_present(&cache->k_pointers);
  const bool writes_scales = args->compute_scales;
  const mha_operand operands[] = {
      {"out", &args->out, MHA_OUTPUT, MHA_FLOATS, MHA_ANY, {0}, {&args->x, &args->residual}},
      operand("cache.k", has_pools ? &cache->k : &absent, MHA_OUTPUT),
      operand("cache.v", has_pools ? &cache->v : &absent, MHA_OUTPUT),
      operand("cache.k_scale", writes_scales ? &cache->k_scale : &absent, MHA_OUTPUT),
      operand("cache.v_scale", writes_scales ? &cache->v_scale : &absent, MHA_OUTPUT),
      operand("cache.k_zero_point", writes_scales ? &cache->k_zero_point : &absent, MHA_OUTPUT),
      operand("cache.v_zero_point", writes_scales ? &cache->v_zero_point : &absent, MHA_OUTPUT),
      operand("x", &args->x, MHA_INPUT),
      operand("residual", &args->residual, MHA_INPUT),
      operand("qkv.weight", &args->qkv.weight, MHA_INPUT),
      operand("qkv.quantized.levels", &args->qkv.quantized.levels, MHA_INPUT),
      operand("qkv.quantized.scales", &args->qkv.quantized.scales, MHA_INPUT),
      operand("qkv.bias", &args->qkv.bias, MHA_INPUT),
      operand("output.weight", &args->output.weight, MHA_INPUT),
      operand("output.quantized.levels", &args->output.quantized.levels, MHA_INPUT),
      operand("output.quantized.scales", &args->output.quantized.scales, MHA_INPUT),
      operand("output.bias", &args->output.bias, MHA_INPUT),
      operand("rotation.bases", &args->rotation.bases, MHA_INPUT),
      operand("rotation.frequencies", &args->rotation.frequencies, MHA_INPUT),
      operand("token_lengths", &args->token_lengths, MHA_INPUT),
      operand("token_offsets", &args->token_offsets, MHA_INPUT),
      operand("alibi_slopes", &args->alibi_slopes, MHA_INPUT),
      operand("sinks", &args->sinks, MHA_INPUT)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return mha_check_apart_from_cache(ctx, "out", &args->out, cache);
}
