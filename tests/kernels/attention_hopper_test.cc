// The Hopper family's own paths: the biased variant, which takes calls with more than 64 keys, the
// packing that feeds it, and the cutting of work for a GPU that it would not fill.
// tests/support/attention_case.h explains the lines.
#include <cmath>
#include <future>

#include "tests/simulator/simulator.h"
#include "tests/support/attention_fixture.h"

namespace mha_test {
namespace {

class HopperAttention : public FamilyTest {
 protected:
  size_t scratch_of(const std::string& line) {
    AttentionCase c(this, line, family);
    EXPECT_EQ(mha_scratch_begin_measuring(ctx), MHA_OK);
    EXPECT_EQ(mha_attention_forward(ctx, &c.args), MHA_OK);
    return mha_scratch_end_measuring(ctx);
  }
};
INSTANTIATE_TEST_SUITE_P(, HopperAttention,
                         testing::Values(Target{backends().back(), MHA_ATTENTION_HOPPER}),
                         testing::PrintToStringParamName());

TEST_P(HopperAttention, ReadsAnAlignedBias) {
  check_all({"bias=bhqk lengths", "bias=1hqk batch=3 heads=2 queries=30 dtype=f16",
             "bias=qk queries=200 keys=264 dim=128 causal", "bias=bhqk packed dropout=0.2 dim=72",
             "bias=b1qk bias_hides=huge key_mask=holes deterministic",
             "bias=qk bias_hides=huge dtype=f16 dim=128 sinks",
             "bias=bhqk bias_hides=inf heads=2 kv_heads=1 window_left=40 scale=-0.1",
             "bias=hqk queries=1 grads=b"},
            "heads=1 queries=140 keys=136");
}

TEST_P(HopperAttention, PacksWhatIsShared) {
  check_all({"mask=b1qk", "mask=qk keys=144 dtype=f16 causal", "bias=b11k key_lengths dim=128",
             "bias=qk bias_hides=huge mask=11qk layout=padded", "mask=1hqk batch=4 heads=2 packed",
             "bias=q1 dropout=0.3", "mask=b1q1 bias=k"},
            "batch=2 heads=4 kv_heads=2 queries=37 keys=131 dim=32");
}

TEST_P(HopperAttention, TakesAlibiAndASoftCap) {
  check_all({"alibi causal", "alibi top_left key_lengths dim=128 dropout=0.1", "softcap=2 spread=3",
             "softcap=5 alibi bias=1hqk dtype=f16"},
            "batch=1 queries=140 keys=264");
}

TEST_P(HopperAttention, PacksOnlyWhereFourHeadsShare) {
  const std::string line = "batch=1 queries=32 keys=131 mask=qk grads=none heads=";
  EXPECT_EQ(scratch_of(line + "3"), 0);
  EXPECT_GE(scratch_of(line + "4"), 32 * 136 * 2);
  EXPECT_EQ(scratch_of(line + "4 batch_invariant"), 0);
}

TEST_P(HopperAttention, DoesWithoutPackingInAScratchThatIsTooSmall) {
  const std::string line = "batch=1 heads=4 queries=100 keys=72 dim=8 mask=qk";
  AttentionCase c(this, line, family);
  const size_t packed = scratch_of(line);
  for (const size_t size : {packed - 256, packed}) {  // Backward needs more in either case.
    ASSERT_EQ(mha_scratch_wrap(ctx, bytes(size), size), MHA_OK);
    EXPECT_TRUE(c.check());
  }
  EXPECT_EQ(mha_scratch_wrap(ctx, nullptr, 0), MHA_OK);
}

TEST_P(HopperAttention, HidesANaNKeyAndShowsAVisibleOne) {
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

// Such a call reaches the driver, for its tensor maps, before it reaches the runtime.
TEST_P(HopperAttention, APlainCallMayBeTheFirstOfItsThread) {
  AttentionCase c(this, "batch=1 heads=2 queries=20 keys=70 dim=16 grads=none", family);
  const auto forward = [&] { return mha_attention_forward(ctx, &c.args); };
  ASSERT_TRUE(ok(forward()));
  const Array expected = read(c.args.out);
  write(c.args.out, Array::zeros(expected.shape));
  ASSERT_TRUE(ok(std::async(std::launch::async, forward).get()));
  EXPECT_TRUE(is_same(read(c.args.out), expected));
}

// The simulated GPU is otherwise too small for any call to leave SMs free.
void check_on_a_large_gpu(Backend backend, const std::string& defaults, bool has_parts,
                          std::initializer_list<const char*> lines) {
  const mha::simulator::Pose pose({90, 91, 32});
  Tester t(backend);
  for (const char* line : lines) {
    SCOPED_TRACE(defaults + " " + line);
    AttentionCase c(&t, "grads=none batch=1 " + defaults + " " + line, MHA_ATTENTION_HOPPER);
    ASSERT_EQ(mha_scratch_begin_measuring(t.ctx), MHA_OK);
    EXPECT_EQ(mha_attention_forward(t.ctx, &c.args), MHA_OK);
    EXPECT_EQ(mha_scratch_end_measuring(t.ctx) > 0, has_parts);
    EXPECT_TRUE(c.check());
    t.clear();
  }
}

TEST_P(HopperAttention, CutsLongKeysIntoParts) {
  check_on_a_large_gpu(
      backend, "heads=2 kv_heads=1 queries=20 keys=1600 dim=16", true,
      {"spread=6", "dtype=f16 dim=128 causal sinks no_lse",
       "heads=1 dim=8 value_dim=136 dropout=0.2", "batch=3 key_lengths query_lengths sinks causal",
       "batch=3 packed alibi softcap=4", "heads=4 mask=qk key_mask=holes", "key_begin key_end",
       "causal top_left", "heads=1 queries=1100 keys=1100 causal dim=8",
       "queries=100 cache=16 cache_full causal"});
}

TEST_P(HopperAttention, PartsWeighTiedHugeScoresByTheirCount) {
  constexpr int64_t kQueries = 20, kKeys = 1600, kDim = 8;
  const mha::simulator::Pose pose({90, 91, 32});
  Tester t(backend);
  for (const double size : {1e2, 1e4, 1e15}) {
    // The best key comes once at the start, with value 4, and three times at the end, with 0.
    Array k = Array::zeros({1, kKeys, 1, kDim}), v = k;
    for (const int64_t key : {kKeys - 3, kKeys - 2, kKeys - 1, int64_t{0}}) k[key * kDim] = size;
    for (int64_t i = 0; i < kDim; ++i) v[i] = 4;
    mha_attention_args args{};
    args.q = t.input_of(MHA_BF16, Array::full({1, kQueries, 1, kDim}, size));
    args.k = t.input_of(MHA_BF16, k);
    args.v = t.input_of(MHA_BF16, v);
    args.out = t.output(MHA_BF16, {1, kQueries, 1, kDim});
    args.family = family;
    ASSERT_TRUE(t.ok(mha_attention_forward(t.ctx, &args)));
    EXPECT_TRUE(is_same(t.read(args.out), Array::full({1, kQueries, 1, kDim}, 1))) << size;
  }
}

TEST_P(HopperAttention, KeepsKeysWholeWhereItMust) {
  check_on_a_large_gpu(backend, "heads=1 queries=140 keys=1600 dim=16", false,
                       {"batch_invariant", "causal window_left=100", "keys=1024 dim=72"});
}

// Items of one step follow each other closely, so a buffer that is refilled too early shows.
TEST_P(HopperAttention, ShortItemsGiveTheSameBitsEveryTime) {
  if (!on_gpu()) GTEST_SKIP() << "for a GPU only";
  for (const std::string line : {"dim=128", "dim=64 dropout=0.1", "dim=128 bias=qk"}) {
    AttentionCase c(this, "batch=1 heads=32 kv_heads=1 queries=2048 keys=128 grads=none " + line,
                    family);
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    const Array expected = read(c.args.out);
    for (int run = 0; run < 5; ++run) {
      ASSERT_EQ(mha_attention_forward(ctx, &c.args), MHA_OK);
      ASSERT_TRUE(is_same(read(c.args.out), expected)) << line;
    }
    clear();
  }
}

}  // namespace
}  // namespace mha_test
