// Forward and backward, as sequences of public calls. Each step's arguments are built by one
// function that both directions use.
//
// Nothing is transposed: attention reads q, k and v where the projection left them. Biases,
// residuals and dropout ride along with a GEMM or a norm wherever they can. An output holds
// temporaries until its own turn comes, and the pre-norm is computed twice rather than saved.
#include "mha/private/training_layer.h"

#include "mha/layers/dropout.h"
#include "mha/layers/linear.h"
#include "mha/layers/normalize.h"
#include "mha/private/attention.h"

static const mha_tensor kAbsent = {0};

enum { kAttentionSite = 0, kOutputSite = 1 };
enum { kWide = 4096 };  // features of q on one rank

typedef struct {
  const mha_training_layer* layer;
  const mha_training_layer_args* args;
  const mha_training_layer_grads* grads;  // NULL in forward
  mha_training_layer_state state;
  float attention_rate;
  float output_rate;
} pass;

static pass make_pass(const mha_training_layer_args* args, const mha_training_layer_grads* grads) {
  const mha_training_layer* layer = args->layer;
  return (pass){
      layer,
      args,
      grads,
      mha_training_layer_view_state(layer, args->x.shape[0], args->x.shape[1], args->saved),
      args->training ? layer->options.attention_dropout : 0,
      args->training ? layer->options.output_dropout : 0};
}

static bool is_present(mha_tensor tensor) { return tensor.dtype != MHA_ABSENT; }

static mha_status take_like(mha_context* ctx, mha_tensor like, mha_tensor* fresh) {
  *fresh = mha_tensor_nd(NULL, like.dtype, like.rank, like.shape);
  return mha_scratch_take_tensor(ctx, fresh);
}

// ---- The steps

static bool snapshots_rng(const pass* p) {
  return p->args->rng.device_state != NULL && p->state.rng.data != NULL &&
         (p->attention_rate > 0 || p->output_rate > 0);
}

static mha_rng rng_at(const pass* p, uint32_t site) {
  mha_rng rng = snapshots_rng(p) ? (mha_rng){.device_state = p->state.rng.data} : p->args->rng;
  rng.site = p->args->rng.site + site;
  return rng;
}

static mha_normalize_args norm_step(const pass* p, mha_tensor x, mha_tensor out,
                                    mha_tensor statistics) {
  const mha_training_layer_options* options = &p->layer->options;
  return (mha_normalize_args){
      .x = x,
      .out = out,
      .weight = p->args->weights.norm_weight,
      .bias = p->args->weights.norm_bias,
      .mean = options->rms_norm ? kAbsent : mha_tensor_select(statistics, 0, 0),
      .rstd = mha_tensor_select(statistics, 0, 1),
      .rms = options->rms_norm,
      .epsilon = options->epsilon};
}

static mha_linear_args qkv_step(const pass* p, mha_tensor u) {
  return (mha_linear_args){.x = u,
                           .weight = p->args->weights.qkv_weight,
                           .bias = p->args->weights.qkv_bias,
                           .out = p->state.qkv,
                           .allow_tf32 = p->layer->options.allow_tf32,
                           .split = MHA_SPLIT_COLUMNS,
                           .collective = p->layer->options.collective};
}

// Of the queries (0), keys (1) or values (2) in `qkv`: one of `parts` equal runs of their heads,
// as [batch, length, heads, head_size]. Attention's output counts as queries.
static mha_tensor qkv_heads(const pass* p, mha_tensor qkv, int which, int64_t part, int64_t parts) {
  const mha_head_share* share = &p->layer->share;
  const int64_t first = which == 0 ? 0 : share->heads + (which - 1) * share->kv_heads;
  const int64_t count = (which == 0 ? share->heads : share->kv_heads) / parts;
  const int64_t size = p->layer->options.head_size;
  const int64_t shape[] = {qkv.shape[0], qkv.shape[1], qkv.shape[2] / size, size};
  return mha_tensor_slice(mha_tensor_reshape(qkv, 4, shape), 2, first + part * count, count);
}

