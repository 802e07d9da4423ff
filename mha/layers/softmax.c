#include "mha/layers/softmax.h"

#include <math.h>

#include "mha/kernels/softmax.h"
#include "mha/private/row_check.h"

static mha_status check_scale(mha_context* ctx, float given, float* scale) {
  MHA_REQUIRE(ctx, isfinite(given), "scale is %g, expected a finite number", (double)given);
  *scale = given != 0 ? given : 1;
  return MHA_OK;
}

mha_status mha_softmax_forward(mha_context* ctx, const mha_softmax_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_tensor* x = &args->x;
  mha_softmax_problem p = {0};
  MHA_TRY(mha_check_rows(ctx, "x", x, MHA_FLOATS, MHA_MAX_SUMMED_WIDTH, &p.rows, &p.width));
  mha_operand mask = mha_operand_like("mask", &args->mask, MHA_OPTIONAL | MHA_BROADCAST, x);
  mask.dtypes |= MHA_ONLY(MHA_F32) | MHA_ONLY(MHA_BOOL);
  const mha_operand operands[] = {mha_operand_like("x", x, MHA_INPUT, x), mask,
                                  mha_output_like("out", &args->out, MHA_OUTPUT, x, x, NULL)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_TRY(check_scale(ctx, args->scale, &p.scale));
  if (p.rows == 0 || p.width == 0) return MHA_OK;

  const mha_tensor full_mask = mha_tensor_broadcast(args->mask, x->rank, x->shape);
  p.x = mha_rows_of(x);
  p.mask = mha_rows_of(&full_mask);
  p.out = mha_rows_of(&args->out);
  p.queries = x->rank > 1 ? (uint32_t)x->shape[x->rank - 2] : 1;
  p.by_queries = mha_divider_of(p.queries);
  p.first_visible = p.width;
  if (args->causal) p.first_visible = args->top_left ? 1 : p.width - p.queries + 1;
  return MHA_ON_DEVICE(ctx, mha_softmax_forward_cpu, mha_softmax_forward_cuda)(ctx, &p);
}

mha_status mha_softmax_backward(mha_context* ctx, const mha_softmax_args* args,
                                const mha_softmax_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  const mha_tensor* out = &args->out;
  mha_softmax_grad_problem p = {.accumulate = grads->accumulate};
  MHA_TRY(mha_check_rows(ctx, "out", out, MHA_FLOATS, MHA_MAX_SUMMED_WIDTH, &p.rows, &p.width));
  const mha_operand operands[] = {
      mha_operand_like("out", out, MHA_INPUT, out),
      mha_operand_like("grads.out", &grads->out, MHA_INPUT, out),
      mha_output_like("grads.x", &grads->x, MHA_OUTPUT | MHA_OPTIONAL, out, &grads->out, NULL)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_TRY(check_scale(ctx, args->scale, &p.scale));
  if (mha_tensor_count(grads->x) == 0) return MHA_OK;

  p.out = mha_rows_of(out);
  p.d_out = mha_rows_of(&grads->out);
  p.d_x = mha_rows_of(&grads->x);
  return MHA_ON_DEVICE(ctx, mha_softmax_backward_cpu, mha_softmax_backward_cuda)(ctx, &p);
}
