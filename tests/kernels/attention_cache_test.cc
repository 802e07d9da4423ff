// Decoding and prefill: the decode family, and every path by which attention reads a cache.
// tests/support/attention_case.h explains the lines.
#include <algorithm>
#include <cmath>

#include "tests/simulator/simulator.h"
#include "tests/support/attention_case.h"

namespace mha_test {
namespace {

namespace simulator = mha::simulator;
using Lines = std::initializer_list<const char*>;

// Each line must go to `expected` by itself, or if `force` is set, when forced.
void check_lines(Tester& t, mha_attention_family expected, const std::string& defaults, Lines lines,
                 bool force = false) {
  for (const char* line : lines) {
    SCOPED_TRACE("MHA_CASE='cache_full " + defaults + " " + line + "'");
    AttentionCase c(&t, "cache_full " + defaults + " " + line, force && !t.on_cpu() ? expected : 0);
    mha_attention_choice choice{};
    ASSERT_EQ(mha_attention_explain(t.ctx, &c.args, nullptr, &choice), MHA_OK);
    EXPECT_EQ(choice.family, t.on_cpu() ? MHA_ATTENTION_CPU : expected) << choice.reason;
    EXPECT_TRUE(c.check());
    t.clear();
  }
}

class CachedAttention : public BackendTest {
 protected:
  void decode(const std::string& defaults, Lines lines) {
    check_lines(*this, MHA_ATTENTION_DECODE, "grads=none queries=1 causal " + defaults, lines);
  }

  // Whether the GPU runs a family at all.
  bool has(mha_attention_family family) {
    const bool found = on_cpu() || AttentionCase(this, "queries=1", family).refusal(false).empty();
    clear();
    return found;
  }

  void set(const mha_tensor& vector, int64_t index, double value) {
    write(mha_tensor_slice(vector, 0, index, 1), Array({1}, {value}));
  }

