// Creating a training layer and sizing its memory.
#include <math.h>
#include <stdlib.h>

#include "mha/private/check.h"
#include "mha/private/training_layer.h"

enum { kMostTokens = 1 << 24, kWidestHead = 512 };

static mha_status check_extent(mha_context* ctx, const char* name, int64_t value, int64_t least) {
  MHA_REQUIRE(ctx, value >= least && value <= INT32_MAX,
              "%s is %" PRId64 ", expected %" PRId64 " to 2^31 - 1", name, value, least);
  return MHA_OK;
}

static mha_status check_options(mha_context* ctx, const mha_training_layer_options* o) {
  MHA_REQUIRE(ctx, MHA_ONLY(o->dtype) & MHA_FLOATS, "dtype is %s, expected f32, f16 or bf16",
              mha_dtype_name(o->dtype));
  MHA_TRY(check_extent(ctx, "max_tokens", o->max_tokens, 0));
  MHA_TRY(check_extent(ctx, "max_batch", o->max_batch, 0));
  MHA_TRY(check_extent(ctx, "max_length", o->max_length, 0));
  MHA_TRY(check_extent(ctx, "hidden", o->hidden, 1));
  MHA_TRY(check_extent(ctx, "heads", o->heads, 1));
  MHA_TRY(check_extent(ctx, "head_size", o->head_size, 0));
  MHA_REQUIRE(ctx, o->head_size > 0 || o->hidden % o->heads == 0,
              "hidden is %" PRId64 ", expected a multiple of heads (%" PRId64 ") or a head_size",
              o->hidden, o->heads);
  MHA_TRY(mha_check_rate(ctx, "attention_dropout", o->attention_dropout));
  MHA_TRY(mha_check_rate(ctx, "output_dropout", o->output_dropout));
  MHA_REQUIRE(ctx, o->epsilon >= 0 && isfinite(o->epsilon),
              "epsilon is %g, expected a finite number that is not negative", (double)o->epsilon);
  return MHA_OK;
}

static mha_status configure(mha_context* ctx, mha_training_layer* layer) {
  mha_training_layer_options* o = &layer->options;
  if (o->kv_heads == 0) o->kv_heads = o->heads;
  if (o->head_size == 0) o->head_size = o->hidden / o->heads;
  if (o->head_size > kWidestHead) {
    return mha_context_fail(ctx, MHA_UNSUPPORTED, "head_size is %" PRId64 ", expected at most %d",
                            o->head_size, kWidestHead);
  }
  MHA_TRY(mha_collective_share_heads(ctx, o->collective, o->heads, o->kv_heads, &layer->share));
  if (o->collective != NULL) {
    layer->collective = *o->collective;
    o->collective = &layer->collective;
  }
  layer->q_width = layer->share.heads * o->head_size;
  layer->qkv_width = layer->q_width + 2 * layer->share.kv_heads * o->head_size;
  return MHA_OK;
}

mha_training_layer_weights mha_training_layer_weight_shapes(const mha_training_layer* layer,
                                                            int64_t qkv_width, int64_t q_width) {
  const mha_dtype dtype = layer->options.dtype;
  const int64_t hidden = layer->options.hidden;
  const mha_tensor vector = mha_tensor_1d(NULL, dtype, hidden);
  return (mha_training_layer_weights){.qkv_weight = mha_tensor_2d(NULL, dtype, qkv_width, hidden),
                                      .qkv_bias = mha_tensor_1d(NULL, dtype, qkv_width),
                                      .out_weight = mha_tensor_2d(NULL, dtype, hidden, q_width),
                                      .out_bias = vector,
                                      .norm_weight = vector,
                                      .norm_bias = vector};
}

static void widen(mha_tensor* tensor) { tensor->dtype = MHA_F32; }

// While measuring: the calls on this shape that need most. Forward saves nothing, so its state is
// on the scratch; vectors and gradients are f32; there is a mask; x's gradient accumulates.
static mha_status measure_shape(mha_context* ctx, const mha_training_layer* layer, int64_t batch,
                                int64_t length) {
  const mha_tensor x =
      mha_tensor_3d(NULL, layer->options.dtype, batch, length, layer->options.hidden);
  mha_training_layer_args args = {
      .layer = layer,
      .x = x,
      .out = x,
      .weights = mha_training_layer_weight_shapes(layer, layer->qkv_width, layer->q_width),
      .key_mask = mha_tensor_2d(NULL, MHA_BOOL, batch, length)};
  widen(&args.weights.qkv_bias);
  widen(&args.weights.out_bias);
  mha_training_layer_grads grads = {.out = x, .x = x, .weights = args.weights, .accumulate = true};
  widen(&grads.weights.qkv_weight);
  widen(&grads.weights.out_weight);
  for (int training = 0; training < 2; ++training) {
    args.training = training;
    MHA_TRY(mha_training_layer_forward(ctx, &args));
    MHA_TRY(mha_training_layer_backward(ctx, &args, &grads));
  }
  return MHA_OK;
}

