#include "mha/layers/attention_merge.h"

#include "tests/support/attention_case.h"

namespace mha_test {
namespace {

using AttentionMerge = BackendTest;
MHA_ON_EVERY_BACKEND(AttentionMerge);

TEST_P(AttentionMerge, MergedPartsEqualTheWhole) {
  for (const char* dtype : {"f32", "bf16"}) {
    AttentionCase c(
        this, std::string("queries=9 keys=30 dim=40 causal top_left layout=padded dtype=") + dtype);
    const AttentionResults exact = attention_oracle(c.inputs);
    const AttentionResults naive = attention_oracle(c.inputs, Rounding(c.args.q.dtype));
    const mha_tensor total = output_of(MHA_F32, Array::full(exact.out.shape, kNaN));
    const mha_tensor total_lse = output_of(MHA_F32, Array::full(exact.lse.shape, -kInfinity));
    // Some queries see nothing of the second part, and none sees the third.
    for (const auto& [begin, end] : {std::pair{0.0, 4.0}, {4, 20}, {20, 30}}) {
      c.args.key_begin = input_of(MHA_I32, Array({1}, {begin}));
      c.args.key_end = input_of(MHA_I32, Array({1}, {end}));
      const mha_attention_merge_args merge = {total,      total_lse, c.args.out,
                                              c.args.lse, total,     total_lse};
      ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
      ASSERT_TRUE(ok(mha_attention_merge(ctx, &merge)));
    }
    EXPECT_TRUE(is_accurate(read(total), c.args.q.dtype, exact.out, naive.out));
    EXPECT_TRUE(accurate(total_lse, exact.lse, naive.lse));
  }
}

TEST_P(AttentionMerge, MergeGradientsMatchFiniteDifferences) {
  const Shape out = {2, 3, 2, 37};
  const Shape lse = {2, 2, 3};
  const mha_attention_merge_args a = {
      input(MHA_F32, out, Layout().step(2)), input(MHA_F32, lse),  input(MHA_F32, out),
      input(MHA_F32, lse, Layout().pad(1)),  output(MHA_F32, out), output(MHA_F32, lse)};
  mha_attention_merge_grads g = {input(MHA_F32, out),
                                 input(MHA_F32, lse),
                                 output(MHA_F32, out),
                                 output(MHA_F32, lse),
                                 output(MHA_F32, out),
                                 output(MHA_F32, lse),
                                 false};
  const auto loss = [&] {
    EXPECT_TRUE(ok(mha_attention_merge(ctx, &a)));
    return dot(read(a.out), read(g.out)) + dot(read(a.lse), read(g.lse));
  };
  ASSERT_TRUE(ok(mha_attention_merge_backward(ctx, &a, &g)));
  EXPECT_TRUE(is_gradient(g.a_out, a.a_out, loss));
  EXPECT_TRUE(is_gradient(g.a_lse, a.a_lse, loss));
  EXPECT_TRUE(is_gradient(g.b_out, a.b_out, loss));
  EXPECT_TRUE(is_gradient(g.b_lse, a.b_lse, loss));

  const Array once = read_all({g.a_out, g.a_lse, g.b_out, g.b_lse});
  g.accumulate = true;
  ASSERT_TRUE(ok(mha_attention_merge_backward(ctx, &a, &g)));
  EXPECT_TRUE(is_near(read_all({g.a_out, g.a_lse, g.b_out, g.b_lse}), once + once, 1e-6));

  g.accumulate = false;
  write(a.b_lse, Array::full(lse, -kInfinity));
  write(a.b_out, Array::full(out, kNaN));
  ASSERT_TRUE(ok(mha_attention_merge_backward(ctx, &a, &g)));
  EXPECT_TRUE(is_same(read_all({g.a_out, g.a_lse}), read_all({g.out, g.lse})));
  EXPECT_TRUE(is_same(read(g.b_out), Array::zeros(out)));
  EXPECT_TRUE(is_same(read(g.b_lse), Array::zeros(lse)));
}

}  // namespace
}  // namespace mha_test