  Array forward(const mha_attention_args& args) {
    EXPECT_TRUE(ok(mha_attention_forward(ctx, &args)));
    return read(args.out);
  }
};
MHA_ON_EVERY_BACKEND(CachedAttention);

// One line for each way of reading: decoding with tensor cores and without, then prefill in place
// and through a gathered copy.
constexpr const char* kReaders[] = {"queries=1", "queries=2 dtype=f16 cache_dtype=u8",
                                    "queries=1 dtype=f32", "queries=20", "queries=64 dim=32"};

TEST_P(CachedAttention, DecodesEveryHeadSizeAndType) {
  decode("batch=2 heads=4 kv_heads=1 keys=150 key_lengths cache=16",
         {"dim=64",
          "dim=128 dtype=f16",
          "dim=256",
          "dim=8",
          "dim=80 value_dim=136 dtype=f16",
          "dim=48 cache_dtype=u8",
          "dim=128 cache_dtype=i8",
          "dim=128 cache_dtype=u8 cache_scales=token",
          "dim=64 cache_dtype=i8 dtype=f16 cache_scales=token",
          "dim=96 cache_dtype=u8 dtype=f16",
          "dim=256 cache_dtype=u8",
          "dim=144 value_dim=16 cache_dtype=i8 dtype=f16",
          "dim=128 dtype=f32",
          "dim=100 dtype=f16",
          "dim=3 value_dim=5",
          "dim=512 dtype=f32",
          "dim=72 cache_dtype=i8",
          "dim=33 dtype=f32 cache_dtype=u8 cache_scales=token",
          "layout=offset",
          "layout=strided"});
}

TEST_P(CachedAttention, PacksHeadsAndQueries) {
  decode("batch=2 keys=90 cache=16",
         {"heads=3", "heads=14 kv_heads=2", "heads=71 kv_heads=1", "heads=3 kv_heads=1 queries=7",
          "heads=1 queries=16 cache_queries=1", "heads=6 kv_heads=2 queries=5 packed=q batch=5",
          "heads=5 kv_heads=1 queries=3 dtype=f32 query_lengths batch=4",
          "heads=8 kv_heads=1 queries=4 cache_dtype=u8 cache_queries=2"});
}

TEST_P(CachedAttention, SplitsAndMerges) {
  decode("batch=1 heads=4 kv_heads=1 keys=1500 dim=32",
         {"cache=16 spread=6", "cache=128 cache_dtype=u8 cache_scales=token sinks", "dtype=f32",
          "batch=2 key_lengths queries=2", "keys=9000 batch=5 key_lengths heads=1 dim=8",
          "keys=2600 dtype=f32 dim=5 no_lse", "key_mask=holes bias=b1qk bias_hides=huge"});
}

// With lengths drawn, some blocks of a cluster have no keys and leave early.
TEST_P(CachedAttention, MergesWithinClusters) {
  const simulator::Pose pose({90, 91, 32});
  Tester t(backend);
  check_lines(t, MHA_ATTENTION_DECODE,
              "batch=2 heads=4 kv_heads=1 queries=1 keys=1100 dim=32 cache=16 causal",
              {"spread=6", "key_lengths", "key_lengths seed=1 queries=4 cache_dtype=u8 sinks",
               "key_lengths seed=2 dtype=f32 dim=5", "batch=5 kv_heads=2 keys=500 key_lengths"});
}

TEST_P(CachedAttention, DecodesWithEveryFeature) {
  for (const char* reader : {"cache=16", "cache=7 cache_dtype=i8", "cache=16 dtype=f32", ""}) {
    decode(std::string("batch=3 heads=4 kv_heads=2 queries=3 keys=300 dim=32 ") + reader,
           {"window_left=37 alibi softcap=3 sinks key_lengths", "top_left scale=-0.3",
            "key_mask=holes key_begin key_end mask=bhqk bias=1hqk bias_hides=inf"});
  }
}

TEST_P(CachedAttention, ReadsOnlyTheRowsAndEntriesWithinTheLength) {
  decode("batch=1 heads=2 kv_heads=1",
         {"cache=4 keys=13", "cache=16 keys=15", "cache=16 keys=16", "cache=16 keys=17",
          "cache=16 keys=32", "cache=1 keys=70", "cache=1000 keys=70", "cache=contiguous keys=70",
          "cache=48 keys=200 cache_pointers layout=head_major",
          "cache=16 keys=33 cache_pointers cache_dtype=u8", "cache=16 keys=1 cache_queries=1"});
}

// A warp looks up 32 runs of keys at a time.
TEST_P(CachedAttention, WalksLongPageTables) {
  decode("batch=5 heads=1 dim=16 keys=2300 window_left=2211 cache_dtype=u8 cache_scales=token",
         {"cache=32", "cache=3 keys=400"});
}

TEST_P(CachedAttention, TakesQueriesBeyondTheRangeOfF16AgainstLevels) {
  decode("batch=1 heads=12 kv_heads=1 keys=50 cache=16 cache_dtype=u8",
         {"spread=1e20 scale=1e-21", "spread=1e-20 scale=1e19", "spread=0"});
}

// A table with room for 16384 tokens plans 32 splits, whose parts do not all fit at once.
TEST_P(CachedAttention, BoundsItsScratchByLaunchingAgain) {
  AttentionCase c(
      this,
      "batch=64 heads=16 kv_heads=1 queries=1 keys=4 dim=8 value_dim=256 cache=16 batch_invariant");
  const int64_t table[] = {64, 1024};
  c.cache.page_ids = mha_tensor_broadcast(c.cache.page_ids, 2, table);
  c.cache.max_length = 0;
  EXPECT_TRUE(c.check());
  EXPECT_LE(mha_scratch_capacity(mha_context_scratch(ctx)), size_t{32} << 20);
}

TEST_P(CachedAttention, PrefillsInPlace) {
  if (!has(MHA_ATTENTION_PORTABLE)) GTEST_SKIP() << "the GPU has no tensor cores";
  check_lines(*this, MHA_ATTENTION_PORTABLE, "batch=2 heads=2 queries=70 keys=210 causal",
              {"cache=16 cache_queries=1", "cache=5 dim=72 key_lengths dtype=f16 window_left=50",
               "cache=16 dim=128 cache_dtype=u8 cache_scales=token batch=1",
               "cache=32 dim=256 value_dim=48 cache_dtype=i8 cache_pointers batch=1 heads=1",
               "cache=16 packed=q batch=7 queries=40 dim=32 sinks kv_heads=1",
               "cache=contiguous cache_queries=2",
               "cache=16 dim=32 dropout=0.2 query_lengths batch=4 queries=30"},
              true);
}

// With so few keys, rounding them to 16 bits once dequantised would show in lse.
TEST_P(CachedAttention, PrefillInPlaceKeepsLevelsExact) {
  if (!has(MHA_ATTENTION_PORTABLE)) GTEST_SKIP() << "the GPU has no tensor cores";
  AttentionCase c(this,
                  "seed=3275 dtype=f16 queries=11 keys=2 dim=16 batch=1 kv_heads=1 heads=3 "
                  "layout=time_major key_mask=left mask=bh1k softcap=30 sinks bias=b1q1 bias_f32 "
                  "bias_hides=inf cache=contiguous cache_dtype=u8 cache_scales=token",
                  on_cpu() ? MHA_ATTENTION_CPU : MHA_ATTENTION_PORTABLE);
  EXPECT_TRUE(c.check());
  EXPECT_TRUE(is_near(read(c.args.lse), attention_oracle(c.inputs).lse, 1e-5));
}

TEST_P(CachedAttention, GathersLongPrefills) {
  if (!has(MHA_ATTENTION_PORTABLE)) GTEST_SKIP() << "the GPU has no tensor cores";
  for (const mha_attention_family family : {MHA_ATTENTION_HOPPER, MHA_ATTENTION_PORTABLE}) {
    if (!has(family)) continue;
    check_lines(*this, family, "batch=1 heads=4 kv_heads=1 queries=40 keys=150 causal dim=32",
                {"cache=16 cache_queries=1 dim=72", "cache=16 keys=800 window_left=30 dtype=f16",
                 "cache=5 cache_dtype=u8 cache_scales=token key_mask=holes",
                 "cache=16 packed=q batch=7 key_lengths sinks cache_pointers"},
                family == MHA_ATTENTION_PORTABLE);
  }
}

TEST_P(CachedAttention, FinishedAndEmptySequencesGiveZeros) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(this, "cache_full batch=3 heads=4 kv_heads=1 keys=70 cache=16 " + reader);
    c.cache.finished = input_of(MHA_BOOL, Array({3}, {1, 0, 0}));
    set(c.cache.lengths, 0, -5);  // Nothing of a finished sequence is looked at.
    set(c.cache.lengths, 2, 0);
    c.inputs.sequences[0].keys.count = c.inputs.sequences[2].keys.count = 0;
    EXPECT_TRUE(c.check());
    clear();
  }
}