static mha_attention_args attention_step(const pass* p, int64_t part, int64_t parts) {
  const int64_t heads = p->layer->share.heads / parts;
  return (mha_attention_args){
      .q = qkv_heads(p, p->state.qkv, 0, part, parts),
      .k = qkv_heads(p, p->state.qkv, 1, part, parts),
      .v = qkv_heads(p, p->state.qkv, 2, part, parts),
      .out = qkv_heads(p, p->state.attended, 0, part, parts),
      .lse = mha_tensor_slice(p->state.lse, 1, part * heads, heads),
      .causal = p->args->causal,
      .top_left = true,  // Query i is token i, however few of the keys count.
      .key_lengths = p->args->key_lengths,
      .key_mask = p->args->key_mask,
      .dropout = p->attention_rate,
      .rng = rng_at(p, kAttentionSite),
      .batch_offset = p->args->batch_offset,
      .head_offset = p->layer->share.first_head + part * heads,
      .deterministic = p->layer->options.deterministic};
}

static mha_linear_args output_step(const pass* p, mha_tensor out) {
  return (mha_linear_args){.x = p->state.attended,
                           .weight = p->args->weights.out_weight,
                           .out = out,
                           .allow_tf32 = p->layer->options.allow_tf32,
                           .split = MHA_SPLIT_ROWS,
                           .collective = p->layer->options.collective};
}

// projected = x + dropout(projected + out_bias)
static mha_dropout_args residual_step(const pass* p, mha_tensor projected) {
  return (mha_dropout_args){.x = projected,
                            .out = projected,
                            .bias = p->args->weights.out_bias,
                            .residual = p->args->x,
                            .rate = p->output_rate,
                            .rng = rng_at(p, kOutputSite),
                            .row_offset = p->args->batch_offset * p->args->x.shape[1]};
}

// The residual step and the norm after it, in one pass.
static mha_normalize_args post_norm_step(const pass* p) {
  const mha_dropout_args before = residual_step(p, p->state.sum);
  mha_normalize_args norm = norm_step(p, p->state.sum, p->args->out, p->state.statistics);
  norm.residual = before.residual;
  norm.sum = before.out;
  norm.x_bias = before.bias;
  norm.dropout = before.rate;
  norm.rng = before.rng;
  norm.row_offset = before.row_offset;
  return norm;
}

// ---- Forward

static mha_status attend(mha_context* ctx, const pass* p, mha_tensor u) {
  const mha_linear_args qkv = qkv_step(p, u);
  MHA_TRY(mha_linear_forward(ctx, &qkv));
  const mha_attention_args attention = attention_step(p, 0, 1);
  return mha_attention_forward_uncut(ctx, &attention);
}

static mha_status pre_norm_forward(mha_context* ctx, const pass* p) {
  const mha_tensor u = p->args->out;
  const mha_normalize_args norm = norm_step(p, p->args->x, u, kAbsent);
  MHA_TRY(mha_normalize_forward(ctx, &norm));
  MHA_TRY(attend(ctx, p, u));

  mha_linear_args output = output_step(p, p->args->out);
  if (p->output_rate == 0) {
    output.bias = p->args->weights.out_bias;
    output.residual = p->args->x;
    return mha_linear_forward(ctx, &output);
  }
  MHA_TRY(mha_linear_forward(ctx, &output));
  const mha_dropout_args residual = residual_step(p, p->args->out);
  return mha_dropout_forward(ctx, &residual);
}

static mha_status post_norm_forward(mha_context* ctx, const pass* p) {
  MHA_TRY(attend(ctx, p, p->args->x));
  const mha_linear_args output = output_step(p, p->state.sum);
  MHA_TRY(mha_linear_forward(ctx, &output));
  const mha_normalize_args norm = post_norm_step(p);
  return mha_normalize_forward(ctx, &norm);
}

