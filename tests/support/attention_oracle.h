// Attention in float64, straight from the formulas of mha/layers/attention.h.
#ifndef MHA_TESTS_SUPPORT_ATTENTION_ORACLE_H_
#define MHA_TESTS_SUPPORT_ATTENTION_ORACLE_H_

#include "tests/support/array.h"

namespace mha_test {

// Where one sequence's queries or keys lie: `count` rows from `start`, at one index of the batch
// axis.
struct TokenRows {
  int64_t slice, start, count;
};

struct Sequence {
  TokenRows queries, keys;
  int64_t shift;  // position(i) = i + shift
};

// Arrays are shaped like their namesakes in mha_attention_args, and may be absent where those may.
struct AttentionInputs {
  std::vector<Sequence> sequences;
  Array q, k, v;
  double scale = 1;
  bool causal = false;
  int64_t window_left = 0, window_right = 0;
  Array key_mask, key_begin, key_end, mask, bias, alibi_slopes, sinks;
  double softcap = 0;
  double dropout = 0;
  Array keep;  // [batch, heads, queries, keys]

  // For backward, which runs if d_out is present.
  Array d_out, d_lse;
  // What backward reads as forward's result, if that is not the oracle's own.
  Array stored_out;
  bool wants_weights = false;
};

struct AttentionResults {
  Array out, lse;
  Array weights;  // shaped like `keep`, which must then be present
  Array d_q, d_k, d_v, d_bias, d_sinks;
  // Each gradient of a score is a difference. This is the largest of its two terms.
  double largest_term = 0;
};

AttentionResults attention_oracle(const AttentionInputs& in, const Rounding& round = Rounding());

}  // namespace mha_test

#endif  // MHA_TESTS_SUPPORT_ATTENTION_ORACLE_H_
