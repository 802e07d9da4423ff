// The inner layers check their arguments too, but cannot name the caller's fields or see that two
// of them overlap.
#include "mha/private/check.h"
#include "mha/private/training_layer.h"

enum { kWeights = 6, kMostOperands = 2 * kWeights + 6 };

#define WEIGHT_NAMES(prefix)                                                        \
  {                                                                                 \
    prefix "qkv_weight", prefix "qkv_bias", prefix "out_weight", prefix "out_bias", \
        prefix "norm_weight", prefix "norm_bias"                                    \
  }

static const char* const kWeightNames[kWeights] = WEIGHT_NAMES("weights.");
static const char* const kGradientNames[kWeights] = WEIGHT_NAMES("grads.weights.");
static const char* const kWholeNames[kWeights] = WEIGHT_NAMES("whole.");
static const char* const kShareNames[kWeights] = WEIGHT_NAMES("share.");

static const mha_tensor* member(const mha_training_layer_weights* w, int index) {
  const mha_tensor* const members[kWeights] = {&w->qkv_weight, &w->qkv_bias,    &w->out_weight,
                                               &w->out_bias,   &w->norm_weight, &w->norm_bias};
  return members[index];
}

// Any of them may be f32 or absent.
static void list_weights(const char* const* names, const mha_training_layer_weights* weights,
                         uint32_t flags, const mha_training_layer_weights* shapes,
                         mha_operand* operands) {
  for (int i = 0; i < kWeights; ++i) {
    operands[i] =
        mha_operand_like(names[i], member(weights, i), flags | MHA_OPTIONAL, member(shapes, i));
    operands[i].dtypes |= MHA_ONLY(MHA_F32);
  }
}

static mha_status check_bound(mha_context* ctx, const char* what, int64_t value, const char* name,
                              int64_t bound) {
  MHA_REQUIRE(ctx, bound == 0 || value <= bound,
              "x has %s %" PRId64 ", expected at most %s (%" PRId64 ")", what, value, name, bound);
  return MHA_OK;
}

static mha_status check_x(mha_context* ctx, const mha_training_layer_args* args) {
  const mha_training_layer_options* options = &args->layer->options;
  const mha_tensor any = {
      .dtype = options->dtype, .rank = 3, .shape = {MHA_ANY, MHA_ANY, options->hidden}};
  const mha_operand x = mha_operand_like("x", &args->x, MHA_CONTIGUOUS, &any);
  MHA_TRY(mha_check_operands(ctx, &x, 1));
  const int64_t batch = args->x.shape[0];
  const int64_t length = args->x.shape[1];
  MHA_TRY(check_bound(ctx, "batch", batch, "max_batch", options->max_batch));
  MHA_TRY(check_bound(ctx, "length", length, "max_length", options->max_length));
  MHA_TRY(check_bound(ctx, "batch * length", batch * length, "max_tokens", options->max_tokens));
  MHA_REQUIRE(ctx, mha_size_mul(args->batch_offset, length) < MHA_TOO_LARGE,
              "batch_offset is %" PRId64 ", expected the index of a sequence", args->batch_offset);
  return mha_check_rng(ctx, &args->rng);
}

// Gives the part of args.saved that the call uses: absent if forward is to keep nothing.
static mha_status check_saved(mha_context* ctx, const mha_training_layer_args* args, bool backward,
                              mha_tensor* saved) {
  const size_t needed =
      mha_training_layer_saved_bytes(args->layer, args->x.shape[0], args->x.shape[1]);
  MHA_REQUIRE(ctx, needed != SIZE_MAX, "x is too large: the size of its saved state overflows");
  *saved = (mha_tensor){0};
  const bool keeps_nothing = args->saved == NULL && args->saved_bytes == 0;
  if (keeps_nothing && (!backward || ctx->mode == MHA_MODE_MEASURE)) return MHA_OK;
  MHA_REQUIRE(ctx, args->saved != NULL || ctx->mode == MHA_MODE_MEASURE,
              "saved is NULL, expected %zu bytes of saved state", needed);
  MHA_REQUIRE(ctx, args->saved_bytes >= needed, "saved_bytes is %zu, expected at least %zu",
              args->saved_bytes, needed);
  MHA_REQUIRE(ctx, mha_is_aligned(args->saved, 16), "saved is %p, expected a multiple of 16",
              args->saved);
  *saved = mha_tensor_1d(args->saved, MHA_U8, (int64_t)needed);
  return MHA_OK;
}