static mha_status run_forward(mha_context* ctx, const void* user) {
  pass p = make_pass(user, NULL);
  if (p.args->saved == NULL && p.args->saved_bytes == 0) {
    void* memory = NULL;
    MHA_TRY(mha_scratch_take(ctx, p.state.bytes, &memory));
    p.state =
        mha_training_layer_view_state(p.layer, p.args->x.shape[0], p.args->x.shape[1], memory);
  }
  if (snapshots_rng(&p)) MHA_TRY(mha_dropout_snapshot_rng(ctx, &p.args->rng, p.state.rng.data));
  return p.layer->options.post_norm ? post_norm_forward(ctx, &p) : pre_norm_forward(ctx, &p);
}

mha_status mha_training_layer_forward(mha_context* ctx, const mha_training_layer_args* args) {
  MHA_TRY(mha_training_layer_check_call(ctx, args, NULL));
  return mha_scratch_run_block(ctx, run_forward, args);
}

// ---- Backward

static bool accumulates(const pass* p) {
  return p->grads->accumulate || p->grads->accumulate_parameters;
}

static mha_status project_backward(mha_context* ctx, const pass* p, mha_tensor d_projected,
                                   mha_tensor d_bias, mha_tensor d_attended) {
  const mha_linear_args output = output_step(p, kAbsent);
  const mha_linear_grads grads = {.out = d_projected,
                                  .x = d_attended,
                                  .weight = p->grads->weights.out_weight,
                                  .bias = d_bias,
                                  .accumulate_parameters = accumulates(p)};
  return mha_linear_backward(ctx, &output, &grads);
}

// Attention's backward sums the gradient of q in fp32, which sets the layer's peak memory. A wide
// layer lowers that by taking its heads in parts, each of which still fills a GPU.
static int64_t backward_parts(const pass* p) {
  const int64_t kv_heads = p->layer->share.kv_heads;
  if (p->layer->q_width < kWide || kv_heads % 2 != 0) return 1;
  const int64_t tokens = p->args->x.shape[0] * p->args->x.shape[1];
  return tokens >= MHA_TRAINING_LAYER_MANY_TOKENS && kv_heads % 4 == 0 ? 4 : 2;
}

// Takes d_qkv from the scratch.
static mha_status attend_backward(mha_context* ctx, const pass* p, mha_tensor d_attended,
                                  mha_tensor* d_qkv) {
  MHA_TRY(take_like(ctx, p->state.qkv, d_qkv));
  const int64_t parts = backward_parts(p);
  for (int64_t part = 0; part < parts; ++part) {
    const mha_attention_args attention = attention_step(p, part, parts);
    const mha_attention_grads grads = {.out = qkv_heads(p, d_attended, 0, part, parts),
                                       .q = qkv_heads(p, *d_qkv, 0, part, parts),
                                       .k = qkv_heads(p, *d_qkv, 1, part, parts),
                                       .v = qkv_heads(p, *d_qkv, 2, part, parts)};
    MHA_TRY(mha_attention_backward(ctx, &attention, &grads));
  }
  return MHA_OK;
}

// The rows of a qkv_weight or qkv_bias gradient that other ranks hold too, if any.
static mha_tensor shared_rows(const pass* p, mha_tensor gradient) {
  if (p->layer->share.kv_copies == 1) return kAbsent;
  return mha_tensor_slice(gradient, 0, p->layer->q_width, 2 * p->layer->options.head_size);
}

