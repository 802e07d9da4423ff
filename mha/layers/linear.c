#include "mha/layers/linear.h"

#include "mha/kernels/gemm.h"
#include "mha/kernels/linear.h"
#include "mha/private/check.h"

static const mha_tensor kAbsent = {0};

// [..., features] as a GEMM operand [1, 1, rows, features]; rank -1 if strides cannot express that.
static mha_tensor as_rows(mha_tensor tensor) {
  if (!mha_is_present(&tensor)) return tensor;
  const int64_t shape[] = {1, 1, mha_row_count(&tensor), tensor.shape[tensor.rank - 1]};
  return mha_tensor_reshape(tensor, 4, shape);
}

// For the operands made by mha_rows_like.
static mha_status check_rows(mha_context* ctx, const mha_operand* operands, size_t count) {
  for (const mha_operand* operand = operands; operand < operands + count; ++operand) {
    const mha_tensor rows = as_rows(*operand->tensor);
    MHA_REQUIRE(ctx, !mha_is_present(&rows) || rows.rank == 4,
                "%s has unevenly spaced rows, expected leading axes that can be viewed as one",
                operand->name);
    if (mha_is_present(&rows)) MHA_TRY(mha_gemm_check_extents(ctx, operand->name, &rows));
  }
  return MHA_OK;
}

// What both directions read, and what the other shapes derive from.
static mha_status check_factors(mha_context* ctx, const mha_linear_args* args) {
  const mha_tensor* x = &args->x;
  const mha_operand input = {.name = "x", .tensor = x, .dtypes = MHA_FLOATS, .rank = MHA_ANY};
  MHA_TRY(mha_check_operands(ctx, &input, 1));
  MHA_REQUIRE(ctx, x->rank >= 1, "x has rank 0, expected 1 to 4");
  const mha_operand weight = {.name = "weight",
                              .tensor = &args->weight,
                              .dtypes = MHA_ONLY(x->dtype),
                              .rank = 2,
                              .shape = {MHA_ANY, x->shape[x->rank - 1]}};
  MHA_TRY(mha_check_operands(ctx, &weight, 1));
  MHA_REQUIRE(ctx, args->split >= MHA_SPLIT_NONE && args->split <= MHA_SPLIT_ROWS,
              "split is %d, expected MHA_SPLIT_NONE, MHA_SPLIT_COLUMNS or MHA_SPLIT_ROWS",
              (int)args->split);
  return mha_collective_check(ctx, args->collective);
}

// The ranks that sum a result under this kind of split; NULL if there is nothing to sum.
static const mha_collective* ranks_for(const mha_linear_args* args, mha_linear_split split) {
  return args->split == split && mha_collective_size(args->collective) > 1 ? args->collective
                                                                           : NULL;
}

static mha_status check_forward(mha_context* ctx, const mha_linear_args* args) {
  MHA_TRY(check_factors(ctx, args));
  const mha_tensor* x = &args->x;
  const int64_t out = args->weight.shape[0];
  const uint32_t summed = ranks_for(args, MHA_SPLIT_ROWS) != NULL ? MHA_CONTIGUOUS : 0;
  mha_operand operands[] = {
      mha_rows_like("out", &args->out, MHA_OUTPUT | summed, x, out),
      mha_rows_like("residual", &args->residual, MHA_OPTIONAL, x, out),
      mha_rows_like("x", x, MHA_INPUT, x, MHA_ANY),
      {"weight", &args->weight, MHA_INPUT, MHA_FLOATS, MHA_ANY, {0}, {0}},
      {"bias", &args->bias, MHA_OPTIONAL, MHA_ONLY(x->dtype) | MHA_ONLY(MHA_F32), 1, {out}, {0}}};
  operands[0].in_place[0] = &args->residual;
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return check_rows(ctx, operands, 3);
}

mha_status mha_linear_forward(mha_context* ctx, const mha_linear_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_TRY(check_forward(ctx, args));
  // What all ranks hold must enter their sum once.
  const mha_collective* ranks = ranks_for(args, MHA_SPLIT_ROWS);
  const bool first = mha_collective_rank(ranks) == 0;
  const mha_gemm product = {.a = as_rows(args->x),
                            .b = mha_gemm_transposed(mha_gemm_operand(args->weight)),
                            .out = as_rows(args->out),
                            .addend = first ? as_rows(args->residual) : kAbsent,
                            .bias = first ? args->bias : kAbsent,
                            .alpha = 1,
                            .beta = 1,
                            .allow_tf32 = args->allow_tf32};
  MHA_TRY(mha_gemm_run(ctx, &product));
  return mha_collective_all_reduce(ctx, ranks, args->out);
}

