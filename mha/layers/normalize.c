#include "mha/layers/normalize.h"

#include <float.h>

#include "mha/kernels/normalize.h"
#include "mha/private/row_check.h"

static mha_operand statistic(const char* name, const mha_tensor* tensor, uint32_t flags,
                             uint32_t rows) {
  return (mha_operand){name, tensor, flags | MHA_CONTIGUOUS, MHA_ONLY(MHA_F32), 1, {rows}, {NULL}};
}

mha_status mha_normalize_forward(mha_context* ctx, const mha_normalize_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_tensor* x = &args->x;
  mha_normalize_problem p = {.rms = args->rms};
  MHA_TRY(mha_check_rows(ctx, "x", x, MHA_FLOATS, MHA_MAX_SUMMED_WIDTH, &p.rows, &p.width));
  const mha_operand operands[] = {
      mha_operand_like("x", x, MHA_INPUT, x),
      mha_operand_like("residual", &args->residual, MHA_OPTIONAL, x),
      mha_parameter_of("weight", &args->weight, MHA_INPUT, x),
      mha_parameter_of("bias", &args->bias, MHA_INPUT, x),
      mha_parameter_of("x_bias", &args->x_bias, MHA_INPUT, x),
      mha_output_like("out", &args->out, MHA_OUTPUT, x, x, &args->residual),
      mha_output_like("sum", &args->sum, MHA_OUTPUT | MHA_OPTIONAL, x, x, &args->residual),
      statistic("mean", &args->mean, MHA_OUTPUT | MHA_OPTIONAL, p.rows),
      statistic("rstd", &args->rstd, MHA_OUTPUT | MHA_OPTIONAL, p.rows)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_REQUIRE(ctx, args->epsilon >= 0 && args->epsilon <= FLT_MAX,
              "epsilon is %g, expected a finite number that is not negative",
              (double)args->epsilon);
  MHA_TRY(mha_check_row_dropout(ctx, "dropout", args->dropout, &args->rng, args->row_offset, 0,
                                &p.dropout));

  p.x = mha_rows_of(x);
  p.x_bias = mha_rows_of(&args->x_bias);
  p.residual = mha_rows_of(&args->residual);
  p.weight = mha_rows_of(&args->weight);
  p.bias = mha_rows_of(&args->bias);
  p.sum = mha_rows_of(&args->sum);
  p.out = mha_rows_of(&args->out);
  p.mean = mha_is_present(&args->mean) ? args->mean.data : NULL;
  p.rstd = mha_is_present(&args->rstd) ? args->rstd.data : NULL;
  p.epsilon = args->epsilon > 0 ? args->epsilon : 1e-5F;
  return MHA_ON_DEVICE(ctx, mha_normalize_forward_cpu, mha_normalize_forward_cuda)(ctx, &p);
}

mha_status mha_normalize_backward(mha_context* ctx, const mha_normalize_args* args,
                                  const mha_normalize_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  const bool reads_sum = mha_is_present(&args->sum) || mha_is_present(&args->residual) ||
                         mha_is_present(&args->x_bias) || args->dropout > 0;
  const char* name = reads_sum ? "sum" : "x";
  const mha_tensor* sum = reads_sum ? &args->sum : &args->x;
  mha_normalize_grad_problem p = {
      .accumulate = grads->accumulate,
      .accumulate_parameters = grads->accumulate || grads->accumulate_parameters};
  MHA_TRY(mha_check_row_dropout(ctx, "dropout", args->dropout, &args->rng, args->row_offset, 0,
                                &p.dropout));
  MHA_TRY(mha_check_rows(ctx, name, sum, MHA_FLOATS, MHA_MAX_SUMMED_WIDTH, &p.rows, &p.width));
  const uint32_t output = MHA_OUTPUT | MHA_OPTIONAL;
  const mha_operand operands[] = {
      mha_operand_like(name, sum, MHA_INPUT, sum),
      mha_parameter_of("weight", &args->weight, MHA_INPUT, sum),
      statistic("mean", &args->mean, args->rms ? MHA_OPTIONAL : MHA_INPUT, p.rows),
      statistic("rstd", &args->rstd, MHA_INPUT, p.rows),
      mha_operand_like("grads.out", &grads->out, MHA_INPUT, sum),
      mha_operand_like("grads.sum", &grads->sum, MHA_OPTIONAL, sum),
      mha_output_like("grads.x", &grads->x, output, sum, &grads->out, &grads->sum),
      mha_output_like("grads.residual", &grads->residual, output, sum, &grads->out, &grads->sum),
      mha_parameter_of("grads.weight", &grads->weight, MHA_OUTPUT, sum),
      mha_parameter_of("grads.bias", &grads->bias, MHA_OUTPUT, sum),
      mha_parameter_of("grads.x_bias", &grads->x_bias, MHA_OUTPUT, sum)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));

  p.sum = mha_rows_of(sum);
  p.weight = mha_rows_of(&args->weight);
  p.mean = args->rms ? NULL : args->mean.data;
  p.rstd = args->rstd.data;
  p.d_out = mha_rows_of(&grads->out);
  p.d_sum = mha_rows_of(&grads->sum);
  p.d_x = mha_rows_of(&grads->x);
  p.d_residual = mha_rows_of(&grads->residual);
  p.d_parameters[MHA_NORM_WEIGHT] = mha_rows_of(&grads->weight);
  p.d_parameters[MHA_NORM_BIAS] = mha_rows_of(&grads->bias);
  p.d_parameters[MHA_NORM_X_BIAS] = mha_rows_of(&grads->x_bias);
  if (p.width == 0) return MHA_OK;
  const size_t mark = mha_scratch_mark(ctx);
  const mha_status status =
      MHA_ON_DEVICE(ctx, mha_normalize_backward_cpu, mha_normalize_backward_cuda)(ctx, &p);
  mha_scratch_release(ctx, mark);
  return status;
}