// Each copy of a key head gets only its own queries' part of the gradient. The collective spans all
// ranks, so they sum a table with a slot for each key head, to which the others contribute zeros.
static mha_status sum_over_copies(mha_context* ctx, const pass* p, mha_tensor rows) {
  if (!is_present(rows)) return MHA_OK;
  mha_tensor table =
      mha_tensor_2d(NULL, rows.dtype, p->layer->options.kv_heads, mha_tensor_count(rows));
  MHA_TRY(mha_scratch_take_tensor(ctx, &table));
  void* slot = mha_tensor_select(table, 0, p->layer->share.first_kv_head).data;
  MHA_TRY(mha_context_fill(ctx, table.data, 0, mha_tensor_bytes(table)));
  MHA_TRY(mha_context_copy(ctx, slot, rows.data, mha_tensor_bytes(rows)));
  MHA_TRY(mha_collective_all_reduce(ctx, p->layer->options.collective, table));
  return mha_context_copy(ctx, rows.data, slot, mha_tensor_bytes(rows));
}

// d_u = d_qkv * qkv_weight + d_skip
static mha_status qkv_backward(mha_context* ctx, const pass* p, mha_tensor u, mha_tensor d_qkv,
                               mha_tensor d_skip, mha_tensor d_u) {
  const mha_linear_args qkv = qkv_step(p, u);
  const mha_linear_grads grads = {.out = d_qkv,
                                  .x = d_u,
                                  .weight = p->grads->weights.qkv_weight,
                                  .bias = p->grads->weights.qkv_bias,
                                  .x_residual = d_skip,
                                  .accumulate_parameters = accumulates(p)};
  const mha_tensor shared[] = {shared_rows(p, grads.weight), shared_rows(p, grads.bias)};
  // What has accumulated so far is in every copy, and must enter their sum once.
  const bool first_copy = mha_collective_rank(qkv.collective) % p->layer->share.kv_copies == 0;
  for (int i = 0; i < 2 && accumulates(p) && !first_copy; ++i) {
    MHA_TRY(mha_context_fill(ctx, shared[i].data, 0, mha_tensor_bytes(shared[i])));
  }
  MHA_TRY(mha_linear_backward(ctx, &qkv, &grads));
  MHA_TRY(sum_over_copies(ctx, p, shared[0]));
  return sum_over_copies(ctx, p, shared[1]);
}

static mha_status residual_backward(mha_context* ctx, const pass* p, mha_tensor d_attended) {
  const mha_tensor d_bias = p->grads->weights.out_bias;
  if (p->output_rate == 0) return project_backward(ctx, p, p->grads->out, d_bias, d_attended);

  const size_t mark = mha_scratch_mark(ctx);
  mha_dropout_grads grads = {
      .out = p->grads->out, .bias = d_bias, .accumulate_parameters = accumulates(p)};
  MHA_TRY(take_like(ctx, p->args->x, &grads.x));
  const mha_dropout_args residual = residual_step(p, grads.x);
  MHA_TRY(mha_dropout_backward(ctx, &residual, &grads));
  MHA_TRY(project_backward(ctx, p, grads.x, kAbsent, d_attended));
  mha_scratch_release(ctx, mark);
  return MHA_OK;
}

static mha_status pre_norm_backward(mha_context* ctx, const pass* p, mha_tensor d_x) {
  const mha_tensor x = p->args->x;
  mha_tensor d_attended = p->state.attended;
  d_attended.data = d_x.data;
  if (p->layer->q_width > x.shape[2]) MHA_TRY(take_like(ctx, p->state.attended, &d_attended));
  MHA_TRY(residual_backward(ctx, p, d_attended));
  mha_tensor d_qkv;
  MHA_TRY(attend_backward(ctx, p, d_attended, &d_qkv));

  // u borrows d_x too, unless d_x has to come first, to be summed beside the weights' gradient.
  const bool alone = mha_collective_size(p->layer->options.collective) == 1;
  mha_tensor u = d_x;
  mha_tensor statistics = mha_tensor_2d(NULL, MHA_F32, 2, x.shape[0] * x.shape[1]);
  if (!alone) MHA_TRY(take_like(ctx, x, &u));
  MHA_TRY(mha_scratch_take_tensor(ctx, &statistics));
  const mha_normalize_args norm = norm_step(p, x, u, statistics);
  MHA_TRY(mha_normalize_forward(ctx, &norm));
  MHA_TRY(qkv_backward(ctx, p, u, d_qkv, kAbsent, alone ? kAbsent : d_x));
  if (alone) {
    const mha_linear_args qkv = qkv_step(p, x);  // Without a weight's gradient, x is not read.
    const mha_linear_grads d_u = {.out = d_qkv, .x = d_x};
    MHA_TRY(mha_linear_backward(ctx, &qkv, &d_u));
  }
  const mha_normalize_grads grads = {.out = d_x,
                                     .sum = p->grads->out,
                                     .x = d_x,
                                     .weight = p->grads->weights.norm_weight,
                                     .bias = p->grads->weights.norm_bias,
                                     .accumulate_parameters = accumulates(p)};
  return mha_normalize_backward(ctx, &norm, &grads);
}

