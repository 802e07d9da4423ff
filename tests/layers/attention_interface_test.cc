// Attention's checks, its choice of family, and its gradients by finite differences.
#include <cmath>

#include "tests/simulator/simulator.h"
#include "tests/support/attention_case.h"

namespace mha_test {
namespace {

using AttentionInterface = BackendTest;
MHA_ON_EVERY_BACKEND(AttentionInterface);

using Args = mha_attention_args;
using Grads = mha_attention_grads;

TEST_P(AttentionInterface, RefusesBadArgumentsByName) {
  AttentionCase c(this,
                  "queries=5 keys=6 heads=4 kv_heads=2 dim=8 lengths key_mask=holes mask=qk "
                  "bias=1hqk key_begin alibi sinks d_lse");
  const struct {
    const char* field;
    void (*spoil)(Args&);
  } faults[] = {{"q", [](Args& a) { a.q = {}; }},
                {"q", [](Args& a) { a.q.dtype = MHA_I32; }},
                {"q", [](Args& a) { a.q.stride[1] = -8; }},
                {"q", [](Args& a) { a.q.shape[1] = INT64_MAX; }},
                {"q", [](Args& a) { a.query_offsets = a.key_lengths; }},
                {"k", [](Args& a) { a.k.dtype = MHA_F16; }},
                {"k", [](Args& a) { a.k.shape[3] = 4; }},
                {"k", [](Args& a) { a.k.shape[2] = a.v.shape[2] = 0; }},
                {"k", [](Args& a) { a.k.data = nullptr; }},
                {"v", [](Args& a) { a.v.shape[1] = 5; }},
                {"out", [](Args& a) { a.out.rank = 3; }},
                {"lse", [](Args& a) { a.lse = mha_tensor_transpose(a.lse, 1, 2); }},
                {"scale", [](Args& a) { a.scale = NAN; }},
                {"softcap", [](Args& a) { a.softcap = -1; }},
                {"window_left", [](Args& a) { a.window_left = -1; }},
                {"window_right", [](Args& a) { a.window_right = -1; }},
                {"max_key_length", [](Args& a) { a.max_key_length = -1; }},
                {"query_lengths", [](Args& a) { a.query_lengths.shape[0] = 1; }},
                {"key_offsets", [](Args& a) { a.key_offsets = a.key_lengths; }},
                {"key_mask", [](Args& a) { a.key_mask.dtype = MHA_U8; }},
                {"key_begin", [](Args& a) { a.key_begin.shape[1] = 4; }},
                {"mask", [](Args& a) { a.mask = mha_tensor_transpose(a.mask, 0, 1); }},
                {"bias", [](Args& a) { a.bias.dtype = MHA_F16; }},
                {"alibi_slopes", [](Args& a) { a.alibi_slopes.shape[1] = 2; }},
                {"sinks", [](Args& a) { a.sinks = a.alibi_slopes; }},
                {"dropout", [](Args& a) { a.dropout = 1; }},
                {"batch_offset", [](Args& a) { a.batch_offset = -1; }},
                {"family", [](Args& a) { a.family = 6; }}};
  for (const auto& fault : faults) {
    Args a = c.args;
    fault.spoil(a);
    EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), fault.field));
    EXPECT_TRUE(refuses(mha_attention_backward(ctx, &a, &c.grads), fault.field));
  }
  Args a = c.args;
  a.out = a.q;
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), "out"));
  a = c.args, a.lse = {};
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &a, &c.grads), "lse"));
  a = c.args, a.bias = {};
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &a, &c.grads), "grads.bias"));
  Grads g = c.grads;
  g.v = g.k;
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &c.args, &g), "grads.v"));
  g = c.grads, g.q.stride[1] = 0;
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &c.args, &g), "grads.q"));
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, nullptr), "args"));
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &c.args, nullptr), "grads"));
  EXPECT_EQ(mha_attention_forward(nullptr, &c.args), MHA_INVALID_ARGUMENT);
}

TEST_P(AttentionInterface, RefusesWhatDoesNotGoWithACache) {
  AttentionCase c(this, "queries=1 keys=6 dim=8 cache=4");
  Args a = c.args;
  a.k = a.q;
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), "k"));
  a = c.args, a.key_lengths = c.cache.lengths;
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), "key_lengths"));
  a = c.args, a.q.dtype = a.out.dtype = MHA_F16;
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), "cache.k"));
  a = c.args, a.out.data = c.cache.v.data;
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &a), "cache.v"));
  Grads g{};
  g.out = c.args.q;
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &c.args, &g), "cache"));
}