TEST_P(CachedAttention, IgnoresWhatUnusedRowsHold) {
  for (const std::string reader : {"queries=1 dtype=f16", "queries=1 dtype=f32", "queries=20"}) {
    AttentionCase c(this, "cache_full batch=2 keys=3 cache=contiguous " + reader);
    set(c.cache.lengths, 0, 1);
    const auto with_padding = [&](double value) {
      for (const mha_tensor& pool : {c.cache.k, c.cache.v}) {
        write(mha_tensor_slice(mha_tensor_select(pool, 0, 0), 0, 1, 2),
              Array::full({2, 2, 64}, value));
      }
      return forward(c.args);
    };
    const Array expected = with_padding(0);
    for (const double value : {kNaN, kInfinity, -kInfinity}) {
      EXPECT_TRUE(is_same(with_padding(value), expected)) << reader << " " << value;
    }
    clear();
  }
}

TEST_P(CachedAttention, LeavesPagesBeforeTheWindowAlone) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(
        this,
        "cache_full batch=1 heads=4 kv_heads=1 keys=200 cache=4 causal window_left=30 " + reader);
    const int64_t freed = (200 - c.args.q.shape[1] - 29) / 4;
    write(mha_tensor_slice(c.cache.page_ids, 1, 0, freed), Array::full({1, freed}, -1));
    EXPECT_TRUE(c.check());
    clear();
  }
}