static mha_status post_norm_backward(mha_context* ctx, const pass* p, mha_tensor d_x) {
  mha_tensor d_attended;
  MHA_TRY(take_like(ctx, p->state.attended, &d_attended));
  const size_t mark = mha_scratch_mark(ctx);
  // d_x starts as the gradient of the skip connection, which without dropout is that of the branch.
  mha_normalize_grads grads = {.out = p->grads->out,
                               .x = d_x,
                               .weight = p->grads->weights.norm_weight,
                               .bias = p->grads->weights.norm_bias,
                               .x_bias = p->grads->weights.out_bias,
                               .accumulate_parameters = accumulates(p)};
  if (p->output_rate > 0) {
    grads.residual = d_x;
    MHA_TRY(take_like(ctx, d_x, &grads.x));
  }
  const mha_normalize_args norm = post_norm_step(p);
  MHA_TRY(mha_normalize_backward(ctx, &norm, &grads));
  MHA_TRY(project_backward(ctx, p, grads.x, kAbsent, d_attended));
  mha_scratch_release(ctx, mark);

  mha_tensor d_qkv;
  MHA_TRY(attend_backward(ctx, p, d_attended, &d_qkv));
  return qkv_backward(ctx, p, p->args->x, d_qkv, d_x, d_x);
}

static mha_status run_backward(mha_context* ctx, const void* user) {
  const pass* p = user;
  const mha_tensor result = p->grads->x;
  mha_tensor d_x = result;
  if (!is_present(result) || p->grads->accumulate) MHA_TRY(take_like(ctx, p->args->x, &d_x));
  MHA_TRY(p->layer->options.post_norm ? post_norm_backward(ctx, p, d_x)
                                      : pre_norm_backward(ctx, p, d_x));
  if (!is_present(result) || !p->grads->accumulate) return MHA_OK;
  const mha_dropout_args add = {.x = d_x, .out = result, .residual = result};
  return mha_dropout_forward(ctx, &add);
}

mha_status mha_training_layer_backward(mha_context* ctx, const mha_training_layer_args* args,
                                       const mha_training_layer_grads* grads) {
  if (grads == NULL) return mha_context_fail(ctx, MHA_INVALID_ARGUMENT, "grads is NULL");
  MHA_TRY(mha_training_layer_check_call(ctx, args, grads));
  const pass p = make_pass(args, grads);
  return mha_scratch_run_block(ctx, run_backward, &p);
}

mha_status mha_training_layer_explain(mha_context* ctx, const mha_training_layer_args* args,
                                      mha_attention_choice* choice) {
  const bool was_measuring = mha_scratch_is_measuring(ctx);
  if (!was_measuring) MHA_TRY(mha_scratch_begin_measuring(ctx));
  const mha_status status = mha_training_layer_check_call(ctx, args, NULL);
  if (!was_measuring) mha_scratch_end_measuring(ctx);
  MHA_TRY(status);
  const pass p = make_pass(args, NULL);
  const mha_attention_args attention = attention_step(&p, 0, 1);
  return mha_attention_explain(ctx, &attention, NULL, choice);
}