mha_status mha_training_layer_check_call(mha_context* ctx, const mha_training_layer_args* args,
                                         const mha_training_layer_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_training_layer* layer = args->layer;
  MHA_REQUIRE_POINTER(ctx, layer);
  MHA_TRY(check_x(ctx, args));
  mha_tensor saved;
  MHA_TRY(check_saved(ctx, args, grads != NULL, &saved));

  const mha_training_layer_weights shapes =
      mha_training_layer_weight_shapes(layer, layer->qkv_width, layer->q_width);
  const mha_tensor* x = &args->x;
  const uint32_t mask = MHA_OPTIONAL | MHA_BROADCAST;
  mha_operand operands[kMostOperands];
  mha_operand* next = operands + kWeights;
  list_weights(kWeightNames, &args->weights, MHA_INPUT, &shapes, operands);
  operands[0] =
      mha_operand_like(kWeightNames[0], &args->weights.qkv_weight, MHA_INPUT, &shapes.qkv_weight);
  operands[2] =
      mha_operand_like(kWeightNames[2], &args->weights.out_weight, MHA_INPUT, &shapes.out_weight);
  *next++ = mha_operand_like("x", x, MHA_INPUT, x);
  *next++ = (mha_operand){
      "key_lengths", &args->key_lengths, MHA_OPTIONAL, MHA_ONLY(MHA_I32), 1, {x->shape[0]}, {0}};
  *next++ = (mha_operand){
      "key_mask", &args->key_mask, mask, MHA_ONLY(MHA_BOOL), 2, {x->shape[0], x->shape[1]}, {0}};
  *next++ =
      mha_operand_like("saved", &saved, MHA_OPTIONAL | (grads == NULL ? MHA_OUTPUT : 0), &saved);
  if (grads == NULL) {
    *next++ = mha_operand_like("out", &args->out, MHA_OUTPUT | MHA_CONTIGUOUS, x);
  } else {
    *next++ = mha_operand_like("grads.out", &grads->out, MHA_CONTIGUOUS, x);
    *next++ = mha_operand_like("grads.x", &grads->x, MHA_OUTPUT | MHA_OPTIONAL | MHA_CONTIGUOUS, x);
    list_weights(kGradientNames, &grads->weights, MHA_OUTPUT, &shapes, next);
    for (int i = 0; i < 2 && layer->share.kv_copies > 1; ++i) next[i].flags |= MHA_CONTIGUOUS;
    next += kWeights;
  }
  return mha_check_operands(ctx, operands, (size_t)(next - operands));
}

mha_status mha_training_layer_check_cut(mha_context* ctx, const mha_training_layer* layer,
                                        const mha_training_layer_weights* whole,
                                        const mha_training_layer_weights* share) {
  MHA_REQUIRE_POINTER(ctx, layer);
  MHA_REQUIRE_POINTER(ctx, whole);
  MHA_REQUIRE_POINTER(ctx, share);
  const mha_training_layer_options* o = &layer->options;
  const mha_training_layer_weights whole_shapes = mha_training_layer_weight_shapes(
      layer, (o->heads + 2 * o->kv_heads) * o->head_size, o->heads * o->head_size);
  const mha_training_layer_weights share_shapes =
      mha_training_layer_weight_shapes(layer, layer->qkv_width, layer->q_width);
  mha_operand operands[2 * kWeights];
  list_weights(kShareNames, share, MHA_OUTPUT, &share_shapes, operands);
  list_weights(kWholeNames, whole, MHA_INPUT, &whole_shapes, operands + kWeights);
  for (int i = 0; i < kWeights; ++i) {
    if (!mha_is_present(member(share, i))) continue;
    operands[kWeights + i].flags = MHA_INPUT;
    operands[kWeights + i].dtypes = MHA_ONLY(member(share, i)->dtype);
  }
  return mha_check_operands(ctx, operands, MHA_COUNT(operands));
}