TEST_P(AttentionInterface, StatesItsLimits) {
  const auto explain = [&](int64_t batch, int64_t tokens, int64_t heads, int64_t dim) {
    Args a{};
    a.q = a.k = a.v = a.out = mha_tensor_4d(nullptr, MHA_F32, batch, tokens, heads, dim);
    mha_attention_choice choice;
    return mha_attention_explain(ctx, &a, nullptr, &choice);
  };
  EXPECT_EQ(explain(1, (1 << 30) - 1, 1, 512), MHA_OK);
  EXPECT_EQ(explain(128, 1, (1 << 23) - 1, 1), MHA_OK);
  EXPECT_TRUE(refuses(explain(1, 1, 1, 513), "512", MHA_UNSUPPORTED));
  EXPECT_TRUE(refuses(explain(1, 1 << 30, 1, 1), "tokens", MHA_UNSUPPORTED));
  EXPECT_TRUE(refuses(explain(1, 1, 1 << 23, 1), "heads", MHA_UNSUPPORTED));
  EXPECT_TRUE(refuses(explain(1 << 20, 1, 1 << 10, 1), "batch", MHA_UNSUPPORTED));
}

TEST_P(AttentionInterface, RefusesTheOtherDevicesFamily) {
  AttentionCase c(this, "queries=3 lengths", on_cpu() ? MHA_ATTENTION_GENERIC : MHA_ATTENTION_CPU);
  EXPECT_TRUE(refuses(mha_attention_forward(ctx, &c.args), "family", MHA_UNSUPPORTED));
  EXPECT_TRUE(refuses(mha_attention_backward(ctx, &c.args, &c.grads), "family", MHA_UNSUPPORTED));
}

TEST_P(AttentionInterface, TakesTheFastestFamilyThatTheGpuHas) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator can pose as other GPUs";
  using namespace mha::simulator;
  const struct {
    Gpu gpu;
    const char* line;
    std::string family;
    bool has_reason;
  } choices[] = {{kHopper, "", "hopper", false},
                 {kHopper, "queries=1 keys=900 grads=none", "decode", false},
                 {kHopper, "dtype=f32", "generic", true},
                 {kHopper, "layout=offset", "generic", true},
                 {{90, 80}, "", "portable", true},
                 {kAmpere, "", "portable", true},
                 {kAda, "dim=256 causal batch=1 heads=1", "portable", true},
                 {kAda, "dim=128 dtype=f32 batch=1", "generic", true},
                 {kTuring, "dim=128 causal dropout=0.2 bias=qk batch=1", "generic", true},
                 {kTuring, "dim=40 dtype=f32 weights lengths", "generic", true}};
  for (const auto& expected : choices) {
    SCOPED_TRACE("sm_" + std::to_string(expected.gpu.architecture) + " " + expected.line);
    const Pose pose(expected.gpu);
    Tester tester(backend);
    AttentionCase c(&tester, expected.line);
    mha_attention_choice choice;
    ASSERT_EQ(mha_attention_explain(tester.ctx, &c.args, nullptr, &choice), MHA_OK);
    EXPECT_EQ(choice.name, expected.family);
    EXPECT_EQ(choice.reason[0] != '\0', expected.has_reason) << choice.reason;
    EXPECT_TRUE(c.check());
  }
}

TEST_P(AttentionInterface, NamesTheArchitectureThatTheBuildLacks) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator can pose as other GPUs";
  const mha::simulator::Pose pose({120, 0});
  Tester tester(backend);
  AttentionCase c(&tester, "");
  EXPECT_TRUE(
      tester.refuses(mha_attention_forward(tester.ctx, &c.args), "sm_120", MHA_UNSUPPORTED));
}

TEST_P(AttentionInterface, APlainCallIsOneLaunch) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator counts launches";
  AttentionCase c(this, "causal key_lengths dropout=0.1");
  const mha::simulator::Controls before = *mha::simulator::controls();
  ASSERT_EQ(mha_attention_forward(ctx, &c.args), MHA_OK);
  EXPECT_EQ(mha::simulator::controls()->launches, before.launches + 1);
  EXPECT_EQ(mha::simulator::controls()->synchronizations, before.synchronizations);
}

TEST_P(AttentionInterface, GradientsMatchFiniteDifferences) {
  AttentionCase c(this,
                  "dtype=f32 queries=7 keys=9 heads=4 kv_heads=2 dim=5 value_dim=3 causal "
                  "bias=1hqk softcap=2 alibi sinks dropout=0.3 d_lse");
  const auto loss = [&] {
    EXPECT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    return dot(read(c.args.out), c.inputs.d_out) + dot(read(c.args.lse), c.inputs.d_lse);
  };
  ASSERT_TRUE(c.check());
  EXPECT_TRUE(is_gradient(c.grads.q, c.args.q, loss));
  EXPECT_TRUE(is_gradient(c.grads.k, c.args.k, loss));
  EXPECT_TRUE(is_gradient(c.grads.v, c.args.v, loss));
  EXPECT_TRUE(is_gradient(c.grads.bias, c.args.bias, loss));
  EXPECT_TRUE(is_gradient(c.grads.sinks, c.args.sinks, loss));
}

}  // namespace
}  // namespace mha_test