TEST_P(CachedAttention, GivesZerosWhereTheWindowHoldsNoVisibleKey) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(
        this,
        "cache_full batch=1 heads=4 kv_heads=1 keys=800 cache=16 causal window_left=30 " + reader);
    c.args.key_end = input_of(MHA_I32, Array::zeros({1, c.args.q.shape[1]}));
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    dirty_scratch();
    ASSERT_TRUE(ok(mha_attention_forward(ctx, &c.args)));
    const Array out = read(c.args.out);
    EXPECT_TRUE(is_same(out, Array::zeros(out.shape)));
    clear();
  }
}

TEST_P(CachedAttention, ReportsBadPagesAndLengths) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(this, "cache_full batch=1 heads=4 kv_heads=1 keys=64 cache=16 " + reader);
    for (const double length : {65.0, -1.0, 2147483647.0}) {
      set(c.cache.lengths, 0, length);
      EXPECT_TRUE(faults(mha_attention_forward(ctx, &c.args), "lengths"));
    }
    set(c.cache.lengths, 0, 64);
    c.cache.queries = MHA_QUERIES_APPENDED;
    EXPECT_TRUE(faults(mha_attention_forward(ctx, &c.args), "capacity"));
    c.cache.queries = MHA_QUERIES_COUNTED;
    for (const double page : {static_cast<double>(c.cache.k.shape[0]), -1.0, 2147483647.0}) {
      set(mha_tensor_select(c.cache.page_ids, 0, 0), 2, page);
      EXPECT_TRUE(faults(mha_attention_forward(ctx, &c.args), "page_ids"));
    }
    clear();
  }
}

TEST_P(CachedAttention, FollowsPageOffsets) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(this, "cache_full batch=2 heads=4 kv_heads=1 keys=70 cache=16 " + reader);
    const int64_t entries[] = {10};
    c.cache.page_ids = mha_tensor_reshape(c.cache.page_ids, 1, entries);
    c.cache.page_offsets = input_of(MHA_I32, Array({3}, {0, 5, 10}));
    EXPECT_TRUE(c.check());
    clear();
  }
}

// The pool starts 2^32 elements before the one page in use, so no test needs that much memory.
TEST_P(CachedAttention, ReachesAPagePast32Bits) {
  for (const std::string reader : kReaders) {
    SCOPED_TRACE(reader);
    AttentionCase c(this, "cache_full batch=1 heads=4 kv_heads=1 keys=70 cache=70 " + reader);
    const Array expected = forward(c.args);
    for (mha_tensor* pool : {&c.cache.k, &c.cache.v}) {
      const uintptr_t distance = uintptr_t{mha_dtype_size(pool->dtype)} << 32;
      pool->data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pool->data) - distance);
      pool->stride[0] = int64_t{1} << 32;
    }
    c.cache.page_ids = input_of(MHA_I32, Array({1, 1}, {1}));
    EXPECT_TRUE(is_same(forward(c.args), expected));
    clear();
  }
}

// One channel of 200 in every key sets the scale, and leaves the others a level or so.
TEST_P(CachedAttention, MatchesTheDequantisedCacheDespiteOutliers) {
  for (const std::string reader : {"queries=1", "queries=1 dtype=f16", "queries=1 dtype=f32"}) {
    SCOPED_TRACE(reader);
    AttentionCase c(
        this,
        "cache_full batch=1 heads=4 kv_heads=1 keys=100 dim=128 cache=contiguous cache_dtype=i8 " +
            reader);
    const double scale = Rounding(MHA_F32)(200.0 / 127);
    Array levels = random.uniform({1, 100, 1, 128}, -1, 1);
    for (int64_t i = 0; i < levels.size(); ++i) {
      levels[i] = i % 128 == 0 ? 127 : std::rint(levels[i] / scale);
      c.inputs.k[i] = levels[i] * scale;
    }
    write(mha_tensor_slice(c.cache.k, 0, 0, 1), levels);
    set(c.cache.k_scale, 0, scale);
    EXPECT_TRUE(c.check());
    clear();
  }
}

// A weight times such a scale is far below what fp16 holds.
TEST_P(CachedAttention, KeepsTinyValueScales) {
  AttentionCase c(
      this,
      "cache_full batch=1 heads=1 queries=1 keys=200 dtype=f16 spread=2 cache=16 cache_dtype=i8");
  set(c.cache.v_scale, 0, std::ldexp(read(c.cache.v_scale)[0], -11));
  for (double& x : c.inputs.v.values) x = std::ldexp(x, -11);
  EXPECT_TRUE(c.check());
}

