// Cutting a rank's share from a training layer's whole weights.
#include "mha/layers/dropout.h"
#include "mha/private/check.h"
#include "mha/private/training_layer.h"

static mha_status copy_view(mha_context* ctx, mha_tensor to, mha_tensor from) {
  const mha_dropout_args copy = {.x = from, .out = to};
  return mha_is_present(&to) ? mha_dropout_forward(ctx, &copy) : MHA_OK;
}

// A rank's rows are a run of each of Q, K and V.
static mha_status cut_qkv(mha_context* ctx, const mha_training_layer* layer, mha_tensor whole,
                          mha_tensor part) {
  const mha_training_layer_options* o = &layer->options;
  const mha_head_share* s = &layer->share;
  const int64_t first[] = {s->first_head, o->heads + s->first_kv_head,
                           o->heads + o->kv_heads + s->first_kv_head};
  int64_t row = 0;
  for (int i = 0; i < 3; ++i) {
    const int64_t rows = (i == 0 ? s->heads : s->kv_heads) * o->head_size;
    MHA_TRY(copy_view(ctx, mha_tensor_slice(part, 0, row, rows),
                      mha_tensor_slice(whole, 0, first[i] * o->head_size, rows)));
    row += rows;
  }
  return MHA_OK;
}

mha_status mha_training_layer_cut_weights(mha_context* ctx, const mha_training_layer* layer,
                                          const mha_training_layer_weights* whole,
                                          const mha_training_layer_weights* share) {
  MHA_TRY(mha_training_layer_check_cut(ctx, layer, whole, share));
  MHA_TRY(cut_qkv(ctx, layer, whole->qkv_weight, share->qkv_weight));
  MHA_TRY(cut_qkv(ctx, layer, whole->qkv_bias, share->qkv_bias));
  MHA_TRY(copy_view(ctx, share->out_weight,
                    mha_collective_share(layer->options.collective, whole->out_weight, 1)));
  MHA_TRY(copy_view(ctx, share->out_bias, whole->out_bias));
  MHA_TRY(copy_view(ctx, share->norm_weight, whole->norm_weight));
  return copy_view(ctx, share->norm_bias, whole->norm_bias);
}