static mha_status check_backward(mha_context* ctx, const mha_linear_args* args,
                                 const mha_linear_grads* grads) {
  MHA_TRY(check_factors(ctx, args));
  const mha_tensor* x = &args->x;
  const int64_t out = args->weight.shape[0];
  const int64_t in = args->weight.shape[1];
  const uint32_t result = MHA_OUTPUT | MHA_OPTIONAL;
  const uint32_t summed = ranks_for(args, MHA_SPLIT_COLUMNS) != NULL ? MHA_CONTIGUOUS : 0;
  const uint32_t parameter = MHA_ONLY(x->dtype) | MHA_ONLY(MHA_F32);
  mha_operand operands[] = {
      mha_rows_like("grads.x", &grads->x, result | summed, x, in),
      mha_rows_like("grads.x_residual", &grads->x_residual, MHA_OPTIONAL, x, in),
      mha_rows_like("grads.out", &grads->out, MHA_INPUT, x, out),
      mha_rows_like("x", x, MHA_INPUT, x, in),
      {"weight", &args->weight, MHA_INPUT, MHA_FLOATS, MHA_ANY, {0}, {0}},
      {"grads.weight", &grads->weight, result, parameter, 2, {out, in}, {0}},
      {"grads.bias", &grads->bias, result, parameter, 1, {out}, {0}}};
  operands[0].in_place[0] = &grads->x_residual;
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_REQUIRE(ctx, !(grads->accumulate && mha_is_present(&grads->x_residual)),
              "grads.x_residual is given with grads.accumulate, expected only one of them");
  return check_rows(ctx, operands, 4);
}

static mha_status parameter_gradients(mha_context* ctx, const mha_linear_args* args,
                                      const mha_linear_grads* grads) {
  const bool accumulate = grads->accumulate || grads->accumulate_parameters;
  const mha_tensor dout = as_rows(grads->out);
  const mha_tensor dweight = mha_gemm_operand(grads->weight);
  const mha_gemm product = {.a = mha_gemm_transposed(dout),
                            .b = as_rows(args->x),
                            .out = dweight,
                            .addend = accumulate ? dweight : kAbsent,
                            .alpha = 1,
                            .beta = 1,
                            .allow_tf32 = args->allow_tf32};
  MHA_TRY(mha_gemm_run(ctx, &product));
  if (mha_tensor_count(grads->bias) == 0) return MHA_OK;
  const mha_linear_column_sums sums = {mha_tensor_reshape(dout, 2, dout.shape + 2), grads->bias,
                                       accumulate};
  return MHA_ON_DEVICE(ctx, mha_linear_sum_columns_cpu, mha_linear_sum_columns_cuda)(ctx, &sums);
}

typedef struct {
  const mha_linear_args* args;
  const mha_linear_grads* grads;
} backward_call;

static mha_status run_backward(mha_context* ctx, const void* user) {
  const mha_linear_args* args = ((const backward_call*)user)->args;
  const mha_linear_grads* grads = ((const backward_call*)user)->grads;
  if (!mha_is_present(&grads->x)) return parameter_gradients(ctx, args, grads);

  const mha_collective* ranks = ranks_for(args, MHA_SPLIT_COLUMNS);
  const mha_tensor addend = grads->accumulate ? grads->x : grads->x_residual;
  const mha_gemm product = {.a = as_rows(grads->out),
                            .b = mha_gemm_operand(args->weight),
                            .out = as_rows(grads->x),
                            .addend = mha_collective_rank(ranks) == 0 ? as_rows(addend) : kAbsent,
                            .alpha = 1,
                            .beta = 1,
                            .allow_tf32 = args->allow_tf32};
  MHA_TRY(mha_gemm_run(ctx, &product));
  MHA_TRY(mha_collective_begin_all_reduce(ctx, ranks, grads->x));
  const mha_status status = parameter_gradients(ctx, args, grads);
  MHA_TRY(mha_collective_end_all_reduce(ctx, ranks, grads->x));
  return status;
}

mha_status mha_linear_backward(mha_context* ctx, const mha_linear_args* args,
                               const mha_linear_grads* grads) {
  MHA_REQUIRE_POINTER(ctx, args);
  MHA_REQUIRE_POINTER(ctx, grads);
  MHA_TRY(check_backward(ctx, args, grads));
  const backward_call call = {args, grads};
  return mha_scratch_run_block(ctx, run_backward, &call);
}
