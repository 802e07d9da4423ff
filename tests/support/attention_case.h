// An attention call described by one line of text, and its comparison with the oracle.
//
//   dtype=bf16 batch=2 queries=130 keys=200 heads=4 kv_heads=2 dim=96 causal dropout=0.1
//
//   sizes      dtype (bf16) batch (2) queries (70) keys (= queries) heads (2) kv_heads (= heads)
//              dim (64) value_dim (= dim) seed
//   as in args causal top_left scale window_left window_right softcap dropout batch_offset
//              head_offset deterministic batch_invariant accumulate
//   drawn      query_lengths key_lengths key_begin key_end alibi sinks d_lse device_rng
//              lengths: both, and equal where the sizes are
//              packed[=q|k], with `unbounded` for no max_query_length or max_key_length
//              islands: per-query windows that jump about every 64 queries, some of them empty
//              key_mask=right|left|holes
//              mask=AXES bias=AXES, such as bhqk, 1hqk or qk; bias_f32
//              bias_hides=inf|huge: the value of some keys' bias, and of some whole rows'
//              spread: the standard deviation of q
//   layout     =head_major|time_major|padded|qkv, which keep rows aligned, or =offset|strided
//   cache      =PAGE_SIZE, or =contiguous; cache_dtype=i8|u8 cache_scales=head|token
//              cache_queries=0|1|2 cache_pointers; its lengths are drawn unless cache_full
//   outputs    grads= any of q, k, v, b(ias), s(inks), or `none`; no_lse; weights
//
// All that lies beyond a length, in a hidden key or in an unused part of the cache is NaN.
#ifndef MHA_TESTS_SUPPORT_ATTENTION_CASE_H_
#define MHA_TESTS_SUPPORT_ATTENTION_CASE_H_

#include <map>
#include <string>

#include "mha/cache.h"
#include "mha/layers/attention.h"
#include "tests/support/attention_oracle.h"
#include "tests/support/tester.h"

namespace mha_test {

// The words of a line. A bare name stands for name=1.
class Description {
 public:
  explicit Description(const std::string& line);
  bool has(const std::string& name) const { return !text(name).empty(); }
  std::string text(const std::string& name, const std::string& otherwise = "") const;
  double number(const std::string& name, double otherwise = 0) const;
  int64_t integer(const std::string& name, int64_t otherwise = 0) const;

 private:
  std::map<std::string, std::string> values_;
};

class AttentionCase {
 public:
  // Makes the tensors on the tester. The same line always gives the same values.
  AttentionCase(Tester* tester, const std::string& line, mha_attention_family family = 0);
  AttentionCase(const AttentionCase&) = delete;
  AttentionCase& operator=(const AttentionCase&) = delete;

  bool has_backward() const { return grads.out.dtype != MHA_ABSENT; }
  // Why the family does not take forward or backward; empty if it does.
  std::string refusal(bool backward);
  // Runs forward, and backward if the case has one and it is wanted, against the oracle.
  testing::AssertionResult check(bool with_backward = true);
  // The values of every output, one after another.
  Array results();

  const Description description;
  mha_attention_args args{};
  mha_attention_grads grads{};
  mha_kv_cache cache{};
  AttentionInputs inputs;

 private:
  struct Side;
  Side draw_side(const std::string& name, int64_t longest, bool packed, bool has_lengths);
  void draw_masks();
  void draw_bias();
  void draw_dropout();
  void draw_data(const Side& queries, const Side& keys);
  void draw_cache();
  void draw_gradients();
  Array draw_tokens(const Shape& shape, bool are_keys, double deviation);
  Shape score_shape(const std::string& axes) const;
  Layout layout(int64_t variant = 0) const;
  mha_tensor gradient(const Array& like, mha_dtype dtype, const Layout& layout, Array* start);

  Tester& t_;
  mha_dtype dtype_;
  int64_t batch_, queries_, keys_, heads_, kv_heads_, dim_, value_dim_;
  mha_tensor weights_{};
  AttentionResults start_;  // what the gradients held, with `accumulate`
};

}  // namespace mha_test

#endif  // MHA_TESTS_SUPPORT_ATTENTION_CASE_H_
