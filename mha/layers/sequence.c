#include "mha/layers/sequence.h"

#include "mha/kernels/sequence.h"
#include "mha/private/check.h"

static mha_status run(mha_context* ctx, mha_sequence_problem p) {
  p.items = mha_tensor_count(p.task == MHA_SEQUENCE_MASK ? p.to : p.from);
  p.fault = ctx->fault;
  return MHA_ON_DEVICE(ctx, mha_sequence_cpu, mha_sequence_cuda)(ctx, &p);
}

mha_status mha_add_residual(mha_context* ctx, const mha_add_residual_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_operand operands[] = {
      {"x", &args->x, MHA_INPUT, MHA_FLOATS, MHA_ANY, {0}, {0}},
      mha_output_like("out", &args->out, MHA_OUTPUT, &args->x, &args->x, NULL),
  };
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return run(ctx,
             (mha_sequence_problem){.task = MHA_SEQUENCE_ADD, .from = args->x, .to = args->out});
}

mha_status mha_copy_integers(mha_context* ctx, const mha_copy_integers_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const mha_operand operands[] = {
      {"from", &args->from, MHA_INPUT, MHA_ONLY(MHA_I32) | MHA_ONLY(MHA_I64), MHA_ANY, {0}, {0}},
      mha_output_like("to", &args->to, MHA_OUTPUT, &args->from, &args->from, NULL),
  };
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return run(ctx,
             (mha_sequence_problem){.task = MHA_SEQUENCE_COPY, .from = args->from, .to = args->to});
}

mha_status mha_place_input_ids(mha_context* ctx, const mha_place_input_ids_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const uint32_t i32 = MHA_ONLY(MHA_I32);
  const int64_t batch = args->input_ids.shape[0];
  const mha_operand operands[] = {
      {"input_ids", &args->input_ids, MHA_INPUT, i32, 2, {MHA_ANY, MHA_ANY}, {0}},
      {"lengths", &args->lengths, MHA_INPUT, i32, 1, {batch}, {0}},
      {"ids", &args->ids, MHA_OUTPUT, i32, 2, {MHA_ANY, batch}, {0}},
  };
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return run(ctx, (mha_sequence_problem){.task = MHA_SEQUENCE_PLACE,
                                         .from = args->input_ids,
                                         .to = args->ids,
                                         .lengths = mha_integers_of(&args->lengths)});
}

mha_status mha_gather_output_ids(mha_context* ctx, const mha_gather_output_ids_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const uint32_t i32 = MHA_ONLY(MHA_I32);
  const int64_t steps = args->ids.shape[0];
  const int64_t batch = args->ids.shape[1];
  const mha_operand operands[] = {
      {"ids", &args->ids, MHA_INPUT, i32, 2, {MHA_ANY, MHA_ANY}, {0}},
      {"context_lengths", &args->context_lengths, MHA_INPUT, i32, 1, {batch}, {0}},
      {"out", &args->out, MHA_OUTPUT, i32, 2, {batch, MHA_ANY}, {0}},
  };
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  MHA_REQUIRE(ctx, args->max_context_length >= 0 && args->max_context_length <= steps,
              "max_context_length is %" PRId64 ", expected 0 to the %" PRId64 " steps of ids",
              args->max_context_length, steps);
  return run(ctx, (mha_sequence_problem){.task = MHA_SEQUENCE_GATHER,
                                         .from = args->ids,
                                         .to = args->out,
                                         .lengths = mha_integers_of(&args->context_lengths),
                                         .max_context_length = args->max_context_length});
}

mha_status mha_causal_mask(mha_context* ctx, const mha_causal_mask_args* args) {
  MHA_REQUIRE_POINTER(ctx, args);
  const uint32_t i32 = MHA_ONLY(MHA_I32);
  const uint32_t types = MHA_FLOATS | MHA_ONLY(MHA_BOOL);
  const int64_t batch = args->mask.shape[0];
  const mha_operand operands[] = {
      {"mask", &args->mask, MHA_OUTPUT, types, 3, {MHA_ANY, MHA_ANY, MHA_ANY}, {0}},
      {"query_lengths", &args->query_lengths, MHA_OPTIONAL, i32, 1, {batch}, {0}},
      {"key_lengths", &args->key_lengths, MHA_OPTIONAL, i32, 1, {batch}, {0}},
  };
  MHA_TRY(mha_check_operands(ctx, operands, MHA_COUNT(operands)));
  return run(ctx, (mha_sequence_problem){.task = MHA_SEQUENCE_MASK,
                                         .to = args->mask,
                                         .lengths = mha_integers_of(&args->query_lengths),
                                         .key_lengths = mha_integers_of(&args->key_lengths)});
}
