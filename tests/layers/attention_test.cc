// Every attention family against the oracle. tests/support/attention_case.h explains the lines.
// To run one line on one family:
//
//   MHA_CASE='queries=200 dim=128 causal' attention_test --gtest_filter='*FromEnvironment/*hopper'
#include <cstdlib>

#include "tests/support/attention_fixture.h"

namespace mha_test {
namespace {

using Attention = FamilyTest;
MHA_ON_EVERY_FAMILY(Attention);

TEST_P(Attention, FromEnvironment) {
  const char* line = std::getenv("MHA_CASE");
  check_all({line != nullptr ? line : "queries=3"});
}

TEST_P(Attention, Plain) {
  check_all({"batch=1 heads=1 queries=128", "dtype=f16 queries=1", "dtype=f32 queries=65 keys=33",
             "batch=1 heads=1 queries=193 keys=257",
             "dtype=f16 batch=3 heads=3 queries=17 keys=129",
             "batch=1 queries=129 keys=200 dim=128", "scale=0.3 spread=3", "scale=-0.2 queries=20",
             "no_lse"});
}

TEST_P(Attention, HeadSizes) {
  check_all({"dim=8", "dim=32 dtype=f16", "dim=72", "dim=96 causal", "dim=128 dtype=f16 causal",
             "dim=160", "dim=192 value_dim=128 causal", "dim=256", "dim=256 dtype=f16 causal",
             "dim=40 value_dim=136"},
            "batch=1 heads=1 queries=130 keys=150");
}

TEST_P(Attention, OddAndLargeHeadSizes) {
  check_all(
      {"dim=1", "dim=3 value_dim=5 dtype=f32", "dim=100 dtype=f16", "dim=129 dtype=f32 causal",
       "dim=264", "dim=512 dtype=f32", "dim=20 value_dim=511", "dim=300 value_dim=7"},
      "batch=1 heads=1 queries=66 keys=40");
}

TEST_P(Attention, GroupedHeads) {
  check_all({"heads=4 kv_heads=2 causal", "heads=3 kv_heads=1 queries=50 keys=140 dim=128 batch=1",
             "heads=6 kv_heads=2 queries=20 dtype=f32", "heads=7 kv_heads=1 queries=2 keys=300"});
}

TEST_P(Attention, Layouts) {
  check_all({"layout=head_major", "layout=time_major causal", "layout=padded dim=72",
             "layout=qkv heads=4 kv_heads=1", "layout=offset", "layout=offset dtype=f32",
             "layout=strided dtype=f16", "layout=padded dtype=f32"},
            "queries=40");
}

TEST_P(Attention, Causal) {
  check_all({"queries=330", "queries=100 keys=260", "queries=260 keys=100",
             "queries=100 keys=260 top_left", "queries=260 keys=100 top_left dim=128",
             "queries=200 dtype=f32"},
            "batch=1 heads=1 causal");
}

TEST_P(Attention, Windows) {
  check_all({"causal window_left=1", "causal window_left=70 queries=400", "window_right=20",
             "window_left=30 window_right=130 keys=300", "window_left=5 top_left keys=60 dim=128",
             "key_begin", "key_end dtype=f32", "key_begin key_end causal batch=2",
             "islands queries=450 keys=500 batch=2",
             "islands queries=330 keys=400 dim=136 deterministic"},
            "batch=1 heads=1 queries=200");
}

TEST_P(Attention, Lengths) {
  check_all({"lengths causal", "key_lengths keys=200 queries=30", "query_lengths dtype=f32",
             "query_lengths key_lengths causal seed=1 dim=128",
             "key_lengths causal top_left layout=head_major", "lengths layout=strided queries=30"},
            "batch=4 heads=1 queries=140");
}

TEST_P(Attention, PackedSequences) {
  check_all({"packed lengths causal layout=qkv heads=2 kv_heads=1", "packed seed=1 dim=128",
             "packed=q keys=50", "packed=k queries=20 keys=150 dtype=f32",
             "packed unbounded causal queries=60", "packed query_lengths key_lengths seed=2",
             "packed batch=40 queries=9 dtype=f16"},
            "batch=4 heads=1 queries=140");
}

TEST_P(Attention, KeyMask) {
  check_all({"key_mask=right", "key_mask=left causal queries=150 keys=150", "key_mask=holes",
             "key_mask=holes key_lengths causal dim=128", "key_mask=holes dtype=f32", "mask=b11k",
             "key_mask=left packed"},
            "batch=3 heads=1 queries=40 keys=290");
}

TEST_P(Attention, BooleanMask) {
  check_all({"mask=bhqk", "mask=qk causal keys=144", "mask=b1q1", "mask=1h1k key_mask=holes",
             "mask=k key_mask=right dtype=f32", "mask=b1qk packed layout=strided"},
            "keys=131");
}

TEST_P(Attention, Bias) {
  check_all({"bias=bhqk keys=144", "bias=bhqk bias_f32 lengths causal", "bias=1hqk", "bias=b11k",
             "bias=qk bias_f32 dim=128", "bias=hq1", "bias=1hqk deterministic dtype=f16",
             "bias=b1qk dtype=f32 layout=padded", "bias=hqk packed grads=b",
             "bias=bhqk heads=4 kv_heads=2 grads=qkv"},
            "queries=50 keys=131");
}

// With so narrow a head, the batch goes through in several runs.
TEST_P(Attention, DeterministicGradientOfASharedBias) {
  check_all({"bias=1hqk lengths key_mask=holes key_begin mask=b1qk alibi dropout=0.2 d_lse",
             "bias=b11k bias_hides=huge packed accumulate"},
            "deterministic batch=5 queries=20 keys=70 dim=8");
}

// One number sums the gradients of all scores, which nearly cancel: a rounded p would show.
TEST_P(Attention, GradientOfAScalarBias) {
  check_all({"seed=20075 queries=37 keys=96 dim=16 batch=3 kv_heads=1 heads=2 window_left=42 "
             "query_lengths key_lengths key_mask=right scale=-0.1 softcap=1.5 alibi bias=1 "
             "bias_hides=huge grads=qbs",
             "seed=20496 queries=8 keys=98 dim=216 batch=1 heads=1 window_left=26 window_right=46 "
             "sinks bias=11 bias_f32 bias_hides=inf weights"},
            "dtype=bf16 causal deterministic");
}

TEST_P(Attention, GradientOfABiasThatARowShares) {
  check_all({"bias=bhq1 d_lse lengths", "bias=h11 sinks d_lse dropout=0.3 packed deterministic",
             "bias=q1 sinks bias_hides=huge accumulate", "bias=1 bias_hides=inf grads=b"},
            "batch=3 queries=20 keys=70 dim=8");
}

// Up to 300,000 gradients of scores go into one number, and cancel but for d_lse and the sinks.
TEST_P(Attention, GradientOfARowsBiasKeepsFp32Accuracy) {
  check_all({"seed=22165 queries=385 dim=32 batch=1 heads=2 layout=time_major window_left=233 "
             "key_mask=holes bias=11 bias_f32 batch_invariant weights",
             "seed=24079 queries=386 dim=55 heads=1 layout=time_major mask=bhqk scale=0.3 "
             "bias=bh11 d_lse",
             "seed=24420 queries=96 keys=66 dim=16 packed bias=1 bias_f32 bias_hides=inf d_lse",
             "seed=34708 queries=383 batch=1 heads=1 layout=offset bias=11 bias_hides=huge",
             "seed=40879 queries=191 keys=384 dim=32 scale=0.3 alibi sinks bias=1"},
            "dtype=f32 kv_heads=1");
}

TEST_P(Attention, BiasThatHides) {
  check_all({"bias_hides=inf", "bias_hides=huge", "bias_hides=huge bias_f32 causal",
             "bias_hides=huge dtype=f16 sinks", "bias_hides=huge dtype=f32 key_mask=holes"},
            "bias=b1qk queries=70 keys=90");
}

TEST_P(Attention, SoftCapAlibiAndSinks) {
  check_all({"softcap=2", "softcap=30 spread=8 causal dim=128", "softcap=1 dtype=f32",
             "alibi causal", "alibi top_left dtype=f32", "sinks",
             "sinks causal lengths batch=3 dtype=f32", "sinks causal keys=20"},
            "queries=50 keys=140");
}

TEST_P(Attention, Dropout) {
  check_all({"dropout=0.1 queries=200 keys=270 batch=1 heads=1", "dropout=0.5 causal dtype=f16",
             "dropout=0.2 queries=140 dim=128 batch=1 kv_heads=1 device_rng",
             "dropout=0.3 dim=256 batch=1 heads=1 queries=140", "dropout=0.9 dtype=f32 keys=300",
             "dropout=0.1 packed batch=3 batch_offset=1000 head_offset=70000",
             "dropout=0.1 key_mask=left keys=300 window_left=150", "dropout=1e-7 queries=9"});
}

TEST_P(Attention, ChosenGradients) {
  check_all(
      {"grads=q", "grads=k", "grads=v", "grads=s sinks", "d_lse causal keys=20",
       "accumulate lengths sinks bias=1hqk", "accumulate dtype=f32 bias=bhqk layout=head_major",
       "deterministic queries=300 batch=1 kv_heads=1 causal", "batch_invariant lengths"},
      "queries=40");
}

TEST_P(Attention, AllAtOnce) {
  check_all({"dim=64", "dim=128 dtype=f16 packed deterministic", "dim=256 batch=1 bias_f32",
             "dim=24 dtype=f32 layout=strided accumulate"},
            "queries=100 keys=150 kv_heads=1 causal window_left=90 key_lengths query_lengths "
            "key_mask=holes key_end mask=b1qk bias=1hqk softcap=5 alibi sinks dropout=0.2 d_lse");
}

TEST_P(Attention, Empty) {
  check_all({"batch=0", "queries=0 keys=5", "keys=0", "keys=0 sinks bias=bhqk key_mask=right",
             "heads=0 kv_heads=1", "dim=0 value_dim=8", "value_dim=0 d_lse", "batch=0 packed sinks",
             "queries=0 keys=5 bias=11k sinks accumulate"},
            "queries=5");
}

TEST_P(Attention, FewQueries) {
  check_all({"queries=1", "queries=1 heads=8 kv_heads=1 dim=128 key_lengths batch=3",
             "queries=4 heads=4 kv_heads=2 causal dtype=f16", "queries=1 dim=256 sinks softcap=9",
             "queries=3 causal window_left=100 alibi key_mask=left dim=80"},
            "keys=700 grads=none");
}

TEST_P(Attention, Cache) {
  check_all({"cache=16", "cache=contiguous dim=128 cache_queries=1 queries=3",
             "cache=5 layout=head_major queries=40 packed=q", "cache=64 cache_dtype=i8 dim=128",
             "cache=16 cache_dtype=u8 cache_scales=token cache_queries=2 dtype=f16",
             "cache=32 cache_pointers queries=2 window_left=50", "cache=1 dtype=f32 dim=20",
             "cache=16 queries=140 batch=2 heads=2 key_mask=holes bias=1hqk"},
            "batch=3 heads=4 kv_heads=2 queries=1 keys=200 causal");
}

TEST_P(Attention, Weights) {
  check_all({"dropout=0.3 causal", "dtype=f32 lengths sinks layout=padded dim=200",
             "bias=b1qk bias_hides=huge packed", "keys=300 key_mask=holes softcap=3"},
            "weights grads=none");
}

// Enough tiles for every multiprocessor to take several.
TEST_P(Attention, Large) {
  if (!on_gpu()) GTEST_SKIP() << "for a GPU only";
  check_all(
      {"batch=1 heads=1 queries=1500 causal dim=128", "batch=40 heads=8 queries=40 keys=24 lengths",
       "batch=2 heads=1 queries=577 dropout=0.1 dim=96", "batch=1 heads=1 queries=40 keys=9000",
       "batch=1 heads=1 queries=9000 keys=40 dtype=f32", "batch=1 queries=400 dim=256 causal"});
}

}  // namespace
}  // namespace mha_test
