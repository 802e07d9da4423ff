// A run of attention calls from C. bench/host.py loads it as a library and holds the clock.
#include "mha/layers/attention.h"
#include "mha/layers/dropout.h"

enum { kHeads = 2, kDim = 64 };

// The least that a call can cost: one kernel with a few bytes of arguments, and nothing to check.
mha_status bench_bare_launches(mha_context* ctx, uint64_t* state, int64_t calls) {
  for (int64_t i = 0; i < calls; ++i) MHA_TRY(mha_dropout_advance_rng(ctx, state, 1));
  return MHA_OK;
}

// `memory` has nine rows of `row_bytes`, one for each tensor. Call i has queries + i * step
// queries.
mha_status bench_attention_calls(mha_context* ctx, char* memory, int64_t row_bytes, int64_t calls,
                                 int64_t queries, int64_t step, int64_t keys, int64_t backward) {
  for (int64_t i = 0; i < calls; ++i, queries += step) {
    const mha_attention_args args = {
        .q = mha_tensor_4d(memory, MHA_BF16, 1, queries, kHeads, kDim),
        .k = mha_tensor_4d(memory + row_bytes, MHA_BF16, 1, keys, kHeads, kDim),
        .v = mha_tensor_4d(memory + 2 * row_bytes, MHA_BF16, 1, keys, kHeads, kDim),
        .out = mha_tensor_4d(memory + 3 * row_bytes, MHA_BF16, 1, queries, kHeads, kDim),
        .lse = mha_tensor_3d(memory + 4 * row_bytes, MHA_F32, 1, kHeads, queries),
        .causal = true};
    if (!backward) {
      MHA_TRY(mha_attention_forward(ctx, &args));
      continue;
    }
    mha_attention_grads grads = {.out = args.out, .q = args.q, .k = args.k, .v = args.v};
    grads.out.data = memory + 5 * row_bytes;
    grads.q.data = memory + 6 * row_bytes;
    grads.k.data = memory + 7 * row_bytes;
    grads.v.data = memory + 8 * row_bytes;
    MHA_TRY(mha_attention_backward(ctx, &args, &grads));
  }
  return MHA_OK;
}