// The first sequence has one query and many keys. It is run alone, with a tight bound on its
// length, and then among others that are decoding or being prefilled.
TEST_P(CachedAttention, IsBatchInvariant) {
  for (const std::string reader :
       {"queries=1", "queries=64", "queries=20 cache_dtype=u8", "queries=20 dtype=f32"}) {
    SCOPED_TRACE(reader);
    AttentionCase c(
        this,
        "cache_full batch=3 heads=4 kv_heads=1 keys=1700 dim=16 cache=16 causal batch_invariant " +
            reader);
    const auto queries = static_cast<double>(c.args.q.shape[1]);
    write(c.cache.lengths, Array({3}, {1100, 90, 70}));
    c.args.query_lengths = input_of(MHA_I32, Array({3}, {1, queries, 1}));
    const auto first = [](const mha_tensor& t) { return mha_tensor_slice(t, 0, 0, 1); };
    mha_kv_cache cache = c.cache;
    cache.lengths = first(cache.lengths);
    cache.page_ids = first(cache.page_ids);
    cache.max_length = 1100;
    mha_attention_args alone = c.args;
    alone.cache = &cache;
    alone.query_lengths = mha_tensor{};
    alone.q = mha_tensor_slice(first(alone.q), 1, 0, 1);
    alone.out = mha_tensor_slice(first(alone.out), 1, 0, 1);
    alone.lse = mha_tensor_slice(first(alone.lse), 2, 0, 1);
    const Array out = forward(alone);
    const Array lse = read(alone.lse);
    forward(c.args);
    EXPECT_TRUE(is_same(read(alone.out), out));
    EXPECT_TRUE(is_same(read(alone.lse), lse));
    clear();
  }
}

TEST_P(CachedAttention, NeedsExactlyTheMeasuredScratch) {
  const simulator::Pose pose({90, 91, 132});
  Tester t(backend);
  for (const std::string reader :
       {"heads=64 kv_heads=4 queries=1 keys=600", "heads=4 kv_heads=1 queries=64 keys=80"}) {
    SCOPED_TRACE(reader);
    AttentionCase c(&t, "cache_full batch=1 dim=16 cache=16 " + reader);
    ASSERT_EQ(mha_scratch_begin_measuring(t.ctx), MHA_OK);
    ASSERT_EQ(mha_attention_forward(t.ctx, &c.args), MHA_OK);
    const size_t bytes = mha_scratch_end_measuring(t.ctx);
    void* memory = t.bytes(std::max<size_t>(bytes, 1));
    if (bytes > 0) {
      ASSERT_EQ(mha_scratch_wrap(t.ctx, memory, bytes - 1), MHA_OK);
      EXPECT_TRUE(t.refuses(mha_attention_forward(t.ctx, &c.args), "scratch", MHA_OUT_OF_MEMORY));
    }
    ASSERT_EQ(mha_scratch_wrap(t.ctx, memory, bytes), MHA_OK);
    EXPECT_TRUE(c.check());
    ASSERT_EQ(mha_scratch_wrap(t.ctx, nullptr, 0), MHA_OK);
    t.clear();
  }
}

TEST_P(CachedAttention, FitsSmallerGpus) {
  if (!on_simulator()) GTEST_SKIP() << "only the simulator poses as another GPU";
  const std::string few = "batch=1 heads=1 queries=1 keys=300 cache=16";
  {
    const simulator::Pose pose(simulator::kAda);
    Tester t(backend);
    check_lines(
        t, MHA_ATTENTION_PORTABLE, "batch=1 heads=1 queries=70 causal",
        {"dim=256 batch=1 heads=2 queries=256", "dim=256 dropout=0.1", "dim=128", "dim=128 alibi"});
    check_lines(t, MHA_ATTENTION_DECODE, few,
                {"dim=256", "dim=128", "dim=256 cache_dtype=i8", "dim=512"});
  }
  const simulator::Pose pose(simulator::kTuring);
  Tester t(backend);
  check_lines(t, MHA_ATTENTION_DECODE, few, {"dim=128 dtype=f16", "dim=512 cache_dtype=u8"});
}

}  // namespace
}  // namespace mha_test
