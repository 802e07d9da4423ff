#include "mha/layers/gate.h"

#include "mha/kernels/gate.h"
#include "mha/private/row_check.h"

mha_status mha_gate_forward(mha_context* ctx, const mha_gate_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_tensor* gate = &args->gate;
  mha_gate_problem p = {0};
  MHA_TRY(
      mha_check_rows(ctx, "gate", gate, MHA_FLOATS, MHA_MAX_ELEMENTWISE_WIDTH, &p.rows, &p.width));
  const mha_operand operands[] = {
      mha_operand_like("gate", gate, MHA_INPUT, gate),
      mha_operand_like("up", &args->up, MHA_INPUT, gate),
      mha_output_like("out", &args->out, MHA_OUTPUT, gate, gate, &args->up)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  if (p.rows == 0 || p.width == 0) return MHA_OK;

  p.gate = mha_rows_of(gate);
  p.up = mha_rows_of(&args->up);
  p.out = mha_rows_of(&args->out);
  return MHA_ON_DEVICE(ctx, mha_gate_forward_cpu, mha_gate_forward_cuda)(ctx, &p);
}

mha_status mha_gate_backward(mha_context* ctx, const mha_gate_args* args,
                             const mha_gate_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  const mha_tensor* gate = &args->gate;
  mha_gate_grad_problem p = {.accumulate = grads->accumulate};
  MHA_TRY(
      mha_check_rows(ctx, "gate", gate, MHA_FLOATS, MHA_MAX_ELEMENTWISE_WIDTH, &p.rows, &p.width));
  const uint32_t output = MHA_OUTPUT | MHA_OPTIONAL;
  const mha_operand operands[] = {
      mha_operand_like("gate", gate, MHA_INPUT, gate),
      mha_operand_like("up", &args->up, MHA_INPUT, gate),
      mha_operand_like("grads.out", &grads->out, MHA_INPUT, gate),
      mha_output_like("grads.gate", &grads->gate, output, gate, &grads->out, gate),
      mha_output_like("grads.up", &grads->up, output, gate, &grads->out, &args->up)};
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  if (p.rows == 0 || p.width == 0) return MHA_OK;

  p.gate = mha_rows_of(gate);
  p.up = mha_rows_of(&args->up);
  p.d_out = mha_rows_of(&grads->out);
  p.d_gate = mha_rows_of(&grads->gate);
  p.d_up = mha_rows_of(&grads->up);
  return MHA_ON_DEVICE(ctx, mha_gate_backward_cpu, mha_gate_backward_cuda)(ctx, &p);
}
