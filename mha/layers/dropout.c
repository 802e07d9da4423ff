#include "mha/layers/dropout.h"

#include "mha/kernels/dropout.h"
#include "mha/private/row_check.h"

static mha_status check_options(mha_context* ctx, const mha_dropout_args* args,
                                mha_row_dropout* dropout) {
  MHA_REQUIRE(ctx,
              args->activation >= MHA_ACTIVATION_NONE && args->activation <= MHA_ACTIVATION_GELU,
              "activation is %d, expected one of MHA_ACTIVATION_*", (int)args->activation);
  return mha_check_row_dropout(ctx, "rate", args->rate, &args->rng, args->row_offset,
                               args->column_offset, dropout);
}

mha_status mha_dropout_forward(mha_context* ctx, const mha_dropout_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_tensor* x = &args->x;
  mha_dropout_problem p = {.activation = args->activation};
  MHA_TRY(mha_check_rows(ctx, "x", x, MHA_FLOATS, MHA_MAX_ELEMENTWISE_WIDTH, &p.rows, &p.width));
  const mha_operand operands[] = {
      mha_operand_like("x", x, MHA_INPUT, x), mha_parameter_of("bias", &args->bias, MHA_INPUT, x),
      mha_operand_like("residual", &args->residual, MHA_OPTIONAL, x),
      mha_output_like("out", &args->out, MHA_OUTPUT, x, x, &args->residual)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_TRY(check_options(ctx, args, &p.dropout));
  if (p.rows == 0 || p.width == 0) return MHA_OK;

  p.x = mha_rows_of(x);
  p.bias = mha_rows_of(&args->bias);
  p.residual = mha_rows_of(&args->residual);
  p.out = mha_rows_of(&args->out);
  return MHA_ON_DEVICE(ctx, mha_dropout_forward_cpu, mha_dropout_forward_cuda)(ctx, &p);
}

mha_status mha_dropout_backward(mha_context* ctx, const mha_dropout_args* args,
                                const mha_dropout_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  const mha_tensor absent = {0};
  const bool activates = args->activation != MHA_ACTIVATION_NONE;
  const mha_tensor* x = activates ? &args->x : &absent;
  const mha_tensor* bias = activates ? &args->bias : &absent;
  const mha_tensor* d_out = &grads->out;
  mha_dropout_grad_problem p = {
      .accumulate = grads->accumulate,
      .accumulate_parameters = grads->accumulate || grads->accumulate_parameters,
      .activation = args->activation};
  MHA_TRY(check_options(ctx, args, &p.dropout));
  MHA_TRY(mha_check_rows(ctx, "grads.out", d_out, MHA_FLOATS, MHA_MAX_ELEMENTWISE_WIDTH, &p.rows,
                         &p.width));
  const mha_operand operands[] = {
      mha_operand_like("grads.out", d_out, MHA_INPUT, d_out),
      mha_operand_like("x", x, activates ? MHA_INPUT : MHA_OPTIONAL, d_out),
      mha_parameter_of("bias", bias, MHA_INPUT, d_out),
      mha_output_like("grads.x", &grads->x, MHA_OUTPUT | MHA_OPTIONAL, d_out, d_out, NULL),
      mha_parameter_of("grads.bias", &grads->bias, MHA_OUTPUT, d_out)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  if (p.width == 0) return MHA_OK;

  p.x = mha_rows_of(x);
  p.bias = mha_rows_of(bias);
  p.d_out = mha_rows_of(d_out);
  p.d_x = mha_rows_of(&grads->x);
  p.d_bias = mha_rows_of(&grads->bias);
  const size_t mark = mha_scratch_mark(ctx);
  const mha_status status =
      MHA_ON_DEVICE(ctx, mha_dropout_backward_cpu, mha_dropout_backward_cuda)(ctx, &p);
  mha_scratch_release(ctx, mark);
  return status;
}

mha_status mha_dropout_mask(mha_context* ctx, const mha_dropout_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_tensor* out = &args->out;
  mha_dropout_problem p = {0};
  MHA_TRY(mha_check_rows(ctx, "out", out, MHA_ONLY(MHA_BOOL) | MHA_ONLY(MHA_U8),
                         MHA_MAX_ELEMENTWISE_WIDTH, &p.rows, &p.width));
  const mha_operand operand = mha_operand_like("out", out, MHA_OUTPUT, out);
  MHA_TRY(mha_check_operands(ctx, &operand, 1));
  MHA_TRY(check_options(ctx, args, &p.dropout));
  if (p.rows == 0 || p.width == 0) return MHA_OK;

  p.out = mha_rows_of(out);
  return MHA_ON_DEVICE(ctx, mha_dropout_mask_cpu, mha_dropout_mask_cuda)(ctx, &p);
}

static mha_status update_rng(mha_context* ctx, const char* name, const mha_rng_update* update) {
  const mha_tensor to = mha_tensor_1d(update->to, MHA_I64, 2);
  const mha_operand operand = mha_operand_like(name, &to, MHA_OUTPUT, &to);
  MHA_TRY(mha_check_operands(ctx, &operand, 1));
  return MHA_ON_DEVICE(ctx, mha_dropout_update_rng_cpu, mha_dropout_update_rng_cuda)(ctx, update);
}

mha_status mha_dropout_advance_rng(mha_context* ctx, uint64_t* device_state, uint64_t steps) {
  MHA_REQUIRE_POINTER(ctx, ctx);
  const mha_rng_update update = {.offset = steps, .from = device_state, .to = device_state};
  return update_rng(ctx, "device_state", &update);
}

mha_status mha_dropout_snapshot_rng(mha_context* ctx, const mha_rng* rng, uint64_t* snapshot) {
  MHA_REQUIRE_POINTER(ctx, rng);
  MHA_TRY(mha_check_rng(ctx, rng));
  const mha_rng_update update = {rng->seed, rng->offset, rng->device_state, snapshot};
  return update_rng(ctx, "snapshot", &update);
}
