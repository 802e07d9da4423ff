// The entry points of attention, and the preparation that every family relies on.
#include "mha/private/attention.h"

mha_status mha_attention_take_rows(mha_context* ctx, const mha_attention_problem* problem,
                                   mha_tensor* rows) {
  *rows = mha_tensor_3d(NULL, MHA_F32, mha_slice_count(problem, &problem->queries), problem->heads,
                        problem->queries.rows);
  return mha_scratch_take_tensor(ctx, rows);
}

static mha_status take_row_view(mha_context* ctx, const mha_attention_problem* p,
                                mha_row_view* view) {
  mha_tensor rows;
  MHA_TRY(mha_attention_take_rows(ctx, p, &rows));
  *view = mha_row_view_of(&rows, mha_is_packed(&p->queries));
  return MHA_OK;
}

static mha_status take_key_bits(mha_context* ctx, mha_attention_problem* p) {
  void* ranges = NULL;
  void* bits = NULL;
  p->key_words = (int32_t)mha_ceil_div(p->keys.max_length, 256) * 8;
  MHA_TRY(mha_scratch_take(ctx, (size_t)p->batch * sizeof(mha_key_range), &ranges));
  MHA_TRY(mha_scratch_take(ctx, (size_t)p->batch * (size_t)p->key_words * sizeof(uint32_t), &bits));
  p->key_ranges = ranges;
  p->key_bits = bits;
  return MHA_OK;
}

mha_status mha_attention_prepare(mha_context* ctx, mha_attention_problem* problem,
                                 const mha_padded_outputs* outputs, bool reads_lse) {
  const bool has_bias = problem->bias.data != NULL;
  if (problem->key_mask.data != NULL) MHA_TRY(take_key_bits(ctx, problem));
  if (has_bias) MHA_TRY(take_row_view(ctx, problem, &problem->bias_shift));
  MHA_TRY(MHA_ON_DEVICE(ctx, mha_attention_prepare_cpu, mha_attention_prepare_cuda)(ctx, problem,
                                                                                    outputs));
  if (!has_bias || !reads_lse) return MHA_OK;
  mha_row_view relative;
  MHA_TRY(take_row_view(ctx, problem, &relative));
  MHA_TRY(MHA_ON_DEVICE(ctx, mha_attention_relative_lse_cpu, mha_attention_relative_lse_cuda)(
      ctx, problem, &relative));
  problem->lse = relative;
  return MHA_OK;
}

static bool needs_preparation(const mha_attention_call* call) {
  const mha_attention_problem* p = &call->problem;
  if (p->key_mask.data != NULL || p->mask.data != NULL || p->bias.data != NULL ||
      mha_may_have_padding(&p->queries))
    return true;
  return call->grads != NULL &&
         (mha_may_have_padding(&p->keys) || mha_is_present(&call->grads->sinks));
}

static mha_status run_family(mha_context* ctx, const mha_attention_call* call,
                             const mha_attention_problem* problem) {
  const mha_family* family = NULL;
  MHA_TRY(mha_attention_choose(ctx, call, problem, NULL, &family));
  return family->forward(ctx, problem);
}

static mha_status run_forward(mha_context* ctx, const void* user) {
  const mha_attention_call* call = user;
  if (!needs_preparation(call)) return run_family(ctx, call, &call->problem);
  mha_attention_problem p = call->problem;
  const mha_padded_outputs outputs = {.by_query = p.out, .by_query_dim = p.value_dim, .lse = p.lse};
  MHA_TRY(mha_attention_prepare(ctx, &p, &outputs, false));
  return run_family(ctx, call, &p);
}

static mha_status check_and_run(mha_context* ctx, mha_attention_call* call) {
  MHA_TRY(mha_attention_check(ctx, call));
  const mha_block run = call->grads != NULL ? mha_attention_run_backward : run_forward;
  // Preparation writes, so a rehearsal must first show that the family will run.
  if (needs_preparation(call)) return mha_scratch_run_block(ctx, run, call);
  const size_t mark = mha_scratch_mark(ctx);
  const mha_status status = run(ctx, call);
  mha_scratch_release(ctx, mark);
  return status;
}

mha_status mha_attention_forward(mha_context* ctx, const mha_attention_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  mha_attention_call call = {.args = args};
  return check_and_run(ctx, &call);
}

mha_status mha_attention_forward_uncut(mha_context* ctx, const mha_attention_args* args) {
  mha_attention_call call = {.args = args, .problem.uncut = true};
  return check_and_run(ctx, &call);
}

mha_status mha_attention_backward(mha_context* ctx, const mha_attention_args* args,
                                  const mha_attention_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  mha_attention_call call = {.args = args, .grads = grads};
  return check_and_run(ctx, &call);
}

mha_status mha_attention_explain(mha_context* ctx, const mha_attention_args* args,
                                 const mha_attention_grads* grads, mha_attention_choice* choice) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, choice);
  // Makes the call itself while measuring, without disturbing a measurement that is under way.
  const mha_mode mode = ctx->mode;
  const size_t peak = ctx->measured_peak;
  ctx->mode = MHA_MODE_MEASURE;
  mha_attention_call call = {.args = args, .grads = grads, .choice = choice};
  const mha_status status = check_and_run(ctx, &call);
  ctx->mode = mode;
  ctx->measured_peak = peak;
  return status;
}
