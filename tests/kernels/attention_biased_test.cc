// Hopper's biased variant, which takes calls with more than 64 keys, and the packing that feeds it.
// tests/support/attention_case.h explains the lines.
#include <cmath>

#include "tests/support/attention_fixture.h"

namespace mha_test {
namespace {

class BiasedAttention : public FamilyTest {
 protected:
  size_t scratch_of(const std::string& line) {
    AttentionCase c(this, line, family);
    EXPECT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
    EXPECT_EQ(mha_attention_forward(ctx, &c.args), MHA_OK);
    return mha_scratch_end_measuring(ctx);
  }
};
INSTANTIATE_TEST_SUITE_P(, BiasedAttention,
                         testing::Values(Target{backends().back(), MHA_ATTENTION_HOPPER}),
                         testing::PrintToStringParamName());

TEST_P(BiasedAttention, ReadsAnAlignedBias) {
  check_all({"bias=bhqk lengths", "bias=1hqk batch=3 heads=2 queries=30 dtype=f16",
             "bias=qk queries=200 keys=264 dim=128 causal", "bias=bhqk packed dropout=0.2 dim=72",
             "bias=b1qk bias_hides=huge key_mask=holes deterministic",
             "bias=qk bias_hides=huge dtype=f16 dim=128 sinks",
             "bias=bhqk bias_hides=inf heads=2 kv_heads=1 window_left=40 scale=-0.1",
             "bias=hqk queries=1 grads=b"},
            "heads=1 queries=140 keys=136");
}

TEST_P(BiasedAttention, PacksWhatIsShared) {
  check_all({"mask=b1qk", "mask=qk keys=144 dtype=f16 causal", "bias=b11k key_lengths dim=128",
             "bias=qk bias_hides=huge mask=11qk layout=padded", "mask=1hqk batch=4 heads=2 packed",
             "bias=q1 dropout=0.3", "mask=b1q1 bias=k"},
            "batch=2 heads=4 kv_heads=2 queries=37 keys=131 dim=32");
}

TEST_P(BiasedAttention, TakesAlibiAndASoftCap) {
  check_all({"alibi causal", "alibi top_left key_lengths dim=128 dropout=0.1", "softcap=2 spread=3",
             "softcap=5 alibi bias=1hqk dtype=f16"},
            "batch=1 queries=140 keys=264");
}

TEST_P(BiasedAttention, PacksOnlyWhereFourHeadsShare) {
  const std::string line = "batch=1 queries=32 keys=131 mask=qk grads=none heads=";
  EXPECT_EQ(scratch_of(line + "3"), 0);
  EXPECT_GE(scratch_of(line + "4"), 32 * 136 * 2);
  EXPECT_EQ(scratch_of(line + "4 batch_invariant"), 0);
}

TEST_P(BiasedAttention, DoesWithoutPackingInAScratchThatIsTooSmall) {
  const std::string line = "batch=1 heads=4 queries=100 keys=72 dim=8 mask=qk";
  AttentionCase c(this, line, family);
  const size_t packed = scratch_of(line);
  for (const size_t size : {packed - 256, packed}) {  // Backward needs more in either case.
    ASSERT_EQ(mha_scratch_wrap(ctx, bytes(size), size), MHA_OK);
    EXPECT_TRUE(c.check());
  }
  EXPECT_EQ(mha_scratch_wrap(ctx, nullptr, 0), MHA_OK);
}

TEST_P(BiasedAttention, HidesANaNKeyAndShowsAVisibleOne) {
  constexpr int64_t kQueries = 20, kKeys = 200, kHeads = 4, kDim = 8;
  for (const std::string term : {"mask", "bias"}) {
    AttentionCase c(this, "batch=1 heads=4 queries=20 keys=200 dim=8 grads=none " + term + "=qk",
                    family);
    const bool is_mask = term == "mask";
    // Only the last query sees key 150.
    Array terms = Array::full({kQueries, kKeys}, is_mask ? 1 : 0);
    for (int64_t i = 0; i < kQueries - 1; ++i) terms[i * kKeys + 150] = is_mask ? 0 : -kInfinity;
    write(is_mask ? c.args.mask : c.args.bias, terms);
    const mha_tensor hidden = mha_tensor_slice(c.args.out, 1, 0, kQueries - 1);
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    const Array expected = read(hidden);

    write(mha_tensor_slice(c.args.k, 1, 150, 1), Array::full({1, 1, kHeads, kDim}, kNaN));
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    EXPECT_TRUE(is_same(read(hidden), expected)) << term;
    EXPECT_TRUE(is_same(read(mha_tensor_select(c.args.out, 1, kQueries - 1)),
                        Array::full({1, kHeads, kDim}, kNaN)))
        << term;
    clear();
  }
}

}  // namespace
}  // namespace mha_test