// Kernels round each sequence up to whole tiles, so many short ones can need more than few long
// ones. This visits every shape in which neither extent can grow: at most 2 * sqrt(tokens).
static mha_status measure_bounds(mha_context* ctx, const mha_training_layer* layer,
                                 int64_t tokens) {
  const mha_training_layer_options* o = &layer->options;
  const int64_t most = o->max_batch > 0 ? mha_min(o->max_batch, tokens) : tokens;
  const int64_t longest = o->max_length > 0 ? o->max_length : tokens;
  for (int64_t batch = 1; batch <= most; ++batch) {
    const int64_t length = mha_min(longest, tokens / batch);
    batch = mha_min(most, tokens / length);
    MHA_TRY(measure_shape(ctx, layer, batch, length));
  }
  return MHA_OK;
}

static mha_status reserve_scratch(mha_context* ctx, mha_training_layer* layer) {
  const mha_training_layer_options* o = &layer->options;
  int64_t tokens = o->max_batch * o->max_length;
  if (tokens == 0 || (o->max_tokens > 0 && o->max_tokens < tokens)) tokens = o->max_tokens;
  if (tokens > kMostTokens) {
    return mha_context_fail(ctx, MHA_UNSUPPORTED,
                            "max_tokens (or max_batch * max_length) is %" PRId64
                            ", expected at most 2^24, or 0 for no bound",
                            tokens);
  }
  MHA_TRY(mha_scratch_begin_measuring(ctx));
  // Even without a bound, one shape shows whether the inner layers take these options.
  mha_status status =
      tokens > 0 ? measure_bounds(ctx, layer, tokens) : measure_shape(ctx, layer, 1, 1);
  if (status == MHA_OK && tokens >= MHA_TRAINING_LAYER_MANY_TOKENS) {
    status = measure_bounds(ctx, layer, MHA_TRAINING_LAYER_MANY_TOKENS - 1);
  }
  const size_t bytes = mha_scratch_end_measuring(ctx);
  MHA_TRY(status);
  layer->scratch_bytes = tokens > 0 ? bytes : 0;
  return mha_scratch_reserve(ctx, layer->scratch_bytes);
}

mha_status mha_training_layer_create(mha_context* ctx, const mha_training_layer_options* options,
                                     mha_training_layer** layer) {
  MHA_REQUIRE_POINTER(ctx, layer);
  *layer = NULL;
  MHA_REQUIRE_POINTER(ctx, options);
  MHA_TRY(check_options(ctx, options));
  mha_training_layer* fresh = calloc(1, sizeof *fresh);
  if (fresh == NULL) return mha_context_fail(ctx, MHA_OUT_OF_MEMORY, "out of host memory");
  fresh->options = *options;
  mha_status status = configure(ctx, fresh);
  if (status == MHA_OK) status = reserve_scratch(ctx, fresh);
  if (status != MHA_OK) {
    free(fresh);
    return status;
  }
  fresh->scratch = mha_context_scratch(ctx);
  mha_scratch_retain(fresh->scratch);
  *layer = fresh;
  return MHA_OK;
}

void mha_training_layer_destroy(mha_training_layer* layer) {
  if (layer == NULL) return;
  mha_scratch_drop(layer->scratch);
  free(layer);
}

size_t mha_training_layer_scratch_bytes(const mha_training_layer* layer) {
  return layer != NULL ? layer->scratch_bytes : 0;
}

mha_training_layer_state mha_training_layer_view_state(const mha_training_layer* layer,
                                                       int64_t batch, int64_t length,
                                                       void* memory) {
  const mha_training_layer_options* o = &layer->options;
  mha_training_layer_state state = {
      .rng = mha_tensor_1d(NULL, MHA_I64, 2),
      .qkv = mha_tensor_3d(NULL, o->dtype, batch, length, layer->qkv_width),
      .attended = mha_tensor_3d(NULL, o->dtype, batch, length, layer->q_width),
      .lse = mha_tensor_3d(NULL, MHA_F32, batch, layer->share.heads, length)};
  if (o->post_norm) {
    state.sum = mha_tensor_3d(NULL, o->dtype, batch, length, o->hidden);
    state.statistics = mha_tensor_2d(NULL, MHA_F32, 2, mha_size_mul(batch, length));
  }
  mha_tensor* const parts[] = {&state.rng, &state.qkv, &state.attended,
                               &state.lse, &state.sum, &state.statistics};
  for (size_t i = 0; i < MHA_COUNT(parts) && mha_is_present(parts[i]); ++i) {
    const size_t bytes = mha_tensor_bytes(*parts[i]);
    if (bytes >= (uint64_t)MHA_TOO_LARGE) return (mha_training_layer_state){.bytes = SIZE_MAX};
    parts[i]->data = mha_offset_pointer(memory, (int64_t)state.bytes);
    state.bytes += (size_t)mha_round_up((int64_t)bytes, MHA_SCRATCH_ALIGNMENT);
  }
  return state;
}

size_t mha_training_layer_saved_bytes(const mha_training_layer* layer, int64_t batch,
                                      int64_t length) {
  return layer != NULL ? mha_training_layer_view_state(layer, batch, length, NULL).bytes : SIZE_MAX;
}
